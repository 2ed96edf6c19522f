//! What a ref held earlier, which tells work that was taken off a branch from work that was never on it.

use super::Repository;
use crate::core::commit::Commit;

/// How many of a ref's earlier positions are looked at.
const POSITIONS: usize = 200;

impl Repository {
    /// The newest commit behind `commit` that the ref has, or has ever had. None if git keeps no log of the ref.
    pub async fn newest_once_on(&self, full_ref: &str, commit: Commit) -> Option<Commit> {
        let positions = self.git(["rev-list", "--walk-reflogs", &format!("--max-count={POSITIONS}"), full_ref, "--"]);
        let positions = positions.text().await.ok()?;
        let commit = commit.to_string();
        let merge_base = self.git(["merge-base", &commit].into_iter().chain(positions.lines()));
        merge_base.text().await.ok()?.parse().ok()
    }
}
