//! The sandbox's worktree and its private git directory, driven by the image's own `git`.

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::{
    core::{commit::Commit, record::Unmerged},
    link::{Checkout, KIT, WORKTREE},
};

/// Files in an image get new inodes and change times, which git must not take for edits.
const CONFIG: &str = "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tcheckStat = minimal\n\
    \ttrustctime = false\n\tfsync = none\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n\
    [user]\n\tname = Atoll agent\n\temail = agent@atoll.invalid\n";

/// What a test run leaves. Where no `.gitignore` names it, it would land, and conflict with every other issue's.
const CACHES: &str = "__pycache__/\n";

fn scratch_with(bytes: &[u8]) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn command(args: &[&str]) -> Command {
    let mut git = Command::new("git");
    git.args(["-c", "core.hooksPath=/dev/null", "-c", "commit.gpgsign=false", "--literal-pathspecs"]).args(args);
    git.current_dir(WORKTREE).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    git
}

async fn output(git: &mut Command) -> Result<String> {
    let output = git.spawn().context("cannot run git in the sandbox")?.wait_with_output().await?;
    ensure!(output.status.success(), "git failed in the sandbox: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub async fn git(args: &[&str]) -> Result<String> {
    output(&mut command(args)).await
}

fn git_path(name: &str) -> PathBuf {
    Path::new(WORKTREE).join(".git").join(name)
}

pub fn append(path: &Path, text: &str) -> Result<()> {
    Ok(File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())?)
}

/// Makes an empty repository in `folder`, without the cost of running git.
pub fn init(folder: &Path) -> Result<()> {
    let git_dir = folder.join(".git");
    for part in ["objects/pack", "refs/heads", "info"] {
        fs::create_dir_all(git_dir.join(part))?;
    }
    fs::write(git_dir.join("HEAD"), "ref: refs/heads/unborn\n")?;
    fs::write(git_dir.join("info/exclude"), CACHES)?;
    let lfs = |verb| format!("\t{verb} = sh {KIT}/start lfs {verb}\n");
    Ok(fs::write(git_dir.join("config"), format!("{CONFIG}[filter \"lfs\"]\n{}{}", lfs("clean"), lfs("smudge")))?)
}

pub async fn check_out(order: &Checkout, pack: File) -> Result<()> {
    let folder = Path::new(WORKTREE).join(&order.folder);
    if !folder.join(".git").exists() {
        init(&folder)?;
    }
    if !order.shallow.is_empty() {
        append(&folder.join(".git/shallow"), &order.shallow.iter().map(|cut| format!("{cut}\n")).collect::<String>())?;
    }
    if pack.metadata()?.len() > 0 {
        output(command(&["index-pack", "--stdin"]).current_dir(&folder).stdin(pack)).await?;
    }
    // `git checkout` would look at every file. This looks only at those that differ.
    let (from, commit) = (order.from.map(String::from), order.commit.to_string());
    let read_tree =
        async |args: &[&str]| output(command(&[&["read-tree", "-u"], args].concat()).current_dir(&folder)).await;
    let is_done = match &from {
        Some(from) => *from == commit || read_tree(&["-m", from, &commit]).await.is_ok(),
        None => false,
    };
    if !is_done {
        read_tree(&["--reset", &commit]).await?;
    }
    // The branch of the snapshot is not the agent's to build on.
    _ = fs::remove_dir_all(folder.join(".git/refs/heads"));
    let branch = folder.join(".git/refs/heads").join(&order.branch);
    fs::create_dir_all(branch.parent().unwrap_or(&folder))?;
    fs::write(branch, format!("{commit}\n"))?;
    fs::write(folder.join(".git/HEAD"), format!("ref: refs/heads/{}\n", order.branch))?;
    if !order.unmerged.is_empty() {
        reopen_merge(&order.unmerged).await?;
    }
    Ok(())
}

/// Turns the commit of a merge in progress back into the state in which `git merge` would have stopped.
async fn reopen_merge(unmerged: &[Unmerged]) -> Result<()> {
    let theirs = git(&["rev-parse", "HEAD^2"]).await?;
    git(&["reset", "-q", "--soft", "HEAD^1"]).await?;
    fs::write(git_path("MERGE_HEAD"), theirs)?;
    fs::write(git_path("MERGE_MSG"), "Merge the target branch\n")?;
    let removals = unmerged.iter().map(|entry| format!("0 {}\t{}\0", git2::Oid::ZERO_SHA1, entry.path));
    let stages =
        unmerged.iter().map(|Unmerged { path, stage, mode, blob }| format!("{mode:o} {blob} {stage}\t{path}\0"));
    let entries = scratch_with(removals.chain(stages).collect::<String>().as_bytes())?;
    output(command(&["update-index", "-z", "--index-info"]).stdin(entries)).await.map(drop)
}

