//! Where sandboxes come from. The image, the checkout and `setup` are kept as a snapshot, and each issue
//! and each check gets a fresh container from it. Only commits of the target ever enter a snapshot.

pub mod checkout;
pub mod exec;
pub mod limits;
pub mod pool;
pub mod sandbox;

use std::{
    collections::BTreeMap,
    io::{Seek, SeekFrom},
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::sync::CancellationToken;

use self::{
    checkout::{Contents, Placement, SetupRun},
    sandbox::{Ran, Sandbox},
};
use crate::{
    core::{
        commit::Commit,
        config::Config,
        digest::fingerprint,
        excerpt,
        record::Work,
        setup::{Edit, Inputs, Redo, Rules},
        user_error::{UserError, user_error},
    },
    events::Events,
    gateway::Network,
    git::{Store, Tags},
    link::{AgentSetup, Order, PORT, Report},
    project::Project,
    sandbox::{Backend, DOCKERFILE, Image, Source, bundle},
};

/// With no `setup`, a smaller checkout is quicker to send each time than to snapshot.
const WORTH_A_SNAPSHOT: usize = 1000;
/// Sending this many commits without their files costs about as much as sending one file.
const COMMITS_PER_FILE: usize = 4;
/// Making a snapshot takes about as long as checking this many files out.
const SNAPSHOT_COST: usize = 10_000;
/// Each refresh adds a layer, and an image can have only so many.
const GENERATIONS: u32 = 16;
const START_TRIES: u32 = 6;
const LONGEST_OUTAGE: Duration = Duration::from_mins(10);

pub struct Provisioner {
    pub backend: Arc<dyn Backend>,
    pub project: Project,
    pub store: Store,
    source: checkout::SharedRepository,
    /// None if there is no `setup`.
    rules: Option<Rules>,
    network: Arc<Network>,
    events: Events,
    base: Image,
    has_snapshots: bool,
    state: Mutex<Snapshot>,
    /// More starts at once than this only make each of them slower.
    starting: Semaphore,
    crowding_told: Once,
}

#[derive(Clone)]
struct Snapshot {
    image: Image,
    contents: Contents,
    tip: Commit,
    /// The files that sandboxes have been sent since the snapshot was made.
    sent: usize,
    /// None while a refresh runs.
    next_refresh: Option<Instant>,
}

/// What a new sandbox starts from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// The latest snapshot, or else the base image with the tip checked out and set up.
    Tip,
    /// The base image alone.
    Nothing,
}

/// The usual names of the target in a clone. `atoll exec` may have no target.
async fn target_names(project: &Project) -> Vec<String> {
    let Ok(target) = project.target().await else { return Vec::new() };
    let mut names = vec![format!("refs/heads/{target}")];
    for remote in ["origin", &project.config.deliver.remote] {
        names.extend([format!("refs/remotes/{remote}/{target}"), format!("refs/remotes/{remote}/HEAD")]);
    }
    names
}

/// Where the image comes from: a name, or the user's Dockerfile beside the files of HEAD. A build has the
/// network, so it never sees another commit.
pub async fn source(project: &Project) -> Result<Source> {
    let file = match (&project.config.sandbox.image, &project.config.sandbox.dockerfile) {
        (Some(name), _) => return Ok(Source::Image(name.clone())),
        (None, Some(file)) => file,
        (None, None) => {
            return Err(user_error(
                "no image is set",
                "add image = \"…\" under [sandbox] in atoll.toml; any Linux image with sh and git will do",
            ));
        }
    };
    let dockerfile = std::fs::read(project.path(file))
        .map_err(|error| user_error(format!("cannot read {file}: {error}"), "fix `dockerfile`"))?;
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
    bundle::add(&mut context, DOCKERFILE.as_ref(), dockerfile.len() as u64, &dockerfile[..])?;
    Ok(Source::Context(context.into_inner()?))
}

