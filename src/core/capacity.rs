//! How much runs at once: what the machine can bear, and what a capped run can finish.

/// What the sandboxes share.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cpus: usize,
    pub memory: u64,
}

/// The memory that an agent's runtime and a modest build use. Sandboxes are counted at this size, because their own
/// limit is a ceiling that few of them reach.
const TYPICAL_MEMORY: u64 = 1536 << 20;

impl Machine {
    fn sandboxes(self, limit: u64) -> usize {
        (self.memory / limit.min(TYPICAL_MEMORY)) as usize
    }

    /// Agents mostly wait for the model, so two share a CPU.
    pub fn workers(self, memory_limit: u64) -> usize {
        (self.sandboxes(memory_limit) * 2 / 3).min(self.cpus * 2).clamp(1, 8)
    }

    /// As many checks as keep the CPUs busy, given how many CPUs one check has been seen to use.
    pub fn verifiers(self, workers: usize, memory_limit: u64, cpus_per_check: f64) -> usize {
        let by_cpu = (self.cpus as f64 / cpus_per_check.max(0.01)).round() as usize;
        let by_memory = self.sandboxes(memory_limit).saturating_sub(workers).max(self.sandboxes(memory_limit) / 3);
        by_cpu.min(by_memory).min(workers + 1).max(1)
    }
}

/// Whether a run with `left` iterations may begin an issue while `open` others are unfinished. There must be enough
/// left for one issue to use its whole allowance and for the others to use a typical number, so that a capped run
/// finishes something instead of beginning everything.
pub fn may_begin(left: u32, open: usize, issue_iterations: u32) -> bool {
    const TYPICAL_ITERATIONS: u32 = 3;
    open == 0 || left >= issue_iterations.saturating_add(open as u32 * TYPICAL_ITERATIONS.min(issue_iterations))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_fit_a_laptop_and_a_server() {
        let (laptop, server) = (Machine { cpus: 2, memory: 4 << 30 }, Machine { cpus: 16, memory: 64 << 30 });
        assert_eq!((laptop.workers(4 << 30), laptop.verifiers(1, 4 << 30, 1.0)), (1, 1));
        assert_eq!((server.workers(4 << 30), server.verifiers(8, 4 << 30, 8.0)), (8, 2));
        assert_eq!(server.verifiers(8, 4 << 30, 0.1), 9);
    }

    #[test]
    fn a_small_cap_finishes_one_issue_at_a_time() {
        assert!(may_begin(10, 0, 10) && !may_begin(10, 1, 10) && may_begin(100, 7, 10));
    }
}
