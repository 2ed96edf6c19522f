//! What a record knows of the pull request.

use serde::{Deserialize, Serialize};

use super::{Record, ReworkReason, Work};
use crate::core::commit::Commit;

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
    /// It holds the latest work, and waits for people.
    pub current: bool,
    /// The feedback that has been passed to the agent.
    pub heard: Vec<String>,
}

impl Record {
    pub fn open_pull(&self) -> Option<&PullRequest> {
        self.proposal.as_ref()?.pull.as_ref()
    }

    /// The branch on the remote stands at `commit`, which `work` holds.
    pub fn follow_branch(&mut self, commit: Commit, work: Work) {
        let proposal = self.proposal.get_or_insert(Proposal { commit, pull: None, current: false, heard: Vec::new() });
        proposal.commit = commit;
        self.rework = None;
        if !work.unmerged.is_empty() {
            self.send_back(ReworkReason::Conflict { paths: work.unmerged_paths() });
        }
        self.work = Some(work);
    }

    /// A push did not happen, so the branch stands at `commit` as before, or does not exist.
    pub fn reset_branch(&mut self, commit: Option<Commit>) {
        self.proposal = self.proposal.take().zip(commit).map(|(proposal, commit)| Proposal { commit, ..proposal });
    }

    /// The pull request now holds the latest work.
    pub fn propose(&mut self, pull: PullRequest) {
        self.claimed = false;
        self.was_refused = false;
        if let Some(proposal) = &mut self.proposal {
            proposal.pull = Some(pull);
            proposal.current = true;
        }
    }

    /// The pull request is over, and a retry would open another.
    pub fn forget_pull(&mut self) {
        if let Some(proposal) = &mut self.proposal {
            *proposal = Proposal { commit: proposal.commit, pull: None, current: false, heard: Vec::new() };
        }
    }

    pub fn hear_feedback(&mut self, ids: impl IntoIterator<Item = String>) {
        if let Some(proposal) = &mut self.proposal {
            proposal.heard.extend(ids);
        }
    }
}
