//! Where sandboxes come from. The image, the checkout and `setup` are kept as a snapshot, and each issue
//! and each check gets a fresh container from it. Only commits of the target ever enter a snapshot.

use std::{
    collections::BTreeMap,
    io::{Seek, SeekFrom},
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Events, Project,
    checkout::{self, Contents, SetupRun},
    sandbox::{Ran, Sandbox},
};
use crate::{
    core::{
        commit::Commit,
        config::Config,
        digest::fingerprint,
        mistake::{Mistake, mistake},
        record::Work,
        setup, text,
    },
    gateway::Network,
    git::Store,
    link::{AgentSetup, Order, PORT, Report},
    sandbox::{self, Backend, Image, Owner, Source, kit},
};

/// With no `setup`, a smaller checkout is quicker to send each time than to snapshot.
const WORTH_A_SNAPSHOT: usize = 1000;
/// Making a snapshot takes about as long as checking this many files out.
const SNAPSHOT_COST: usize = 10_000;
/// Each refresh adds a layer, and an image can have only so many.
const GENERATIONS: u32 = 16;
const START_TRIES: u32 = 6;
const LONGEST_OUTAGE: Duration = Duration::from_mins(10);

pub struct Supply {
    pub backend: Arc<dyn Backend>,
    pub project: Project,
    pub store: Store,
    network: Arc<Network>,
    events: Events,
    base: Image,
    has_snapshots: bool,
    state: Mutex<State>,
    /// More starts at once than this only make each of them slower.
    starting: Semaphore,
    crowding_told: Once,
}

#[derive(Clone)]
struct State {
    image: Image,
    contents: Contents,
    tip: Commit,
    /// The files that sandboxes have been sent since the snapshot was made.
    sent: usize,
    /// None while a refresh runs.
    next_refresh: Option<Instant>,
}

pub fn owner(project: &Project, purpose: &'static str) -> Owner {
    let git_dir = &project.repository.git_dir;
    let repo = git_dir.parent().filter(|_| git_dir.ends_with(".git")).unwrap_or(git_dir).display().to_string();
    // Two servers on one daemon may each have a clone at the same path.
    let made = git_dir.metadata().and_then(|folder| folder.created()).ok();
    Owner { id: fingerprint([format!("{repo} {made:?}")]), repo, purpose }
}

/// Where the image comes from: a name, or the user's Dockerfile beside the files of HEAD. A build has the
/// network, so it never sees another commit.
pub async fn source(project: &Project) -> Result<Source> {
    let file = match (&project.config.sandbox.image, &project.config.sandbox.dockerfile) {
        (Some(name), _) => return Ok(Source::Image(name.clone())),
        (None, Some(file)) => file,
        (None, None) => {
            return Err(mistake(
                "no image is set",
                "add image = \"…\" under [sandbox] in atoll.toml; any Linux image with sh and git will do",
            ));
        }
    };
    let dockerfile = std::fs::read(project.path(file))
        .map_err(|error| mistake(format!("cannot read {file}: {error}"), "mend `dockerfile`"))?;
    let mut tracked = tempfile::tempfile()?;
    project.repository.git(["archive", "HEAD"]).stdout(tracked.try_clone()?).run().await?;
    // Without the empty blocks that end an archive, so that the Dockerfile comes last and no tracked file replaces it.
    tracked.rewind()?;
    let mut end = 0;
    for entry in tar::Archive::new(&tracked).entries_with_seek()? {
        end = entry.map(|entry| entry.raw_file_position() + entry.size().next_multiple_of(512))?;
    }
    tracked.set_len(end)?;
    tracked.seek(SeekFrom::End(0))?;
    let mut context = tar::Builder::new(tracked);
    kit::add(&mut context, sandbox::DOCKERFILE.as_ref(), dockerfile.len() as u64, &dockerfile[..])?;
    Ok(Source::Context(context.into_inner()?))
}

