//! Moving the user's branch, and the checkout that has it, by compare-and-swap.
//!
//! It is done by a process of its own, `atoll land`, which finishes even if the coordinator is killed. If
//! that process dies too, its journal lets the next one put the checkout back.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{Git, Identity, Repository};
use crate::core::{commit::Commit, text};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub branch: String,
    pub from: Commit,
    pub to: Commit,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Moved,
    /// The branch no longer stood at `from`.
    Raced,
    /// The user is in the middle of something. Nothing was changed.
    Blocked(String),
}

/// Runs [`perform`] in a process of its own.
pub async fn fast_forward(repository: &Repository, step: &Move) -> Result<Outcome> {
    // This name still works after an upgrade has replaced the file.
    let own = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut lander = tokio::process::Command::new(own);
    lander.arg("land").arg(serde_json::to_string(step)?).current_dir(&repository.root).stdin(Stdio::null());
    #[cfg(unix)]
    lander.process_group(0);
    let output = lander.output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// What `atoll land` does.
pub async fn perform(repository: &Repository, step: &Move) -> Result<Outcome> {
    let mut journal = recover(repository).await?;
    journal.write_all(&serde_json::to_vec(step)?)?;
    let outcome = transact(repository, step).await;
    journal.set_len(0)?;
    outcome
}

async fn transact(repository: &Repository, step: &Move) -> Result<Outcome> {
    let Move { branch, from, to } = step;
    let Identity { name, email } = repository.identity();
    let update = repository.git(["update-ref", "-m", "atoll: land", "--stdin"]).stdin(Stdio::piped());
    let mut update = update.env("GIT_COMMITTER_NAME", name).env("GIT_COMMITTER_EMAIL", email).spawn()?;
    let (mut orders, replies) = update.stdin.take().zip(update.stdout.take()).context("git has no pipes")?;
    let mut replies = BufReader::new(replies).lines();
    // From `prepare` on, git holds the branch's lock, so nobody can move it while the files change.
    orders.write_all(format!("start\nupdate refs/heads/{branch} {to} {from}\nprepare\n").as_bytes()).await?;
    replies.next_line().await?;
    let outcome = match replies.next_line().await? {
        Some(_) => update_files(repository, step).await,
        None if repository.branch(branch).await? != Some(*from) => return Ok(Outcome::Raced),
        None => {
            return Ok(Outcome::Blocked(
                String::from_utf8_lossy(&update.wait_with_output().await?.stderr).trim().into(),
            ));
        }
    };
    orders.write_all(if matches!(outcome, Ok(Outcome::Moved)) { b"commit\n" as &[u8] } else { b"abort\n" }).await?;
    drop(orders);
    let ended = update.wait_with_output().await?;
    if !ended.status.success() {
        put_back(repository, step, false).await?;
        anyhow::bail!("cannot move {branch}: {}", String::from_utf8_lossy(&ended.stderr).trim());
    }
    outcome
}

/// What would keep the branch from moving, as far as that can be seen without taking any of git's locks.
pub async fn obstacle(repository: &Repository, step: &Move) -> Result<Option<String>> {
    let worktree = repository.worktree_of(&step.branch).await?;
    let activity = activity_in_the_way(repository, worktree.as_deref(), step).await?;
    let (None, Some(worktree)) = (&activity, worktree) else { return Ok(activity) };
    let status = ["--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no"];
    let status = Git::new(&worktree, status).text().await?;
    let edited: HashSet<_> = status.split('\0').filter_map(|entry| entry.get("XY ".len()..)).collect();
    let changed = changes(&worktree, step).await?.into_iter().map(|change| change.path);
    let in_the_way: Vec<_> = changed.filter(|path| edited.contains(path.as_str())).collect();
    Ok((!in_the_way.is_empty()).then(|| format!("you have edited {}", text::list(in_the_way))))
}

/// What is in the way that git itself would not notice. `worktree` has the branch checked out.
async fn activity_in_the_way(repository: &Repository, worktree: Option<&Path>, step: &Move) -> Result<Option<String>> {
    if is_being_rebased(repository, &step.branch) {
        return Ok(Some("it is being rebased".into()));
    }
    let Some(worktree) = worktree else { return Ok(None) };
    let git_dir = git_dir_of(worktree);
    if ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-apply"].iter().any(|name| git_dir.join(name).exists())
    {
        return Ok(Some("a merge is in progress".into()));
    }
    let untracked = untracked_in_the_way(worktree, &changes(worktree, step).await?).await?;
    Ok((!untracked.is_empty()).then(|| format!("it would overwrite {}", text::list(untracked))))
}

async fn update_files(repository: &Repository, step: &Move) -> Result<Outcome> {
    let worktree = repository.worktree_of(&step.branch).await?;
    if let Some(activity) = activity_in_the_way(repository, worktree.as_deref(), step).await? {
        return Ok(Outcome::Blocked(activity));
    }
    let Some(worktree) = worktree else { return Ok(Outcome::Moved) };
    let (from, to) = (step.from.to_string(), step.to.to_string());
    let read_tree = |mode| Git::new(&worktree, ["read-tree", "-m", mode, &from, &to]).run();
    if read_tree("-un").await.is_err() {
        // A file that was only touched looks edited until the index is refreshed.
        Git::new(&worktree, ["update-index", "-q", "--refresh"]).succeeds().await;
        if let Err(refusal) = read_tree("-un").await {
            return Ok(Outcome::Blocked(text::one_line(
                &refusal.to_string().replace("git read-tree failed: error: ", ""),
            )));
        }
    }
    if let Err(failure) = read_tree("-u").await {
        put_back(repository, step, true).await?;
        return Ok(Outcome::Blocked(text::one_line(&failure.to_string())));
    }
    Ok(Outcome::Moved)
}

fn git_dir_of(worktree: &Path) -> PathBuf {
    let link = fs::read_to_string(worktree.join(".git")).unwrap_or_default();
    worktree.join(link.trim().strip_prefix("gitdir: ").unwrap_or(".git"))
}

/// While a branch is rebased, no worktree shows it as checked out.
fn is_being_rebased(repository: &Repository, branch: &str) -> bool {
    let linked =
        fs::read_dir(repository.git_dir.join("worktrees")).into_iter().flatten().flatten().map(|dir| dir.path());
    linked
        .chain([repository.git_dir.clone()])
        .flat_map(|git_dir| ["rebase-merge/head-name", "rebase-apply/head-name"].map(|name| git_dir.join(name)))
        .any(|file| fs::read_to_string(file).is_ok_and(|name| name.trim() == format!("refs/heads/{branch}")))
}

struct Change {
    path: String,
    is_new: bool,
    new_blob: String,
}

async fn changes(worktree: &Path, step: &Move) -> Result<Vec<Change>> {
    let raw =
        Git::new(worktree, ["diff-tree", "-r", "-z", &step.from.to_string(), &step.to.to_string()]).text().await?;
    let change = |&[facts, path]: &[&str; 2]| Change {
        path: path.to_owned(),
        is_new: facts.ends_with('A'),
        new_blob: facts.split(' ').nth(3).unwrap_or_default().to_owned(),
    };
    Ok(raw.split('\0').collect::<Vec<_>>().as_chunks().0.iter().map(change).collect())
}

/// Git would overwrite ignored files without asking.
async fn untracked_in_the_way(worktree: &Path, changes: &[Change]) -> Result<Vec<String>> {
    let mut occupied = Vec::new();
    for path in changes.iter().filter(|change| change.is_new).map(|change| Path::new(&change.path)) {
        let is_taken = |place: &&Path| {
            worktree.join(place).symlink_metadata().is_ok_and(|found| *place == path || !found.is_dir())
        };
        occupied.extend(path.ancestors().filter(is_taken).map(Path::as_os_str));
    }
    let mut untracked = Vec::new();
    for some in occupied.chunks(500) {
        let list = Git::new(worktree, ["ls-files", "-z", "--others", "--"].map(AsRef::as_ref).iter().chain(some))
            .text()
            .await?;
        untracked.extend(list.split_terminator('\0').map(String::from));
    }
    Ok(untracked)
}

/// Waits for a landing that is under way, undoes one that died, and returns the empty, locked journal.
pub async fn recover(repository: &Repository) -> Result<File> {
    let mut journal =
        File::options().create(true).read(true).append(true).open(repository.state_dir().join("landing"))?;
    journal.lock()?;
    let mut entry = Vec::new();
    journal.read_to_end(&mut entry)?;
    if let Ok(step) = serde_json::from_slice::<Move>(&entry) {
        let began = journal.metadata()?.modified()?;
        let mut locks = vec![repository.git_dir.join(format!("refs/heads/{}.lock", step.branch))];
        let git_dirs = repository.worktree_of(&step.branch).await?.into_iter().chain([repository.root.clone()]);
        locks.extend(
            git_dirs.flat_map(|worktree| ["HEAD.lock", "index.lock"].map(|name| git_dir_of(&worktree).join(name))),
        );
        for lock in locks {
            let made = lock.metadata().and_then(|lock| lock.modified());
            if made.is_ok_and(|made| made.duration_since(began).is_ok_and(|after| after.as_secs() < 60)) {
                fs::remove_file(lock)?;
            }
        }
        if repository.branch(&step.branch).await? == Some(step.from) {
            put_back(repository, &step, false).await?;
        }
    }
    journal.set_len(0)?;
    Ok(journal)
}

/// Restores the files that an unfinished landing wrote. One with other content is the user's, and stays,
/// unless the landing failed `just_now` and the file is the start of what it was writing.
async fn put_back(repository: &Repository, step: &Move, just_now: bool) -> Result<()> {
    let Some(worktree) = repository.worktree_of(&step.branch).await? else { return Ok(()) };
    for Change { path, is_new, new_blob } in changes(&worktree, step).await? {
        let content = fs::read(worktree.join(&path)).unwrap_or_default();
        let is_ours = content.is_empty()
            || Git::new(&worktree, ["hash-object", "--", &path]).text().await? == new_blob
            || just_now
                && Git::new(&worktree, ["cat-file", "blob", &new_blob])
                    .bytes()
                    .await
                    .is_ok_and(|new| new.starts_with(&content));
        if is_ours && is_new {
            if let Err(error) = fs::remove_file(worktree.join(&path)) {
                tracing::debug!("the landing left no {path} to remove: {error}");
            }
            Git::new(&worktree, ["update-index", "--force-remove", "--", &path]).run().await?;
        } else if is_ours {
            Git::new(&worktree, ["restore", "--staged", "--worktree", &format!("--source={}", step.from), "--", &path])
                .run()
                .await?;
        }
    }
    Ok(())
}
