//! Committing or stashing the edits that the agent did not commit.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use super::{Checkpointer, repair};
use crate::{
    core::{
        checkpoint::{FILE_LIMIT, LeftOut, Reason},
        commit::Commit,
        message::LEFTOVERS,
        record::Unmerged,
        text,
    },
    git::trees::{SUBMODULE, SYMLINK},
    worker::worktree::{Worktree, output},
};

/// Larger files are not searched for conflict markers here. They are when the work is claimed.
const MERGED_FILE_LIMIT: u64 = 4 << 20;

/// What `git status` lists.
#[derive(Default)]
pub struct Status {
    /// Files that are new, edited or deleted.
    pub files: Vec<String>,
    /// Folders that hold a repository of their own, and that are new.
    pub repositories: Vec<String>,
    /// Git only warns of a folder that it cannot read.
    has_warnings: bool,
}

impl Status {
    pub async fn of(worktree: &Worktree) -> Result<Self> {
        let list = ["status", "--porcelain=v2", "-z", "-uall", "--no-renames", "--ignore-submodules=dirty"];
        let listed = worktree.command(&list).output().await.context("cannot run git in the sandbox")?;
        ensure!(listed.status.success(), "git status failed: {}", String::from_utf8_lossy(&listed.stderr).trim());
        let mut status = Self { has_warnings: !listed.stderr.is_empty(), ..Self::default() };
        for line in String::from_utf8_lossy(&listed.stdout).split_terminator('\0') {
            let fields_before_path = match line.chars().next() {
                Some('?') => 1,
                Some('1') => 8,
                Some('u') => 10,
                _ => continue,
            };
            let fields: Vec<_> = line.splitn(fields_before_path + 1, ' ').collect();
            let path = fields[fields.len() - 1];
            // The modes of a tracked path are those in HEAD, the index and the worktree.
            let is_staged_repository = matches!(fields[..], ["1", _, _, "000000", "160000", ..]);
            if path.ends_with('/') || is_staged_repository {
                status.repositories.push(path.trim_end_matches('/').to_owned());
            } else {
                status.files.push(path.to_owned());
            }
        }
        Ok(status)
    }
}

