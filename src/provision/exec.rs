//! `atoll exec`: one command in a fresh sandbox, with no issue, agent or key.

use std::{
    io::IsTerminal,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use super::{
    Provisioner,
    checkout::Placement,
    limits::{self, Watch},
    sandbox::{Ran, Sandbox},
};
use crate::{
    core::{commit::Commit, config::Size, limit::LimitExceeded, record::Work, text, user_error::user_error},
    events::Events,
    gateway,
    git::{Store, trees::PATH_LIMIT},
    link::{Order, Report},
    project::Project,
    sandbox::{self, Backend},
};

/// As `timeout` has it.
const LIMIT_STATUS: i32 = 124;
const INTERRUPTED_STATUS: i32 = 130;

pub struct Exec {
    pub command: Vec<String>,
    /// None: the user's files as they are now.
    pub revision: Option<String>,
    /// Where the command starts, from the top of the repository.
    pub folder: String,
    /// Paths to copy back, from `folder`, and where to.
    pub outputs: Vec<PathBuf>,
    pub output_dir: PathBuf,
}

async fn provisioner(
    project: &Project,
    backend: &std::sync::Arc<dyn Backend>,
    commit: Commit,
    events: &Events,
) -> Result<std::sync::Arc<Provisioner>> {
    project.repository.fetch_files(commit).await?;
    let progress = |text| events.notice(text);
    let base = backend.prepare(super::image_source(project).await?, false, &progress).await?;
    Provisioner::new(project, &Store::open(&project.repository)?, backend.clone(), base, commit, events, 1).await
}

/// Returns the command's exit status.
pub async fn exec(project: &Project, exec: &Exec, events: &Events, stop: &CancellationToken) -> Result<i32> {
    let repository = &project.repository;
    if let Some(bad) = exec.outputs.iter().find(|path| plain(path).is_none()) {
        return Err(user_error(
            format!("cannot copy {} back", bad.display()),
            "name a path below the current folder, outside .git",
        ));
    }
    let unknown = |name| user_error(format!("there is no commit {name:?}"), "fetch it first");
    let committed = match &exec.revision {
        Some(name) => repository.resolve(name).await?.ok_or_else(|| unknown(name))?,
        None => repository.head().await?,
    };
    let backend = sandbox::connect(&project.config, project.owner("exec")).await?;
    let provisioned = async {
        let provisioner = provisioner(project, &backend, committed, events).await?;
        let files = async {
            if exec.revision.is_some() {
                Ok(committed)
            } else {
                repository.commit_current_files(&provisioner.store.objects_dir()).await
            }
        };
        let (sandbox, head) = tokio::try_join!(provisioner.fresh(None), files)?;
        let target = match project.target().await {
            Ok(name) => repository.branch(&name).await?,
            Err(_detached) => None,
        };
        let base =
            provisioner.store.with(move |objects| Ok(target.and_then(|tip| objects.merge_base(head, tip)))).await?;
        let work = Work { head, ..Work::at(base.unwrap_or(committed)) };
        let (sandbox, readiness) = provisioner.provision(sandbox, &Placement::new(&work, "atoll/exec"), stop).await?;
        match readiness.failure() {
            None => Ok(sandbox),
            Some(Ran { failure, output, .. }) => bail!("the command {}\n{output}", failure.unwrap_or_default()),
        }
    };
    let status = match stop.run_until_cancelled(provisioned).await {
        Some(Ok(sandbox)) => run(sandbox, project, exec, events, stop).await,
        Some(Err(error)) => Err(error),
        None => Ok(INTERRUPTED_STATUS),
    };
    backend.finish().await;
    status
}

/// Runs a command on a bare checkout of HEAD, to see how it would fare as `setup`.
pub async fn try_out(project: &Project, command: &str, events: &Events) -> Result<Ran> {
    let mut bare = project.clone();
    (bare.config.setup, bare.config.services) = Default::default();
    let (head, backend) =
        (project.repository.head().await?, sandbox::connect(&bare.config, project.owner("exec")).await?);
    let attempt = async {
        let provisioner = provisioner(&bare, &backend, head, events).await?;
        let mut sandbox = provisioner.fresh(None).await?;
        provisioner.check_out(&mut sandbox, &Placement::new(&Work::at(head), "atoll/exec")).await?;
        sandbox.shell(command, &bare.config, &CancellationToken::new()).await
    };
    let ran = attempt.await;
    backend.finish().await;
    ran
}

async fn run(
    mut sandbox: Sandbox,
    project: &Project,
    exec: &Exec,
    events: &Events,
    stop: &CancellationToken,
) -> Result<i32> {
    let (config, stop) = (&project.config, &stop.child_token());
    let order = Order::Run { command: exec.command.clone(), folder: exec.folder.clone() };
    // There is nothing to checkpoint, and the order to stop may be stuck behind input that the command does not read.
    let watch = Watch { grace: Duration::from_secs(2), ..Watch::new(config, config.limits.verify_timeout, stop) };
    let show = async |report| {
        let written = match report {
            Report::Output { stderr: false, bytes } => {
                write(tokio::io::stdout(), std::io::stdout().is_terminal(), &bytes).await
            }
            Report::Output { stderr: true, bytes } => {
                write(tokio::io::stderr(), std::io::stderr().is_terminal(), &bytes).await
            }
            _ => Ok(()),
        };
        written.unwrap_or_else(|_| stop.cancel());
    };
    let (exit, exceeded) = match sandbox.attend(order, tokio::io::stdin(), &watch, &show).await {
        Ok((Report::Exited(exit), exceeded)) => (exit, exceeded),
        Ok((other, _)) => return Err(other.unexpected()),
        Err(error) => (Default::default(), Some(error.downcast::<LimitExceeded>()?)),
    };
    let refused = sandbox.port.take_refusals();
    let fault = exceeded.map(|exceeded| exceeded.to_string()).or(limits::describe(exit.limit_hits, config));
    let warnings =
        [(!refused.is_empty()).then(|| gateway::advice(&refused)), fault.map(|fault| format!("The command {fault}."))];
    warnings.into_iter().flatten().for_each(|warning| events.warn(None, warning));
    if !exec.outputs.is_empty() && exceeded.is_none() {
        copy_back(&mut sandbox, exec, config.sandbox.disk, events).await?;
    }
    Ok(exceeded.map_or(
        exit.status,
        |exceeded| if exceeded == LimitExceeded::Stopped { INTERRUPTED_STATUS } else { LIMIT_STATUS },
    ))
}

/// A pipe gets the bytes as they are. A terminal gets control codes as text.
async fn write(mut sink: impl AsyncWriteExt + Unpin, is_terminal: bool, bytes: &[u8]) -> std::io::Result<()> {
    match is_terminal {
        true => {
            sink.write_all(text::printable(&String::from_utf8_lossy(bytes).replace("\r\n", "\n")).as_bytes()).await?
        }
        false => sink.write_all(bytes).await?,
    }
    sink.flush().await
}

/// `path` without `.`, if it stays below where it starts and out of any git directory.
fn plain(path: &Path) -> Option<PathBuf> {
    let is_git =
        |name: &std::ffi::OsStr| name.to_string_lossy().trim_end_matches(['.', ' ']).eq_ignore_ascii_case(".git");
    let parts = path.components().filter(|part| *part != Component::CurDir);
    let parts = parts.map(|part| matches!(part, Component::Normal(name) if !is_git(name)).then_some(part));
    parts.collect::<Option<PathBuf>>().filter(|path| !path.as_os_str().is_empty())
}

/// Only plain files under the named paths come back, and none of them is executable.
async fn copy_back(sandbox: &mut Sandbox, exec: &Exec, limit: Size, events: &Events) -> Result<()> {
    let named: Vec<_> = exec.outputs.iter().filter_map(|path| plain(path)).collect();
    let inside = named.iter().map(|path| Path::new(&exec.folder).join(path).to_string_lossy().replace('\\', "/"));
    let (mut archive, mut copied) = (sandbox.collect(inside.collect(), limit.0).await?, Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.strip_prefix(&exec.folder).ok().and_then(plain);
        let Some(path) = path
            .filter(|path| entry.header().entry_type().is_file() && named.iter().any(|named| path.starts_with(named)))
        else {
            continue;
        };
        ensure!(copied.len() < PATH_LIMIT, "the outputs hold more than {PATH_LIMIT} files");
        // A stranger's checkout may hold a link where the output is to go.
        let link =
            path.ancestors().find(|above| !above.as_os_str().is_empty() && exec.output_dir.join(above).is_symlink());
        ensure!(link.is_none(), "cannot copy {} back through a symbolic link", path.display());
        let place = exec.output_dir.join(&path);
        std::fs::create_dir_all(place.parent().context("an output has no folder")?)?;
        _ = std::fs::remove_file(&place);
        std::io::copy(
            &mut entry,
            &mut std::fs::File::create_new(&place).with_context(|| format!("cannot write {}", place.display()))?,
        )?;
        copied.push(path);
    }
    for missing in named.iter().filter(|named| !copied.iter().any(|path| path.starts_with(named))) {
        events.warn(None, format!("The command left no plain file at {}.", missing.display()));
    }
    Ok(())
}
