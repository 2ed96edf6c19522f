//! The way of a claimed issue through the merge queue, and the health of the target.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::{
    CheckResult, Halt, Job, JobId,
    checks::{Checks, RedCheck},
    context::Context,
    issues::{Handle, Issues},
};
use crate::core::{
    candidate::{Candidate, Rejection, Submission},
    commit::Commit,
    config::Mode,
    event::EventKind,
    excerpt,
    facts::Activity,
    failure::{Decision, Failure, Retries},
    issue::Number,
    queue::{Action, Built, Id, Queue},
    record::{ReworkReason, Work},
};

/// After this many moves of the target in a row that each threw candidates away, the check is too slow to keep up.
const MOST_OVERTAKES: u32 = 6;

/// Work that has passed the check, and is to be delivered.
pub enum Verified {
    /// The train up to this commit. Its issues stay in the queue until the landing has ended.
    Train(Commit),
    /// One issue, which people will merge. It has left the queue.
    Proposal(Handle, Work),
}

struct Queued {
    issue: Handle,
    /// Its own commit in the latest candidate.
    commit: Option<Commit>,
}

/// The target has failed its own check, and has not passed one since.
#[derive(Default)]
struct RedTarget {
    retries: Retries,
    recheck_at: Option<Timestamp>,
}

pub struct Verification {
    queue: Queue,
    checks: Checks,
    queued: BTreeMap<Number, Queued>,
    builds: HashMap<JobId, (Id, Vec<Number>)>,
    /// The issues of the train that is being landed.
    landing: Vec<Number>,
    verifiers: usize,
    ready_verifiers: usize,
    has_been_green: bool,
    red_target: Option<RedTarget>,
    overtakes: u32,
}

impl Verification {
    pub fn new(tip: Commit, mode: Mode) -> Self {
        Self {
            queue: Queue::new(tip, mode == Mode::PullRequest),
            checks: Checks::default(),
            queued: BTreeMap::new(),
            builds: HashMap::new(),
            landing: Vec::new(),
            verifiers: 1,
            ready_verifiers: 0,
            has_been_green: false,
            red_target: None,
            overtakes: 0,
        }
    }

    pub fn tip(&self) -> Commit {
        self.queue.tip()
    }

    pub fn checks(&self) -> &Checks {
        &self.checks
    }

    pub fn issues(&self) -> impl Iterator<Item = &Handle> {
        self.queued.values().map(|queued| &queued.issue)
    }

    /// How many sandboxes to start ahead of need.
    pub fn spares(&self, cx: &Context) -> usize {
        if cx.settings().config.check().is_some() { self.verifiers.div_ceil(4) } else { 0 }
    }

    pub fn set_ready_verifiers(&mut self, ready: usize) {
        self.ready_verifiers = ready;
    }

    pub fn doubt_tip(&mut self) {
        self.queue.doubt_tip();
    }

    pub fn cancel_checks(&mut self, cx: &mut Context) {
        self.checks.cancel_all(cx);
    }

    /// Submits what is claimed, and carries out what the queue then wants done.
    pub fn advance(&mut self, cx: &mut Context, issues: &mut Issues, workers: usize) -> Vec<Verified> {
        while let Some(issue) = issues.take_for_queue(cx.now()) {
            cx.emit(issue.number, EventKind::Submitted);
            self.queue.submit(issue.number);
            self.queued.insert(issue.number, Queued { issue, commit: None });
        }
        self.checks.retry_due(cx);
        if let Some(red) = &mut self.red_target
            && red.recheck_at.take_if(|at| *at <= cx.now()).is_some()
        {
            self.queue.recheck_red_target();
        }
        let settings = cx.settings();
        let config = &settings.config;
        let fitting = settings.machine.verifiers(workers, config.sandbox.memory.0, self.checks.cpus_per_check());
        self.verifiers = config.verifiers.map_or(fitting, usize::from);
        self.queue
            .set_verifiers(self.verifiers, if config.check().is_some() { self.ready_verifiers } else { usize::MAX });

        let mut verified = Vec::new();
        loop {
            let actions = self.queue.actions();
            // An action can change what the queue wants, as a red target that is tolerated does.
            let may_want_more =
                actions.iter().any(|action| !matches!(action, Action::Build { .. } | Action::Cancel(_)));
            for action in actions {
                if !cx.is_halted() {
                    verified.extend(self.carry_out(cx, issues, action));
                }
            }
            if !may_want_more || cx.is_halted() {
                return verified;
            }
        }
    }

