//! Linked worktrees, clones and nested repositories that the agent made.

use std::{fs, path::Path};

use anyhow::Result;

use super::{Checkpointer, files::Status};
use crate::{
    core::commit::Commit,
    worker::worktree::{Worktree, output},
};

const EMPTY_BLOB: &str = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";

impl Checkpointer<'_> {
    /// A linked worktree is never part of the change. Its branch is saved like any other, and its edits beside that.
    pub(super) async fn save_linked_worktrees(&mut self) -> Result<()> {
        for entry in fs::read_dir(self.worktree.git_path("worktrees")).into_iter().flatten().flatten() {
            let read = |name| fs::read_to_string(entry.path().join(name)).unwrap_or_default().trim().to_owned();
            let link = entry.path().join(read("gitdir"));
            let Some(folder) = link.parent().filter(|_| link.is_file()).map(Path::canonicalize).transpose()? else {
                continue;
            };
            if let Ok(inside) = folder.strip_prefix(&self.worktree.root) {
                self.other_checkouts.push(inside.to_string_lossy().into_owned());
            }
            let head = read("HEAD");
            let head = head.trim_start_matches("ref: ");
            self.set_apart.insert(head.to_owned());
            let name = format!("worktree-{}", entry.file_name().display());
            let name = self.save_copy(&folder, &name, self.objects.resolve(head)).await?;
            self.set_apart.insert(format!("refs/heads/{name}"));
            self.remark(format!(
                "The worktree at {} is no part of your change, and may be gone. Any work in it is on the branch `{name}`.",
                folder.display()
            ));
        }
        Ok(())
    }

    /// Git would commit each of these folders as a link to a commit that exists nowhere else. Returns whether one now
    /// counts as a plain folder, in which there may be further repositories.
    pub(super) async fn open_nested_repositories(&mut self, folders: &[String]) -> Result<bool> {
        let modules = fs::read_to_string(self.worktree.root.join(".gitmodules")).unwrap_or_default();
        let is_submodule = |folder: &str| modules.lines().any(|line| line.trim() == format!("path = {folder}"));
        let mut has_opened = false;
        for folder in folders.iter().filter(|folder| !is_submodule(folder)) {
            self.worktree.git(&["update-index", "--force-remove", "--", folder]).await?;
            let nested = Worktree::at(self.worktree.root.join(folder));
            if self.other_checkouts.contains(folder) || !nested.root.join(".git").exists() {
                continue;
            }
            if nested.git(&["config", "--local", "remote.origin.url"]).await.is_ok() {
                self.save_clone(folder).await?;
            } else {
                self.take_in_repository(folder).await?;
                has_opened = true;
            }
        }
        Ok(has_opened)
    }

    /// Agents clone a project to read it or to compare with it, far more often than to add it to this one.
    async fn save_clone(&mut self, folder: &str) -> Result<()> {
        self.other_checkouts.push(folder.to_owned());
        let name = self.save_copy(&self.worktree.root.join(folder), &format!("clone-{folder}"), None).await?;
        self.remark(format!(
            "{folder}/ is a clone, so it is no part of your change, and may be gone. The branch `{name}` has its files. \
             If they belong in the project, put them there without a `.git`."
        ));
        Ok(())
    }

    /// A project generator runs `git init`, but its files belong to the change.
    async fn take_in_repository(&mut self, folder: &str) -> Result<()> {
        // Git looks inside a nested repository once the index has a path in it. `git add -A` drops this one again.
        let placeholder = format!("100644,{EMPTY_BLOB},{folder}/.atoll-placeholder");
        self.worktree.git(&["update-index", "--add", "--replace", "--cacheinfo", &placeholder]).await?;
        let name = self.free_branch_name(&format!("history-{folder}"));
        let fetch = ["fetch", "-q", "--no-tags", &format!("./{folder}"), &format!("HEAD:refs/heads/{name}")];
        let history = match self.worktree.git(&fetch).await {
            Ok(_) => format!(" Its commits so far are on the branch `{name}`."),
            Err(_no_commits) => String::new(),
        };
        self.set_apart.insert(format!("refs/heads/{name}"));
        self.remark(format!(
            "{folder}/ was a repository of its own. Its files are now part of your change, and its `.git` may be gone.{history}"
        ));
        Ok(())
    }

    /// Commits the files under `folder` as they are, on a branch of their own, and returns the branch's name. Neither
    /// the folder nor its index changes.
    pub(super) async fn save_copy(&mut self, folder: &Path, name: &str, parent: Option<Commit>) -> Result<String> {
        let source = Worktree::at(folder);
        let status = Status::of(&source).await.unwrap_or_default();
        let mut skipped = self.too_large(folder, &status.files).await?;
        skipped.extend(status.repositories);
        let scratch = tempfile::tempdir_in(self.worktree.root.join(".git"))?;
        let git = |args: &[&str]| {
            let mut git = source.command(args);
            git.env("GIT_DIR", self.worktree.root.join(".git")).env("GIT_WORK_TREE", folder);
            git.env("GIT_INDEX_FILE", scratch.path().join("index"));
            git
        };
        if let Some(parent) = parent {
            output(&mut git(&["read-tree", &parent.to_string()])).await?;
        }
        let mut add = git(&["add", "-A", "--ignore-errors", "--", "."]);
        let added = output(add.args(skipped.iter().map(|path| format!(":(exclude,literal){path}")))).await;
        let tree = git2::Oid::from_str(output(&mut git(&["write-tree"])).await?.trim())?;
        if added.is_err() {
            self.remark(format!("Some files in {} could not be read, and were not kept.", folder.display()));
        }

        let name = super::saved::branch_name(name);
        let earlier = self.objects.resolve(&format!("refs/heads/{name}"));
        let has_tree = |commit: &Commit| self.objects.tree_of(*commit).is_ok_and(|own| own == tree);
        let commit = match parent.filter(has_tree).or(earlier.filter(has_tree)) {
            Some(unchanged) => unchanged,
            None => self.objects.commit(tree, parent.as_slice(), &format!("The files in {}", folder.display()))?,
        };
        self.worktree.git(&["update-ref", &format!("refs/heads/{name}"), &commit.to_string()]).await?;
        Ok(name)
    }
}
