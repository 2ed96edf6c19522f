//! The inputs that concern several parts of the engine: a moved target, a changed backlog, and people's requests.

use super::{
    Effect, Engine, Halt, JobId, LandingResult, Poll, PolledPull, RunState, TargetReading, TargetState, ToolCall,
    issues::Handle, tools,
};
use crate::core::{
    commit::Commit,
    event::EventKind,
    facts::Activity,
    failure::Failure,
    plan::Plan,
    pull::PullState,
    record::{Park, Request},
    status::holding_branch,
    text,
};

impl Engine {
    /// Says what the run will do.
    pub(super) fn begin_work(&mut self) {
        let Self { cx, issues, .. } = self;
        let (settings, facts) = (cx.settings(), issues.facts());
        self.state = RunState::Working;
        cx.emit(
            None,
            EventKind::RunStarted {
                target: facts.target.clone(),
                commit: self.verification.tip(),
                issues: facts.plan.chosen().filter(|planned| facts.landing(planned).is_none()).count(),
                workers: settings.workers(),
            },
        );
        for remark in &facts.plan.remarks {
            cx.notice(remark);
        }
        if settings.config.check().is_none() {
            cx.warn(None, "verify = false, so work lands unchecked.");
        }
        if let Some(cap) = settings.iteration_cap() {
            let cap = text::count(cap as usize, "iteration");
            cx.notice(format!("This run stops after {cap}. --max-iterations changes that."));
        }
    }

    pub(super) fn answer_tool(&mut self, job: JobId, call_id: u64, call: ToolCall) {
        let is_waiting_for_another = matches!(call, ToolCall::WaitFor(_));
        let answer = match self.workers.issue_of(job) {
            Some(issue) => tools::answer(&mut self.cx, &mut self.issues, &issue, call),
            None => Err("your iteration has ended".into()),
        };
        if is_waiting_for_another && answer.is_ok() {
            // It will need a new sandbox, with the other issue's work merged in.
            self.workers.release_after_iteration(job);
        }
        self.cx.push(Effect::AnswerTool { call_id, answer });
    }

    pub(super) fn landing_ended(&mut self, result: Result<LandingResult, Failure>) {
        let result = match result {
            Ok(result) => result,
            Err(failure) if self.target.landing_failed(&mut self.cx, &failure) => LandingResult::Refused(failure.cause),
            Err(_) => return,
        };
        let Self { cx, issues, verification, target, .. } = self;
        target.landing_ended(cx);
        match result {
            LandingResult::Landed => issues.add_landings(cx, &verification.landed(), false),
            LandingResult::Held(obstacle) => {
                let (name, holding) = (&issues.facts().target, holding_branch(&issues.facts().target));
                cx.warn_once(format!("{name} cannot move ({obstacle}), so verified work waits on {holding}."));
                issues.add_landings(cx, &verification.landed(), true);
            }
            LandingResult::Overtaken(state) => self.target_changed(state),
            LandingResult::Refused(words) => {
                if let Some(issue) = verification.landing_refused(issues) {
                    issues.refused(cx, &issue, words);
                }
            }
        }
    }

    /// Someone else has moved the target, or held work has reached it.
    fn target_changed(&mut self, state: TargetState) {
        if state.tip != self.verification.tip() {
            self.target.forget_landing();
            self.verification.target_moved(&mut self.cx, &self.issues, state.tip, state.is_rewritten);
        }
        self.issues.set_target(&mut self.cx, state);
    }

