//! From a project to a running coordinator. Everything that can be refused is, before a container starts.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Context, Coordinator, Events, Handle, Outcome, Project, Provisioner, courier::Outside, pool::Pool, provision,
    tally::Tally, target::Target, working::today,
};
use crate::{
    core::{
        config::{AgentKind, Mode},
        event::EventKind,
        plan::Plan,
        prompt::Prompter,
        protect::Protected,
        queue::Queue,
        schedule::Stage,
        status::{Controls, Facts},
        text,
    },
    gateway::{
        model::{Alarm, Gateway},
        upstream::Upstream,
    },
    git::Store,
    link::AgentSetup,
    project::Scope,
    sandbox::{self, Backend, runtime},
    store::{Database, Lock},
};

/// With an agent that costs money, a run has this cap unless the user sets another.
const DEFAULT_ITERATIONS: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// Until nothing more can be done.
    Backlog,
    Forever,
}

/// Works through the project's backlog. Cancelling `stop` checkpoints the agents and ends the run.
pub async fn run(
    project: Project,
    lifetime: Lifetime,
    events: Events,
    stop: CancellationToken,
) -> Result<Option<Outcome>> {
    let began = Instant::now();
    project.check_settings()?;
    let target = project.target().await?;
    // A tracker's backlog is yet to be fetched.
    let plan = (!project.follows_tracker).then(|| project.checked_plan()).transpose()?;
    let (prompter, protected) = (project.prompter()?, project.protected()?);
    let upstream = project.upstream().await?;
    let outside = Outside::connect(&project, &events).await?;
    let backend = sandbox::connect(&project.config, project.owner("run")).await?;
    let mut lock = None;
    let (sender, inbox) = mpsc::unbounded_channel();
    let starting = async {
        let progress = |text| events.notice(text);
        let base = backend.prepare(provision::source(&project).await?, true, &progress).await?;
        lock = Some(Lock::take(&project.repository.state_dir()).await?);
        let start = Start {
            project,
            target,
            lifetime,
            events: events.clone(),
            backend: backend.clone(),
            handle: Handle(sender),
            began,
        };
        start.assemble(base, Vetted { plan, prompter, protected, upstream, outside }).await
    };
    let outcome = match stop.run_until_cancelled(starting).await.transpose() {
        Ok(Some((coordinator, _keeper))) => {
            let outcome = coordinator.run(inbox, stop).await;
            events.emit(None, EventKind::RunEnded { summary: Box::new(outcome.summary.clone()) });
            Ok(Some(outcome))
        }
        other => other.map(|_| None),
    };
    backend.finish().await;
    if lock.is_some() {
        // A container whose creation was cut off before the reply came is known only by its label.
        _ = backend.clean(false).await;
    }
    outcome
}

struct Start {
    project: Project,
    target: String,
    lifetime: Lifetime,
    events: Events,
    backend: Arc<dyn Backend>,
    handle: Handle,
    began: Instant,
}

/// What was read, and could have been refused, before any container started.
struct Vetted {
    plan: Option<Plan>,
    prompter: Prompter,
    protected: Protected,
    upstream: Option<Upstream>,
    outside: Outside,
}

