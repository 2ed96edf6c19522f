//! Keeping the branch from linking to a submodule's commit that exists only in this sandbox.

use anyhow::Result;

use super::Checkpointer;
use crate::{
    core::{commit::Commit, message::LEFTOVERS},
    git::trees::SUBMODULE,
    worker::worktree::{AGENT_EMAIL, Worktree},
};

impl Checkpointer<'_> {
    /// Returns the branch's new head. A link to a commit that the agent fetched stays.
    pub(super) async fn undo_submodule_commits(&mut self, head: Commit) -> Result<Commit> {
        let mut has_undone = false;
        // The branch may have been reset to an old commit, which came without its files.
        for change in self.objects.changes(Some(self.order.start), head).unwrap_or_default() {
            let Some(link) = change.new.filter(|new| new.mode == SUBMODULE) else { continue };
            let folder = change.name();
            let submodule = Worktree::at(self.worktree.root.join(&*folder));
            let Some(shared) = commit_under_local_ones(&submodule, Commit(link.id)).await else { continue };
            let name = self.save_copy(&submodule.root, &format!("submodule-{folder}"), None).await?;
            submodule.git(&["reset", "-q", "--soft", &shared.to_string()]).await?;
            self.worktree.git(&["update-index", "--cacheinfo", &format!("160000,{shared},{folder}")]).await?;
            self.remark(format!(
                "A commit inside the submodule {folder} cannot land, since nobody else could fetch it. The link was \
                 put back, and the branch `{name}` has the files. If the issue needs that change, call `blocked`."
            ));
            has_undone = true;
        }
        if has_undone {
            self.worktree.git(&["commit", "-q", "--allow-empty", "-m", LEFTOVERS]).await?;
        }
        self.head()
    }
}

/// If `link` was made in this sandbox, the nearest commit behind it that was not.
async fn commit_under_local_ones(submodule: &Worktree, link: Commit) -> Option<Commit> {
    if !submodule.root.join(".git").exists() {
        return None;
    }
    // The agent may have committed under another name.
    let reflog = submodule.git(&["log", "--walk-reflogs", "--format=%H %gs", "HEAD"]).await.unwrap_or_default();
    let is_local = |commit: &str, email: &str| email == AGENT_EMAIL || reflog.contains(&format!("{commit} commit"));
    let history = submodule.git(&["log", "--first-parent", "--format=%H %ce", &link.to_string()]).await.ok()?;
    let mut commits = history.lines().filter_map(|line| line.split_once(' '));
    let (shared, _) = commits.find(|(commit, email)| !is_local(commit, email))?;
    shared.parse().ok().filter(|&shared| shared != link)
}
