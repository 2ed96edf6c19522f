//! Reading where the target stands, without changing or fetching anything.

use anyhow::{Context, Result};

use super::Project;
use crate::{
    core::{
        commit::Commit,
        config::Mode,
        status::{History, Landing},
    },
    git::history::{self, Reading},
};

/// Where the target stands.
#[derive(Clone)]
pub struct Sighting {
    pub branch: Commit,
    /// What the next candidate builds on: ahead of `branch` while verified work waits for the user.
    pub tip: Commit,
    pub reading: Reading,
    pub history: History,
}

/// The refs of verified work that waits for the user: its tip, and the commit of the target that it was built on.
/// The holding branch only shows the first, since the user can commit to a branch.
pub fn holding_refs(target: &str) -> [String; 2] {
    [format!("refs/atoll/held/{target}"), format!("refs/atoll/held-on/{target}")]
}

/// Reads the target without changing or fetching anything. A branch that is yet to be made starts from HEAD.
pub async fn sight(project: &Project, name: &str, earlier: Reading) -> Result<Sighting> {
    let repository = &project.repository;
    let (local, remote) = (format!("refs/heads/{name}"), format!("refs/remotes/{}", project.full_name(name)));
    let first = if project.config.deliver.mode == Mode::Local { &local } else { &remote };
    let [holding, held_on] = holding_refs(name);
    let [first, local, head, holding, held_on] =
        repository.resolve_all([first, &local, "HEAD", &holding, &held_on]).await?;
    let branch = first.or(local).or(head).context("the repository has no commits")?;
    // If the user has moved their branch since, the held work is merged and verified again.
    let tip =
        holding.filter(|_| held_on == Some(branch) && project.config.deliver.mode == Mode::Local).unwrap_or(branch);
    let reading = history::read(repository, branch, earlier).await?;
    let mut history = history::read(repository, tip, reading.clone()).await?.landed;
    for (key, landing) in &mut history {
        *landing = Landing { held: reading.landed.get(key) != Some(landing), ..*landing };
    }
    Ok(Sighting { branch, tip, reading, history })
}
