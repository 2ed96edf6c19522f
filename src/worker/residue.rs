//! What `setup` leaves behind. It must never be committed, and never be tested in place of newer code.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use walkdir::WalkDir;

use super::worktree::{append, git};
use crate::link::WORKTREE;

/// Hides new files from git and undoes edits to tracked ones. Returns the tracked files of which a copy
/// was made at or after `since`, as `pip install .` does: when one changes, `setup` must run again.
pub async fn tidy(since: u64) -> Result<Vec<String>> {
    let untracked = git(&["ls-files", "-z", "--others", "--exclude-standard", "--directory"]).await?;
    let literal = |path: &str| path.chars().flat_map(|c| ['\\', c]).collect::<String>().replace("\\/", "/");
    let rules: String = untracked.split_terminator('\0').map(|path| format!("/{}\n", literal(path))).collect();
    append(&Path::new(WORKTREE).join(".git/info/exclude"), &rules)?;
    // Unmerged paths have no single version to go back to.
    let edited = git(&["diff", "-z", "--name-only", "--diff-filter=MDT", "-0", "--ignore-submodules"]).await?;
    for path in edited.split_terminator('\0') {
        git(&["checkout-index", "-f", "-u", "--", path]).await?;
    }
    let tracked = git(&["ls-files", "-z"]).await?;
    Ok(copied(tracked.split_terminator('\0'), since))
}

fn copied<'a>(tracked: impl Iterator<Item = &'a str>, since: u64) -> Vec<String> {
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for path in tracked {
        by_name.entry(Path::new(path).file_name()).or_default().push(path);
    }
    let mut found = Vec::new();
    // In a pod, the others may be volumes.
    let device = |folder: &str| fs::metadata(folder).map(|facts| facts.dev()).ok();
    let home = std::env::var("HOME").unwrap_or_default();
    let roots = ["/", WORKTREE, &home, "/tmp"].into_iter().filter(|&root| root == "/" || device(root) != device("/"));
    let files = roots.flat_map(|root| WalkDir::new(root).same_file_system(true)).flatten();
    let files = files.filter(|file| file.file_type().is_file());
    for file in files {
        let Some(namesakes) = by_name.get(&Some(file.file_name())) else { continue };
        let is_tracked = namesakes.iter().any(|path| Path::new(WORKTREE).join(path) == file.path());
        let Some(copy) = file.path().metadata().ok().filter(|copy| copy.ctime() >= since as i64 && !is_tracked) else {
            continue;
        };
        let is_original = |path: &&&str| {
            let original = Path::new(WORKTREE).join(path);
            original.metadata().is_ok_and(|original| original.len() == copy.len() && copy.len() > 0)
                && fs::read(original).ok() == fs::read(file.path()).ok()
        };
        found.extend(namesakes.iter().filter(is_original).map(|path| path.to_string()));
    }
    found.sort();
    found.dedup();
    found
}
