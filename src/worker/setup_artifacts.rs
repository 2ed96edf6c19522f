//! What `setup` and `prepare` leave in the worktree. It is not the agent's work, so git is told to ignore it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::worktree::{ARTIFACTS, ATOLL_EXCLUDES, USER_EXCLUDES, Worktree};
use crate::core::digest::fingerprint;

/// A new folder with more files than this is hidden as a whole.
const FEW_FILES: usize = 100;
/// Nobody edits a larger file by hand.
const TEXT_LIMIT: u64 = 1 << 20;

/// What a test run leaves. Where no `.gitignore` names it, it would land, and conflict with every other issue's.
const CACHES: &str = "__pycache__/";

/// The untracked files that `setup` and `prepare` made. The list is in the git directory, so a snapshot has it too.
#[derive(Default, Serialize, Deserialize)]
pub struct Artifacts {
    /// The outermost files and folders, whether or not the project ignores them.
    made: BTreeSet<String>,
    /// Those files and folders that only Atoll ignores, each with its fingerprint if it is text.
    hidden: BTreeMap<String, Option<String>>,
}

impl Artifacts {
    /// Empty if nothing has run yet.
    pub fn load(worktree: &Worktree) -> Self {
        let list = fs::read(worktree.git_path(ARTIFACTS)).unwrap_or_default();
        serde_json::from_slice(&list).unwrap_or_default()
    }

    pub fn store(&self, worktree: &Worktree) -> Result<()> {
        fs::write(worktree.git_path(ARTIFACTS), serde_json::to_vec(self)?)?;
        self.write_ignore_rules(worktree)
    }

    pub fn write_ignore_rules(&self, worktree: &Worktree) -> Result<()> {
        let users = fs::read_to_string(worktree.git_path(USER_EXCLUDES)).unwrap_or_default();
        let mut rules = format!("{users}\n{CACHES}\n");
        for path in self.hidden.keys() {
            let literal: String = path.chars().flat_map(|c| if c == '/' { vec![c] } else { vec!['\\', c] }).collect();
            rules += &format!("/{literal}\n");
        }
        Ok(fs::write(worktree.git_path(ATOLL_EXCLUDES), rules)?)
    }

    /// What has been deleted since the last call.
    pub fn take_deleted(&mut self, worktree: &Worktree) -> Vec<String> {
        self.made.extract_if(.., |path| worktree.root.join(path).symlink_metadata().is_err()).collect()
    }

    /// The hidden text files that have been edited since the last call.
    pub fn take_edited(&mut self, worktree: &Worktree) -> Vec<String> {
        let mut edited = Vec::new();
        for (path, known) in &mut self.hidden {
            let now = text_fingerprint(worktree, path);
            if now.is_some() && now != *known {
                edited.push(path.clone());
                *known = now;
            }
        }
        edited
    }
}

fn text_fingerprint(worktree: &Worktree, path: &str) -> Option<String> {
    let path = worktree.root.join(path);
    let is_small_file = path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() <= TEXT_LIMIT);
    if !is_small_file {
        return None;
    }
    let content = fs::read(path).ok()?;
    (!content.contains(&0)).then(|| fingerprint([content]))
}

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
    let list = |rules| ["ls-files", "-z", "--others", "--directory", "--no-empty-directory", rules];
    let without_caches = format!("--exclude={CACHES}");
    let mut artifacts = Artifacts::load(worktree);
    artifacts.made = worktree.paths(&list(without_caches.as_str())).await?.into_iter().collect();
    let mut hidden: Vec<_> = artifacts.hidden.into_keys().collect();
    for path in worktree.paths(&list("--exclude-standard")).await? {
        hidden.extend(narrowed(worktree, path));
    }
    artifacts.hidden = hidden.into_iter().map(|path| (path.clone(), text_fingerprint(worktree, &path))).collect();
    artifacts.store(worktree)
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
