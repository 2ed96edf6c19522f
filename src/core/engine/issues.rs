//! The issues of a run. Only this part writes a record or changes an issue's phase, and it keeps the schedule in step.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;

use super::{Effect, Job, JobId, TargetState, context::Context};
use crate::core::{
    candidate::Squash,
    commit::Commit,
    config::Mode,
    event::EventKind,
    facts::{Activity, Facts, Landing, Phase},
    failure::{Decision, Failure, FailureKind, Retries},
    issue::{Key, Number},
    plan::{Plan, Planned},
    progress,
    record::{Landed, Park, Record, ReworkReason, Work},
    schedule::Schedule,
    text,
};

/// An issue that a part of the engine is dealing with. The key stays the same even if the backlog changes under it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub number: Number,
    pub key: Key,
}

/// How an issue's work reached the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// The target has a commit with its trailer.
    Trailer,
    /// The tracker says that its pull request was merged.
    PullRequest,
}

pub struct Issues {
    facts: Facts,
    schedule: Schedule,
    activities: BTreeMap<Number, Activity>,
    /// When each issue that is queued or being proposed joined the queue.
    queued_at: HashMap<Number, Timestamp>,
    retries: HashMap<Number, Retries>,
    /// The shared log, as far as it has landed, and the length of its file where git does not track it.
    log: String,
    log_length: u64,
    /// The records that have been written since [`Self::take_changed`] was last called.
    changed: BTreeSet<Key>,
    offers: HashMap<JobId, Number>,
}

impl Issues {
    pub fn new(facts: Facts, log_length: u64) -> Self {
        Self {
            changed: facts.records.keys().cloned().collect(),
            schedule: facts.schedule(|_| None),
            facts,
            activities: BTreeMap::new(),
            queued_at: HashMap::new(),
            retries: HashMap::new(),
            log: String::new(),
            log_length,
            offers: HashMap::new(),
        }
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub fn log(&self) -> &str {
        &self.log
    }

    pub fn record(&self, key: &Key) -> &Record {
        self.facts.record_of(key)
    }

    pub fn activity(&self, number: Number) -> Option<Activity> {
        self.activities.get(&number).copied()
    }

    pub fn active(&self) -> impl Iterator<Item = (Number, Activity)> {
        self.activities.iter().map(|(&number, &activity)| (number, activity))
    }

    /// None if the issue has left the backlog.
    pub fn phase(&self, number: Number) -> Option<Phase<'_>> {
        Some(self.facts.phase(self.facts.plan.issues.get(&number)?, self.activity(number)))
    }

    pub fn handle(&self, number: Number) -> Option<Handle> {
        Some(Handle { number, key: self.facts.plan.issues.get(&number)?.key.clone() })
    }

    /// None if the issue has left the backlog, or another one has taken its number.
    pub fn planned(&self, issue: &Handle) -> Option<&Planned> {
        self.facts.plan.issues.get(&issue.number).filter(|planned| planned.key == issue.key)
    }

    pub fn is_chosen(&self, issue: &Handle) -> bool {
        self.planned(issue).is_some_and(|planned| planned.skip.is_none())
    }

    /// The handle of an issue that has a record.
    pub fn handle_of(&self, key: &Key) -> Handle {
        Handle { number: self.record(key).number, key: key.clone() }
    }

    pub fn squash(&self, cx: &Context, issue: &Handle, tip: Commit) -> Squash {
        let (settings, record) = (cx.settings(), self.record(&issue.key));
        // Pull requests would all conflict over the log.
        let carries_notes = settings.is_log_tracked && settings.mode() != Mode::PullRequest;
        Squash {
            work: record.work.clone().unwrap_or(Work::at(tip)),
            log_path: settings.progress_file.clone(),
            entry: carries_notes.then(|| progress::entry(&record.notes, issue.number, cx.today())),
        }
    }

    /// Changes a record. It is saved before any effect that is asked for afterwards.
    pub fn update(&mut self, cx: &mut Context, issue: &Handle, change: impl FnOnce(&mut Record)) {
        let record = self.facts.records.entry(issue.key.clone()).or_default();
        record.number = issue.number;
        change(record);
        cx.push(Effect::Save(issue.key.clone(), Box::new(record.clone())));
        self.changed.insert(issue.key.clone());
        self.update_schedule(issue.number);
    }

