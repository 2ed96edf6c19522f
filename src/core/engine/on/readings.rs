//! On a reading of the tracker, the target or the backlog. A poll reads all three, in that order.

use crate::core::{
    commit::Commit,
    engine::{Engine, Halt, Poll, PolledPull, RunState, TargetReading, target::ReadingFor},
    failure::Failure,
    plan::Plan,
    pull::PullState,
};

impl Engine {
    pub(in crate::core::engine) fn polled(&mut self, result: Result<Poll, Failure>) {
        match result {
            Ok(poll) => {
                self.sync.polled(&self.cx, poll);
                self.target.read_for_poll();
            }
            Err(failure) => {
                self.sync.end_poll(&self.cx);
                self.reading_failed("the tracker", failure);
            }
        }
    }

    /// A run that cannot even begin says so at once. Later, the next reading may go better.
    fn reading_failed(&mut self, what: &str, failure: Failure) {
        match self.state {
            RunState::Starting => self.cx.halt(Halt::Failed(failure)),
            RunState::Working => self.cx.warn_once(format!("Cannot read {what}, and will try again: {failure}")),
            RunState::Ending | RunState::Ended => {}
        }
    }

    pub(in crate::core::engine) fn target_read(&mut self, result: Result<TargetReading, Failure>) {
        let poll = match self.target.reading_ended(&self.cx) {
            ReadingFor::Poll => self.sync.end_poll(&self.cx),
            ReadingFor::Itself => None,
        };
        let TargetReading { state, missing } = match result {
            Ok(_) if self.state == RunState::Ending => return,
            Ok(reading) => reading,
            Err(failure) => return self.reading_failed("the target", failure),
        };
        if let Some(state) = state {
            self.target_changed(state);
        }
        self.issues.remove_merges(&mut self.cx, &missing);
        let Some(poll) = poll else { return };
        for pull in self.sync.apply_poll(&self.cx, poll) {
            self.pull_polled(pull, &missing);
        }
        if self.state == RunState::Starting {
            self.sync.backlog_changed(&self.cx);
        }
        if !self.cx.is_halted() {
            self.notes.propose(&mut self.cx, &self.issues, self.verification.tip());
        }
    }

    fn pull_polled(&mut self, polled: PolledPull, missing: &[Commit]) {
        let issue = self.issues.handle_of(&polled.key);
        // The issue may have another pull request by now.
        if self.issues.record(&issue.key).open_pull().is_none_or(|known| known.number != polled.number) {
            return;
        }
        let pull = match polled.pull {
            Ok(pull) => pull,
            Err(failure) => {
                return self.cx.warn_once(format!("Cannot read the pull request of {}: {failure}", issue.number));
            }
        };
        let has_ended = pull.as_ref().is_none_or(|pull| pull.state != PullState::Open);
        // A job that is pushing to it cannot be withdrawn. That job opens no other, so the next poll finds the same.
        if !has_ended || self.withdraw(&issue) {
            self.pulls.polled(&mut self.cx, &mut self.issues, &issue, pull, self.verification.tip(), missing);
        }
    }

    pub(in crate::core::engine) fn backlog_read(&mut self, result: Result<Plan, Failure>) {
        self.sync.backlog_read(&self.cx, result.is_err());
        let plan = match result {
            Ok(plan) => plan,
            Err(failure) => return self.reading_failed("the backlog", failure),
        };
        if self.state == RunState::Working {
            for remark in plan.remarks.iter().filter(|remark| !self.issues.facts().plan.remarks.contains(remark)) {
                self.cx.notice(remark);
            }
        }
        self.issues.set_plan(&mut self.cx, plan);
        if self.state == RunState::Starting && !self.cx.is_halted() {
            self.begin_work();
        }
    }
}