impl Provisioner {
    /// Finds a snapshot that suits `tip`, or makes one.
    pub async fn new(
        project: &Project,
        store: &Store,
        backend: Arc<dyn Backend>,
        base: Image,
        tip: Commit,
        events: &Events,
    ) -> Result<Arc<Self>> {
        let state = Snapshot {
            image: base.clone(),
            contents: Contents::default(),
            tip,
            sent: 0,
            next_refresh: Some(Instant::now()),
        };
        let repository = &project.repository;
        let (tags, target_names, excludes) =
            tokio::join!(Tags::behind(repository, tip), target_names(project), repository.excludes());
        let tags = Arc::new(tags?);
        let provisioner = Self {
            source: checkout::SharedRepository {
                repository: repository.clone(),
                store: store.clone(),
                tags,
                target_names,
                excludes,
            },
            rules: Rules::new(&project.config, &project.progress_file),
            starting: Semaphore::new(backend.machine().cpus + 1),
            crowding_told: Once::new(),
            has_snapshots: backend.can_snapshot(&base).await?,
            network: Arc::new(Network::new(&project.config)?),
            project: project.clone(),
            store: store.clone(),
            events: events.clone(),
            state: Mutex::new(state),
            backend,
            base,
        };
        let is_large = async || {
            let files = store.with(move |objects| objects.changes(None, tip)).await?.len();
            anyhow::Ok(files + provisioner.source.tags.depth / COMMITS_PER_FILE >= WORTH_A_SNAPSHOT)
        };
        if provisioner.has_snapshots && (provisioner.config().setup.is_some() || is_large().await?) {
            for (image, note) in provisioner.backend.snapshots(&provisioner.key()).await? {
                let Ok(contents) = serde_json::from_str::<Contents>(&note) else { continue };
                // One made on another branch, or on a commit that was taken back, is not to be trusted.
                if let Some(head) = contents.head()
                    && project.repository.is_ancestor(head, tip).await
                {
                    let mut state = provisioner.state();
                    (state.image, state.contents) = (image, contents);
                    break;
                }
            }
            let contents = provisioner.state().contents.clone();
            if contents.head().is_none() || provisioner.redo(&contents, tip).await? != Redo::Nothing {
                events.notice("Making a snapshot of the checkout and its setup. Later runs start from it.");
                provisioner.snapshot(tip).await?;
            }
        }
        Ok(Arc::new(provisioner))
    }

    pub fn config(&self) -> &Config {
        &self.project.config
    }

    fn state(&self) -> MutexGuard<'_, Snapshot> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn key(&self) -> String {
        // `setup` may read the project's version from its tags.
        let settings = format!("{:?} {:?}", self.config().setup, self.environment());
        fingerprint([&self.base.0, &settings, &self.source.tags.fingerprint, &self.source.target_names.join(" ")])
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

    /// Returns whether it ran `setup` on the base image.
    async fn snapshot(&self, tip: Commit) -> Result<bool> {
        let began = Instant::now();
        let Snapshot { mut image, mut contents, .. } = self.state().clone();
        // Old dependencies must not linger, so a change to them starts from nothing.
        if contents.generation >= GENERATIONS || self.redo(&contents, tip).await? != Redo::Nothing {
            (image, contents) = (self.base.clone(), Contents::default());
        }
        let is_from_nothing = self.rules.is_some() && contents.setup.is_none();
        let mut sandbox = self.start(&image, contents, false).await?;
        self.init_base(&mut sandbox, tip).await?;
        sandbox.order(Order::AgeFiles, None).await?;
        sandbox.contents.generation += 1;
        let image = sandbox.container.snapshot(&self.key(), &serde_json::to_string(&sandbox.contents)?).await?;
        let mut state = self.state();
        // Building again may take a tenth of the time.
        let rest = sandbox.contents.setup.as_ref().map(|_| (began.elapsed() * 10).max(Duration::from_mins(1)));
        state.next_refresh = Some(Instant::now() + rest.unwrap_or_default());
        (state.image, state.contents, state.sent) = (image, sandbox.contents, 0);
        Ok(is_from_nothing)
    }

