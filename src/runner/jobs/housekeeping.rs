//! Showing unlanded work to the user, and tidying up after work that has landed.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use anyhow::Result;

use super::Resources;
use crate::{
    core::{
        engine::{Maintenance, SnapshotChange},
        issue::{Key, Number},
        progress,
        record::Work,
    },
    git::issue_branch::IssueBranch,
    store::check_outputs,
};

pub async fn offer_branch(resources: Arc<Resources>, number: Number, key: Key, work: Work) -> Result<()> {
    IssueBranch::new(&resources.project().repository, resources.store(), number, &key).offer(&work).await
}

/// Each step is safe to repeat. Returns the length of the log, if it was appended to.
pub async fn clean_up(
    resources: Arc<Resources>,
    number: Number,
    key: Key,
    append: Option<(String, u64)>,
) -> Result<Option<u64>> {
    let (project, store) = (resources.project(), resources.store());
    let log = project.path(&project.progress_file);
    let log_length = append.map(|(entry, length)| append_once(&log, &entry, length)).transpose()?;
    IssueBranch::new(&project.repository, store, number, &key).retire().await?;
    check_outputs::remove(&project.repository.state_dir(), &key)?;
    store
        .with(move |objects| {
            objects.keep(&key, None)?;
            objects.keep_saved(&key, &[])
        })
        .await?;
    Ok(log_length)
}

/// Appends what the log lacks of `entry`. It was `earlier_length` bytes long before any of that was written, and a crash
/// may have left all of it, or its start.
fn append_once(path: &Path, entry: &str, earlier_length: u64) -> Result<u64> {
    let mut file = File::options().create(true).read(true).append(true).open(path)?;
    let mut log = Vec::new();
    file.read_to_end(&mut log)?;
    let (old, newer) = log.split_at(log.len().min(earlier_length as usize));
    let is_there = progress::read(&log).get(progress::read(old).len()..).is_some_and(|new| new.contains(entry.trim()));
    let rest = match progress::addition(old, entry).strip_prefix(newer) {
        Some(rest) => rest.to_vec(),
        None if is_there => Vec::new(),
        None => progress::addition(&log, entry),
    };
    file.write_all(&rest)?;
    Ok((log.len() + rest.len()) as u64)
}

pub async fn maintain(resources: Arc<Resources>, maintenance: Maintenance) -> Result<SnapshotChange> {
    let Maintenance { tip, unstarted, unused_since } = maintenance;
    resources.store().collect_if_large(unused_since.try_into()?).await?;
    match unstarted {
        Some(unstarted) => resources.provisioner.refresh(tip, unstarted).await,
        None => Ok(SnapshotChange::Kept),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_appended_once_whatever_a_crash_left() {
        for (left, expected) in [
            ("old\n", "old\n\n## Ours\n"),
            ("old\n\n## Ou", "old\n\n## Ours\n"),
            ("old\n\n## Ours\n", "old\n\n## Ours\n"),
            ("old\n\n## Other\n", "old\n\n## Other\n\n## Ours\n"),
            ("old\n\n## Other\n\n## Ours\n", "old\n\n## Other\n\n## Ours\n"),
        ] {
            let log = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&log, left).unwrap();
            assert_eq!(append_once(log.path(), "## Ours\n", 4).unwrap(), expected.len() as u64);
            assert_eq!(std::fs::read_to_string(&log).unwrap(), expected);
        }
    }
}