    fn carry_out(&mut self, cx: &mut Context, issues: &mut Issues, action: Action) -> Option<Verified> {
        match action {
            Action::Build { id, base, tip, issues: numbers } => {
                let submissions = numbers.iter().filter_map(|&number| self.submission(cx, issues, number)).collect();
                let job = cx.start(Job::Build { base, tip, submissions });
                self.builds.insert(job, (id, numbers));
            }
            Action::Check { id, .. } if cx.settings().config.check().is_none() => self.queue.checked(id, true),
            Action::Check { id, base, commit, issues: numbers } => {
                let key = match numbers[..] {
                    [only] => self.queued.get(&only).map(|queued| queued.issue.key.clone()),
                    _ => None,
                };
                self.checks.start(cx, id, base, commit, numbers, key);
                self.ready_verifiers = self.ready_verifiers.saturating_sub(1);
                self.queue.set_verifiers(self.verifiers, self.ready_verifiers);
            }
            Action::Cancel(id) => self.checks.cancel(cx, id),
            Action::Land { to, issues: numbers } => {
                self.landing = numbers;
                return Some(Verified::Train(to));
            }
            Action::Blame { id, issue } => self.blame(cx, issues, id, issue),
            Action::Propose { issue, base, commit } => {
                let Queued { issue, .. } = self.queued.remove(&issue)?;
                issues.set_activity(issue.number, Activity::Proposing);
                return Some(Verified::Proposal(issue, Work { head: commit, ..Work::at(base) }));
            }
            Action::TargetIsRed(id) => self.target_is_red(cx, issues, id),
        }
        None
    }

    fn submission(&self, cx: &Context, issues: &Issues, number: Number) -> Option<Submission> {
        let issue = &self.queued.get(&number)?.issue;
        let record = issues.record(&issue.key);
        Some(Submission {
            issue: issues.planned(issue)?.issue.clone(),
            squash: issues.squash(cx, issue, self.tip()),
            approved: record.approved.clone(),
            objected_to: match &record.rework {
                Some(ReworkReason::Objections { fingerprint, .. }) => Some(fingerprint.clone()),
                _ => None,
            },
            earlier_bases: record.earlier_bases.clone(),
            proposed: record.proposal.as_ref().map(|proposal| proposal.commit),
        })
    }

    pub fn built(&mut self, cx: &mut Context, issues: &mut Issues, job: JobId, result: Result<Candidate, Failure>) {
        let Some((id, numbers)) = self.builds.remove(&job) else { return };
        let nothing = Candidate::default();
        let candidate = result.as_ref().unwrap_or(&nothing);
        let included = candidate.included.iter().map(|(number, _)| *number).collect();
        if !self.queue.built(id, &Built { commit: candidate.commit, included, deferred: candidate.deferred.clone() }) {
            return;
        }
        for (number, commit) in &candidate.included {
            self.queued.entry(*number).and_modify(|queued| queued.commit = Some(*commit));
        }
        for number in numbers {
            if candidate.deferred.contains(&number) || candidate.included.iter().any(|(own, _)| *own == number) {
                continue;
            }
            let Some(issue) = self.dequeue(issues, number) else { continue };
            match (&result, candidate.rejected.iter().find(|(own, _)| *own == number)) {
                (Err(failure), _) => issues.fail(cx, &issue, failure, None),
                (_, Some((_, Rejection::SendBack(reason)))) => issues.send_back(cx, &issue, reason.clone()),
                (_, Some((_, Rejection::Park(park)))) => issues.park(cx, &issue, park.clone()),
                // It left the backlog while an earlier landing of it was under way.
                (_, None) => issues.offer_branch(cx, &issue),
            }
        }
    }

    pub fn checked(&mut self, cx: &mut Context, issues: &Issues, job: JobId, result: Result<CheckResult, Failure>) {
        let Some(checked) = self.checks.ended(cx, job, result) else { return };
        self.queue.checked(checked.id, checked.passed);
        if checked.passed && checked.is_of_target {
            self.has_been_green = true;
            if self.red_target.take().is_some() {
                cx.notice(format!("{} is green again, so landing goes on.", issues.facts().target));
            }
        }
    }

