//! The facts that are kept about one issue, and how an iteration or a person changes them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    checkpoint::Saved,
    commit::Commit,
    config::Limits,
    issue::Number,
    objection::{self, Objection},
    progress::Notes,
    signal::{self, Signal},
    text,
    usage::Usage,
};

/// Iterations in a row that may change nothing before the issue is parked.
const STALL: u32 = 3;
/// The most that an issue may add to the log.
pub const NOTES_LIMIT: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// These outlast the issue's place in the backlog.
    pub number: Number,
    pub title: String,
    pub work: Option<Work>,
    /// The stashes and side branches that the agent left.
    pub saved: Vec<Saved>,
    /// What the last checkpoint moved or could not keep, for the next iteration to know.
    pub remarks: Vec<String>,
    /// A claim was turned down once because work lay outside the branch. That is not done twice.
    pub reminded: bool,
    /// The commits of the target that the work stood on before the target was merged in again.
    pub earlier_bases: Vec<Commit>,
    pub iterations: u32,
    /// What was spent before the last retry, which the limits no longer count.
    pub forgiven: Spent,
    pub idle: u32,
    pub notes: String,
    /// None until the agent first writes its list.
    pub tasks: Option<Vec<Task>>,
    /// The agent says that the work is done.
    pub claimed: bool,
    /// The end of the agent's last text.
    pub last_word: String,
    #[serde(rename = "setback")]
    pub rework: Option<ReworkReason>,
    /// The target must be merged in before the next iteration.
    pub behind: bool,
    /// What went wrong with the last iteration, for the next one to know.
    #[serde(rename = "mishap")]
    pub last_error: Option<String>,
    pub parked: Option<Park>,
    pub waits_for: Vec<Number>,
    /// What people said when they retried it.
    pub guidance: Vec<String>,
    /// The fingerprint of the protected change that a person let through.
    pub approved: Option<String>,
    pub usage: Usage,
    pub proposal: Option<Proposal>,
    /// None if the tracker is not to hear of it.
    #[serde(rename = "told")]
    pub tracker_state: Option<TrackerState>,
    pub landed: Option<Landed>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    pub iterations: u32,
    pub tokens: u64,
}

/// An issue's change is the difference from `base` to `head`, whatever the agent did to the history between.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub head: Commit,
    /// The last commit of the target that `head` holds.
    pub base: Commit,
    /// What `base` was before the target was last merged in.
    pub earlier_base: Option<Commit>,
    /// If there are any, `head` is a merge in progress, with conflict markers in its files.
    pub unmerged: Vec<Unmerged>,
}

impl Work {
    pub fn at(commit: Commit) -> Self {
        Self { head: commit, base: commit, earlier_base: None, unmerged: Vec::new() }
    }

    pub fn unmerged_paths(&self) -> Vec<String> {
        let mut paths: Vec<_> = self.unmerged.iter().map(|entry| entry.path.clone()).collect();
        paths.dedup();
        paths
    }
}

/// One side of a conflict, as git's index holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unmerged {
    pub path: String,
    pub stage: u8,
    pub mode: u32,
    pub blob: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub title: String,
    pub done: bool,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "- [{}] {}", if self.done { 'x' } else { ' ' }, self.title)
    }
}

/// Why work that was claimed as done came back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ReworkReason {
    Conflict {
        paths: Vec<String>,
    },
    /// The fingerprint is that of the files which were objected to.
    Objections {
        objections: Vec<Objection>,
        fingerprint: String,
    },
    Red {
        ending: String,
        output: String,
    },
    Review {
        text: String,
    },
}

