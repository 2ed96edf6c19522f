//! One worker's time with one issue: a sandbox, and the loop of iterations in it, each ending in a checkpoint.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use tokio_util::sync::CancellationToken;

use super::{
    Context,
    checkout::{self, Placement},
    limits::{self, Watch},
    pool::Spare,
    sandbox::Sandbox,
    tools,
};
use crate::{
    core::{
        checkpoint::{PACK_LIMIT, SAVED_LIMIT, Saved},
        commit::Commit,
        config::AgentKind,
        event::EventKind,
        issue::{Key, Number},
        limit::LimitExceeded,
        progress::Notes,
        prompt::CHECK_OUTPUT_FILE,
        record::{End, IterationResult, Work},
        signal::{self, Signal},
        text,
    },
    gateway::{self, model::Account},
    git::{Objects, Squash, issue_branch::IssueBranch},
    link::{Checkpoint, CheckpointOrder, Iteration, Order, Report},
    store::check_outputs,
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
    pub saved: Vec<Saved>,
}

/// Leave to run one iteration.
pub struct IterationSpec {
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

    async fn work_in(&self, sandbox: Sandbox, losses: &mut u32) -> Result<()> {
        let Self { cx, number, stop, .. } = self;
        let number = *number;
        let mut placement = self.starting_point().await?;
        let (mut sandbox, failure) = cx.supply.provision(sandbox, &placement, stop).await?;
        if let Some(output) = check_outputs::open(&cx.project().repository.state_dir(), &self.key) {
            sandbox.order(Order::WriteFile { path: CHECK_OUTPUT_FILE.into() }, Some(output)).await?;
        }
        if let Some(ran) = failure.filter(|_| !stop.is_cancelled()) {
            let error = format!("This sandbox {}: {}", ran.failure.unwrap_or_default(), text::tail(&ran.output, 400));
            cx.events.warn(number, error.clone());
            self.update(move |record| record.last_error = Some(error)).await?;
        }
        loop {
            if let Some(gateway) = &cx.gateway {
                stop.run_until_cancelled(gateway.wait_out_pause()).await;
            }
            let Some(brief) = cx.coordinator.ask(move |c| c.begin_iteration(number)).await? else { return Ok(()) };
            let outcome = self.iterate(&mut sandbox, &placement, brief).await;
            let (turn, touched) =
                outcome.as_ref().map_or_else(|error| (self.lost(&placement, error), Vec::new()), Clone::clone);
            *losses = if turn.end == End::Interrupted { *losses } else { 0 };
            placement.work = turn.work.clone();
            placement.saved = turn.saved.clone();
            let refused = Some(sandbox.port.take_refusals()).filter(|refused| !refused.is_empty());
            let (key, advice) = (self.key.clone(), refused.map(|refused| gateway::advice(&refused)));
            cx.coordinator.ask(move |c| c.end_iteration(number, &key, turn, &touched, advice)).await?;
            outcome?;
        }
    }

    /// An iteration that left no checkpoint.
    fn lost(&self, before: &Placement, error: &anyhow::Error) -> IterationResult {
        let end = match error.downcast_ref::<LimitExceeded>() {
            _ if limits::is_machinery(error) || self.stop.is_cancelled() => End::Interrupted,
            Some(exceeded) => End::Failed(format!("{exceeded}, and its edits were lost")),
            None => End::Failed(format!("left work that was refused and undone: {error:#}")),
        };
        IterationResult {
            work: before.work.clone(),
            changed: false,
            saved: before.saved.clone(),
            remarks: vec!["Nothing of it could be kept. Everything is as it was before that iteration.".into()],
            has_loose_work: false,
            notes: Notes::Added(String::new()),
            end,
        }
    }

