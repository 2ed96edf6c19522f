//! Getting back onto the branch, from wherever the agent went.

use anyhow::Result;

use super::Checkpointer;
use crate::core::commit::Commit;

impl Checkpointer<'_> {
    pub(super) async fn return_to_branch(&mut self) -> Result<()> {
        let branch = self.order.branch.as_str();
        let current = self.objects.current_branch();
        let head = self.objects.resolve("HEAD");
        if current.as_deref() == Some(branch) && head.is_some() {
            return Ok(());
        }
        // The agent may have renamed or deleted the branch.
        let own = self.objects.resolve(&format!("refs/heads/{branch}")).unwrap_or(self.order.start);
        let place = current.as_ref().map_or("a detached HEAD".into(), |name| format!("the branch `{name}`"));
        match head {
            Some(head) if self.objects.is_ancestor(own, head) => {
                self.attach_head(head).await?;
                self.remark(format!("You were on {place}. Your own branch was moved there, and checked out."));
            }
            // It began again elsewhere and finished there, so that is the work which it has tested.
            Some(head) if self.order.claimed && self.has_diverged(own, head) => {
                let name = self.save_branch("earlier-work", own).await?;
                self.attach_head(head).await?;
                self.remark(format!(
                    "You were on {place}. Your own branch was moved there; `{name}` has what it held."
                ));
            }
            _ if current.as_deref() == Some(branch) => self.attach_head(own).await?,
            _ => {
                if current.is_some() {
                    self.commit_edits().await?;
                } else {
                    self.stash_edits("Edits on a detached HEAD").await?;
                    self.save_detached_head("detached").await?;
                }
                self.worktree.git(&["read-tree", "-u", "--reset", &own.to_string()]).await?;
                self.attach_head(own).await?;
                self.remark(format!("You were on {place}, which lacks some of your work. You are back on `{branch}`."));
            }
        }
        Ok(())
    }

    fn has_diverged(&self, own: Commit, head: Commit) -> bool {
        self.objects.is_ancestor(self.order.base, head) && !self.objects.is_ancestor(head, own)
    }

    /// Puts the branch at `commit` and HEAD on the branch. No file changes.
    async fn attach_head(&self, commit: Commit) -> Result<()> {
        let branch = format!("refs/heads/{}", self.order.branch);
        self.worktree.git(&["update-ref", &branch, &commit.to_string()]).await?;
        self.worktree.git(&["symbolic-ref", "HEAD", &branch]).await?;
        Ok(())
    }
}
