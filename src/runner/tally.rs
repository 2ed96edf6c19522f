//! What a run has spent and seen so far, and the summary that it ends with.

use std::collections::{BTreeSet, HashMap};

use jiff::civil::Date;
use tokio::time::Instant;

use super::{Coordinator, Halt};
use crate::core::{
    issue::Number,
    status::{Summary, TimeSpent},
    text,
    usage::Usage,
};

/// This many issues that each fail twice in the same way, with no success between, point to the set-up.
const COMMON_FAILURE: usize = 3;
/// About what it costs to start and remove a container, in seconds of CPU.
const CONTAINER_COST: f64 = 0.25;
/// After this many failures that held up, the suite is taken to be steady, and only some are run again.
const TRUSTED_FAILURES: u32 = 3;

pub struct Tally {
    began: Instant,
    iteration_cap: Option<u32>,
    pub iterations: u32,
    pub landed: Vec<Number>,
    pub flaky: BTreeSet<String>,
    pub time: TimeSpent,
    pub day: (Date, u64),
    usage: Usage,
    short_since: Option<Instant>,
    failures: HashMap<(Number, String), u32>,
    blames: u32,
    /// The CPU time of the last check that passed, and the least time that any took.
    check_cost: Option<(f64, f64)>,
}

impl Tally {
    pub fn new(began: Instant, iteration_cap: Option<u32>, day: (Date, u64)) -> Self {
        Self {
            began,
            iteration_cap,
            iterations: 0,
            landed: Vec::new(),
            flaky: BTreeSet::new(),
            time: TimeSpent::default(),
            day,
            usage: Usage::default(),
            short_since: None,
            failures: HashMap::new(),
            blames: 0,
            check_cost: None,
        }
    }

    pub fn iterations_left(&self) -> u32 {
        self.iteration_cap.map_or(u32::MAX, |cap| cap.saturating_sub(self.iterations))
    }

    pub fn tokens_on(&self, date: Date) -> u64 {
        if self.day.0 == date { self.day.1 } else { 0 }
    }

    pub fn spend(&mut self, usage: Usage, date: Date) {
        self.usage += usage;
        self.day = (date, self.tokens_on(date).saturating_add(usage.tokens()));
    }

    pub fn note_shortage(&mut self, is_short: bool) {
        let since = std::mem::replace(&mut self.short_since, is_short.then(Instant::now));
        self.time.short_of_workers += since.map_or(0.0, |since| since.elapsed().as_secs_f64());
    }

    /// Takes how an iteration ended, and returns the cause if issue after issue fails in that way.
    pub fn common_failure(&mut self, issue: Number, failure: Option<String>) -> Option<String> {
        let Some(cause) = failure else {
            self.failures.clear();
            return None;
        };
        // Numbers in it, such as a request's id, differ from one time to the next.
        let kind: String = cause.chars().filter(|c| c.is_alphabetic()).take(60).collect();
        *self.failures.entry((issue, kind.clone())).or_default() += 1;
        let alike = self.failures.iter().filter(|((_, own), times)| *own == kind && **times > 1).count();
        (alike >= COMMON_FAILURE).then_some(cause)
    }

    /// Whether to run a check that an issue was just blamed for once more, to see if the suite is flaky.
    pub fn wants_second_opinion(&mut self) -> bool {
        self.blames += 1;
        self.flaky.is_empty() && (self.blames <= TRUSTED_FAILURES || self.blames.is_multiple_of(TRUSTED_FAILURES))
    }

    pub fn measure(&mut self, cpu_seconds: f64, seconds: f64) {
        self.check_cost = Some((cpu_seconds, self.check_cost.map_or(seconds, |(_, least)| least.min(seconds))));
    }

    /// The least time, not the last: on a busy machine a check takes longer, and would seem to need less.
    pub fn cpus_per_check(&self) -> f64 {
        self.check_cost.map_or(1.0, |(cpu, seconds)| (cpu + CONTAINER_COST) / (seconds + CONTAINER_COST))
    }
}

impl Coordinator {
    pub(super) fn summary(&self) -> Summary {
        let (tally, config) = (&self.tally, self.cx.supply.config());
        let status = self.facts.status(None, config.prices.as_ref());
        let is_cut_short = self.schedule.has_ready_work();
        let cause = match &self.halt {
            Some(Halt::Interrupted) => Some("it was interrupted".into()),
            Some(Halt::Failed(_)) => Some("of an error".into()),
            None if is_cut_short && tally.iterations_left() == 0 => Some(format!(
                "it reached its cap of {}; --max-iterations raises it",
                text::count(tally.iterations as usize, "iteration")
            )),
            None if is_cut_short && !self.has_room_to_propose() => {
                Some("as many pull requests are open as `max_open` under [deliver] allows".into())
            }
            None if is_cut_short => Some("its token budget is spent; `run_tokens` under [limits] raises it".into()),
            None => None,
        };
        Summary {
            status,
            cause,
            landed: tally.landed.clone(),
            iterations: tally.iterations,
            usage: tally.usage,
            cost: config.prices.as_ref().map(|prices| tally.usage.cost(prices)),
            flaky: tally.flaky.iter().cloned().collect(),
            time: TimeSpent { total: tally.began.elapsed().as_secs_f64(), ..tally.time },
        }
    }
}
