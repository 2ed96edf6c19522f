//! Where things stand, derived from the plan, the records and the target's history.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    commit::Commit,
    config::Prices,
    issue::{Key, Number},
    plan::{Plan, Planned},
    record::{Park, Record, Task},
    references,
    schedule::{Item, Schedule, Stage},
    text,
    usage::Usage,
};

/// The commits that carry Atoll's trailer, by the issue that they landed.
pub type History = HashMap<Key, Landing>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landing {
    pub commit: Commit,
    pub at: Timestamp,
    /// Verified, but waiting on a side branch because the user's edits are in the way.
    pub held: bool,
}

/// All that is known about a backlog.
#[derive(Default)]
pub struct Facts {
    pub target: String,
    pub plan: Plan,
    pub records: HashMap<Key, Record>,
    pub history: History,
}

/// What a person can change while a coordinator runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Controls {
    pub paused: bool,
    pub workers: Option<usize>,
}

/// What only a running coordinator knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Live {
    pub pid: u32,
    pub workers: usize,
    pub paused: bool,
    pub working: Vec<Number>,
    pub checking: Vec<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Working,
    Checking,
    Queued,
    Parked,
    Held,
    Proposed,
    Ready,
    Waiting,
    Landed,
    Skipped,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub target: String,
    pub run: Option<Live>,
    pub counts: BTreeMap<State, usize>,
    pub usage: Usage,
    pub cost: Option<f64>,
    pub issues: Vec<IssueStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IssueStatus {
    pub number: Number,
    pub title: String,
    pub url: Option<String>,
    pub state: State,
    pub reason: Option<String>,
    /// The command that moves it on, where that takes a person.
    pub next: Option<String>,
    pub waits_for: Vec<Number>,
    pub iterations: u32,
    pub commit: Option<Commit>,
    pub usage: Usage,
    pub cost: Option<f64>,
}

/// One issue in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    #[serde(flatten)]
    pub status: IssueStatus,
    pub body: String,
    pub tasks: Vec<Task>,
    pub notes: String,
    pub check_output: Option<String>,
    /// Names the protected change that waits for approval.
    pub fingerprint: Option<String>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub status: Status,
    pub landed: Vec<Number>,
    /// Why it ended early, if it did.
    pub cause: Option<String>,
    pub iterations: u32,
    pub usage: Usage,
    pub cost: Option<f64>,
    /// The last lines of checks that failed and then passed on the same commit.
    pub flaky: Vec<String>,
    pub time: TimeSpent,
}

/// Seconds. All but `total` are summed over the issues or checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSpent {
    pub total: f64,
    /// From a worker taking an issue to its first iteration.
    pub starting: f64,
    pub agents: f64,
    pub checks: f64,
    /// Claimed, and not yet landed or sent back.
    pub queued: f64,
    /// The part of `total` in which an issue was ready and no worker was free.
    pub short_of_workers: f64,
}

/// The branch on which verified work waits while the user's edits block the target.
pub fn holding_branch(target: &str) -> String {
    format!("atoll/ready/{target}")
}

impl Facts {
    pub fn record(&self, number: Number) -> &Record {
        static BLANK: std::sync::LazyLock<Record> = std::sync::LazyLock::new(Record::default);
        self.plan.issues.get(&number).and_then(|planned| self.records.get(&planned.key)).unwrap_or(&BLANK)
    }

    /// The tracker's word that a pull request was merged, or an issue reopened, overrides the trailers.
    pub fn landing(&self, planned: &Planned) -> Option<Landing> {
        let landed = self.record(planned.issue.number).landed.as_ref();
        let merged = landed.filter(|landed| landed.by_pull_request && landed.target == self.target);
        let merged = merged.map(|landed| Landing { commit: landed.commit, at: landed.at, held: false });
        let landing = merged.or(self.history.get(&planned.key).copied());
        // Both times are in whole seconds. Work takes longer than one, so on a tie the reopening came second.
        landing.filter(|landing| planned.issue.reopened_at.is_none_or(|at| at.as_second() < landing.at.as_second()))
    }

