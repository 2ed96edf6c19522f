//! Making a repository usable again after an agent has locked or damaged it.

use std::{
    fs::{self, Metadata, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use walkdir::WalkDir;

use super::Checkpointer;
use crate::{git::Objects, worker::worktree::Worktree};

/// The files and folders in which git notes an operation in progress.
const OPERATION_STATE: [&str; 8] = [
    "MERGE_HEAD",
    "MERGE_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "BISECT_START",
    "sequencer",
    "rebase-merge",
    "rebase-apply",
];

pub fn open_repository(worktree: &Worktree) -> Result<Objects> {
    let git_dir = worktree.root.join(".git");
    if is_locked(&worktree.root) || is_locked(&git_dir) {
        unlock(&worktree.root);
    }
    remove_stale_locks(&git_dir)?;
    worktree.objects().or_else(|_unreadable_settings| {
        worktree.write_config()?;
        worktree.objects()
    })
}

/// Every process of the agent's has ended, so no lock has an owner.
fn remove_stale_locks(git_dir: &Path) -> Result<()> {
    for entry in WalkDir::new(git_dir).into_iter().filter_entry(|entry| entry.file_name() != "objects").flatten() {
        if entry.path().extension().is_some_and(|extension| extension == "lock") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// The permissions that a checkpoint needs on a file or a folder, and that its owner lacks.
fn missing_permissions(facts: &Metadata) -> u32 {
    let needed = if facts.is_dir() { 0o700 } else { 0o400 };
    needed & !facts.permissions().mode()
}

pub fn is_locked(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|facts| missing_permissions(&facts) != 0)
}

/// Gives back the permissions that a checkpoint needs under `root`, and returns the paths that lacked them. This
/// visits every file, so it runs only once something is known to be locked.
pub fn unlock(root: &Path) -> Vec<String> {
    let mut unlocked = Vec::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        let path = root.join(&relative);
        let Ok(facts) = path.symlink_metadata() else { continue };
        // Git appends to its logs, and rewrites some of its other files in place.
        let is_gits_own = facts.is_file() && relative.starts_with(".git") && !relative.starts_with(".git/objects");
        let missing = missing_permissions(&facts) | if is_gits_own { 0o200 } else { 0 };
        let mode = facts.permissions().mode();
        if mode | missing != mode && fs::set_permissions(&path, Permissions::from_mode(mode | missing)).is_ok() {
            unlocked.push(relative.display().to_string());
        }
        if facts.is_dir() {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(entries.map(|entry| relative.join(entry.file_name())));
        }
    }
    unlocked
}

impl Checkpointer<'_> {
    /// Drops all of git's state but its objects and refs, after an error that may have come from any of it. No file
    /// in the worktree changes.
    pub(super) async fn reset_git_state(&mut self) -> Result<()> {
        unlock(&self.worktree.root);
        self.worktree.write_config()?;
        for name in OPERATION_STATE {
            let path = self.worktree.git_path(name);
            if path.is_dir() {
                fs::remove_dir_all(path)?;
            } else if path.exists() {
                fs::remove_file(path)?;
            }
        }
        if self.objects.resolve("HEAD").is_none() {
            let branch = format!("refs/heads/{}", self.order.branch);
            let own = self.objects.resolve(&branch).unwrap_or(self.order.start);
            self.worktree.write_ref(&branch, &own.to_string())?;
            self.worktree.write_ref("HEAD", &format!("ref: {branch}"))?;
        }
        self.rebuild_index().await
    }
}
