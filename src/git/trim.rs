//! Rewriting a sandbox's new commits without the files that no checkpoint can hold.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use git2::{Oid, Sort, build::TreeUpdateBuilder};

use super::{Objects, merge::stage, trees::Change};
use crate::core::{
    checkpoint::{self, LeftOut, NewFile, Reason},
    commit::Commit,
};

pub struct Trimmed {
    pub left_out: Vec<LeftOut>,
    replacements: HashMap<Commit, Commit>,
}

impl Trimmed {
    pub fn replacement(&self, commit: Commit) -> Commit {
        self.replacements.get(&commit).copied().unwrap_or(commit)
    }
}

impl Objects {
    /// Looks at the commits that lead from `known` to `tips`. Their order, authors and messages stay as they are.
    pub fn trim(&self, tips: &[Commit], known: &[Commit]) -> Result<Trimmed> {
        let commits = self.commits_between(known, tips)?;
        let mut seen = HashSet::new();
        let mut files = Vec::new();
        for commit in &commits {
            for change in self.own_changes(commit)? {
                if let Some(new) = change.new.filter(|new| seen.insert((change.path.clone(), new.id))) {
                    files.push(NewFile { path: change.name().into_owned(), size: self.size(new)? });
                }
            }
        }
        let mut trimmed = Trimmed { left_out: checkpoint::leave_out(&files), replacements: HashMap::new() };
        if trimmed.left_out.is_empty() {
            return Ok(trimmed);
        }
        for commit in &commits {
            let parents = commit.parent_ids().map(|parent| self.git.find_commit(trimmed.replacement(Commit(parent)).0));
            let parents = parents.collect::<Result<Vec<_>, _>>()?;
            let tree = self.without(commit.tree_id(), parents.first().map(git2::Commit::tree_id), &trimmed.left_out)?;
            let message = String::from_utf8_lossy(commit.message_bytes());
            let (tree, parents) = (self.git.find_tree(tree)?, parents.iter().collect::<Vec<_>>());
            let copy = self.git.commit(None, &commit.author(), &commit.committer(), &message, &tree, &parents)?;
            trimmed.replacements.insert(Commit(commit.id()), Commit(copy));
        }
        Ok(trimmed)
    }

    /// Parents come before their children.
    pub(super) fn commits_between(&self, known: &[Commit], tips: &[Commit]) -> Result<Vec<git2::Commit<'_>>> {
        let mut walk = self.git.revwalk()?;
        walk.set_sorting(Sort::TOPOLOGICAL | Sort::REVERSE)?;
        for tip in tips {
            walk.push(tip.0)?;
        }
        for commit in known {
            walk.hide(commit.0)?;
        }
        walk.map(|id| Ok(self.git.find_commit(id?)?)).collect()
    }

    /// What a commit has that none of its parents has. A parent that came without its files counts as empty.
    fn own_changes(&self, commit: &git2::Commit) -> Result<Vec<Change>> {
        let parents: Vec<_> = commit.parents().filter_map(|parent| Some(parent.tree().ok()?.id())).collect();
        let mut changes = self.tree_changes(parents.first().copied(), commit.tree_id())?;
        for &parent in parents.iter().skip(1) {
            changes.retain(|change| self.entry(parent, &change.name()).ok().flatten() != change.new);
        }
        Ok(changes)
    }

    /// `tree`, with what is left out put back as `parent` has it.
    fn without(&self, tree: Oid, parent: Option<Oid>, left_out: &[LeftOut]) -> Result<Oid> {
        let mut update = TreeUpdateBuilder::new();
        for folder in left_out.iter().filter(|one| one.reason == Reason::TooManyFiles) {
            let old = parent.map(|parent| self.entry(parent, &folder.path)).transpose()?.flatten();
            if self.entry(tree, &folder.path)? != old {
                stage(&mut update, folder.path.as_bytes(), old)?;
            }
        }
        let tree = update.create_updated(&self.git, &self.git.find_tree(tree)?)?;

        let by_path: HashMap<_, _> = left_out.iter().map(|one| (one.path.as_str(), one)).collect();
        let mut update = TreeUpdateBuilder::new();
        for change in self.tree_changes(parent, tree)? {
            let (Some(new), Some(rule)) = (change.new, by_path.get(&*change.name())) else { continue };
            if rule.reason != Reason::TooLarge || self.size(new)? > checkpoint::FILE_LIMIT {
                stage(&mut update, &change.path, change.old)?;
            }
        }
        Ok(update.create_updated(&self.git, &self.git.find_tree(tree)?)?)
    }
}