    async fn init_base(&self, sandbox: &mut Sandbox, tip: Commit) -> Result<()> {
        self.check_out(sandbox, &Placement::new(&Work::at(tip), "atoll/base")).await?;
        match self.set_up(sandbox, tip, &CancellationToken::new()).await?.0 {
            Ran { failure: Some(failure), output, .. } => {
                let hint = "fix `setup`, `image` or `allow_hosts` in atoll.toml";
                Err(user_error(format!("`setup` {failure}:\n{}", excerpt::of(&output, 4000)), hint))
            }
            _ => Ok(()),
        }
    }

    pub fn follow(&self, tip: Commit) {
        self.state().tip = tip;
    }

    /// Brings the snapshot up to `tip`, if that is due: so that builds in it stay incremental, or so that the
    /// `unstarted` issues' sandboxes need not each be sent the same files.
    /// Returns whether it was built from nothing, which may show a failure that the old one hid.
    pub async fn refresh(&self, tip: Commit, unstarted: usize) -> bool {
        let contents = self.state().contents.clone();
        let head = contents.head();
        if !self.has_snapshots || head == Some(tip) {
            return false;
        }
        let is_urgent = if contents.setup.is_some() {
            // Until there is a new snapshot, every sandbox would have to build from nothing by itself.
            self.redo(&contents, tip).await.ok().is_none_or(|redo| redo == Redo::FromNothing)
        } else {
            let to_send = self.store.with(move |objects| Ok(objects.changes(head, tip)?.len())).await.unwrap_or(0);
            // Not until sending has cost as much as a snapshot does, and will again.
            if self.state().sent.min(to_send * unstarted) < SNAPSHOT_COST {
                return false;
            }
            false
        };
        if self.state().next_refresh.take_if(|due| is_urgent || *due <= Instant::now()).is_none() {
            return false;
        }
        self.snapshot(tip).await.unwrap_or_else(|error| {
            self.state().next_refresh = Some(Instant::now() + Duration::from_mins(10));
            self.events.warn(None, format!("The snapshot could not be refreshed: {error:#}"));
            false
        })
    }

    pub async fn fresh(&self, agent: Option<&AgentSetup>) -> Result<Sandbox> {
        self.fresh_from(Origin::Tip, agent).await
    }

