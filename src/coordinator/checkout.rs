//! Getting a commit into a sandbox: its files, recent history, submodules and large files, and nothing else.
//! Each sandbox is sent only what it lacks.

use std::{
    collections::{BTreeMap, HashSet},
    io::Seek,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::sandbox::Sandbox;
use crate::{
    core::{commit::Commit, digest, lfs, record::Work},
    git::{
        Git, Objects, Repository, Store,
        trees::{Change, SUBMODULE},
    },
    link::{Checkout, Order},
};

/// How many commits of history a sandbox gets.
const HISTORY: usize = 50;
const LARGE_FILES_LIMIT: u64 = 4 << 30;

/// What a sandbox, or a snapshot of one, holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    /// By folder: "" is the repository itself, and the rest are submodules.
    pub repositories: BTreeMap<String, Held>,
    pub setup: Option<SetupRun>,
    /// How many snapshots lie under this one.
    pub generation: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Held {
    pub head: Option<Commit>,
    pub commits: HashSet<Commit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetupRun {
    pub commit: Commit,
    pub copied: Vec<String>,
}

impl Contents {
    pub fn head(&self) -> Option<Commit> {
        self.repositories.get("")?.head
    }
}

/// Returns how many files it had to write or remove.
pub async fn check_out(
    sandbox: &mut Sandbox,
    repository: &Repository,
    store: &Store,
    work: &Work,
    branch: &str,
) -> Result<usize> {
    // A partial clone lacks the files of older commits.
    let depth = if repository.is_partial() { 1 } else { HISTORY };
    let mut pending = vec![(String::new(), store.clone(), work.clone(), depth)];
    let mut files = 0;
    while let Some((folder, store, work, depth)) = pending.pop() {
        let held = sandbox.contents.repositories.entry(folder.clone()).or_default().clone();
        let from = held.head;
        let wants_large_files = folder.is_empty() && repository.git_dir.join("lfs/objects").exists();
        let (wanted, unmerged) = (work.clone(), work.unmerged);
        let (parcel, changes, large_files) = store
            .with(move |objects| {
                let changes =
                    objects.changes(held.head, wanted.head).or_else(|_| objects.changes(None, wanted.head))?;
                let large_files = if wants_large_files { large_files(objects, &changes)? } else { Vec::new() };
                Ok((objects.parcel(&wanted, &held.commits, depth)?, changes, large_files))
            })
            .await?;
        if !large_files.is_empty() {
            let archive = tokio::task::block_in_place(|| archive(&repository.git_dir, &large_files))?;
            sandbox.order(Order::AddLargeFiles, Some(archive)).await?;
        }
        let order = Checkout {
            folder: folder.clone(),
            from,
            commit: work.head,
            branch: branch.into(),
            shallow: parcel.shallow,
            unmerged,
        };
        sandbox.order(Order::Checkout(order), Some(store.pack(&parcel.objects).await?)).await?;
        let held = sandbox.contents.repositories.entry(folder.clone()).or_default();
        held.head = Some(work.head);
        held.commits.extend(parcel.commits);
        files += changes.len();
        for change in changes {
            let Some(link) = change.new.filter(|new| new.mode == SUBMODULE) else { continue };
            let path = format!("{folder}{}/", change.name());
            pending.extend(
                submodule(repository, &path, Commit(link.id))
                    .await
                    .map(|store| (path, store, Work::at(Commit(link.id)), 1)),
            );
        }
    }
    Ok(files)
}

/// A submodule's objects, if the user has checked it out and has the commit. Otherwise it stays empty, as theirs is.
async fn submodule(repository: &Repository, path: &str, commit: Commit) -> Option<Store> {
    let git_dir = match repository.root.join(path) {
        folder if folder.join(".git").exists() => {
            Git::new(&folder, ["rev-parse", "--absolute-git-dir"]).text().await.ok()?.into()
        }
        _ => repository.git_dir.join("modules").join(path),
    };
    let store = Store::at(git_dir, repository.identity()).ok()?;
    store.with(move |objects| objects.tree_of(commit)).await.is_ok().then_some(store)
}

/// The LFS objects that the new files point to, as paths under a git directory.
pub fn large_files(objects: &Objects, changes: &[Change]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for new in changes.iter().filter_map(|change| change.new) {
        if objects.size(new)? <= lfs::POINTER_LIMIT as u64 {
            found.extend(lfs::object_path(&objects.content(Some(new))?));
        }
    }
    Ok(found)
}

fn archive(git_dir: &Path, files: &[PathBuf]) -> Result<std::fs::File> {
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    for file in files.iter().filter(|file| git_dir.join(file).exists()) {
        archive.append_path_with_name(git_dir.join(file), file)?;
    }
    let mut archive = archive.into_inner()?;
    archive.rewind()?;
    Ok(archive)
}

/// Fetches the large files that an agent added. Each must be what its name says.
pub async fn fetch_large_files(sandbox: &mut Sandbox, git_dir: &Path, mut wanted: Vec<PathBuf>) -> Result<()> {
    wanted.retain(|file| !git_dir.join(file).exists());
    if wanted.is_empty() {
        return Ok(());
    }
    let paths = wanted.iter().map(|file| format!(".git/{}", file.display()).replace('\\', "/")).collect();
    let mut archive = sandbox.collect(paths, LARGE_FILES_LIMIT).await?;
    tokio::task::block_in_place(|| {
        for entry in archive.entries()? {
            let entry = entry?;
            ensure!(entry.header().entry_type().is_file(), "a large file is not a plain file");
            let mut copy = tempfile::NamedTempFile::new_in(git_dir)?;
            let (hash, _) = digest::copy(entry, &mut copy)?;
            let place = git_dir.join(
                wanted.iter().find(|file| file.ends_with(&hash)).context("a large file does not match its pointer")?,
            );
            std::fs::create_dir_all(place.parent().unwrap_or(git_dir))?;
            copy.persist(place)?;
        }
        Ok(())
    })
}