impl Supply {
    /// Finds a snapshot that suits `tip`, or makes one.
    pub async fn new(
        project: &Project,
        store: &Store,
        backend: Arc<dyn Backend>,
        base: Image,
        tip: Commit,
        events: &Events,
    ) -> Result<Arc<Self>> {
        let state = State {
            image: base.clone(),
            contents: Contents::default(),
            tip,
            sent: 0,
            next_refresh: Some(Instant::now()),
        };
        let supply = Self {
            starting: Semaphore::new(backend.machine().cpus + 1),
            crowding_told: Once::new(),
            has_snapshots: backend.can_freeze(&base).await?,
            network: Arc::new(Network::new(&project.config)?),
            project: project.clone(),
            store: store.clone(),
            events: events.clone(),
            state: Mutex::new(state),
            backend,
            base,
        };
        let is_large =
            async || anyhow::Ok(store.with(move |objects| objects.changes(None, tip)).await?.len() >= WORTH_A_SNAPSHOT);
        if supply.has_snapshots && (supply.config().setup.is_some() || is_large().await?) {
            for (image, note) in supply.backend.snapshots(&supply.key()).await? {
                let Ok(contents) = serde_json::from_str::<Contents>(&note) else { continue };
                // One made on another branch, or on a commit that was taken back, is not to be trusted.
                if let Some(head) = contents.head()
                    && project.repository.is_ancestor(head, tip).await
                {
                    let mut state = supply.state();
                    (state.image, state.contents) = (image, contents);
                    break;
                }
            }
            let contents = supply.state().contents.clone();
            if contents.head().is_none() || supply.needs_setup(&contents, tip).await? {
                events.notice("Making a snapshot of the checkout and its setup. Later runs start from it.");
                supply.snapshot(tip).await?;
            }
        }
        Ok(Arc::new(supply))
    }

    pub fn config(&self) -> &Config {
        &self.project.config
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self) -> String {
        fingerprint([self.base.0.clone(), format!("{:?} {:?}", self.config().setup, self.environment())])
    }

    fn environment(&self) -> BTreeMap<String, String> {
        let route = |name: &String| {
            (
                format!("ATOLL_REGISTRY_{}", name.to_uppercase().replace('-', "_")),
                format!("http://{PORT}/registries/{name}"),
            )
        };
        self.config().registries.keys().map(route).chain(self.config().sandbox.env.clone()).collect()
    }

    async fn start(&self, image: &Image, contents: Contents, with_services: bool) -> Result<Sandbox> {
        let explain = async {
            let why = self.backend.crowded().await;
            self.crowding_told.call_once(|| self.events.notice(format!("Work waits for room: {why}")));
            std::future::pending().await
        };
        let start = Sandbox::start(&*self.backend, image, with_services, self.network.clone());
        let mut sandbox = tokio::select! { sandbox = start => sandbox?, never = explain => never };
        sandbox.contents = contents;
        sandbox.order(Order::Environment(self.environment()), None).await?;
        Ok(sandbox)
    }

    async fn snapshot(&self, tip: Commit) -> Result<()> {
        let began = Instant::now();
        let State { mut image, mut contents, .. } = self.state().clone();
        // Old dependencies must not linger, so a change to them starts from nothing.
        if contents.generation >= GENERATIONS || self.needs_setup(&contents, tip).await? {
            (image, contents) = (self.base.clone(), Contents::default());
        }
        let mut sandbox = self.start(&image, contents, false).await?;
        self.lay_base(&mut sandbox, tip).await?;
        sandbox.order(Order::Settle, None).await?;
        sandbox.contents.generation += 1;
        let image = sandbox.container.freeze(&self.key(), &serde_json::to_string(&sandbox.contents)?).await?;
        let mut state = self.state();
        // Building again may take a tenth of the time.
        let rest = sandbox.contents.setup.as_ref().map(|_| (began.elapsed() * 10).max(Duration::from_mins(1)));
        state.next_refresh = Some(Instant::now() + rest.unwrap_or_default());
        (state.image, state.contents, state.sent) = (image, sandbox.contents, 0);
        Ok(())
    }

    async fn lay_base(&self, sandbox: &mut Sandbox, tip: Commit) -> Result<()> {
        self.check_out(sandbox, &Work::at(tip), "atoll/base").await?;
        match self.set_up(sandbox, tip, &CancellationToken::new()).await? {
            Some(Ran { failure: Some(failure), output, .. }) => {
                let hint = "mend `setup`, `image` or `allow_hosts` in atoll.toml";
                Err(mistake(format!("`setup` {failure}:\n{}", text::tail(&output, 4000)), hint))
            }
            _ => Ok(()),
        }
    }

    pub fn follow(&self, tip: Commit) {
        self.state().tip = tip;
    }

