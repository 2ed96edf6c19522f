//! Starting processes in a sandbox, and ending them with all that they started.

use std::{
    collections::BTreeMap,
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream::BoxStream};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    process::{Child, Command},
    sync::mpsc,
};
use tokio_util::{
    codec::{AnyDelimiterCodec, FramedRead},
    task::AbortOnDropHandle,
};

use super::OutputSink;
use crate::{
    core::{event, text},
    link::{BUNDLE, PORT, WORKTREE},
};

/// Processes inherit this variable, so it finds even those that leave their process group.
const FAMILY: &str = "ATOLL_FAMILY";
const PROXY: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
const CERTIFICATES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "NODE_EXTRA_CA_CERTS",
];
const LINE_LIMIT: usize = 64 << 20;

/// Starts a family of processes, in the worktree and with the sandbox's variables.
#[derive(Clone, Default)]
pub struct Launcher {
    variables: BTreeMap<String, String>,
    family: String,
}

impl Launcher {
    pub fn new(users_own: BTreeMap<String, String>) -> Self {
        let inherited = |name| std::env::var(name).unwrap_or_default();
        let mut variables = BTreeMap::new();
        let mut set =
            |names: &[&str], value: String| variables.extend(names.iter().map(|&name| (name.into(), value.clone())));
        set(&PROXY, format!("http://{PORT}"));
        set(&["NO_PROXY", "no_proxy"], "localhost,127.0.0.1,::1".into());
        set(&CERTIFICATES, format!("{BUNDLE}/ca.pem"));
        set(&["APT_CONFIG"], format!("{BUNDLE}/apt.conf"));
        // Where pip and the like put programs for a user who is not root.
        set(&["PATH"], format!("{}/.local/bin:{}", inherited("HOME"), inherited("PATH")));
        variables.extend(users_own);
        Self { variables, family: String::new() }
    }

    /// A launcher for a family of its own.
    pub fn apart(&self) -> Self {
        static FAMILIES: AtomicU64 = AtomicU64::new(0);
        let family = format!("{}-{}", std::process::id(), FAMILIES.fetch_add(1, Ordering::Relaxed));
        Self { family, ..self.clone() }
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(WORKTREE).envs(&self.variables).env(FAMILY, &self.family).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        let program = command.as_std().get_program().display().to_string();
        let child = command.spawn().with_context(|| format!("could not start `{program}`"))?;
        // When memory runs out, the worker should be the last to go, so that it can say what happened.
        if let Some(pid) = child.id() {
            _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
        }
        Ok(child)
    }

    pub fn kill_all(&self) {
        self.kill_all_but(None);
    }

    pub fn kill_all_but(&self, spared: Option<u32>) {
        let mark = format!("{FAMILY}={}", self.family);
        let is_ours = |pid: &i32| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            spared != Some(*pid as u32)
                && environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes())
        };
        // One may fork while the others are being killed.
        for _ in 0..200 {
            let all = std::fs::read_dir("/proc").into_iter().flatten().flatten();
            let ours: Vec<_> =
                all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_ours).collect();
            if ours.is_empty() {
                return;
            }
            for pid in ours.into_iter().map(Pid::from_raw) {
                _ = (killpg(pid, Signal::SIGKILL), kill(pid, Signal::SIGKILL));
            }
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    }

    /// Starts an agent's program with `prompt` on its stdin. Its stderr goes to `sink`.
    pub fn converse(&self, command: &mut Command, prompt: &str, sink: &OutputSink) -> Result<Conversation> {
        let mut child = self.spawn(command)?;
        let (mut stdin, prompt) = (child.stdin.take().context("has no stdin")?, prompt.to_owned());
        tokio::spawn(async move { stdin.write_all(prompt.as_bytes()).await });
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("has no output")?;
        let (line_sender, lines) = mpsc::channel(16);
        let (launcher, sink) = (self.clone(), sink.clone());
        let ending = tokio::spawn(async move {
            let mut last_words = String::new();
            let complain = async {
                let mut complaints = lines_of(stderr);
                while let Some(line) = complaints.next().await {
                    sink.say(event::Stream::Output, &line).await;
                    last_words = text::tail(&(std::mem::take(&mut last_words) + &line), 500).into_owned();
                }
            };
            let relay = async move {
                let mut lines = lines_of(stdout);
                while let Some(line) = lines.next().await {
                    _ = line_sender.send(line).await;
                }
            };
            // What it left running would keep the pipes open.
            let wait = async { (child.wait().await, launcher.kill_all()).0 };
            match code(tokio::join!(wait, relay, complain).0?) {
                0 => Ok(()),
                code if last_words.trim().is_empty() => bail!("exited with status {code}"),
                code => bail!("exited with status {code}: {}", text::one_line(&last_words)),
            }
        });
        Ok(Conversation { lines, ending: AbortOnDropHandle::new(ending) })
    }
}

pub struct Conversation {
    lines: mpsc::Receiver<String>,
    ending: AbortOnDropHandle<Result<()>>,
}

impl Conversation {
    /// The next line of its stdout, with the line's end.
    pub async fn line(&mut self) -> Option<String> {
        self.lines.recv().await
    }

    pub async fn end(self) -> Result<()> {
        self.ending.await?
    }
}

fn lines_of(pipe: impl AsyncRead + Send + 'static) -> BoxStream<'static, String> {
    let text = |line: Result<bytes::Bytes, _>| {
        String::from_utf8_lossy(&line.unwrap_or_default()).trim_end_matches('\r').to_owned() + "\n"
    };
    let lines = FramedRead::new(pipe, AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), LINE_LIMIT));
    lines.map(text).boxed()
}

/// The exit status as a shell gives it.
pub fn code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
