//! What is ignored in a sandbox though the project does not ignore it: by the agent's own rules, or because `setup` or
//! `prepare` made it.

use std::fs;

use anyhow::Result;

use super::Checkpointer;
use crate::{
    core::{checkpoint::Saved, commit::Commit, objection::build_output, text},
    worker::{setup_artifacts::Artifacts, worktree::AGENT_EXCLUDES},
};

impl Checkpointer<'_> {
    /// The agent's own rules must hold in its next sandbox too, or the scratch files that it makes there would land.
    pub(super) async fn save_ignore_rules(&mut self) -> Result<Option<Saved>> {
        let rules = fs::read(self.worktree.git_path(AGENT_EXCLUDES)).unwrap_or_default();
        if rules.is_empty() {
            return Ok(None);
        }
        let is_current = |&commit: &Commit| self.objects.read(commit, AGENT_EXCLUDES).is_ok_and(|kept| kept == rules);
        let subject = "Ignore rules";
        let commit = match self.objects.resolve(Saved::EXCLUDES).filter(is_current) {
            Some(commit) => commit,
            None => self.objects.commit_files(None, &[(AGENT_EXCLUDES, rules)], subject)?,
        };
        self.worktree.git(&["update-ref", Saved::EXCLUDES, &commit.to_string()]).await?;
        self.set_apart.insert(Saved::EXCLUDES.into());
        Ok(Some(Saved { name: Saved::EXCLUDES.into(), commit, subject: subject.into() }))
    }

    /// Tells the agent of the artifacts that it has deleted or edited, since `git status` does not.
    pub(super) async fn look_over_artifacts(&mut self, head: Commit) -> Result<()> {
        let mut artifacts = Artifacts::load(self.worktree);
        let deleted = artifacts.take_deleted(self.worktree);
        if !deleted.is_empty() {
            self.remark(format!(
                "You deleted what `setup` or `prepare` had made: {}. If it is missing and you need it, run those \
                 commands from atoll.toml again.",
                text::list(&deleted)
            ));
        }
        let edited = artifacts.take_edited(self.worktree);
        if !deleted.is_empty() || !edited.is_empty() {
            artifacts.store(self.worktree)?;
        }

        let tree = self.objects.tree_of(head)?;
        let mut files = Vec::new();
        for path in edited.iter().filter(|path| !build_output::is_written_by_tools(path)) {
            if self.objects.entry(tree, path)?.is_none() {
                files.push((path.as_str(), fs::read(self.worktree.root.join(path))?));
            }
        }
        if files.is_empty() {
            return Ok(());
        }
        let commit = self.objects.commit_files(Some(head), &files, "Edits to files that setup or prepare made")?;
        let name = self.save_branch("ignored-edits", commit).await?;
        self.remark(format!(
            "`setup` or `prepare` made {}, so git ignores your edits there. They are on the branch `{name}`. If such a \
             file belongs in the project, add it with `git add -f`.",
            text::list(files.iter().map(|(path, _)| path))
        ));
        Ok(())
    }
}
