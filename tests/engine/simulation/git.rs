//! A made-up repository, in which a commit is its parent, the issues that it adds, and whether it is red.

use std::collections::{HashMap, HashSet};

use atoll::core::{
    commit::Commit,
    engine::TargetState,
    facts::{History, Landing},
    issue::Number,
};
use jiff::Timestamp;

use super::scenario::key;

#[derive(Clone)]
pub struct Node {
    pub parent: Option<Commit>,
    pub issues: Vec<Number>,
    pub is_red: bool,
}

pub struct Git {
    nodes: HashMap<Commit, Node>,
    pub branch: Commit,
    /// Verified work that waits for the user.
    pub held: Option<Commit>,
    /// The user has edits in the way of any landing.
    pub is_blocked: bool,
    /// The issues on the branch.
    landed: HashMap<Number, Landing>,
    /// How often each issue has reached the branch.
    pub arrivals: HashMap<Number, u32>,
    /// The commits on which a check has passed.
    pub green: HashSet<Commit>,
    /// The branch and the tip as the engine knows them.
    pub reported: (Commit, Commit),
}

fn commit(serial: usize) -> Commit {
    format!("{serial:040x}").parse().unwrap()
}

impl Git {
    pub fn new() -> Self {
        let root = commit(0);
        Self {
            nodes: [(root, Node { parent: None, issues: Vec::new(), is_red: false })].into(),
            branch: root,
            held: None,
            is_blocked: false,
            landed: HashMap::new(),
            arrivals: HashMap::new(),
            green: HashSet::new(),
            reported: (root, root),
        }
    }

    pub fn node(&self, commit: Commit) -> &Node {
        &self.nodes[&commit]
    }

    pub fn commit(&mut self, parent: Commit, issues: Vec<Number>, is_red: bool) -> Commit {
        let new = commit(self.nodes.len());
        self.nodes.insert(new, Node { parent: Some(parent), issues, is_red });
        new
    }

    pub fn tip(&self) -> Commit {
        self.held.unwrap_or(self.branch)
    }

    /// From `commit` back to the root.
    pub fn ancestors(&self, commit: Commit) -> impl Iterator<Item = Commit> {
        std::iter::successors(Some(commit), |&commit| self.node(commit).parent)
    }

    pub fn has_landed(&self, issue: Number) -> bool {
        self.landed.contains_key(&issue)
    }

    pub fn contains(&self, commit: Commit, issue: Number) -> bool {
        for ancestor in self.ancestors(commit) {
            if ancestor == self.branch {
                return self.has_landed(issue);
            } else if self.node(ancestor).issues.contains(&issue) {
                return true;
            }
        }
        false
    }

    pub fn fast_forward(&mut self, to: Commit, at: Timestamp) {
        let new: Vec<_> = self.ancestors(to).take_while(|&commit| commit != self.branch).collect();
        for commit in new {
            assert!(self.node(commit).parent.is_some(), "the branch moves backwards");
            for issue in self.node(commit).issues.clone() {
                assert!(
                    self.landed.insert(issue, Landing { commit, at, held: false }).is_none(),
                    "{issue} lands twice"
                );
                *self.arrivals.entry(issue).or_default() += 1;
            }
        }
        self.branch = to;
        self.held = None;
    }

    pub fn land_held(&mut self, at: Timestamp) {
        if let Some(held) = self.held.filter(|_| !self.is_blocked) {
            self.fast_forward(held, at);
        }
    }

    /// Someone commits to the branch.
    pub fn push(&mut self, issues: Vec<Number>, is_red: bool, at: Timestamp) -> Commit {
        let commit = self.commit(self.branch, issues, is_red);
        self.fast_forward(commit, at);
        commit
    }

    /// Someone takes the last commit off the branch.
    pub fn reset(&mut self) {
        let Node { parent: Some(parent), issues, .. } = self.node(self.branch).clone() else { return };
        self.landed.retain(|issue, _| !issues.contains(issue));
        self.branch = parent;
        self.held = None;
    }

    /// Tells the engine where the target stands.
    pub fn report(&mut self, now: Timestamp) -> TargetState {
        let mut history: History = self.landed.iter().map(|(&issue, &landing)| (key(issue), landing)).collect();
        for commit in self.ancestors(self.tip()).take_while(|&commit| commit != self.branch) {
            let held = Landing { commit, at: now, held: true };
            history.extend(self.node(commit).issues.iter().map(|&issue| (key(issue), held)));
        }
        let is_rewritten = self.ancestors(self.tip()).all(|commit| commit != self.reported.1);
        self.reported = (self.branch, self.tip());
        TargetState { tip: self.tip(), history, log: String::new(), is_rewritten, taken_back: Vec::new() }
    }
}
