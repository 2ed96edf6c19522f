//! All that is known about a backlog, and the one phase that each issue is in because of it.

use std::{collections::HashMap, sync::LazyLock};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    commit::Commit,
    issue::{Issue, Key, Number},
    plan::{Plan, Planned, Skip},
    record::{Park, Proposal, Record, Task},
    references,
    schedule::{Item, Schedule, Stage},
};

/// The commits that carry Atoll's trailer, by the issue that they landed.
pub type History = HashMap<Key, Landing>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landing {
    pub commit: Commit,
    pub at: Timestamp,
    /// It is verified, but waits on a side branch because the user's edits are in the way.
    pub held: bool,
}

#[derive(Default)]
pub struct Facts {
    /// The target's full name: `main`, or `origin/main` where work is delivered.
    pub target: String,
    pub plan: Plan,
    pub records: HashMap<Key, Record>,
    pub history: History,
}

/// What a running coordinator is doing with an issue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Working,
    Queued,
    /// Its pull request is being opened.
    Proposing,
    /// Something failed, and will be tried again at this time.
    AwaitingRetry(Timestamp),
}

/// Where an issue stands. The schedule and every status are derived from this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase<'a> {
    Active(Activity),
    Landed(Landing),
    Skipped(&'a Skip),
    Parked(&'a Park),
    /// Its pull request waits for people.
    Proposed(&'a Proposal),
    /// Its agent says that it is done, and it has yet to join the merge queue.
    Claimed,
    /// It was sent back to its agent.
    Repair,
    Begun,
    Fresh,
}

impl Phase<'_> {
    pub fn stage(self) -> Stage {
        match self {
            Self::Active(Activity::Working) => Stage::Working,
            Self::Active(Activity::Queued | Activity::Proposing) => Stage::Queued,
            Self::Active(Activity::AwaitingRetry(_)) | Self::Skipped(_) | Self::Parked(_) | Self::Proposed(_) => {
                Stage::Aside
            }
            Self::Landed(_) => Stage::Landed,
            Self::Claimed => Stage::Claimed,
            Self::Repair => Stage::Repair,
            Self::Begun => Stage::Begun,
            Self::Fresh => Stage::Fresh,
        }
    }
}

impl Facts {
    pub fn phase<'a>(&'a self, planned: &'a Planned, activity: Option<Activity>) -> Phase<'a> {
        let record = self.record_of(&planned.key);
        if let Some(activity) = activity {
            Phase::Active(activity)
        } else if let Some(landing) = self.landing(planned) {
            Phase::Landed(landing)
        } else if let Some(skip) = &planned.skip {
            Phase::Skipped(skip)
        } else if let Some(park) = self.park(&planned.key) {
            Phase::Parked(park)
        } else if let Some(proposal) = record.proposal.as_ref().filter(|proposal| proposal.current) {
            Phase::Proposed(proposal)
        } else if record.claimed {
            Phase::Claimed
        } else if record.rework.is_some() {
            Phase::Repair
        } else if record.work.is_some() {
            Phase::Begun
        } else {
            Phase::Fresh
        }
    }

    /// A blank record for an issue that has none.
    pub fn record_of(&self, key: &Key) -> &Record {
        self.records.get(key).unwrap_or(&BLANK)
    }

    pub fn record(&self, number: Number) -> &Record {
        self.plan.issues.get(&number).map_or(&BLANK, |planned| self.record_of(&planned.key))
    }

    /// The tracker's word that a pull request was merged, or an issue reopened, overrides the trailers.
    pub fn landing(&self, planned: &Planned) -> Option<Landing> {
        let landed = self.record_of(&planned.key).landed.as_ref();
        let merged = landed.filter(|landed| landed.by_pull_request && landed.target == self.target);
        let merged = merged.map(|landed| Landing { commit: landed.commit, at: landed.at, held: false });
        let landing = merged.or(self.history.get(&planned.key).copied());
        // Both times are in whole seconds. Work takes longer than one, so on a tie the reopening came second.
        landing.filter(|landing| planned.issue.reopened_at.is_none_or(|at| at.as_second() < landing.at.as_second()))
    }

    pub fn park(&self, key: &Key) -> Option<&Park> {
        match &self.record_of(key).parked {
            None if self.is_removed(key) => Some(&Park::Removed),
            parked => parked.as_ref(),
        }
    }

    /// Whether the issue landed, and someone has since taken its commit off the target.
    pub fn is_removed(&self, key: &Key) -> bool {
        let landed = self.record_of(key).landed.as_ref();
        landed.is_some_and(|landed| landed.target == self.target && !landed.by_pull_request)
            && !self.history.contains_key(key)
    }

    /// Issues that a tracker may have closed although the target lacks their work. As far as they are known.
    pub fn undelivered(&self) -> Vec<Issue> {
        let is_undelivered = |key: &Key| {
            !self.history.contains_key(key)
                && matches!(self.park(key), Some(Park::Removed | Park::MergedElsewhere { .. }))
        };
        let tracked = self.records.iter().filter(|(key, record)| record.tracker_state.is_some() && is_undelivered(key));
        let issue = |(key, record): (&Key, &Record)| Issue {
            number: record.number,
            title: record.title.clone(),
            url: Some(key.0.clone()),
            ..Issue::default()
        };
        tracked.map(issue).collect()
    }

    /// The issues that must land first, by the backlog's word or by the agent's.
    pub fn needs<'a>(&'a self, planned: &'a Planned) -> impl Iterator<Item = Number> + 'a {
        planned.needs.iter().chain(&self.record_of(&planned.key).waits_for).copied()
    }

    pub fn schedule(&self, activity: impl Fn(Number) -> Option<Activity>) -> Schedule {
        let item = |(&number, planned): (&Number, &Planned)| Item {
            number,
            stage: self.phase(planned, activity(number)).stage(),
            needs: self.needs(planned).collect(),
            priority: planned.priority,
            files: planned.files.clone(),
        };
        Schedule::new(self.plan.issues.iter().map(item).collect())
    }

    /// The agent's list, or else the issue's own checklist.
    pub fn tasks(&self, planned: &Planned) -> Vec<Task> {
        let seeded = || references::checklist(&planned.issue).into_iter().map(|(title, done)| Task { title, done });
        self.record_of(&planned.key).tasks.clone().unwrap_or_else(|| seeded().collect())
    }
}

static BLANK: LazyLock<Record> = LazyLock::new(Record::default);
