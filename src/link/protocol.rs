//! What the two ends of a link say to each other, and the places in a sandbox that both know.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::core::{
    commit::Commit,
    config::{Agent, ProviderKind, WireApi},
    event::Stream,
    issue::Number,
    progress::Notes,
    record::Unmerged,
};

pub const WORKTREE: &str = "/work";
/// Where Atoll adds the worker, the agent runtime and the trusted certificates to an image.
pub const KIT: &str = "/.atoll";
/// The sandbox's only way out: the proxy, and under `/model`, `/mcp` and `/registries` the rest.
pub const PORT: &str = "127.0.0.1:7411";
/// What an agent holds in place of a key.
pub const PLACEHOLDER_KEY: &str = "atoll-placeholder";
/// How often each end of a pod's link shows that it is alive, and how long the other waits for that.
pub const BEAT: Duration = Duration::from_secs(10);
pub const SILENCE: Duration = Duration::from_secs(60);

/// Each order but `Data` and `Stop` is answered, in the end, by one report.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Run once as root, to make an image fit for sandboxes. `user` is the image's own.
    Install {
        user: String,
        runtime: Option<String>,
    },
    /// Variables for all that runs from now on.
    Environment(BTreeMap<String, String>),
    StartAgent(AgentSetup),
    /// A pack follows as data.
    Checkout(Checkout),
    /// A tar archive of LFS objects follows as data.
    AddLargeFiles,
    /// Its input follows as data.
    Run {
        command: Vec<String>,
        folder: String,
    },
    /// Hides what `setup` left from git, and reports what it copied.
    AfterSetup {
        since: u64,
    },
    /// The file system is about to become a snapshot.
    Settle,
    Iterate(Iteration),
    /// Asks for a tar archive of these paths.
    Collect {
        paths: Vec<String>,
    },
    /// Ends the running command or iteration. The iteration is still checkpointed.
    Stop,
    Data(Bytes),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Hello {
        version: String,
    },
    Done,
    Failed(String),
    Installed {
        uid: u32,
        gid: u32,
    },
    /// Tracked files of which `setup` made copies.
    Copied(Vec<String>),
    Output {
        stderr: bool,
        bytes: Bytes,
    },
    Exited(Exit),
    Agent {
        stream: Stream,
        text: String,
    },
    /// How many of the agent's tools are running: while one is, the agent is not silent.
    ToolsRunning(usize),
    /// A pack follows as data.
    Checkpoint(Checkpoint),
    Data(Bytes),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentSetup {
    pub agent: Agent,
    pub program: String,
    /// What answers behind the gateway, if anything does.
    pub provider: Option<ProviderKind>,
    pub wire_api: Option<WireApi>,
    /// The credential is a Claude subscription's token, which the runtime presents differently.
    pub subscription: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkout {
    /// Empty, or a submodule's path.
    pub folder: String,
    /// What is checked out now, with no edits.
    pub from: Option<Commit>,
    pub commit: Commit,
    pub branch: String,
    /// Commits in the pack whose parents are left out.
    pub shallow: Vec<Commit>,
    pub unmerged: Vec<Unmerged>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Iteration {
    pub issue: Number,
    pub number: u32,
    pub prompt: String,
    pub progress_file: String,
    /// The issue's own entry at the end of the log, if the agent may reword it.
    pub own_entry: Option<String>,
    /// The coordinator has this commit and all behind it.
    pub known: Commit,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub head: Commit,
    pub unmerged: Vec<Unmerged>,
    pub notes: Notes,
    /// The agent's final text, or what went wrong, as words that follow "the agent".
    pub said: Result<String, String>,
    pub strain: Strain,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal, if one ended it.
    pub status: i32,
    pub cpu_seconds: f64,
    /// The sandbox's clock when it began, in seconds since 1970.
    pub began: u64,
    pub strain: Strain,
}

/// The sandbox's limits that were hit meanwhile.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Strain {
    pub memory: bool,
    pub processes: bool,
}

/// A message that can carry a chunk of data. An empty chunk ends the data.
pub trait Carrier: Sized {
    fn data(chunk: Bytes) -> Self;
    fn into_data(self) -> Result<Bytes>;
}

impl Carrier for Order {
    fn data(chunk: Bytes) -> Self {
        Self::Data(chunk)
    }

    fn into_data(self) -> Result<Bytes> {
        match self {
            Self::Data(chunk) => Ok(chunk),
            _ => bail!("an order came in the middle of data"),
        }
    }
}

impl Carrier for Report {
    fn data(chunk: Bytes) -> Self {
        Self::Data(chunk)
    }

    fn into_data(self) -> Result<Bytes> {
        match self {
            Self::Data(chunk) => Ok(chunk),
            other => Err(other.unexpected()),
        }
    }
}

impl Report {
    /// The error for a report that is not the one that was due.
    pub fn unexpected(self) -> anyhow::Error {
        match self {
            Self::Failed(cause) => anyhow::anyhow!("{}", crate::core::text::tail(cause.trim(), 2000)),
            _ => anyhow::anyhow!("the sandbox spoke out of turn"),
        }
    }
}
