//! One worker's time with one issue: a sandbox, and the loop of iterations in it, each ending in a checkpoint.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use tokio_util::sync::CancellationToken;

use super::{
    Context, checkout,
    pool::Spare,
    sandbox::Sandbox,
    tools,
    watch::{self, Breach, Watch},
};
use crate::{
    core::{
        commit::Commit,
        config::AgentKind,
        event::What,
        issue::{Key, Number},
        progress::Notes,
        record::{End, Turn, Work},
        text,
    },
    gateway::{self, model::Account},
    git::{Squash, Store, handover::Handover},
    link::{Checkpoint, Iteration, Order, Report},
};

/// How often in a row an issue's sandbox may be lost before the issue is parked.
const LOSSES: u32 = 6;
/// A runtime shows what it does, so one that shows nothing for this long has hung.
const RUNTIME_SILENCE: Duration = Duration::from_mins(10);

pub struct Session {
    pub cx: Arc<Context>,
    pub number: Number,
    pub key: Key,
    pub stop: CancellationToken,
}

/// Where a session starts from.
pub struct Start {
    pub squash: Squash,
    pub tip: Commit,
    pub behind: bool,
}

/// Leave to run one iteration.
pub struct Brief {
    pub number: u32,
    pub prompt: String,
    pub own_entry: Option<String>,
    pub tokens: u64,
}

impl Session {
    /// Returns the cause if the issue's sandbox kept failing. An error ends the run.
    pub async fn run(self, sandbox: Spare) -> Result<Option<String>> {
        let (mut sandbox, mut losses) = (self.stop.run_until_cancelled(sandbox).await, 0);
        while let Some(fresh) = sandbox.transpose()? {
            match self.work_in(fresh, &mut losses).await {
                Ok(()) => break,
                Err(error) if self.cx.is_disk_full(&error) => return Err(error),
                Err(error) if losses == LOSSES => return Ok(Some(format!("its sandbox kept failing: {error:#}"))),
                Err(error) => self.cx.events.warn(self.number, format!("{error:#}; going on from the last checkpoint")),
            }
            losses += 1;
            sandbox = self.stop.run_until_cancelled(self.cx.workers.take()).await;
        }
        Ok(None)
    }

    async fn work_in(&self, mut sandbox: Sandbox, losses: &mut u32) -> Result<()> {
        let Self { cx, number, stop, .. } = self;
        let number = *number;
        let mut work = self.starting_point().await?;
        if let Some(ran) =
            cx.supply.furnish(&mut sandbox, &work, &number.branch(), stop).await?.filter(|_| !stop.is_cancelled())
        {
            let mishap = format!("This sandbox {}: {}", ran.failure.unwrap_or_default(), text::tail(&ran.output, 400));
            cx.events.warn(number, mishap.clone());
            self.update(move |record| record.mishap = Some(mishap)).await?;
        }
        loop {
            if let Some(gateway) = &cx.gateway {
                stop.run_until_cancelled(gateway.wait_out_pause()).await;
            }
            let Some(brief) = cx.coordinator.ask(move |c| c.begin_iteration(number)).await? else { return Ok(()) };
            let outcome = self.iterate(&mut sandbox, &work, brief).await;
            let (turn, touched) =
                outcome.as_ref().map_or_else(|error| (self.lost(&work, error), Vec::new()), Clone::clone);
            *losses = if turn.end == End::Interrupted { *losses } else { 0 };
            work = turn.work.clone();
            let refused = Some(sandbox.port.take_refusals()).filter(|refused| !refused.is_empty());
            let (key, advice) = (self.key.clone(), refused.map(|refused| gateway::advice(&refused)));
            cx.coordinator.ask(move |c| c.end_iteration(number, &key, turn, &touched, advice)).await?;
            outcome?;
        }
    }

    /// An iteration that left no checkpoint.
    fn lost(&self, work: &Work, error: &anyhow::Error) -> Turn {
        let end = match error.downcast_ref::<Breach>() {
            _ if watch::is_machinery(error) || self.stop.is_cancelled() => End::Interrupted,
            Some(breach) => End::Failed(format!("{breach}, and its edits were lost")),
            None => End::Failed(format!("left work that was refused and undone: {error:#}")),
        };
        Turn { work: work.clone(), changed: false, notes: Notes::Added(String::new()), end }
    }

    /// The issue's work, with what a person has added to it, and with the target merged in if it is behind.
    async fn starting_point(&self) -> Result<Work> {
        let (number, store) = (self.number, &self.cx.supply.store);
        let Start { mut squash, tip, mut behind } = self.cx.coordinator.ask(move |c| c.start_of(number)).await?;
        let handover = Handover::new(&self.cx.project().repository, store, number, &self.key);
        let by_hand = if squash.work.head == tip { None } else { handover.take_back(&squash, tip).await? };
        if let Some((work, _)) = &by_hand {
            squash.work = work.clone();
        }
        let mut work = squash.work.clone();
        if behind && work.unmerged.is_empty() {
            (work, behind) = (store.with(move |objects| objects.catch_up(&squash, tip)).await?, false);
        }
        if work.head != tip {
            self.keep(&work).await?;
            let saved = work.clone();
            self.update(move |record| (record.work, record.behind) = (Some(saved), behind)).await?;
        }
        if let Some((_, theirs)) = by_hand {
            handover.mark(theirs).await?;
        }
        Ok(work)
    }

