//! Running the `git` program on the host.

use std::{
    ffi::OsStr,
    io::{Seek, Write},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, bail};
use tokio::process::{Child, Command};

pub struct Git {
    command: Command,
    memory: Option<u64>,
}

impl Git {
    pub fn new(folder: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let mut git = Command::new("git");
        // Unit tests see none of the machine's git settings.
        #[cfg(test)]
        git.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("GIT_CONFIG_NOSYSTEM", "1");
        // A hook may run a script that an agent has just changed.
        git.args(["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "submodule.recurse=false"]);
        git.args(args).current_dir(folder).env("GIT_TERMINAL_PROMPT", "0").env("GIT_LITERAL_PATHSPECS", "1");
        for inherited in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
            git.env_remove(inherited);
        }
        // Ctrl-C is for the coordinator, which still needs git to checkpoint.
        #[cfg(unix)]
        git.process_group(0);
        git.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command: git, memory: None }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(mut self, source: impl Into<Stdio>) -> Self {
        self.command.stdin(source);
        self
    }

    pub fn stdout(mut self, sink: impl Into<Stdio>) -> Self {
        self.command.stdout(sink);
        self
    }

    pub fn input(self, bytes: impl AsRef<[u8]>) -> Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes.as_ref())?;
        file.rewind()?;
        Ok(self.stdin(file))
    }

    /// Ends it if its future is dropped. Only for commands that hold no lock.
    pub fn expendable(mut self) -> Self {
        self.command.kill_on_drop(true);
        self
    }

    /// For a command that reads what a sandbox made. Only Linux can hold it to `memory` bytes.
    pub fn bounded(self, memory: u64) -> Self {
        Self { memory: Some(memory), ..self }.expendable()
    }

    pub fn spawn(&mut self) -> Result<Child> {
        let child = self.command.spawn().context("cannot run git\nhint: install it, and put it on the PATH")?;
        #[cfg(target_os = "linux")]
        if let Some((limit, pid)) =
            self.memory.zip(child.id().and_then(|pid| rustix::process::Pid::from_raw(pid as i32)))
        {
            let limit = rustix::process::Rlimit { current: Some(limit), maximum: Some(limit) };
            _ = rustix::process::prlimit(Some(pid), rustix::process::Resource::Data, limit);
        }
        Ok(child)
    }

    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let output = self.spawn()?.wait_with_output().await?;
        if !output.status.success() {
            let verb = self
                .command
                .as_std()
                .get_args()
                .map(OsStr::to_string_lossy)
                .find(|arg| !arg.contains(['=', '/']) && !arg.starts_with('-'));
            bail!("git {} failed: {}", verb.unwrap_or_default(), String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(output.stdout)
    }

    /// What it printed, without the last line end.
    pub async fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes().await?).trim_end_matches('\n').to_owned())
    }

    pub async fn run(self) -> Result<()> {
        self.bytes().await.map(drop)
    }

    pub async fn succeeds(self) -> bool {
        self.bytes().await.is_ok()
    }
}
