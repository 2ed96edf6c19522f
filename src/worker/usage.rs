//! What a command or an agent used, and whether it ran into the sandbox's limits.

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};

use crate::link::LimitHits;

/// Readings from when it was made.
pub struct UsageMeter {
    kills: u64,
    refused_forks: u64,
    cpu_seconds: f64,
}

/// A counter of the sandbox's control group, from its place in version 2 or in version 1.
fn counter(files: [&str; 2], name: &str) -> u64 {
    let text = files.iter().find_map(|file| std::fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok());
    text.and_then(|text| text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok())).unwrap_or(0)
}

impl UsageMeter {
    pub fn new() -> Self {
        let used = getrusage(UsageWho::RUSAGE_CHILDREN).map(|used| used.user_time() + used.system_time());
        Self {
            kills: counter(["memory.events", "memory/memory.oom_control"], "oom_kill "),
            refused_forks: counter(["pids.events", "pids/pids.events"], "max "),
            cpu_seconds: used.map_or(0.0, |time| time.num_microseconds() as f64 / 1e6),
        }
    }

    pub fn limit_hits(&self) -> LimitHits {
        let now = Self::new();
        LimitHits { memory: now.kills > self.kills, processes: now.refused_forks > self.refused_forks }
    }

    pub fn cpu_seconds(&self) -> f64 {
        Self::new().cpu_seconds - self.cpu_seconds
    }
}
