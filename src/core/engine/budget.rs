//! What a run may still spend.

use jiff::civil::Date;

use super::{Effect, context::Context};
use crate::core::usage::Usage;

pub struct Budget {
    iterations: u32,
    usage: Usage,
    /// The last day on which tokens were spent, and how many.
    day: (Date, u64),
}

impl Budget {
    pub fn new(day: (Date, u64)) -> Self {
        Self { iterations: 0, usage: Usage::default(), day }
    }

    pub fn iterations(&self) -> u32 {
        self.iterations
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn iterations_left(&self, cx: &Context) -> u32 {
        cx.settings().iteration_cap().map_or(u32::MAX, |cap| cap.saturating_sub(self.iterations))
    }

    /// What is left of the run's tokens, or of the day's for a server.
    pub fn tokens_left(&self, cx: &Context) -> u64 {
        let settings = cx.settings();
        if settings.is_server() {
            settings.config.limits.day_tokens.saturating_sub(self.tokens_on(cx.today()))
        } else {
            settings.run_tokens().map_or(u64::MAX, |limit| limit.saturating_sub(self.usage.tokens()))
        }
    }

    pub fn allows_an_iteration(&self, cx: &Context) -> bool {
        self.iterations_left(cx) > 0 && self.tokens_left(cx) > 0
    }

    pub fn charge_iteration(&mut self) {
        self.iterations += 1;
    }

    /// An iteration that was cut short through no fault of its agent's does not count.
    pub fn refund_iteration(&mut self) {
        self.iterations -= 1;
    }

    pub fn spend(&mut self, cx: &mut Context, usage: Usage) {
        let today = cx.today();
        self.usage += usage;
        self.day = (today, self.tokens_on(today).saturating_add(usage.tokens()));
        cx.push(Effect::SaveDay(today, self.day.1));
    }

    fn tokens_on(&self, date: Date) -> u64 {
        if self.day.0 == date { self.day.1 } else { 0 }
    }
}
