//! Making the index one through which git sees every edit.

use std::fs;

use anyhow::Result;
use git2::{IndexEntry, IndexEntryExtendedFlag, IndexEntryFlag};

use super::Checkpointer;
use crate::worker::worktree::{input, output};

/// Whether git skips the file when it looks for edits.
fn is_skipped(entry: IndexEntry) -> bool {
    IndexEntryFlag::from_bits_truncate(entry.flags).is_valid()
        || IndexEntryExtendedFlag::from_bits_truncate(entry.flags_extended).is_skip_worktree()
}

impl Checkpointer<'_> {
    pub(super) async fn repair_index(&mut self) -> Result<()> {
        let is_sparse = self.worktree.git_path("info/sparse-checkout").exists();
        // Unlike git, git2 checks the index's checksum. It cannot read one that is sparse or split.
        let index = git2::Index::open(&self.worktree.git_path("index"));
        let skips_files = index.ok().filter(|index| !index.is_empty()).map(|index| index.iter().any(is_skipped));
        match skips_files {
            Some(false) if !is_sparse => Ok(()),
            None if !is_sparse && !self.has_split_index() => self.rebuild_index().await,
            _ => self.stop_skipping_files(is_sparse).await,
        }
    }

    fn has_split_index(&self) -> bool {
        let mut entries = fs::read_dir(self.worktree.root.join(".git")).into_iter().flatten().flatten();
        self.worktree.git_path("index").exists()
            && entries.any(|entry| entry.file_name().to_string_lossy().starts_with("sharedindex."))
    }

    /// Without its entry in the index, a tracked file that is also ignored would seem to have been deleted.
    pub(super) async fn rebuild_index(&self) -> Result<()> {
        let index = self.worktree.git_path("index");
        if index.exists() {
            fs::remove_file(index)?;
        }
        if self.order.is_merging && self.worktree.git_path("MERGE_HEAD").exists() {
            self.worktree.git(&["read-tree", &self.order.start.to_string()]).await?;
        } else if self.objects.resolve("HEAD").is_some() {
            self.worktree.git(&["read-tree", "HEAD"]).await?;
        }
        Ok(())
    }

    /// Undoes `--assume-unchanged`, `--skip-worktree` and a sparse checkout.
    async fn stop_skipping_files(&mut self, is_sparse: bool) -> Result<()> {
        let (mut flagged, mut left_out) = (String::new(), String::new());
        for line in self.worktree.paths(&["ls-files", "-z", "-v"]).await? {
            // The tag is S for skip-worktree, and in lower case for assume-unchanged.
            let Some((tag @ ("S" | "s" | "h"), path)) = line.split_once(' ') else { continue };
            flagged += &format!("{path}\0");
            if tag != "h" && self.worktree.root.join(path).symlink_metadata().is_err() {
                left_out += &format!("{path}\0");
            }
        }
        for flag in ["--no-assume-unchanged", "--no-skip-worktree"] {
            output(self.worktree.command(&["update-index", flag, "-z", "--stdin"]).stdin(input(&flagged)?)).await?;
        }
        output(self.worktree.command(&["checkout-index", "-u", "-z", "--stdin"]).stdin(input(left_out)?)).await?;
        if is_sparse {
            // Without its patterns, a sparse checkout has every file.
            fs::remove_file(self.worktree.git_path("info/sparse-checkout"))?;
            self.remark("The sparse checkout was ended. All files are checked out, and all edits are kept.".into());
        } else if !flagged.is_empty() {
            self.remark(
                "`--assume-unchanged` and `--skip-worktree` were cleared. Edits to those files are part of your change."
                    .into(),
            );
        }
        Ok(())
    }
}
