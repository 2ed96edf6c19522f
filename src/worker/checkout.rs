//! Taking in the commits that the coordinator sends, and checking one of them out.

use std::{
    collections::BTreeMap,
    fs::{self, File},
};

use anyhow::Result;

use super::{
    setup_artifacts::Artifacts,
    worktree::{AGENT_EXCLUDES, START_REF, USER_EXCLUDES, Worktree, append, input, output},
};
use crate::{
    core::{checkpoint::Saved, commit::Commit, record::Unmerged},
    link::{Checkout, CheckoutFiles, SentHistory},
};

pub async fn check_out(top: &Worktree, order: &Checkout, pack: File) -> Result<()> {
    let worktree = Worktree::at(top.root.join(&order.folder));
    if !worktree.root.join(".git").exists() {
        worktree.init()?;
    }
    fs::write(worktree.git_path(USER_EXCLUDES), &order.excludes)?;
    Artifacts::load(&worktree).write_ignore_rules(&worktree)?;
    if !order.history.shallow.is_empty() {
        let cuts: String = order.history.shallow.iter().map(|cut| format!("{cut}\n")).collect();
        append(&worktree.git_path("shallow"), &cuts)?;
    }
    if pack.metadata()?.len() > 0 {
        let printed = output(worktree.command(&["index-pack", "--stdin"]).stdin(pack)).await?;
        if !order.history.stand_ins.is_empty() {
            mark_as_partial(&worktree, printed.trim().trim_start_matches("pack\t")).await?;
        }
        add_packed_refs(&worktree, &order.history)?;
    }
    update_files(&worktree, order.files, order.commit).await?;

    // The branch of the snapshot is not the agent's to build on.
    fs::remove_dir_all(worktree.git_path("refs/heads"))?;
    let branch = format!("refs/heads/{}", order.branch);
    worktree.write_ref(&branch, &order.commit.to_string())?;
    worktree.write_ref(START_REF, &order.commit.to_string())?;
    worktree.write_ref("HEAD", &format!("ref: {branch}"))?;
    for (name, commit) in &order.refs {
        worktree.write_ref(name, &commit.to_string())?;
    }
    restore_saved(&worktree, &order.saved).await?;
    if let Some(rules) = order.saved.iter().find(|one| one.name == Saved::EXCLUDES) {
        fs::write(worktree.git_path(AGENT_EXCLUDES), worktree.objects()?.read(rules.commit, AGENT_EXCLUDES)?)?;
    }
    if !order.unmerged.is_empty() {
        reopen_merge(&worktree, &order.unmerged).await?;
    }
    Ok(())
}

pub async fn update_files(worktree: &Worktree, before: CheckoutFiles, commit: Commit) -> Result<()> {
    let wanted = commit.to_string();
    match before {
        CheckoutFiles::Commit(from) if from == commit => return Ok(()),
        // `git checkout` would look at every file. This looks only at those that differ, and fails if one of them
        // is in the way of something that `setup` left.
        CheckoutFiles::Commit(from) => {
            if worktree.git(&["read-tree", "-u", "-m", &from.to_string(), &wanted]).await.is_err() {
                worktree.git(&["read-tree", "-u", "--reset", &wanted]).await?;
            }
            return Ok(());
        }
        CheckoutFiles::Nothing => worktree.git(&["read-tree", "-u", "--reset", &wanted]).await?,
        CheckoutFiles::Edited => worktree.git(&["read-tree", &wanted]).await?,
    };
    Ok(())
}

/// Tells git that the pack's commits lack their files on purpose, as in a partial clone. Otherwise `git gc` and
/// `git fsck` take the repository for broken.
async fn mark_as_partial(worktree: &Worktree, pack: &str) -> Result<()> {
    fs::write(worktree.git_path(&format!("objects/pack/pack-{pack}.promisor")), "")?;
    worktree.git(&["config", "extensions.partialClone", "old-files-are-not-in-this-sandbox"]).await?;
    Ok(())
}

/// Adds the tags, and has git show a stand-in for each commit that came without its files. `git blame` and
/// `git log -p` then stop there, as they do in a shallow clone, while `git describe` walks on.
fn add_packed_refs(worktree: &Worktree, history: &SentHistory) -> Result<()> {
    let path = worktree.git_path("packed-refs");
    if history.tags.is_empty() && history.stand_ins.is_empty() && !path.exists() {
        return Ok(());
    }
    let packed = fs::read_to_string(&path).unwrap_or_default();
    let mut refs = BTreeMap::new();
    for (id, name) in packed.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' ')) {
        refs.insert(name.to_owned(), id.to_owned());
    }
    refs.extend(history.tags.iter().cloned());
    for (commit, stand_in) in &history.stand_ins {
        refs.insert(format!("refs/replace/{commit}"), stand_in.to_string());
    }
    for commit in &history.complete {
        refs.remove(&format!("refs/replace/{commit}"));
    }
    let lines: String = refs.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
    Ok(fs::write(path, format!("# pack-refs with: sorted \n{lines}"))?)
}

pub async fn restore_saved(worktree: &Worktree, saved: &[Saved]) -> Result<()> {
    for one in saved.iter().rev() {
        let commit = one.commit.to_string();
        worktree.git(&["update-ref", "--create-reflog", "-m", &one.subject, "--", &one.name, &commit]).await?;
    }
    Ok(())
}

/// Turns the commit of a merge in progress back into the state in which `git merge` would have stopped.
pub async fn reopen_merge(worktree: &Worktree, unmerged: &[Unmerged]) -> Result<()> {
    let theirs = worktree.git(&["rev-parse", "HEAD^2"]).await?;
    worktree.git(&["reset", "-q", "--soft", "HEAD^1"]).await?;
    fs::write(worktree.git_path("MERGE_HEAD"), theirs)?;
    fs::write(worktree.git_path("MERGE_MSG"), "Merge the target branch\n")?;
    let removals = unmerged.iter().map(|entry| format!("0 {}\t{}\0", git2::Oid::ZERO_SHA1, entry.path));
    let stages =
        unmerged.iter().map(|Unmerged { path, stage, mode, blob }| format!("{mode:o} {blob} {stage}\t{path}\0"));
    let entries = input(removals.chain(stages).collect::<String>())?;
    output(worktree.command(&["update-index", "-z", "--index-info"]).stdin(entries)).await?;
    Ok(())
}