/// Commits whatever the agent left. A merge that is still unresolved becomes a commit beside the branch,
/// which comes with its unmerged entries. An agent that `claimed` to be done need not have run `git add`.
pub async fn commit_all(claimed: bool) -> Result<(Commit, Vec<Unmerged>)> {
    // Every process of the agent's has ended, so these are stale.
    for lock in ["index.lock", "HEAD.lock"] {
        _ = fs::remove_file(git_path(lock));
    }
    if git_path("rebase-merge").exists() || git_path("rebase-apply").exists() {
        git(&["rebase", "--abort"]).await?;
    }
    let status = git(&["status", "--porcelain=v2", "--branch", "-z", "-unormal", "--ignore-submodules=dirty"]).await?;
    let merging = git_path("MERGE_HEAD").exists();
    if !merging && status.split_terminator('\0').all(|line| line.starts_with('#')) {
        let head = status.split('\0').find_map(|line| line.strip_prefix("# branch.oid "));
        return Ok((head.context("git status named no commit")?.parse()?, Vec::new()));
    }
    let unmerged = if merging { unmerged().await? } else { Vec::new() };
    // A conflict that never had markers, such as over a deleted or a binary file, is settled only by `git add`.
    let sides = |path: &str| {
        unmerged.iter().filter(|entry| entry.path == path && entry.stage > 1 && entry.mode != 0o120000).count()
    };
    let is_open = |entry: &&Unmerged| !claimed || sides(&entry.path) < 2 || !is_clean_text(&entry.path);
    let unmerged: Vec<_> = unmerged.iter().filter(is_open).cloned().collect();
    if unmerged.is_empty() {
        git(&["add", "-A"]).await?;
        git(&["commit", "-q", "--allow-empty", "-m", crate::core::message::LEFTOVERS]).await?;
        return Ok((git(&["rev-parse", "HEAD"]).await?.trim().parse()?, unmerged));
    }
    let index = git_path("index.checkpoint");
    fs::copy(git_path("index"), &index)?;
    output(command(&["add", "-A"]).env("GIT_INDEX_FILE", &index)).await?;
    let tree = output(command(&["write-tree"]).env("GIT_INDEX_FILE", &index)).await?;
    let head = git(&["commit-tree", tree.trim(), "-p", "HEAD", "-p", "MERGE_HEAD", "-m", "Merge in progress"]).await?;
    Ok((head.trim().parse()?, unmerged))
}

async fn unmerged() -> Result<Vec<Unmerged>> {
    let parse = |line: &str| {
        let (fields, path) = line.split_once('\t')?;
        let [mode, blob, stage] = fields.split(' ').collect::<Vec<_>>()[..] else { return None };
        let mode = u32::from_str_radix(mode, 8).ok()?;
        Some(Unmerged { path: path.into(), stage: stage.parse().ok()?, mode, blob: blob.into() })
    };
    Ok(git(&["ls-files", "-u", "-z"]).await?.split('\0').filter_map(parse).collect())
}

fn is_clean_text(path: &str) -> bool {
    fs::read(Path::new(WORKTREE).join(path))
        .is_ok_and(|content| !content.contains(&0) && crate::core::text::conflict_markers(&content) == 0)
}

/// The objects that lead from `known` to `head`. Nothing at all, if there are none.
pub async fn pack(head: Commit, known: Commit) -> Result<File> {
    let mut pack = tempfile::tempfile()?;
    if head != known {
        let range = scratch_with(format!("{head}\n^{known}\n").as_bytes())?;
        let mut git = command(&["pack-objects", "-q", "--revs", "--stdout", "--window=0"]);
        output(git.stdin(range).stdout(pack.try_clone()?)).await?;
        pack.rewind()?;
    }
    Ok(pack)
}

/// Git reads again every file that is as new as the index, in each sandbox. Make the index newer.
pub async fn settle() -> Result<()> {
    tokio::time::sleep(Duration::from_millis(1010)).await;
    Ok(File::options().append(true).open(git_path("index"))?.set_modified(SystemTime::now())?)
}