    pub(super) fn polled(&mut self, result: Result<Poll, Failure>) {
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

    pub(super) fn target_read(&mut self, result: Result<TargetReading, Failure>) {
        let is_for_poll = self.target.reading_ended(&self.cx);
        let poll = if is_for_poll { self.sync.end_poll(&self.cx) } else { None };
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
            self.housekeeping.propose_notes(&mut self.cx, &self.issues, self.verification.tip());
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
        // If it cannot be withdrawn now, the next poll says the same again.
        if !has_ended || self.withdraw(&issue) {
            self.pulls.polled(&mut self.cx, &mut self.issues, &issue, pull, self.verification.tip(), missing);
        }
    }

    pub(super) fn backlog_read(&mut self, result: Result<Plan, Failure>) {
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

    fn in_flight(&self) -> impl Iterator<Item = &Handle> {
        self.workers.issues().chain(self.verification.issues()).chain(self.pulls.issues())
    }

    /// Stops work on the issues that have left the backlog, or that have landed some other way.
    pub(super) fn withdraw_unwanted(&mut self) {
        let Self { issues, workers, .. } = &*self;
        let is_finished = |issue: &Handle| issues.record(&issue.key).landed.is_some();
        let unwanted = self.in_flight().filter(|issue| !issues.is_chosen(issue) || is_finished(issue));
        for issue in unwanted.filter(|issue| !workers.is_leaving(issue.number)).cloned().collect::<Vec<_>>() {
            if self.withdraw(&issue) && self.issues.record(&issue.key).landed.is_none() {
                self.cx.warn(issue.number, "it is closed or no longer chosen, so it is stopped; its work is kept");
                // A worker's branch is offered after its last checkpoint.
                if self.issues.activity(issue.number).is_none() {
                    self.issues.offer_branch(&mut self.cx, &issue);
                }
            }
        }
    }

    /// Takes an issue from the part that has it. Returns false if it is landing or being pushed, which cannot be undone.
    fn withdraw(&mut self, issue: &Handle) -> bool {
        let number = issue.number;
        match self.issues.activity(number) {
            Some(Activity::Working) => self.workers.stop(&mut self.cx, number),
            Some(Activity::Queued) => return self.verification.withdraw(&mut self.issues, number),
            Some(Activity::Proposing) => return self.pulls.withdraw(&mut self.issues, number),
            Some(Activity::Resting(_)) => self.issues.release(number),
            None => {}
        }
        true
    }

    /// A request that cannot be granted yet stays in the database, and so do later ones for the same issue.
    pub(super) fn grant_requests(&mut self) {
        for pending in std::mem::take(&mut self.requests) {
            let planned = self.issues.facts().plan.issues.values().find(|planned| planned.key == pending.key);
            let number = planned.map_or(self.issues.record(&pending.key).number, |planned| planned.issue.number);
            let issue = Handle { number, key: pending.key.clone() };
            let is_first = self.requests.iter().all(|earlier| earlier.key != pending.key);
            if is_first && self.grant(&issue, &pending.request) {
                self.cx.push(Effect::RemoveRequest(pending.id));
            } else {
                self.requests.push(pending);
            }
        }
    }

    /// Returns whether the request is dealt with.
    fn grant(&mut self, issue: &Handle, request: &Request) -> bool {
        let facts = self.issues.facts();
        let has_landed = match self.issues.planned(issue) {
            Some(planned) => facts.landing(planned).is_some(),
            None => {
                let is_recorded = facts.record_of(&issue.key).landed.is_some() && !facts.is_removed(&issue.key);
                is_recorded || facts.history.contains_key(&issue.key)
            }
        };
        // It landed while the request waited.
        if has_landed {
            return true;
        }
        // Once an issue has left the backlog, its number may be another's.
        let has_its_number = self.issues.planned(issue).is_some() || self.in_flight().any(|own| own == issue);
        let activity = self.issues.activity(issue.number).filter(|_| has_its_number);
        match (activity, request) {
            (Some(Activity::Working), Request::Stop) => self.workers.stop(&mut self.cx, issue.number),
            // Its last checkpoint has yet to arrive, and would overwrite what the request changes.
            (Some(Activity::Working), _) if self.workers.is_leaving(issue.number) => return false,
            (Some(Activity::Working) | None, _) => {}
            (Some(_), _) => {
                if !self.withdraw(issue) {
                    return false;
                }
            }
        }
        if *request == Request::Stop {
            self.issues.park(&mut self.cx, issue, Park::Stopped);
        } else {
            self.issues.forget_failures(issue.number);
            self.issues.update(&mut self.cx, issue, |record| record.grant(request));
            self.issues.rebuild_schedule(&mut self.cx);
        }
        true
    }
}
