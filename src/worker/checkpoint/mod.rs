//! Turning whatever state an agent left its repository in into commits that can leave the sandbox.
//!
//! Afterwards the branch is checked out and holds its base. No operation is in progress, except a merge of the
//! target that is still unresolved. So the next iteration finds the same, in this sandbox or in a new one. All that
//! had to be moved or left out is told in remarks, which go into the next prompt.

mod branch;
mod files;
mod history;
mod ignored;
mod index;
mod operations;
mod other_checkouts;
mod repair;
mod saved;
mod submodules;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, fs::File, io::Seek};

use anyhow::{Context, Result};

use super::{
    setup_artifacts::PreparedFile,
    worktree::{START_REF, Worktree, input, output},
};
use crate::{
    core::{commit::Commit, text},
    git::Objects,
    link::{Checkpoint, CheckpointOrder},
};

struct Checkpointer<'a> {
    worktree: &'a Worktree,
    objects: Objects,
    order: &'a CheckpointOrder,
    prepared: &'a [PreparedFile],
    /// The folders of linked worktrees and clones inside the worktree, which are no part of the change.
    other_checkouts: Vec<String>,
    /// Refs that are saved, but whose work the agent cannot have meant to be on its branch.
    set_apart: HashSet<String>,
    remarks: Vec<String>,
    /// The branch may not hold what the agent believes, for another reason than a stash or a side branch.
    needs_another_look: bool,
}

/// Returns the checkpoint, and a pack of the objects that the coordinator lacks.
pub async fn make(
    worktree: &Worktree,
    order: &CheckpointOrder,
    prepared: &[PreparedFile],
) -> Result<(Checkpoint, File)> {
    let objects = repair::open_repository(worktree)?;
    objects.tree_of(order.start).context("the git directory lacks the commit on which the iteration began")?;
    if let Some(head) = objects.resolve("HEAD").filter(|&head| objects.has_files(head)) {
        // This walk is bounded, and git's own are not. A few objects can name billions of files.
        objects.changes(Some(order.start), head)?;
    }
    let mut checkpointer = Checkpointer {
        worktree,
        objects,
        order,
        prepared,
        other_checkouts: Vec::new(),
        set_apart: HashSet::new(),
        remarks: Vec::new(),
        needs_another_look: false,
    };
    let checkpoint = match checkpointer.run().await {
        Ok(checkpoint) => checkpoint,
        Err(error) => {
            checkpointer.reset_git_state().await?;
            checkpointer.needs_another_look = true;
            checkpointer.remark(format!(
                "Git's index, its settings and any operation in progress were reset, and the files were committed as \
                 they were. The cause: {}",
                text::head(&text::one_line(&format!("{error:#}")), 300)
            ));
            checkpointer.run().await?
        }
    };
    let pack = checkpointer.pack(&checkpoint).await?;
    worktree.write_ref(START_REF, &checkpoint.head.to_string())?;
    Ok((checkpoint, pack))
}

impl Checkpointer<'_> {
    async fn run(&mut self) -> Result<Checkpoint> {
        self.repair_index().await?;
        self.free_reserved_names().await?;
        self.save_linked_worktrees().await?;
        self.end_operation().await?;
        self.return_to_branch().await?;
        let (mut head, mut unmerged) = self.commit_edits().await?;
        if unmerged.is_empty() {
            head = self.undo_submodule_commits(head).await?;
            (head, unmerged) = self.return_to_base(head).await?;
        }
        self.save_dropped_work(head).await?;
        self.remark_on_markers(head, &unmerged)?;
        self.look_over_artifacts(head).await?;
        let mut saved = self.list_saved(head).await?;
        self.leave_out_what_cannot_be_kept(&mut head, &mut saved).await?;
        let has_loose_work = self.needs_another_look || saved.iter().any(|one| self.is_loose(one, head));
        Ok(Checkpoint { head, unmerged, saved, remarks: std::mem::take(&mut self.remarks), has_loose_work })
    }

    /// The coordinator has these commits, and all behind them.
    fn known(&self) -> Vec<Commit> {
        let saved = self.order.saved.iter().filter(|&&commit| self.objects.tree_of(commit).is_ok());
        [self.order.start, self.order.base].into_iter().chain(saved.copied()).collect()
    }

    /// An empty file if there is nothing new.
    async fn pack(&self, checkpoint: &Checkpoint) -> Result<File> {
        let known = self.known();
        let tips = checkpoint.saved.iter().map(|one| one.commit).chain([checkpoint.head]);
        let mut range: String = tips.filter(|tip| !known.contains(tip)).map(|tip| format!("{tip}\n")).collect();
        let mut pack = tempfile::tempfile()?;
        if !range.is_empty() {
            range.extend(known.iter().map(|commit| format!("^{commit}\n")));
            let mut git = self.worktree.command(&["pack-objects", "-q", "--revs", "--stdout", "--window=0"]);
            output(git.stdin(input(range)?).stdout(pack.try_clone()?)).await?;
            pack.rewind()?;
        }
        Ok(pack)
    }

    fn head(&self) -> Result<Commit> {
        self.objects.resolve("HEAD").context("the sandbox has no commit checked out")
    }

    fn remark(&mut self, remark: String) {
        if !self.remarks.contains(&remark) {
            self.remarks.push(remark);
        }
    }
}