    pub fn park(&self, planned: &Planned) -> Option<&Park> {
        let record = self.record(planned.issue.number);
        let landed_here =
            record.landed.as_ref().is_some_and(|landed| landed.target == self.target && !landed.by_pull_request);
        let removed = landed_here && !self.history.contains_key(&planned.key);
        record.parked.as_ref().or(removed.then_some(&Park::Removed))
    }

    /// Where an issue stands when neither a worker nor the queue has it.
    pub fn stage(&self, planned: &Planned) -> Stage {
        let record = self.record(planned.issue.number);
        let proposed = record.proposal.as_ref().is_some_and(|proposal| proposal.current);
        match () {
            () if self.landing(planned).is_some() => Stage::Landed,
            () if planned.skip.is_some() || self.park(planned).is_some() || proposed => Stage::Aside,
            () if record.claimed => Stage::Claimed,
            () if record.rework.is_some() => Stage::Repair,
            () if record.work.is_some() => Stage::Begun,
            () => Stage::Fresh,
        }
    }

    fn needs<'a>(&'a self, planned: &'a Planned) -> impl Iterator<Item = Number> + 'a {
        planned.needs.iter().chain(&self.record(planned.issue.number).waits_for).copied()
    }

    /// `in_flight` gives the stage of an issue that a worker or the queue has.
    pub fn schedule(&self, in_flight: impl Fn(Number) -> Option<Stage>) -> Schedule {
        let item = |(&number, planned): (&Number, &Planned)| Item {
            number,
            stage: in_flight(number).unwrap_or_else(|| self.stage(planned)),
            needs: self.needs(planned).collect(),
            priority: planned.priority,
            files: planned.files.clone(),
        };
        Schedule::new(self.plan.issues.iter().map(item).collect())
    }

    /// The agent's list, or else the issue's own checklist.
    pub fn tasks(&self, planned: &Planned) -> Vec<Task> {
        let seeded = || references::checklist(&planned.issue).into_iter().map(|(title, done)| Task { title, done });
        self.record(planned.issue.number).tasks.clone().unwrap_or_else(|| seeded().collect())
    }

    pub fn status(&self, run: Option<Live>, prices: Option<&Prices>) -> Status {
        let schedule = self.schedule(|_| None);
        let cycles = schedule.cycles().iter().flat_map(|cycle| cycle.iter().map(move |&number| (number, &cycle[..])));
        let cycles: HashMap<_, _> = cycles.collect();
        let of = |planned: &Planned| self.of(planned, cycles.get(&planned.issue.number).copied(), run.as_ref(), prices);
        let mut issues: Vec<_> = self.plan.issues.values().map(of).chain(self.closed_since(prices)).collect();
        issues.sort_by_key(|issue| issue.number);
        let mut counts = BTreeMap::new();
        issues.iter().for_each(|issue| *counts.entry(issue.state).or_default() += 1);
        let usage: Usage = self.records.values().map(|record| record.usage).sum();
        Status {
            target: self.target.clone(),
            run,
            counts,
            usage,
            cost: prices.map(|prices| usage.cost(prices)),
            issues,
        }
    }

    pub fn detail(&self, number: Number, run: Option<Live>, prices: Option<&Prices>) -> Option<Detail> {
        let (planned, record) = (self.plan.issues.get(&number)?, self.record(number));
        let schedule = self.schedule(|_| None);
        let cycle = schedule.cycles().iter().find(|cycle| cycle.contains(&number));
        Some(Detail {
            status: self.of(planned, cycle.map(Vec::as_slice), run.as_ref(), prices),
            body: planned.issue.body.clone(),
            tasks: self.tasks(planned),
            notes: record.notes.clone(),
            check_output: match &record.rework {
                Some(super::record::ReworkReason::Red { output, .. }) => Some(output.clone()),
                _ => None,
            },
            fingerprint: match &record.parked {
                Some(Park::Protected { fingerprint, .. }) => Some(fingerprint.clone()),
                _ => None,
            },
        })
    }