    fn blame(&mut self, cx: &mut Context, issues: &mut Issues, id: Id, number: Number) {
        let (Some(issue), Some(red)) = (self.dequeue(issues, number), self.checks.take_red(id)) else { return };
        self.checks.seek_second_opinion(cx, &red);
        issues.send_back(cx, &issue, ReworkReason::Red { ending: red.failure.ending, output: red.failure.output });
    }

    fn target_is_red(&mut self, cx: &mut Context, issues: &Issues, id: Id) {
        let Some(RedCheck { spec, failure }) = self.checks.take_red(id) else { return };
        let (settings, target) = (cx.settings(), &issues.facts().target);
        let evidence = format!(
            "on {}, the check {}\n{}",
            spec.commit.short(),
            failure.ending,
            excerpt::of(&failure.output, 3000).trim_end()
        );
        if settings.has_named_issues && !self.has_been_green {
            let going_on = "Going on, since you named the issues. Only work that makes it pass will land.";
            cx.warn(None, format!("{target} is already red: {evidence}\n{going_on}"));
            return self.queue.tolerate_red_target();
        }
        if !settings.is_server() && !self.has_been_green {
            let hint =
                "fix it, or have an agent do so with `atoll --issue N`. `atoll exec` runs a command as the check does";
            return cx.halt(Halt::Failed(Failure::fatal(format!("{target} is already red: {evidence}\nhint: {hint}"))));
        }
        if self.red_target.is_none() {
            cx.emit(None, EventKind::LandingPaused { reason: format!("{target} is red: {evidence}") });
        }
        let red = self.red_target.get_or_insert_default();
        let outage =
            Failure::transient(format!("{target} is red, so nothing can land. Agents go on, and their work is kept."));
        if let Decision::RetryAt(at) = cx.decide(&outage, &mut red.retries, None) {
            red.recheck_at = Some(at);
        }
    }

    /// Takes an issue out of the queue. Returns false if it is too late, because the issue is landing.
    pub fn withdraw(&mut self, issues: &mut Issues, number: Number) -> bool {
        let is_out = self.queue.withdraw(number);
        if is_out {
            self.dequeue(issues, number);
        }
        is_out
    }

    fn dequeue(&mut self, issues: &mut Issues, number: Number) -> Option<Handle> {
        let Queued { issue, .. } = self.queued.remove(&number)?;
        issues.release(number);
        Some(issue)
    }

    /// The train has landed. Returns its issues, each with its own commit.
    pub fn landed(&mut self) -> Vec<(Handle, Commit)> {
        self.queue.landed();
        self.has_been_green = true;
        self.overtakes = 0;
        let landed = self.landing.drain(..).filter_map(|number| self.queued.remove(&number));
        landed.map(|queued| (queued.issue, queued.commit.unwrap_or(self.queue.tip()))).collect()
    }

    /// The remote refuses the train. Returns the issue that it objects to, once that is known.
    pub fn landing_refused(&mut self, issues: &mut Issues) -> Option<Handle> {
        self.landing.clear();
        let refused = self.queue.landing_refused()?;
        self.dequeue(issues, refused)
    }

    /// Someone else has moved the target to `tip`.
    pub fn target_moved(&mut self, cx: &mut Context, issues: &Issues, tip: Commit, is_rewritten: bool) {
        let (settings, target) = (cx.settings(), &issues.facts().target);
        cx.notice(format!("{target} has moved to {}. Work is merged with that from now on.", tip.short()));
        if settings.mode() == Mode::PullRequest && !is_rewritten {
            return self.queue.follow(tip);
        }
        // The check of the target itself may be what never gets to finish.
        let loses_work = self.queue.has_train() || !self.queued.is_empty() && self.red_target.is_none();
        self.landing.clear();
        self.queue.restart(tip);
        self.overtakes += u32::from(loses_work);
        if !loses_work || self.overtakes != MOST_OVERTAKES || settings.mode() != Mode::Push {
            return;
        }
        let what =
            format!("{target} moves faster than the check: it has moved {MOST_OVERTAKES} times before work could land");
        let hint =
            "set mode = \"pull-request\" under [deliver], make `verify` quicker, or run when the branch is quiet";
        if settings.is_server() {
            cx.emit(None, EventKind::LandingPaused { reason: format!("{what}\nhint: {hint}") });
        } else {
            cx.halt(Halt::Failed(Failure::fatal(format!("{what}\nhint: {hint}"))));
        }
    }
}
