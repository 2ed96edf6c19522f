//! Ending a rebase, bisect, `am`, cherry-pick or revert that the agent left in progress.

use anyhow::Result;

use super::Checkpointer;
use crate::core::text;

impl Checkpointer<'_> {
    pub(super) async fn end_operation(&mut self) -> Result<()> {
        let worktree = self.worktree;
        let has = |name| worktree.git_path(name).exists();
        if has("rebase-apply/applying") {
            self.end_am().await?;
        } else if has("rebase-merge") || has("rebase-apply") {
            self.set_aside("rebase").await?;
            if worktree.git(&["rebase", "--abort"]).await.is_err() {
                // This leaves HEAD detached, and the return to the branch deals with that.
                worktree.git(&["rebase", "--quit"]).await?;
            }
            self.remark("A rebase was in progress. It was aborted, so your branch is as it was before.".into());
        }
        if has("CHERRY_PICK_HEAD") || has("REVERT_HEAD") || has("sequencer") {
            worktree.git(&["cherry-pick", "--quit"]).await?;
            self.remark(
                "A cherry-pick or revert was in progress. It was ended where it stood, and its files were committed \
                 as they were, with any conflict markers. Commits that it had yet to reach were not applied."
                    .into(),
            );
        }
        if has("BISECT_START") {
            self.end_bisect().await?;
        }
        Ok(())
    }

    /// Keeps the edits and the commits that exist only at a detached HEAD, which is about to be left.
    async fn set_aside(&mut self, operation: &str) -> Result<()> {
        self.stash_edits(&format!("Edits during a {operation}")).await?;
        self.save_detached_head(operation).await
    }

    async fn end_bisect(&mut self) -> Result<()> {
        let log = self.worktree.git(&["bisect", "log"]).await.unwrap_or_default();
        let steps: Vec<_> = log.lines().filter(|line| !line.starts_with('#')).collect();
        if self.objects.current_branch().is_none() {
            self.set_aside("bisect").await?;
        }
        self.worktree.git(&["bisect", "reset"]).await?;
        self.remark(format!(
            "A bisect was in progress, and was reset. It had got to: {}",
            text::tail(&steps.join("; "), 300)
        ));
        Ok(())
    }

    /// The patches that applied are commits already. One that half applied must not leave its markers in the change.
    async fn end_am(&mut self) -> Result<()> {
        self.worktree.git(&["am", "--quit"]).await?;
        self.remark("`git am` had stopped at a patch. That patch and those after it were not applied.".into());
        let mut conflicted: Vec<_> = self.unmerged_entries().await?.into_iter().map(|entry| entry.path).collect();
        conflicted.dedup();
        conflicted.retain(|path| !self.is_clean_text(path));
        if conflicted.is_empty() {
            return Ok(());
        }
        let name = self.save_copy(&self.worktree.root.clone(), "am", Some(self.head()?)).await?;
        self.remark(format!("Its conflicts in {} were undone. The branch `{name}` has them.", text::list(&conflicted)));
        self.set_apart.insert(format!("refs/heads/{name}"));
        self.worktree.reset_paths(self.head()?, &conflicted).await?;
        let tree = self.objects.tree_of(self.head()?)?;
        for path in &conflicted {
            if self.objects.entry(tree, path)?.is_some() {
                self.worktree.git(&["checkout-index", "-f", "--", path]).await?;
            } else if self.worktree.root.join(path).exists() {
                std::fs::remove_file(self.worktree.root.join(path))?;
            }
        }
        Ok(())
    }
}
