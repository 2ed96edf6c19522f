//! How two commits differ, in the terms that decide whether `setup` must run again.

use anyhow::Result;
use git2::Oid;

use super::{
    Objects,
    trees::{Change, Entry},
};
use crate::core::{
    commit::Commit,
    setup::{Edit, EditKind, Inputs, folder_of},
};

impl Objects {
    pub fn edits(&self, from: Commit, to: Commit, inputs: &Inputs) -> Result<Vec<Edit>> {
        let (old_tree, new_tree) = (self.tree_of(from)?, self.tree_of(to)?);
        let mut edits = Vec::new();
        for change in self.tree_changes(Some(old_tree), new_tree)? {
            let path = change.name().into_owned();
            let kind = match (change.old, change.new) {
                (None, _) => EditKind::Added { folder: self.innermost_folder(old_tree, &path)? },
                (_, None) => EditKind::Deleted { folder: self.innermost_folder(new_tree, &path)? },
                _ => EditKind::Modified,
            };
            let is_link = [change.old, change.new].into_iter().flatten().any(Entry::is_link);
            let changes_mode = change.old.zip(change.new).is_some_and(|(old, new)| old.mode != new.mode);
            let mut edit = Edit { path, kind, is_link, changes_version: false, changes_mode };
            edit.changes_version = inputs.include(&edit) && self.changes_version(&change)?;
            edits.push(edit);
        }
        Ok(edits)
    }

    /// The innermost folder around `path` that `tree` has.
    fn innermost_folder(&self, tree: Oid, path: &str) -> Result<String> {
        let mut folder = folder_of(path);
        while let Some(name) = folder.strip_suffix('/')
            && self.entry(tree, name)?.is_none()
        {
            folder = folder_of(name);
        }
        Ok(folder.to_owned())
    }

    fn changes_version(&self, change: &Change) -> Result<bool> {
        let version_lines = |entry| -> Result<Vec<String>> {
            let text = String::from_utf8_lossy(&self.content(entry)?).to_lowercase();
            Ok(text.lines().filter(|line| line.contains("version") && line.contains('=')).map(String::from).collect())
        };
        Ok(version_lines(change.old)? != version_lines(change.new)?)
    }
}