impl fmt::Display for ReworkReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conflict { paths } => write!(f, "it conflicts with the target in {}", text::list(paths)),
            Self::Objections { objections, .. } => f.write_str(&objection::describe(objections)),
            Self::Red { ending, output } => write!(f, "the check {ending}: {}", text::evidence(output)),
            Self::Review { .. } => f.write_str("its pull request has feedback"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Park {
    Iterations {
        limit: u32,
    },
    Tokens {
        limit: u64,
    },
    Stalled,
    NoChange,
    Question {
        text: String,
    },
    /// It waits for `atoll approve`, for protected paths or for objections that its agent stands by.
    Protected {
        paths: Vec<String>,
        #[serde(default)]
        objections: Vec<Objection>,
        fingerprint: String,
    },
    /// Its agent stands by plain text at paths that a git filter would have rewritten.
    Unfiltered {
        objection: Objection,
    },
    /// It landed, and then someone took its commit off the branch.
    Removed,
    Declined {
        url: String,
    },
    Stopped,
    /// Its sandbox failed again and again, or its work cannot be used.
    Broken {
        cause: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landed {
    pub target: String,
    pub commit: Commit,
    pub at: jiff::Timestamp,
    /// The notes have yet to join a log that git does not track, which was this long before them.
    pub log_length: Option<u64>,
    /// The notes have yet to join the log through a pull request of their own.
    pub unlogged: bool,
    /// Its branches have yet to be removed.
    pub loose_ends: bool,
    /// It came in through a pull request, so its commit may have no trailer.
    pub by_pull_request: bool,
}

/// The last thing that the tracker has heard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrackerState {
    Nothing,
    Taken,
    Comment(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullRequest {
    pub number: u64,
    pub url: String,
}

/// Work that is delivered for review.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// The head of its branch on the remote.
    pub commit: Commit,
    /// None until it is opened, and after it is declined.
    pub pull: Option<PullRequest>,
    /// It holds the issue's latest work, and waits for people.
    pub current: bool,
    /// The feedback that has been passed to the agent.
    pub heard: Vec<String>,
}

/// How one iteration ended.
#[derive(Clone, Debug)]
pub struct IterationResult {
    pub work: Work,
    /// Something besides the notes is different.
    pub changed: bool,
    pub saved: Vec<Saved>,
    pub remarks: Vec<String>,
    /// The agent left new work that is not on its branch, and may believe that it is.
    pub has_loose_work: bool,
    pub notes: Notes,
    pub end: End,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Said(String),
    Failed(String),
    /// Atoll cut it short for a reason that is not the issue's fault. It does not count.
    Interrupted,
}

/// What a person can ask for, through the command line or the dashboard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Request {
    Retry { note: Option<String> },
    Approve { fingerprint: String },
    Stop,
}

impl Record {
    pub fn absorb(&mut self, result: IterationResult) {
        // Notes that went into a stash or onto a side branch come back when that is applied.
        let may_repeat_notes = !self.saved.is_empty();
        self.work = Some(result.work);
        self.saved = result.saved;
        self.remarks = result.remarks;
        self.last_error = None;
        match result.notes {
            Notes::Added(more) if may_repeat_notes && self.notes.contains(more.trim()) => {}
            Notes::Added(more) if self.notes.len() + more.len() <= NOTES_LIMIT => self.notes += &more,
            Notes::Reworded(all) if all.len() <= NOTES_LIMIT => self.notes = all,
            _ => self.last_error = Some("Its notes were over 1 MiB and were not kept. Write short ones.".into()),
        }
        if result.changed {
            self.idle = 0;
        }
        if result.end != End::Interrupted {
            self.iterations += 1;
            self.idle += u32::from(!result.changed);
        }
        match result.end {
            End::Interrupted => {}
            End::Failed(cause) => self.last_error = Some(format!("The agent {cause}.")),
            End::Said(said) => self.hear(&said, result.has_loose_work),
        }
    }

    fn hear(&mut self, said: &str, has_loose_work: bool) {
        let words = said.lines().filter(|line| signal::read(line).is_none()).collect::<Vec<_>>().join("\n");
        self.last_word = text::tail(words.trim(), 1500).into_owned();
        match signal::read(said) {
            Some(Signal::Complete) if self.work.as_ref().is_some_and(|work| !work.unmerged.is_empty()) => {
                self.last_error = Some("It claimed to be done, but the merge was still unresolved.".into());
            }
            Some(Signal::Complete) if has_loose_work && !self.reminded => {
                self.reminded = true;
                self.last_error = Some("It claimed to be done, but some of its work was not on its branch.".into());
            }
            Some(Signal::Complete) => self.claimed = self.parked.is_none(),
            Some(Signal::Split) => self.last_error = Some("Its task was too large. Split it before you go on.".into()),
            None => {}
        }
    }

    /// Takes up work that has had the target merged in.
    pub fn rebase(&mut self, work: Work) {
        if let Some(earlier) = self.work.as_ref().map(|old| old.base)
            && earlier != work.base
            && !self.earlier_bases.contains(&earlier)
        {
            self.earlier_bases.push(earlier);
        }
        self.work = Some(work);
    }

    pub fn send_back(&mut self, rework: ReworkReason) {
        self.claimed = false;
        self.behind = true;
        self.rework = Some(rework);
        if let Some(proposal) = &mut self.proposal {
            proposal.current = false;
        }
    }

    pub fn park(&mut self, reason: Park) {
        self.claimed = false;
        self.parked = Some(reason);
    }

    pub fn tokens_left(&self, limits: &Limits) -> u64 {
        limits.issue_tokens.saturating_sub(self.usage.tokens().saturating_sub(self.forgiven.tokens))
    }

    /// The limit that forbids another iteration, if one does.
    pub fn exhausted(&self, limits: &Limits) -> Option<Park> {
        if self.tokens_left(limits) == 0 {
            Some(Park::Tokens { limit: limits.issue_tokens })
        } else if self.idle >= STALL {
            Some(Park::Stalled)
        } else if self.iterations - self.forgiven.iterations >= limits.issue_iterations {
            Some(Park::Iterations { limit: limits.issue_iterations })
        } else {
            None
        }
    }

    /// Safe to repeat.
    pub fn grant(&mut self, request: &Request) {
        match request {
            Request::Retry { note } => {
                if let Some(Park::Question { text }) = self.parked.take() {
                    self.guidance.push(format!("(You asked: {text})"));
                }
                self.guidance.extend(note.clone().filter(|note| self.guidance.last() != Some(note)));
                self.reopen();
                self.forgiven = Spent { iterations: self.iterations, tokens: self.usage.tokens() };
                (self.idle, self.claimed, self.behind) = (0, false, self.work.is_some());
                self.waits_for.clear();
                self.proposal.iter_mut().for_each(|proposal| proposal.current = false);
            }
            Request::Approve { fingerprint } => {
                if matches!(&self.parked, Some(Park::Protected { fingerprint: held, .. }) if held == fingerprint) {
                    self.approved = Some(fingerprint.clone());
                    self.parked = None;
                    self.claimed = true;
                }
            }
            Request::Stop => self.park(Park::Stopped),
        }
    }

    /// Forgets what only unlanded work needs.
    pub fn land(&mut self, landed: Landed) {
        let Self { number, title, iterations, usage, notes, tasks, tracker_state, .. } = std::mem::take(self);
        *self = Self {
            number,
            title,
            iterations,
            usage,
            notes,
            tasks,
            tracker_state,
            landed: Some(landed),
            ..Self::default()
        };
    }

    /// An issue that landed once, and is taken up again, starts with a clean slate.
    pub fn reopen(&mut self) {
        if self.landed.take().is_some() {
            (self.notes, self.tasks) = Default::default();
            self.forgiven = Spent { iterations: self.iterations, tokens: self.usage.tokens() };
        }
    }

    pub fn explain(&self, park: &Park) -> String {
        let last = match (&self.last_error, &self.rework) {
            (Some(error), _) => format!(". {error}"),
            (None, Some(rework)) => format!("; {rework}"),
            (None, None) => String::new(),
        };
        match park {
            Park::Iterations { limit } => format!("it used up its {}{last}", text::count(*limit as usize, "iteration")),
            Park::Tokens { limit } => format!("it used up its budget of {limit} tokens"),
            Park::Stalled => format!("{STALL} iterations in a row changed nothing{last}"),
            Park::NoChange if self.last_word.is_empty() => "the agent claimed to be done, but changed nothing".into(),
            Park::NoChange => format!("the agent changed nothing, and said: {}", self.last_word),
            Park::Question { text } => format!("the agent asks: {text}"),
            Park::Protected { paths, objections, .. } => {
                let mut reasons: Vec<_> = objections.iter().map(ToString::to_string).collect();
                if !paths.is_empty() {
                    reasons.push(format!("it changes protected paths: {}", text::list(paths)));
                }
                reasons.join("; ")
            }
            Park::Unfiltered { objection } => {
                format!("{objection}. Filters do not run in a sandbox, so commit those files yourself")
            }
            Park::Removed => "it landed, but its commit is no longer on the branch".into(),
            Park::Declined { url } => format!("its pull request was closed unmerged: {url}"),
            Park::Stopped => "someone stopped it".into(),
            Park::Broken { cause } => cause.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(changed: bool, end: End) -> IterationResult {
        IterationResult {
            work: Work::at(Commit(git2::Oid::ZERO_SHA1)),
            changed,
            saved: Vec::new(),
            remarks: Vec::new(),
            has_loose_work: false,
            notes: Notes::Added("n\n".into()),
            end,
        }
    }

    #[test]
    fn a_claim_beside_loose_work_is_turned_down_once() {
        let claim =
            IterationResult { has_loose_work: true, ..result(true, End::Said("<promise>COMPLETE</promise>".into())) };
        let mut record = Record::default();
        record.absorb(claim.clone());
        assert!(!record.claimed);
        record.absorb(claim);
        assert!(record.claimed);
    }

    #[test]
    fn an_interruption_keeps_the_notes_and_costs_nothing() {
        let mut record = Record::default();
        record.absorb(result(false, End::Interrupted));
        assert_eq!((record.iterations, record.idle, record.notes.as_str()), (0, 0, "n\n"));
    }

    #[test]
    fn idling_parks_and_a_retry_starts_the_count_again() {
        let (mut record, limits) = (Record::default(), Limits::default());
        for _ in 0..STALL {
            assert_eq!(record.exhausted(&limits), None);
            record.absorb(result(false, End::Said("Thinking".into())));
        }
        assert_eq!(record.exhausted(&limits), Some(Park::Stalled));
        record.grant(&Request::Retry { note: None });
        assert_eq!(record.exhausted(&limits), None);
    }

    #[test]
    fn an_approval_covers_only_the_change_that_was_seen() {
        let mut record = Record::default();
        record.park(Park::Protected { paths: Vec::new(), objections: Vec::new(), fingerprint: "new".into() });
        record.grant(&Request::Approve { fingerprint: "old".into() });
        assert!(record.parked.is_some() && !record.claimed);
        record.grant(&Request::Approve { fingerprint: "new".into() });
        assert!(record.parked.is_none() && record.claimed);
    }
}
