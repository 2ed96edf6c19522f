//! Running the `git` program on the host.

use std::{
    ffi::OsStr,
    io::{Seek, Write},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, bail};
use tokio::process::{Child, Command};

pub struct Git(Command);

impl Git {
    pub fn new(folder: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let mut git = Command::new("git");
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
        Self(git)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn stdin(mut self, source: impl Into<Stdio>) -> Self {
        self.0.stdin(source);
        self
    }

    pub fn stdout(mut self, sink: impl Into<Stdio>) -> Self {
        self.0.stdout(sink);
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
        self.0.kill_on_drop(true);
        self
    }

    pub fn spawn(&mut self) -> Result<Child> {
        self.0.spawn().context("cannot run git\nhint: install it, and put it on the PATH")
    }

    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let output = self.spawn()?.wait_with_output().await?;
        if !output.status.success() {
            let verb = self
                .0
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