    pub fn take_changed(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.changed)
    }

    fn update_schedule(&mut self, number: Number) {
        if let Some(phase) = self.phase(number) {
            self.schedule.set(number, phase.stage());
        }
    }

    /// For a change that the schedule cannot follow one issue at a time, such as one to dependencies.
    pub fn rebuild_schedule(&mut self, cx: &mut Context) {
        self.schedule = self.facts.schedule(|number| self.activity(number));
        for cycle in self.schedule.cycles() {
            cx.warn_once(format!(
                "These issues depend on each other in a cycle, so none can start: {}.",
                text::list(cycle)
            ));
        }
    }

    /// The issue that matters most among those that a worker could take.
    pub fn take_for_worker(&mut self, may_begin_fresh: bool) -> Option<Handle> {
        let number = self.schedule.next_to_work(may_begin_fresh)?;
        self.set_activity(number, Activity::Working);
        self.handle(number)
    }

    pub fn take_for_queue(&mut self, now: Timestamp) -> Option<Handle> {
        let number = self.schedule.next_to_queue()?;
        self.queued_at.insert(number, now);
        self.set_activity(number, Activity::Queued);
        self.handle(number)
    }

    pub fn oldest_in_queue(&self) -> Option<Timestamp> {
        self.queued_at.values().min().copied()
    }

    pub fn set_activity(&mut self, number: Number, activity: Activity) {
        self.activities.insert(number, activity);
        self.update_schedule(number);
    }

    /// Ends the issue's activity, so that its record alone decides its phase.
    pub fn release(&mut self, number: Number) {
        self.activities.remove(&number);
        self.queued_at.remove(&number);
        self.update_schedule(number);
    }

    /// Has the schedule keep other issues apart from the files that this one turns out to touch.
    pub fn note_touched(&mut self, number: Number, files: &[String]) {
        const MOST: usize = 100;
        self.schedule.touches(number, &files[..files.len().min(MOST)]);
    }

    pub fn send_back(&mut self, cx: &mut Context, issue: &Handle, reason: ReworkReason) {
        cx.emit(issue.number, EventKind::Returned { reason: reason.to_string() });
        self.update(cx, issue, |record| record.send_back(reason));
    }

    /// A server has refused the issue's work, in these words. Its agent gets one chance to do something about that.
    pub fn refused(&mut self, cx: &mut Context, issue: &Handle, words: String) {
        let words = text::tail(words.trim(), 3000).into_owned();
        if self.record(&issue.key).was_refused {
            self.park(cx, issue, Park::Broken { cause: format!("the server refuses it: {words}") });
        } else {
            self.send_back(cx, issue, ReworkReason::Refused { words });
        }
    }

    /// An issue that a worker still has is announced as parked once the worker has let go.
    pub fn park(&mut self, cx: &mut Context, issue: &Handle, park: Park) {
        self.update(cx, issue, |record| record.park(park));
        if self.activity(issue.number) != Some(Activity::Working) {
            self.announce_park(cx, issue);
        }
    }

    pub fn announce_park(&mut self, cx: &mut Context, issue: &Handle) {
        if let Some(park) = self.facts.park(&issue.key) {
            cx.emit(issue.number, EventKind::Parked { reason: self.record(&issue.key).explain(park) });
            self.changed.insert(issue.key.clone());
            self.offer_branch(cx, issue);
        }
    }

    /// A job for this issue has failed, and no part has the issue now. It rests before another try, or is parked.
    pub fn fail(&mut self, cx: &mut Context, issue: &Handle, failure: &Failure, answered_at: Option<Timestamp>) {
        match cx.decide(failure, self.retries.entry(issue.number).or_default(), answered_at) {
            Decision::RetryAt(at) => {
                if failure.kind == FailureKind::Issue {
                    cx.warn(issue.number, format!("{failure}; going on from the last checkpoint"));
                }
                self.set_activity(issue.number, Activity::Resting(at));
            }
            Decision::GiveUp => {
                self.forget_failures(issue.number);
                self.park(cx, issue, Park::Broken { cause: format!("it failed again and again: {failure}") });
            }
            Decision::Halt => {}
        }
    }

    pub fn forget_failures(&mut self, number: Number) {
        self.retries.remove(&number);
    }

    pub fn wake_rested(&mut self, now: Timestamp) {
        let is_due = |(_, activity): &(Number, Activity)| matches!(activity, Activity::Resting(at) if *at <= now);
        for (number, _) in self.active().filter(is_due).collect::<Vec<_>>() {
            self.release(number);
        }
    }

    /// The one place where an issue becomes landed, whichever way its work got there. It happens once.
    pub fn mark_landed(&mut self, cx: &mut Context, issue: &Handle, commit: Commit, arrival: Arrival) {
        if self.record(&issue.key).landed.is_some() {
            return;
        }
        let settings = cx.settings();
        let landed = Landed {
            target: self.facts.target.clone(),
            commit,
            at: cx.now(),
            log_length: (!settings.is_log_tracked).then_some(self.log_length),
            unlogged: settings.is_log_tracked && settings.mode() == Mode::PullRequest,
            loose_ends: true,
            by_pull_request: arrival == Arrival::PullRequest,
        };
        self.update(cx, issue, |record| record.land(landed));
        self.forget_failures(issue.number);
        cx.emit(issue.number, EventKind::Landed { commit });
    }

    /// The issue's work was on the target as `commit`, and someone has taken it off again. That parks it.
    pub fn mark_removed(&mut self, cx: &mut Context, issue: &Handle, commit: Commit) {
        let landed = Landed {
            target: self.facts.target.clone(),
            commit,
            at: cx.now(),
            log_length: None,
            unlogged: false,
            loose_ends: true,
            by_pull_request: false,
        };
        self.update(cx, issue, |record| record.land(landed));
        self.rebuild_schedule(cx);
        self.announce_park(cx, issue);
    }

    /// The target no longer has these commits, by which pull requests were merged into it.
    pub fn remove_merges(&mut self, cx: &mut Context, missing: &[Commit]) {
        let mut removed = Vec::new();
        for (key, record) in &self.facts.records {
            if let Some(landed) = record.landed.as_ref().filter(|landed| landed.by_pull_request)
                && missing.contains(&landed.commit)
            {
                removed.push((self.handle_of(key), landed.commit));
            }
        }
        removed.sort_by_key(|(issue, _)| issue.number);
        for (issue, commit) in removed {
            self.mark_removed(cx, &issue, commit);
        }
    }

    /// Atoll itself has put these commits on the target, or on the holding branch if they are `held`.
    pub fn add_landings(&mut self, cx: &mut Context, commits: &[(Handle, Commit)], held: bool) {
        if !held && self.facts.history.values().any(|landing| landing.held) {
            // Moving the branch has taken all that was held along.
            for landing in self.facts.history.values_mut() {
                landing.held = false;
            }
            self.record_landings(cx);
        }
        for (issue, commit) in commits {
            self.facts.history.insert(issue.key.clone(), Landing { commit: *commit, at: cx.now(), held });
            self.log += &format!("\n{}", progress::entry(&self.record(&issue.key).notes, issue.number, cx.today()));
            self.release(issue.number);
            if held {
                cx.emit(issue.number, EventKind::Held { commit: *commit });
            } else {
                self.mark_landed(cx, issue, *commit, Arrival::Trailer);
            }
        }
    }

    /// Takes up what git says about the target. Git is the truth, so this also finishes what a crash cut off.
    pub fn set_target(&mut self, cx: &mut Context, target: TargetState) {
        let earlier = std::mem::replace(&mut self.facts.history, target.history);
        self.log = target.log;
        self.rebuild_schedule(cx);
        let mut removed: Vec<_> = earlier.into_keys().filter(|key| self.facts.is_removed(key)).collect();
        removed.sort();
        for key in removed {
            self.announce_park(cx, &self.handle_of(&key));
        }
        for (key, commit) in target.taken_back {
            if self.record(&key).claimed {
                self.mark_removed(cx, &self.handle_of(&key), commit);
            }
        }
        self.record_landings(cx);
    }

    /// Marks each issue as landed that Atoll has delivered and whose trailer is on the target.
    fn record_landings(&mut self, cx: &mut Context) {
        let mut arrived = Vec::new();
        for (key, _) in self.facts.records.iter().filter(|(_, record)| record.claimed || record.proposal.is_some()) {
            let issue = self.handle_of(key);
            let landing = match self.planned(&issue) {
                Some(planned) => self.facts.landing(planned),
                None => self.facts.history.get(key).copied(),
            };
            if let Some(landing) = landing.filter(|landing| !landing.held) {
                arrived.push((landing, issue));
            }
        }
        arrived.sort_by_key(|(landing, issue)| (landing.at, issue.number));
        for (landing, issue) in arrived {
            self.mark_landed(cx, &issue, landing.commit, Arrival::Trailer);
        }
    }

    pub fn set_log_length(&mut self, length: u64) {
        self.log_length = length;
    }

    pub fn set_plan(&mut self, cx: &mut Context, plan: Plan) {
        self.facts.plan = plan;
        self.rebuild_schedule(cx);
    }

    /// Puts an issue's unlanded work on its branch in the user's repository.
    pub fn offer_branch(&mut self, cx: &mut Context, issue: &Handle) {
        if let Some(work) = self.record(&issue.key).work.clone().filter(|work| work.head != work.base) {
            let job = cx.start(Job::OfferBranch { number: issue.number, key: issue.key.clone(), work });
            self.offers.insert(job, issue.number);
        }
    }

    pub fn offer_all_branches(&mut self, cx: &mut Context) {
        let has_work =
            |planned: &&Planned| self.record(&planned.key).work.is_some() && self.facts.landing(planned).is_none();
        let unlanded = self.facts.plan.issues.values().filter(has_work);
        for issue in unlanded.filter_map(|planned| self.handle(planned.issue.number)).collect::<Vec<_>>() {
            self.offer_branch(cx, &issue);
        }
    }

    pub fn branch_offered(&mut self, cx: &mut Context, job: JobId, result: Result<(), Failure>) {
        if let (Some(number), Err(failure)) = (self.offers.remove(&job), result) {
            cx.warn(number, format!("its latest work is kept, but is not on {}: {failure}", number.branch()));
        }
    }
}
