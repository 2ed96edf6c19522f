//! What has landed, read from the trailers in a branch's history.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Repository;
use crate::core::{
    commit::Commit,
    facts::{History, Landing},
    issue::Key,
    message::TRAILER,
};

/// The history up to a commit. Keep it, and the next reading goes through only the newer commits.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Reading {
    pub tip: Option<Commit>,
    pub landed: History,
}

pub async fn read(repository: &Repository, tip: Commit, earlier: Reading) -> Result<Reading> {
    let (mut landed, range) = match earlier.tip {
        Some(seen) if seen == tip => return Ok(earlier),
        Some(seen) if repository.is_ancestor(seen, tip).await => (earlier.landed, format!("{seen}..{tip}")),
        _ => (History::new(), tip.to_string()),
    };
    // The whole message is read: a squash merge by a tracker leaves the trailer in the middle of it.
    let grep = format!("--grep=^{TRAILER}: ");
    let args =
        ["log", "-z", "--reverse", "--no-show-signature", "--basic-regexp", "--format=%H %ct%n%B", &grep, &range, "--"];
    for commit in repository.git(args).text().await?.split_terminator('\0') {
        let mut lines = commit.lines();
        let Some((name, time)) = lines.next().and_then(|line| line.split_once(' ')) else { continue };
        let landing = Landing { commit: name.parse()?, at: jiff::Timestamp::from_second(time.parse()?)?, held: false };
        for key in lines.filter_map(|line| line.strip_prefix(TRAILER)?.strip_prefix(": ")) {
            landed.insert(Key(key.trim().to_owned()), landing);
        }
    }
    Ok(Reading { tip: Some(tip), landed })
}
