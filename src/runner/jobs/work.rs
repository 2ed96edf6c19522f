//! One worker's time with one issue: a sandbox, and the loop of iterations in it, each ending in a checkpoint.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Resources, checkpoint, send};
use crate::{
    core::{
        commit::Commit,
        config::AgentKind,
        engine::{Assignment, Input, IterationSpec, JobId, ReadySandbox},
        event::EventKind,
        excerpt,
        failure::Failure,
        limit::LimitExceeded,
        progress::Notes,
        prompt::CHECK_OUTPUT_FILE,
        record::{End, IterationResult, Work},
        signal::{self, Signal},
        text,
    },
    gateway::{self, model::Account},
    git::issue_branch::IssueBranch,
    link::{self, Iterated, Iteration, Order, Report},
    provision::{
        checkout::Placement,
        limits::{self, Watch},
        pool::PendingSandbox,
        sandbox::Sandbox,
    },
    runner::tools,
    store::check_outputs,
};

/// A runtime shows what it does, so one that shows nothing for this long has hung.
const RUNTIME_SILENCE: Duration = Duration::from_mins(10);

pub struct Session {
    pub resources: Arc<Resources>,
    pub job: JobId,
    pub assignment: Assignment,
    pub stop: CancellationToken,
}

/// The work that a session begins with.
struct StartingPoint {
    work: Work,
    is_behind: bool,
    /// A person's commit on the issue's branch, which the work now holds.
    adopted: Option<Commit>,
}

impl Session {
    /// Runs each iteration that the engine grants, until it releases the job.
    pub async fn run(
        self,
        sandbox: PendingSandbox,
        mut iterations: mpsc::UnboundedReceiver<IterationSpec>,
    ) -> Result<()> {
        let Assignment { number, key, saved, .. } = &self.assignment;
        let Some(sandbox) = self.stop.run_until_cancelled(sandbox).await.transpose()? else { return Ok(()) };
        let start = self.starting_point().await?;
        let mut placement = Placement { saved: saved.clone(), ..Placement::new(&start.work, &number.branch()) };
        let provisioning = self.resources.provisioner.provision(sandbox, &placement, &self.stop);
        let Some(provisioned) = self.stop.run_until_cancelled(provisioning).await else { return Ok(()) };
        let (mut sandbox, readiness) = provisioned?;
        if let Some(output) = check_outputs::open(&self.resources.project().repository.state_dir(), key) {
            sandbox.order(Order::WriteFile { path: CHECK_OUTPUT_FILE.into() }, Some(output)).await?;
        }
        let setup_error = readiness.failure().map(|ran| {
            format!("This sandbox {}: {}", ran.failure.unwrap_or_default(), excerpt::of(&ran.output, 400).trim_end())
        });
        self.send(Input::SandboxReady(
            self.job,
            ReadySandbox { work: start.work, is_behind: start.is_behind, setup_error },
        ));

        let mut next = iterations.recv().await;
        // The engine has saved the work by the time that it answers.
        if let Some(commit) = start.adopted {
            self.issue_branch().mark(commit).await?;
        }
        while let Some(spec) = next {
            let (mut result, error) = self.iterate(&mut sandbox, &placement, spec).await;
            let refused = sandbox.port.take_refusals();
            result.refused_hosts = (!refused.is_empty()).then(|| gateway::advice(&refused));
            result.is_last = error.is_some();
            placement.work = result.work.clone();
            placement.saved = result.saved.clone();
            self.send(Input::IterationEnded(self.job, Box::new(result)));
            if let Some(error) = error {
                return Err(error);
            }
            next = iterations.recv().await;
        }
        Ok(())
    }

    fn send(&self, input: Input) {
        send(&self.resources.inputs, input);
    }