    async fn iterate(&self, sandbox: &mut Sandbox, work: &Work, brief: Brief) -> Result<(Turn, Vec<String>)> {
        let Self { cx, number, .. } = self;
        let (config, number, cut_short) = (cx.supply.config(), *number, self.stop.child_token());
        let (coordinator, key) = (cx.coordinator.clone(), self.key.clone());
        let account = Account::new(brief.tokens, cut_short.clone(), move |usage| {
            let key = key.clone();
            coordinator.tell(move |c| c.spent(number, &key, usage));
        });
        let model = cx.gateway.as_ref().map(|gateway| gateway.routes(account.clone())).unwrap_or_default();
        sandbox.port.offer(model.merge(tools::routes(cx.coordinator.clone(), number)));
        let is_paused = || cx.gateway.as_ref().is_some_and(|gateway| gateway.pause().is_some());
        let watch = Watch {
            silence: config.limits.silence.or((config.agent.kind != AgentKind::Command).then_some(RUNTIME_SILENCE)),
            is_paused: &is_paused,
            traffic: Some(&account.traffic),
            ..Watch::new(config, config.limits.iteration_timeout, &cut_short)
        };
        let Brief { prompt, own_entry, .. } = brief;
        let progress_file = cx.project().progress_file.clone();
        let known = sandbox.contents.head().unwrap_or(work.head);
        let order =
            Order::Iterate(Iteration { issue: number, number: brief.number, prompt, progress_file, own_entry, known });
        let show = |report| {
            if let Report::Agent { stream, text } = report {
                cx.events.emit(number, What::Agent { stream, text });
            }
            async {}
        };
        let (checkpoint, breach) = match sandbox.attend(order, tokio::io::empty(), &watch, show).await? {
            (Report::Checkpoint(checkpoint), breach) => (checkpoint, breach),
            (other, breach) => return Err(breach.map_or_else(|| other.unexpected(), Into::into)),
        };
        let accepted = self.accept(sandbox, work, &checkpoint).await;
        let (after, changed, touched) = accepted.map_err(|error| match breach {
            Some(breach) if !watch::is_machinery(&error) => breach.into(),
            _ => error,
        })?;
        let end = match (checkpoint.said, breach) {
            (Ok(said), None | Some(Breach::Stopped)) => End::Said(said),
            _ if cut_short.is_cancelled() => End::Interrupted,
            (_, Some(breach)) => End::Failed(breach.to_string()),
            (Err(cause), None) => {
                End::Failed(watch::describe(checkpoint.strain, config).unwrap_or(text::head(&cause, 1000).into()))
            }
        };
        Ok((Turn { work: after, changed, notes: checkpoint.notes, end }, touched))
    }

    /// Checks and stores what a sandbox sent. Returns the work, whether it changed, and the paths that it touches.
    async fn accept(
        &self,
        sandbox: &mut Sandbox,
        before: &Work,
        checkpoint: &Checkpoint,
    ) -> Result<(Work, bool, Vec<String>)> {
        let (store, project) = (&self.cx.supply.store, self.cx.project());
        if let Some(pack) = sandbox.receive(Store::PACK_LIMIT).await? {
            store.receive(pack).await?;
        }
        // A sandbox can leave open only conflicts that it was given: other entries could name any object.
        let mut unmerged = before.unmerged.clone();
        unmerged.retain(|given| checkpoint.unmerged.iter().any(|left| left.path == given.path));
        let (head, before, log) = (checkpoint.head, before.clone(), project.progress_file.clone());
        let held = sandbox.contents.repositories.entry(String::new()).or_default();
        let had = held.commits.clone();
        let (work, changed, touched, large_files, commits) = store
            .with(move |objects| {
                let commits = objects.sent(head, &had)?;
                let (base, changes) = objects.accept(head, &before).context("its commits cannot be used")?;
                let is_work = |path: &String| *path != log;
                let names = |changes: &[crate::git::trees::Change]| {
                    changes.iter().map(|change| change.name().into_owned()).filter(is_work).collect::<Vec<_>>()
                };
                let fresh = objects.changes(Some(before.head), head)?;
                let changed = !names(&fresh).is_empty() || unmerged.len() < before.unmerged.len();
                ensure!(unmerged.is_empty() || base == before.base, "its merge has lost a parent");
                Ok((
                    Work { head, base, earlier_base: before.earlier_base, unmerged },
                    changed,
                    names(&changes),
                    checkout::large_files(objects, &fresh)?,
                    commits,
                ))
            })
            .await?;
        held.head = Some(head);
        held.commits.extend(commits);
        checkout::fetch_large_files(sandbox, &project.repository.git_dir, large_files).await?;
        self.keep(&work).await?;
        Ok((work, changed, touched))
    }

    async fn keep(&self, work: &Work) -> Result<()> {
        let (key, work) = (self.key.clone(), work.clone());
        self.cx.supply.store.with(move |objects| objects.keep(&key, Some(&work))).await
    }

    async fn update(&self, change: impl FnOnce(&mut crate::core::record::Record) + Send + 'static) -> Result<()> {
        let key = self.key.clone();
        self.cx.coordinator.ask(move |c| c.update(&key, change)).await
    }
}
