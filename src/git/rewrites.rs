//! Recognizing an agent's copies of the target's commits, and making the commits that a checkpoint needs.

use std::collections::HashSet;

use anyhow::Result;
use git2::{FileMode, build::TreeUpdateBuilder};

use super::Objects;
use crate::core::{commit::Commit, message::LEFTOVERS};

/// What `git commit --amend`, a rebase and `git filter-branch` keep of a commit: who wrote it, and when.
fn authorship(commit: &git2::Commit) -> (Vec<u8>, i64) {
    let author = commit.author();
    (author.email_bytes().to_vec(), author.when().seconds())
}

impl Objects {
    /// A sandbox has older commits without their files.
    pub fn has_files(&self, commit: Commit) -> bool {
        self.tree_of(commit).is_ok_and(|tree| self.git.find_tree(tree).is_ok())
    }

    /// Whether `head` has a copy of each commit that it lacks of `base`.
    pub fn has_copies(&self, base: Commit, head: Commit) -> Result<bool> {
        let mut copies: Vec<_> = self.commits_between(&[base], &[head])?.iter().map(authorship).collect();
        for original in self.commits_between(&[head], &[base])? {
            // Commits that land together have the same authorship, so each needs a copy of its own.
            let Some(place) = copies.iter().position(|copy| *copy == authorship(&original)) else { return Ok(false) };
            copies.swap_remove(place);
        }
        Ok(true)
    }

    /// Whether `head` still has at least half of the paths in `base`.
    pub fn has_most_files(&self, base: Commit, head: Commit) -> Result<bool> {
        let deleted = self.changes(Some(base), head)?.iter().filter(|change| change.new.is_none()).count();
        Ok(deleted * 2 <= self.changes(None, base)?.len())
    }

    /// Repeats the agent's own commits on top of `base`, each with the files that it has now.
    pub fn move_onto(&self, base: Commit, head: Commit) -> Result<Commit> {
        let originals: HashSet<_> = self.commits_between(&[head], &[base])?.iter().map(authorship).collect();
        let mut moved = base;
        for commit in self.commits_between(&[base], &[head])? {
            if !originals.contains(&authorship(&commit)) {
                moved = self.commit(commit.tree_id(), &[moved], &String::from_utf8_lossy(commit.message_bytes()))?;
            }
        }
        let tree = self.tree_of(head)?;
        if self.tree_of(moved)? == tree { Ok(moved) } else { self.commit(tree, &[moved], LEFTOVERS) }
    }

    /// A commit that adds these files, each a path and its content, to those of `parent`.
    pub fn commit_files(&self, parent: Option<Commit>, files: &[(&str, Vec<u8>)], message: &str) -> Result<Commit> {
        let before = match parent {
            Some(parent) => self.tree_of(parent)?,
            None => self.git.treebuilder(None)?.write()?,
        };
        let mut update = TreeUpdateBuilder::new();
        for (path, content) in files {
            update.upsert(*path, self.git.blob(content)?, FileMode::Blob)?;
        }
        let tree = update.create_updated(&self.git, &self.git.find_tree(before)?)?;
        self.commit(tree, parent.as_slice(), message)
    }
}