    fn issue_branch(&self) -> IssueBranch<'_> {
        let Assignment { number, key, .. } = &self.assignment;
        IssueBranch::new(&self.resources.project().repository, self.resources.store(), *number, key)
    }

    /// The issue's work, with what a person has added to it, and with the target merged in if it is behind.
    async fn starting_point(&self) -> Result<StartingPoint> {
        let (store, tip) = (self.resources.store(), self.assignment.tip);
        let mut squash = self.assignment.squash.clone();
        let mut start =
            StartingPoint { work: squash.work.clone(), is_behind: self.assignment.is_behind, adopted: None };
        if start.work.head == tip {
            return Ok(start);
        }
        if let Some((work, theirs)) = self.issue_branch().take_back(&squash, tip).await? {
            squash.work = work.clone();
            start.work = work;
            start.adopted = Some(theirs);
        }
        if start.is_behind && start.work.unmerged.is_empty() {
            start.work = store.with(move |objects| objects.catch_up(&squash, tip)).await?;
            start.is_behind = false;
        }
        let (key, work) = (self.assignment.key.clone(), start.work.clone());
        store.with(move |objects| objects.keep(&key, Some(&work))).await?;
        Ok(start)
    }

    /// Every iteration has a result. It also has an error if the job cannot go on after it.
    async fn iterate(
        &self,
        sandbox: &mut Sandbox,
        before: &Placement,
        spec: IterationSpec,
    ) -> (IterationResult, Option<anyhow::Error>) {
        if let Some(gateway) = &self.resources.gateway
            && self.stop.run_until_cancelled(gateway.wait_out_pause()).await.is_none()
        {
            return (unchanged(before, End::Interrupted), None);
        }
        let (inputs, job) = (self.resources.inputs.clone(), self.job);
        let account =
            Account::new(spec.tokens, self.stop.child_token(), move |usage| send(&inputs, Input::Spent(job, usage)));
        match self.run_agent_and_checkpoint(sandbox, before, spec, &account).await {
            Ok(result) => {
                let outage = account.outage.get().filter(|_| result.end == End::Interrupted);
                (result, outage.map(|cause| Failure::transient(cause).into()))
            }
            Err(error) => (self.lost(before, &error), Some(error)),
        }
    }

    async fn run_agent_and_checkpoint(
        &self,
        sandbox: &mut Sandbox,
        before: &Placement,
        spec: IterationSpec,
        account: &Arc<Account>,
    ) -> Result<IterationResult> {
        let (iterated, exceeded) = self.run_agent(sandbox, spec, account).await?;
        let claimed = iterated.said.as_deref().is_ok_and(|said| signal::read(said) == Some(Signal::Complete));
        let end = match (iterated.said, exceeded) {
            (Ok(said), None | Some(LimitExceeded::Stopped)) => End::Said(said),
            _ if account.cut_short.is_cancelled() => End::Interrupted,
            (_, Some(exceeded)) => End::Failed(exceeded.to_string()),
            (Err(cause), None) => {
                let limit = limits::describe(iterated.limit_hits, self.resources.config());
                End::Failed(limit.unwrap_or_else(|| text::head(&cause, 1000).into()))
            }
        };
        let kept = checkpoint::take(&self.resources, &self.assignment.key, sandbox, before, claimed).await;
        match (kept, exceeded) {
            (Ok(kept), _) => Ok(IterationResult { notes: iterated.notes, end, ..kept }),
            // The limit is the likelier cause, as when the agent has filled the disk.
            (Err(error), Some(exceeded)) if !is_infrastructure_error(&error) => Err(exceeded.into()),
            (Err(error), _) => Err(error),
        }
    }

    async fn run_agent(
        &self,
        sandbox: &mut Sandbox,
        spec: IterationSpec,
        account: &Arc<Account>,
    ) -> Result<(Iterated, Option<LimitExceeded>)> {
        let Resources { gateway, events, .. } = &*self.resources;
        let (config, issue) = (self.resources.config(), self.assignment.number);
        let model = gateway.as_ref().map(|gateway| gateway.routes(account.clone())).unwrap_or_default();
        sandbox.port.offer(model.merge(tools::routes(&self.resources, self.job)));
        let is_paused = || gateway.as_ref().is_some_and(|gateway| gateway.pause().is_some());
        let watch = Watch {
            silence: config.limits.silence.or((config.agent.kind != AgentKind::Command).then_some(RUNTIME_SILENCE)),
            is_paused: &is_paused,
            traffic: Some(&account.traffic),
            ..Watch::new(config, config.limits.iteration_timeout, &account.cut_short)
        };
        let IterationSpec { number, prompt, own_entry, .. } = spec;
        let progress_file = self.resources.project().progress_file.clone();
        let order = Order::Iterate(Iteration { issue, number, prompt, progress_file, own_entry });
        let show = |report| {
            if let Report::Agent { stream, text } = report {
                events.emit(issue, EventKind::Agent { stream, text });
            }
            async {}
        };
        match sandbox.supervise(order, tokio::io::empty(), &watch, show).await? {
            (Report::Iterated(iterated), exceeded) => Ok((iterated, exceeded)),
            (_, Some(exceeded)) => Err(exceeded.into()),
            (other, None) => Err(other.unexpected()),
        }
    }

    /// The result of an iteration that left no checkpoint.
    fn lost(&self, before: &Placement, error: &anyhow::Error) -> IterationResult {
        let end = if is_infrastructure_error(error) || self.stop.is_cancelled() || self.resources.is_disk_full() {
            End::Interrupted
        } else if let Some(exceeded) = error.downcast_ref::<LimitExceeded>() {
            End::Failed(format!("{exceeded}, and its edits were lost"))
        } else {
            End::Failed(format!("left work that was refused and undone: {error:#}"))
        };
        let remark = "Nothing of it could be kept. Everything is as it was before that iteration.";
        IterationResult { remarks: vec![remark.into()], ..unchanged(before, end) }
    }
}

pub fn unchanged(before: &Placement, end: End) -> IterationResult {
    IterationResult {
        saved: before.saved.clone(),
        ..IterationResult::new(before.work.clone(), Notes::Added(String::new()), end)
    }
}

/// Whether an error comes from the link or the host, so that the iteration is not charged to its issue.
fn is_infrastructure_error(error: &anyhow::Error) -> bool {
    error.is::<link::Closed>() || error.chain().any(|cause| cause.is::<std::io::Error>())
}