    /// The issue's work, with what a person has added to it, and with the target merged in if it is behind.
    async fn starting_point(&self) -> Result<Placement> {
        let (number, store) = (self.number, &self.cx.supply.store);
        let Start { mut squash, tip, mut behind, saved } = self.cx.coordinator.ask(move |c| c.start_of(number)).await?;
        let issue_branch = IssueBranch::new(&self.cx.project().repository, store, number, &self.key);
        let by_hand = if squash.work.head == tip { None } else { issue_branch.take_back(&squash, tip).await? };
        if let Some((work, _)) = &by_hand {
            squash.work = work.clone();
        }
        let mut work = squash.work.clone();
        if behind && work.unmerged.is_empty() {
            (work, behind) = (store.with(move |objects| objects.catch_up(&squash, tip)).await?, false);
        }
        if work.head != tip {
            self.keep(&work).await?;
            let merged = work.clone();
            self.update(move |record| {
                record.rebase(merged);
                record.behind = behind;
            })
            .await?;
        }
        if let Some((_, theirs)) = by_hand {
            issue_branch.mark(theirs).await?;
        }
        Ok(Placement { saved, ..Placement::new(&work, &number.branch()) })
    }

    async fn iterate(
        &self,
        sandbox: &mut Sandbox,
        before: &Placement,
        brief: IterationSpec,
    ) -> Result<(IterationResult, Vec<String>)> {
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
        let IterationSpec { prompt, own_entry, .. } = brief;
        let progress_file = cx.project().progress_file.clone();
        let order = Order::Iterate(Iteration { issue: number, number: brief.number, prompt, progress_file, own_entry });
        let show = |report| {
            if let Report::Agent { stream, text } = report {
                cx.events.emit(number, EventKind::Agent { stream, text });
            }
            async {}
        };
        let (iterated, exceeded) = match sandbox.attend(order, tokio::io::empty(), &watch, show).await? {
            (Report::Iterated(iterated), exceeded) => (iterated, exceeded),
            (other, exceeded) => return Err(exceeded.map_or_else(|| other.unexpected(), Into::into)),
        };
        let claimed = iterated.said.as_deref().is_ok_and(|said| signal::read(said) == Some(Signal::Complete));
        let kept = self.checkpoint(sandbox, before, claimed).await.map_err(|error| match exceeded {
            Some(exceeded) if !limits::is_machinery(&error) => exceeded.into(),
            _ => error,
        })?;
        let end = match (iterated.said, exceeded) {
            (Ok(said), None | Some(LimitExceeded::Stopped)) => End::Said(said),
            _ if cut_short.is_cancelled() => End::Interrupted,
            (_, Some(exceeded)) => End::Failed(exceeded.to_string()),
            (Err(cause), None) => {
                End::Failed(limits::describe(iterated.limit_hits, config).unwrap_or(text::head(&cause, 1000).into()))
            }
        };
        let Kept { work, changed, touched, saved, remarks, has_loose_work, .. } = kept;
        Ok((IterationResult { work, changed, saved, remarks, has_loose_work, notes: iterated.notes, end }, touched))
    }