    /// Brings the snapshot up to `tip`, if that is due: so that builds in it stay incremental, or so that the
    /// `unstarted` issues' sandboxes need not each be sent the same files.
    pub async fn refresh(&self, tip: Commit, unstarted: usize) {
        let mut contents = self.state().contents.clone();
        let head = contents.head();
        if !self.has_snapshots || head == Some(tip) {
            return;
        }
        let is_urgent = if let Some(run) = &mut contents.setup {
            // New dependencies cannot wait. Copied code changes with every commit, and can.
            run.copied.clear();
            self.needs_setup(&contents, tip).await.unwrap_or(true)
        } else {
            let to_send = self.store.with(move |objects| Ok(objects.changes(head, tip)?.len())).await.unwrap_or(0);
            // Not until sending has cost as much as a snapshot does, and will again.
            if self.state().sent.min(to_send * unstarted) < SNAPSHOT_COST {
                return;
            }
            false
        };
        if self.state().next_refresh.take_if(|due| is_urgent || *due <= Instant::now()).is_none() {
            return;
        }
        if let Err(error) = self.snapshot(tip).await {
            self.state().next_refresh = Some(Instant::now() + Duration::from_mins(10));
            self.events.warn(None, format!("The snapshot could not be refreshed: {error:#}"));
        }
    }

    /// Failures of the machinery are retried here, so an error is final.
    pub async fn fresh(&self, agent: Option<&AgentSetup>) -> Result<Sandbox> {
        let (mut tries, mut down_since) = (0, None);
        loop {
            let attempt = async {
                let turn = self.starting.acquire().await?;
                let State { image, contents, tip, .. } = self.state().clone();
                let mut sandbox = self.start(&image, contents, true).await?;
                drop(turn);
                if sandbox.contents.head().is_none() {
                    self.lay_base(&mut sandbox, tip).await?;
                }
                if let Some(agent) = agent {
                    sandbox.order(Order::StartAgent(agent.clone()), None).await.context("the agent")?;
                }
                anyhow::Ok(sandbox)
            };
            let error = match attempt.await {
                Ok(sandbox) => return Ok(sandbox),
                Err(error) => error,
            };
            if self.backend.is_reachable().await {
                tries += 1;
            } else if down_since.is_none() {
                down_since = Some(Instant::now());
                self.events.warn(None, "The connection to the container engine is lost. Waiting for it.");
            }
            if tries == START_TRIES
                || error.is::<Mistake>() && tries > 1
                || down_since.is_some_and(|since| since.elapsed() > LONGEST_OUTAGE)
            {
                return Err(error.context("cannot start a sandbox"));
            }
            tokio::time::sleep(Duration::from_millis(200 << tries)).await;
        }
    }

    pub async fn check_out(&self, sandbox: &mut Sandbox, work: &Work, branch: &str) -> Result<()> {
        let sent = checkout::check_out(sandbox, &self.project.repository, &self.store, work, branch).await?;
        self.state().sent += sent;
        Ok(())
    }

    /// Checks `work` out, installs its own dependencies if they differ, and runs `prepare`. Returns what failed.
    pub async fn furnish(
        &self,
        sandbox: &mut Sandbox,
        work: &Work,
        branch: &str,
        stop: &CancellationToken,
    ) -> Result<Option<Ran>> {
        let failed = |name: &str, ran: Ran| {
            Some(Ran { failure: Some(format!("could not begin, because `{name}` {}", ran.failure?)), ..ran })
        };
        self.check_out(sandbox, work, branch).await?;
        if self.needs_setup(&sandbox.contents, work.head).await?
            && let Some(failure) = self.set_up(sandbox, work.head, stop).await?.and_then(|ran| failed("setup", ran))
        {
            return Ok(Some(failure));
        }
        match &self.config().prepare {
            Some(prepare) => Ok(failed("prepare", sandbox.shell(prepare, self.config(), stop).await?)),
            None => Ok(None),
        }
    }

    async fn needs_setup(&self, contents: &Contents, commit: Commit) -> Result<bool> {
        let (Some(command), Some(run)) = (self.config().setup.clone(), contents.setup.clone()) else {
            return Ok(self.config().setup.is_some());
        };
        self.store
            .with(move |objects| {
                let changed: Vec<_> = objects
                    .changes(Some(run.commit), commit)?
                    .iter()
                    .map(|change| change.name().into_owned())
                    .collect();
                Ok(setup::is_stale(&command, &run.copied, changed.iter().map(String::as_str)))
            })
            .await
    }

    async fn set_up(&self, sandbox: &mut Sandbox, commit: Commit, stop: &CancellationToken) -> Result<Option<Ran>> {
        let Some(command) = &self.config().setup else { return Ok(None) };
        let ran = sandbox.shell(command, self.config(), stop).await?;
        match sandbox.ask(Order::AfterSetup { since: ran.exit.began }, None).await? {
            Report::Copied(files) => {
                // A second run may find its copies in place, and make none.
                let earlier = sandbox.contents.setup.take().map(|run| run.copied).unwrap_or_default();
                sandbox.contents.setup = Some(SetupRun { commit, copied: setup::places(&[files, earlier].concat()) });
            }
            other => return Err(other.unexpected()),
        }
        Ok(Some(ran))
    }
}