    /// Failures of the machinery are retried here, so an error is final.
    async fn fresh_from(&self, origin: Origin, agent: Option<&AgentSetup>) -> Result<Sandbox> {
        let (mut tries, mut down_since) = (0, None);
        loop {
            let attempt = async {
                let turn = self.starting.acquire().await?;
                let Snapshot { image, contents, tip, .. } = self.state().clone();
                let mut sandbox = match origin {
                    Origin::Tip => self.start(&image, contents, true).await?,
                    Origin::Nothing => self.start(&self.base, Contents::default(), true).await?,
                };
                drop(turn);
                sandbox.agent = agent.cloned();
                if origin == Origin::Tip && sandbox.contents.head().is_none() {
                    self.init_base(&mut sandbox, tip).await?;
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
                || error.is::<UserError>() && tries > 1
                || down_since.is_some_and(|since| since.elapsed() > LONGEST_OUTAGE)
            {
                return Err(error.context("cannot start a sandbox"));
            }
            tokio::time::sleep(Duration::from_millis(200 << tries)).await;
        }
    }

    pub async fn check_out(&self, sandbox: &mut Sandbox, placement: &Placement) -> Result<()> {
        let sent = self.source.check_out(sandbox, placement).await?;
        self.state().sent += sent;
        Ok(())
    }

    /// Makes a sandbox hold what a build from nothing would give for the work, and runs `prepare`. That may take
    /// another sandbox than the one given. Also returns what failed.
    pub async fn provision(
        &self,
        sandbox: Sandbox,
        placement: &Placement,
        stop: &CancellationToken,
    ) -> Result<(Sandbox, Option<Ran>)> {
        let failed = |name: &str, ran: Ran| {
            Some(Ran { failure: Some(format!("could not begin, because `{name}` {}", ran.failure?)), ..ran })
        };
        let (mut sandbox, setup) = self.check_out_and_set_up(sandbox, placement, stop).await?;
        if let Some(failure) = failed("setup", setup) {
            return Ok((sandbox, Some(failure)));
        }
        let Some(prepare) = &self.config().prepare else { return Ok((sandbox, None)) };
        let ran = sandbox.shell(prepare, self.config(), stop).await?;
        if sandbox.agent.is_some() {
            sandbox.order(Order::AfterPrepare, None).await?;
        }
        Ok((sandbox, failed("prepare", ran)))
    }

    async fn check_out_and_set_up(
        &self,
        mut sandbox: Sandbox,
        placement: &Placement,
        stop: &CancellationToken,
    ) -> Result<(Sandbox, Ran)> {
        let head = placement.work.head;
        // A `setup` that reads conflict markers fails. The agent is better off with the dependencies as they were.
        let is_merging = !placement.work.unmerged.is_empty();
        if !is_merging && self.redo(&sandbox.contents, head).await? == Redo::FromNothing {
            // The sandbox may have been started before the latest snapshot was made.
            let latest = self.state().contents.clone();
            let is_latest_usable = latest.setup.is_some() && self.redo(&latest, head).await? != Redo::FromNothing;
            sandbox = self.replace(sandbox, if is_latest_usable { Origin::Tip } else { Origin::Nothing }).await?;
        }
        loop {
            let redo = self.redo(&sandbox.contents, head).await?;
            if redo == Redo::FromNothing && !is_merging {
                sandbox = self.replace(sandbox, Origin::Nothing).await?;
                continue;
            }
            self.check_out(&mut sandbox, placement).await?;
            if redo == Redo::Nothing {
                return Ok((sandbox, Ran::default()));
            }
            let earlier = sandbox.contents.setup.clone();
            let (ran, reread) = self.set_up(&mut sandbox, head, stop).await?;
            let (Some(earlier), Some(rules)) = (earlier, &self.rules) else { return Ok((sandbox, ran)) };
            let edits = self.edits(&earlier, head).await?;
            // A run over leftovers can also fail where one from nothing would not, as with a bare `mkdir`.
            let is_sound = ran.failure.is_none() && !rules.skipped_an_edit(&earlier.inputs, &reread, &edits);
            if is_sound || is_merging || stop.is_cancelled() {
                return Ok((sandbox, ran));
            }
            sandbox = self.replace(sandbox, Origin::Nothing).await?;
        }
    }

    async fn replace(&self, sandbox: Sandbox, origin: Origin) -> Result<Sandbox> {
        let agent = sandbox.agent.clone();
        // A cluster's quota may have no room for both.
        drop(sandbox);
        self.fresh_from(origin, agent.as_ref()).await
    }

    /// What a sandbox with these contents must do about `setup` to hold `commit`.
    async fn redo(&self, contents: &Contents, commit: Commit) -> Result<Redo> {
        match (&self.rules, &contents.setup) {
            (None, _) => Ok(Redo::Nothing),
            (Some(_), None) => Ok(Redo::InPlace),
            (Some(rules), Some(run)) => Ok(rules.redo(&run.inputs, &self.edits(run, commit).await?)),
        }
    }

    async fn edits(&self, run: &SetupRun, commit: Commit) -> Result<Vec<Edit>> {
        let run = run.clone();
        self.store.with(move |objects| objects.edits(run.commit, commit, &run.inputs)).await
    }

    /// Runs `setup`, if there is one. Also returns what this run read.
    async fn set_up(&self, sandbox: &mut Sandbox, commit: Commit, stop: &CancellationToken) -> Result<(Ran, Inputs)> {
        let Some(command) = &self.config().setup else { return Ok(Default::default()) };
        if sandbox.contents.setup.is_none() {
            sandbox.order(Order::AgeFiles, None).await?;
        }
        sandbox.order(Order::BeforeSetup, None).await?;
        let ran = sandbox.shell(command, self.config(), stop).await?;
        let read = match sandbox.ask(Order::AfterSetup, None).await? {
            Report::SetupInputs(read) => read,
            other => return Err(other.unexpected()),
        };
        let mut inputs = sandbox.contents.setup.take().map(|run| run.inputs).unwrap_or_default();
        inputs.merge(read.clone());
        sandbox.contents.setup = Some(SetupRun { commit, inputs });
        Ok((ran, read))
    }
}