impl Start {
    async fn assemble(self, base: sandbox::Image, vetted: Vetted) -> Result<(Coordinator, AbortOnDropHandle<()>)> {
        let Vetted { plan, prompter, protected, upstream, outside } = vetted;
        let Self { project, events, backend, lifetime, .. } = &self;
        let (config, repository) = (&project.config, &project.repository);
        let (database, store) = (Database::open(&repository.state_dir())?, Store::open(repository)?);
        let scope = Scope {
            target: Some(self.target.clone()),
            mode: Some(config.deliver.mode),
            labels: (*lifetime == Lifetime::Forever).then(|| config.issues.labels.clone()),
            ..project.scope.clone()
        };
        database.set_memo("scope", &scope)?;
        if *lifetime == Lifetime::Backlog {
            database.set_memo("controls", &Controls::default())?;
        }
        backend.clean(false).await?;
        let records = database.records()?;
        let news = outside.poll(&records).await?;
        news.file(project)?;
        let target =
            Target::open(project, &store, outside.remote.clone(), database.memo("history")?.unwrap_or_default())
                .await?;
        database.set_memo("history", &target.seen.reading)?;
        let (tip, history) = (target.seen.tip, target.seen.history.clone());
        let plan = plan.map_or_else(|| project.checked_plan(), Ok)?;
        let facts = Facts { target: project.full_name(&self.target), plan, records, history };
        let workers = config.workers.map_or(backend.machine().workers(config.sandbox.memory.0), usize::from);
        let cap = self.announce(&facts, tip, workers);
        let agent = AgentSetup {
            agent: config.agent.clone(),
            program: runtime::program(&config.agent),
            provider: upstream.as_ref().map(|upstream| upstream.kind),
            wire_api: upstream.as_ref().and_then(|upstream| upstream.wire_api),
            subscription: upstream.as_ref().is_some_and(Upstream::is_subscription),
        };
        let supply = Provisioner::new(project, &store, backend.clone(), base, tip, events).await?;
        let wake = Arc::new(tokio::sync::Notify::new());
        let (woken, handle) = (wake.clone(), self.handle.clone());
        tokio::spawn(async move {
            while !handle.0.is_closed() {
                woken.notified().await;
                handle.tell(|_| {});
            }
        });
        let cx = Arc::new(Context {
            workers: Pool::new(supply.clone(), Some(agent), wake.clone()),
            verifiers: Pool::new(supply.clone(), None, wake),
            gateway: upstream.map(|upstream| self.gateway(upstream)).transpose()?,
            protected: Arc::new(protected),
            outside,
            target: self.target.clone(),
            events: events.clone(),
            coordinator: self.handle.clone(),
            supply,
        });
        let (errands, to_do) = mpsc::unbounded_channel();
        let mut coordinator = Coordinator {
            cx,
            lifetime: *lifetime,
            prompter,
            is_log_tracked: !repository.is_untracked(&project.progress_file, tip).await,
            log: project.log(),
            schedule: Default::default(),
            queue: Queue::new(tip, 1, config.deliver.mode == Mode::PullRequest),
            target: errands,
            workers,
            controls: Controls::default(),
            tally: Tally::new(self.began, cap, database.memo("day")?.unwrap_or((today(), 0))),
            facts,
            database,
            sessions: Default::default(),
            queued: Default::default(),
            checks: Default::default(),
            courier: Default::default(),
            is_proposing_log: false,
            halt: None,
            ending: CancellationToken::new(),
            duties: Default::default(),
            chores: Default::default(),
            warned: Default::default(),
            backlog_written: None,
            live: Default::default(),
        };
        coordinator.resume()?;
        coordinator.hear(news)?;
        coordinator.plan_next_poll();
        Ok((coordinator, AbortOnDropHandle::new(tokio::spawn(target.keep(to_do, self.handle)))))
    }

    /// Says what the run will do, and returns its cap on iterations.
    fn announce(&self, facts: &Facts, commit: crate::core::commit::Commit, workers: usize) -> Option<u32> {
        let (config, events) = (&self.project.config, &self.events);
        let issues = facts.plan.chosen().filter(|planned| facts.stage(planned) != Stage::Landed).count();
        events.emit(None, EventKind::RunStarted { target: facts.target.clone(), commit, issues, workers });
        facts.plan.remarks.iter().for_each(|remark| events.notice(remark));
        if config.check().is_none() {
            events.warn(None, "verify = false, so work lands unchecked.");
        }
        let needs_cap = config.agent.kind != AgentKind::Command;
        let cap = config.limits.run_iterations.or(needs_cap.then_some(DEFAULT_ITERATIONS));
        // A server has its budget for the day instead: at a cap for the run, it would stand still for good.
        let cap = cap.filter(|_| self.lifetime == Lifetime::Backlog);
        let say = |cap| {
            format!("This run stops after {}. --max-iterations changes that.", text::count(cap as usize, "iteration"))
        };
        cap.inspect(|&cap| events.notice(say(cap)))
    }

    fn gateway(&self, upstream: Upstream) -> Result<Arc<Gateway>> {
        let (config, events, handle) = (&self.project.config, self.events.clone(), self.handle.clone());
        Gateway::new(
            upstream,
            &config.agent,
            config.limits.run_tokens.filter(|_| self.lifetime == Lifetime::Backlog),
            move |alarm| match alarm {
                Alarm::Paused(until) => events.emit(None, EventKind::RateLimited { until }),
                Alarm::Resending(cause) => events.warn(None, format!("Waiting for the model provider: {cause}")),
                Alarm::Fatal(cause) => handle.tell(move |c| c.fail(anyhow!(cause))),
            },
        )
    }
}

impl Coordinator {
    /// Picks up where the last run stopped, however it stopped.
    fn resume(&mut self) -> Result<()> {
        self.read_log();
        self.reschedule();
        let loose = self
            .facts
            .records
            .iter()
            .filter(|(_, record)| record.landed.as_ref().is_some_and(|landed| landed.loose_ends));
        for key in loose.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.tie_up(&key)?;
        }
        self.record_landings()
    }
}