    fn of(
        &self,
        planned: &Planned,
        cycle: Option<&[Number]>,
        run: Option<&Live>,
        prices: Option<&Prices>,
    ) -> IssueStatus {
        let number = planned.issue.number;
        let record = self.record(number);
        let is_open = |need: &Number| self.plan.issues.get(need).is_some_and(|need| self.landing(need).is_none());
        let waits_for: Vec<_> = self.needs(planned).filter(is_open).collect();
        let (state, reason, next) = if let Some(landing) = self.landing(planned) {
            let why = "it is verified, but your uncommitted edits are in its way";
            let how = || format!("git merge --ff-only --autostash {}", holding_branch(&self.target));
            if landing.held { (State::Held, Some(why.into()), Some(how())) } else { (State::Landed, None, None) }
        } else if let Some(skip) = &planned.skip {
            (State::Skipped, Some(skip.to_string()), None)
        } else if let Some(park) = self.park(planned) {
            (State::Parked, Some(record.explain(park)), Some(way_on(park, number)))
        } else if let Some(proposal) = record.proposal.as_ref().filter(|proposal| proposal.current) {
            (State::Proposed, proposal.pull.as_ref().map(|pull| pull.url.clone()), None)
        } else if !waits_for.is_empty() {
            (State::Waiting, Some(self.explain_wait(&waits_for, cycle)), None)
        } else if run.is_some_and(|run| run.working.contains(&number)) {
            (State::Working, record.rework.as_ref().map(ToString::to_string), None)
        } else if run.is_some_and(|run| run.checking.contains(&number)) {
            (State::Checking, None, None)
        } else if record.claimed {
            (State::Queued, None, None)
        } else {
            (State::Ready, record.rework.as_ref().map(ToString::to_string), None)
        };
        IssueStatus {
            number,
            title: planned.issue.title.clone(),
            url: planned.issue.url.clone(),
            state,
            reason,
            next,
            waits_for,
            iterations: record.iterations,
            commit: self.landing(planned).map(|landing| landing.commit).or(record.work.as_ref().map(|work| work.head)),
            usage: record.usage,
            cost: prices.map(|prices| record.usage.cost(prices)),
        }
    }

    /// Issues that landed, and that have left the backlog since.
    fn closed_since(&self, prices: Option<&Prices>) -> impl Iterator<Item = IssueStatus> {
        let gone = self.records.values().filter(|record| !self.plan.issues.contains_key(&record.number));
        gone.filter_map(move |record| {
            Some(IssueStatus {
                commit: Some(record.landed.as_ref().filter(|landed| landed.target == self.target)?.commit),
                number: record.number,
                title: record.title.clone(),
                url: None,
                state: State::Landed,
                reason: None,
                next: None,
                waits_for: Vec::new(),
                iterations: record.iterations,
                usage: record.usage,
                cost: prices.map(|prices| record.usage.cost(prices)),
            })
        })
    }

    fn explain_wait(&self, needs: &[Number], cycle: Option<&[Number]>) -> String {
        let describe = |need: &Number| match &self.plan.issues[need] {
            Planned { skip: Some(skip), .. } => format!("{need} ({skip})"),
            planned if self.park(planned).is_some() => format!("{need} (parked)"),
            _ => need.to_string(),
        };
        match cycle {
            Some(cycle) => format!("it is in a dependency cycle: {}", text::list(cycle)),
            None => format!("it waits for {}", text::list(needs.iter().map(describe))),
        }
    }
}

/// The command that moves a parked issue on.
pub fn way_on(park: &Park, Number(number): Number) -> String {
    match park {
        Park::Protected { .. } => format!("atoll approve {number}"),
        Park::Question { .. } => format!("atoll retry {number} --note \"your answer\""),
        _ => format!("atoll retry {number}"),
    }
}

impl Status {
    /// Issues that were chosen and that are neither on the target nor with its maintainers.
    pub fn left(&self) -> impl Iterator<Item = &IssueStatus> {
        self.issues.iter().filter(|issue| !matches!(issue.state, State::Landed | State::Skipped | State::Proposed))
    }
}
