//! The open issues as last read, so that a poll asks only for what changed.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};

use crate::core::issue::{Issue, IssueState, Number};

/// All issues are read again this often, because some changes leave an issue's time stamp alone: its deletion, or its
/// author's loss of access.
const READ_ALL_EVERY: Duration = Duration::from_mins(15);
/// Polls overlap by this much, because a change is stamped a moment before the API shows it.
const OVERLAP: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Mirror {
    read_all: Option<Instant>,
    since: Option<Timestamp>,
    open: BTreeMap<Number, Issue>,
    /// The issues that someone's open pull request would close.
    pub claimed: HashSet<Number>,
}

impl Mirror {
    /// The next poll should ask for the issues, open or closed, that changed after this time. If it is None, the poll
    /// should ask for all open issues.
    pub fn since(&self) -> Option<Timestamp> {
        self.since.filter(|_| self.read_all.is_some_and(|at| at.elapsed() < READ_ALL_EVERY))
    }

    /// Applies the result of a poll that asked with `since`, and that began at `began` on the server's clock.
    pub fn update(&mut self, since: Option<Timestamp>, began: Timestamp, changed: Vec<Issue>) {
        if since.is_none() {
            self.open.clear();
            self.read_all = Some(Instant::now());
        }
        self.open.extend(changed.into_iter().map(|issue| (issue.number, issue)));
        self.open.retain(|_, issue| issue.state == IssueState::Open);
        self.since = began.checked_sub(OVERLAP).ok();
    }

    pub fn issues(&self) -> Vec<Issue> {
        let open = |numbers: &[Number]| numbers.iter().copied().filter(|n| self.open.contains_key(n)).collect();
        let current = |issue: &Issue| Issue {
            blocked_by: open(&issue.blocked_by),
            sub_issues: open(&issue.sub_issues),
            has_pull_request: self.claimed.contains(&issue.number),
            ..issue.clone()
        };
        self.open.values().map(current).collect()
    }
}

/// All that the mirror needs to know of an issue that is no longer open.
pub fn closed(number: Number) -> Issue {
    Issue { number, state: IssueState::Closed, ..Issue::default() }
}