impl Checkpointer<'_> {
    /// Returns the commit that holds the work. If the merge of the target is still unresolved, that is a commit beside
    /// the branch, which comes with its unmerged entries.
    pub(super) async fn commit_edits(&mut self) -> Result<(Commit, Vec<Unmerged>)> {
        let is_merging = self.worktree.git_path("MERGE_HEAD").exists();
        let unresolved = if is_merging { self.unresolved_entries().await? } else { Vec::new() };
        if !unresolved.is_empty() && self.order.is_merging {
            return Ok((self.commit_unresolved_merge().await?, unresolved));
        } else if !unresolved.is_empty() {
            self.remark("A merge of your own was unresolved. It was committed with its conflict markers.".into());
        }
        if self.stage_edits().await? || is_merging || self.objects.resolve("HEAD").is_none() {
            self.worktree.git(&["commit", "-q", "--allow-empty", "-m", LEFTOVERS]).await?;
        }
        Ok((self.head()?, Vec::new()))
    }

    pub(super) async fn stash_edits(&mut self, subject: &str) -> Result<()> {
        if self.stage_edits().await? {
            self.worktree.git(&["stash", "push", "-q", "-m", subject]).await?;
        }
        Ok(())
    }

    /// The merge stays in progress in the sandbox, so the real index is put back afterwards.
    async fn commit_unresolved_merge(&mut self) -> Result<Commit> {
        let index = fs::read(self.worktree.git_path("index"))?;
        self.stage_edits().await?;
        let tree = self.worktree.git(&["write-tree"]).await?;
        fs::write(self.worktree.git_path("index"), index)?;
        let commit = ["commit-tree", tree.trim(), "-p", "HEAD", "-p", "MERGE_HEAD", "-m", "Merge in progress"];
        self.worktree.git(&commit).await?.trim().parse()
    }

    /// Stages all that is the agent's work and that can be kept. Returns whether the index then differs from HEAD.
    async fn stage_edits(&mut self) -> Result<bool> {
        let mut status = Status::of(self.worktree).await?;
        let is_unreadable = |path: &String| repair::is_locked(&self.worktree.root.join(path));
        if status.has_warnings || status.files.iter().any(is_unreadable) {
            let unlocked = repair::unlock(&self.worktree.root);
            if !unlocked.is_empty() {
                self.remark(format!("To keep your work, permissions were given back on {}.", text::list(unlocked)));
            }
            status = Status::of(self.worktree).await?;
        }
        status.repositories.extend(self.committed_repositories());
        if status.files.is_empty() && status.repositories.is_empty() && self.prepared.is_empty() {
            return Ok(false);
        }
        while self.open_nested_repositories(&status.repositories).await? {
            status = Status::of(self.worktree).await?;
        }
        let mut skipped = self.too_large(&self.worktree.root, &status.files).await?;
        skipped.extend(self.other_checkouts.iter().cloned());
        let mut add = self.worktree.command(&["add", "-A", "--ignore-errors", "--", "."]);
        add.args(skipped.iter().map(|path| format!(":(exclude,literal){path}")));
        if let Err(error) = output(&mut add).await {
            self.needs_another_look = true;
            self.remark(format!("Some files were not kept: {}", text::head(&text::one_line(&error.to_string()), 400)));
        }
        let untouched = self.prepared.iter().filter(|file| file.is_unchanged(self.worktree));
        let untouched: Vec<_> = untouched.map(|file| file.path.clone()).collect();
        self.worktree.reset_paths(self.order.start, &untouched).await?;
        let is_same = self.worktree.git(&["diff-index", "--cached", "--quiet", "HEAD", "--"]).await.is_ok();
        Ok(!is_same)
    }

    /// Repositories that the agent has committed as if they were submodules, as `git add -A` does.
    fn committed_repositories(&self) -> Vec<String> {
        let Some(head) = self.objects.resolve("HEAD") else { return Vec::new() };
        let is_repository =
            |entry: Option<crate::git::trees::Entry>| entry.is_some_and(|entry| entry.mode == SUBMODULE);
        // HEAD may be at an old commit, which came without its files.
        let mut changes = self.objects.changes(Some(self.order.start), head).unwrap_or_default();
        changes.retain(|change| is_repository(change.new) && !is_repository(change.old));
        changes.iter().map(|change| change.name().into_owned()).collect()
    }

    /// Those of `files`, under `folder`, that are over the limit. Leaving them out here saves hashing a core dump.
    pub(super) async fn too_large(&mut self, folder: &Path, files: &[String]) -> Result<Vec<String>> {
        let mut too_large = Vec::new();
        for path in files {
            if !folder.join(path).symlink_metadata().is_ok_and(|file| file.len() > FILE_LIMIT) {
                continue;
            }
            let filter = Worktree::at(folder).paths(&["check-attr", "-z", "filter", "--", path]).await?;
            if filter.last().is_none_or(|name| name != "lfs") {
                self.needs_another_look = true;
                self.remark(LeftOut { path: path.clone(), reason: Reason::TooLarge }.to_string());
                too_large.push(path.clone());
            }
        }
        Ok(too_large)
    }

    /// An agent that claims to be done need not have run `git add` on the files whose markers it has removed. A
    /// conflict that never had markers, such as over a deleted or a binary file, is resolved only by `git add`.
    async fn unresolved_entries(&self) -> Result<Vec<Unmerged>> {
        let entries = self.unmerged_entries().await?;
        let had_markers = |path: &str| {
            let is_side = |entry: &&Unmerged| entry.path == path && entry.stage > 1 && entry.mode != SYMLINK as u32;
            entries.iter().filter(is_side).count() == 2
        };
        let is_resolved = |path: &str| self.order.claimed && had_markers(path) && self.is_clean_text(path);
        Ok(entries.iter().filter(|entry| !is_resolved(&entry.path)).cloned().collect())
    }

    pub(super) async fn unmerged_entries(&self) -> Result<Vec<Unmerged>> {
        let parse = |line: &String| {
            let (fields, path) = line.split_once('\t')?;
            let [mode, blob, stage] = fields.split(' ').collect::<Vec<_>>()[..] else { return None };
            let mode = u32::from_str_radix(mode, 8).ok()?;
            Some(Unmerged { path: path.into(), stage: stage.parse().ok()?, mode, blob: blob.into() })
        };
        Ok(self.worktree.paths(&["ls-files", "-u", "-z"]).await?.iter().filter_map(parse).collect())
    }

    /// Git no longer lists a conflict once its file has been added, resolved or not.
    pub(super) fn remark_on_markers(&mut self, head: Commit, unmerged: &[Unmerged]) -> Result<()> {
        let since = if self.order.is_merging { self.order.base } else { self.order.start };
        let base = self.objects.tree_of(self.order.base)?;
        let mut marked = Vec::new();
        for change in self.objects.changes(Some(since), head)? {
            let (path, Some(new)) = (change.name(), change.new) else { continue };
            if self.objects.size(new)? > MERGED_FILE_LIMIT || unmerged.iter().any(|entry| entry.path == path) {
                continue;
            }
            let count = |entry| self.objects.content(entry).map(|content| text::conflict_markers(&content));
            let markers = count(Some(new))?;
            if markers > 0 && markers > count(self.objects.entry(base, &path)?)? {
                marked.push(path.into_owned());
            }
        }
        if !marked.is_empty() {
            self.remark(format!("Conflict markers are committed in {}. Resolve them.", text::list(marked)));
        }
        Ok(())
    }

    pub(super) fn is_clean_text(&self, path: &str) -> bool {
        let content = fs::read(self.worktree.root.join(path));
        content.is_ok_and(|content| !content.contains(&0) && text::conflict_markers(&content) == 0)
    }
}
