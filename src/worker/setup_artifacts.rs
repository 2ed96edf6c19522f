//! What `setup` and `prepare` leave in the worktree. It is not the agent's work, and must never be committed.

use std::fs;

use anyhow::Result;
use walkdir::WalkDir;

use super::worktree::{EXCLUDES, Worktree, append};
use crate::core::digest::fingerprint;

/// A new folder with more files than this is hidden as a whole.
const FEW_FILES: usize = 100;

/// A tracked file as `prepare` left it. The project may need the edit to run, so it stays in the worktree.
#[derive(Clone)]
pub struct PreparedFile {
    pub path: String,
    content: Option<String>,
}

impl PreparedFile {
    fn read(worktree: &Worktree, path: String) -> Self {
        let content = fs::read(worktree.root.join(&path)).ok().map(|bytes| fingerprint([bytes]));
        Self { path, content }
    }

    pub fn is_unchanged(&self, worktree: &Worktree) -> bool {
        Self::read(worktree, self.path.clone()).content == self.content
    }
}

/// Hides new files from git, and undoes edits to tracked ones.
pub async fn after_setup(worktree: &Worktree) -> Result<()> {
    hide_new_files(worktree).await?;
    for path in edited_files(worktree).await? {
        worktree.git(&["checkout-index", "-f", "-u", "--", &path]).await?;
    }
    Ok(())
}

/// Hides new files from git, and returns the tracked ones that were edited.
pub async fn after_prepare(worktree: &Worktree) -> Result<Vec<PreparedFile>> {
    hide_new_files(worktree).await?;
    Ok(edited_files(worktree).await?.into_iter().map(|path| PreparedFile::read(worktree, path)).collect())
}

/// Unmerged paths are left out, since they have no single version to compare with.
async fn edited_files(worktree: &Worktree) -> Result<Vec<String>> {
    worktree.paths(&["diff", "-z", "--name-only", "--diff-filter=MDT", "-0", "--ignore-submodules"]).await
}

async fn hide_new_files(worktree: &Worktree) -> Result<()> {
    let list = ["ls-files", "-z", "--others", "--exclude-standard", "--directory", "--no-empty-directory"];
    let mut rules = String::new();
    for path in worktree.paths(&list).await? {
        for hidden in narrowed(worktree, path) {
            let literal: String = hidden.chars().flat_map(|c| if c == '/' { vec![c] } else { vec!['\\', c] }).collect();
            rules += &format!("/{literal}\n");
        }
    }
    append(&worktree.git_path(EXCLUDES), &rules)
}

/// The files in a small folder, so that a file which the agent adds beside them is not hidden too.
fn narrowed(worktree: &Worktree, path: String) -> Vec<String> {
    let entries = WalkDir::new(worktree.root.join(&path)).follow_root_links(false).into_iter().flatten();
    let files: Vec<_> = entries.filter(|entry| !entry.file_type().is_dir()).take(FEW_FILES + 1).collect();
    let is_repository = worktree.root.join(&path).join(".git").exists();
    if files.len() > FEW_FILES || is_repository {
        return vec![path];
    }
    let relative = files.iter().filter_map(|file| file.path().strip_prefix(&worktree.root).ok());
    relative.map(|file| file.to_string_lossy().into_owned()).collect()
}