    /// Has the sandbox commit what the agent left, then checks and stores what it sends.
    async fn checkpoint(&self, sandbox: &mut Sandbox, before: &Placement, claimed: bool) -> Result<Kept> {
        let (store, project) = (&self.cx.supply.store, self.cx.project());
        let order = CheckpointOrder {
            branch: before.branch.clone(),
            target: self.cx.target.clone(),
            start: before.work.head,
            base: before.work.base,
            is_merging: !before.work.unmerged.is_empty(),
            saved: before.saved.iter().map(|one| one.commit).collect(),
            claimed,
        };
        let mut report = sandbox.ask(Order::Checkpoint(order.clone()), None).await?;
        let was_lost = matches!(report, Report::RepositoryLost);
        if was_lost {
            sandbox.contents.repositories.remove("");
            self.cx.supply.check_out(sandbox, &Placement { keeps_files: true, ..before.clone() }).await?;
            report = sandbox.ask(Order::Checkpoint(order), None).await?;
        }
        let Report::Checkpoint(mut checkpoint) = report else { return Err(report.unexpected()) };
        if was_lost {
            let remark =
                "`.git` had been deleted or replaced. It was put back, and the files were committed as they were.";
            checkpoint.remarks.push(remark.into());
        }
        if let Some(pack) = sandbox.receive(PACK_LIMIT).await? {
            store.receive(pack).await?;
        }

        let held = sandbox.contents.repositories.entry(String::new()).or_default();
        let (had, earlier, log) = (held.commits.clone(), before.clone(), project.progress_file.clone());
        let kept = store.with(move |objects| accept(objects, checkpoint, &earlier, had, &log)).await?;
        held.head = Some(kept.work.head);
        held.commits = kept.commits.clone();
        checkout::fetch_large_files(sandbox, &project.repository.git_dir, kept.large_files.clone()).await?;
        self.keep(&kept.work).await?;
        if kept.saved != before.saved {
            let (key, saved) = (self.key.clone(), kept.saved.clone());
            store.with(move |objects| objects.keep_saved(&key, &saved)).await?;
        }
        Ok(kept)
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

/// A checkpoint that has been checked.
struct Kept {
    work: Work,
    changed: bool,
    /// The paths in which the work differs from its base.
    touched: Vec<String>,
    saved: Vec<Saved>,
    remarks: Vec<String>,
    has_loose_work: bool,
    large_files: Vec<std::path::PathBuf>,
    /// All that the sandbox has now.
    commits: std::collections::HashSet<Commit>,
}

/// Nothing that a sandbox says is taken on trust. `had` are the commits that it was given or has sent before.
fn accept(
    objects: &Objects,
    checkpoint: Checkpoint,
    before: &Placement,
    mut had: std::collections::HashSet<Commit>,
    log: &str,
) -> Result<Kept> {
    let head = checkpoint.head;
    had.extend(objects.sent(head, &had)?);
    let (base, changes) = objects.accept(head, &before.work).context("its commits cannot be used")?;
    // A sandbox can leave open only conflicts that it was given: other entries could name any object.
    let mut unmerged = before.work.unmerged.clone();
    unmerged.retain(|given| checkpoint.unmerged.iter().any(|left| left.path == given.path));
    ensure!(unmerged.is_empty() || base == before.work.base, "its merge has lost a parent");

    let short = |words: &str, limit| text::head(&text::one_line(words), limit).into_owned();
    let mut remarks: Vec<_> = checkpoint.remarks.iter().take(20).map(|remark| short(remark, 600)).collect();
    let mut saved = Vec::new();
    for one in checkpoint.saved.into_iter().take(SAVED_LIMIT) {
        let one = Saved { subject: short(&one.subject, 100), ..one };
        let checked = objects.sent(one.commit, &had).and_then(|commits| {
            ensure!(one.name.len() < 250 && git2::Reference::is_valid_name(&one.name), "its name is not valid");
            objects.changes(Some(head), one.commit)?;
            Ok(commits)
        });
        match checked {
            Ok(commits) => {
                had.extend(commits);
                saved.push(one);
            }
            Err(error) => remarks.push(short(&format!("This was not kept, since {error}: {one}"), 600)),
        }
    }

    let names = |changes: &[crate::git::trees::Change]| -> Vec<String> {
        changes.iter().map(|change| change.name().into_owned()).filter(|path| path != log).collect()
    };
    let fresh = objects.changes(Some(before.work.head), head)?;
    let has_new_saved = checkpoint.has_loose_work && saved != before.saved;
    let changed = !names(&fresh).is_empty() || unmerged.len() < before.work.unmerged.len() || has_new_saved;
    let mut large_files = checkout::large_files(objects, &fresh)?;
    large_files.extend(checkout::saved_large_files(objects, head, &saved)?);
    Ok(Kept {
        work: Work { head, base, earlier_base: before.work.earlier_base, unmerged },
        changed,
        touched: names(&changes),
        saved,
        remarks,
        has_loose_work: checkpoint.has_loose_work,
        large_files,
        commits: had,
    })
}
