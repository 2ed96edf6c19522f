//! Running `setup` and `prepare`, so that a sandbox holds what a build from nothing would give.

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::{
    Origin, Provisioner,
    checkout::{Contents, Placement, SetupRun},
    sandbox::{Ran, Sandbox},
};
use crate::{
    core::{
        commit::Commit,
        record::Work,
        setup::{Edit, Inputs, Redo},
    },
    link::{Order, Report},
};

pub enum Readiness {
    Ready,
    SetupFailed(Ran),
    PrepareFailed(Ran),
}

impl Readiness {
    /// The run that failed, as if it were that of the command which was to follow.
    pub fn failure(self) -> Option<Ran> {
        let (name, ran) = match self {
            Self::Ready => return None,
            Self::SetupFailed(ran) => ("setup", ran),
            Self::PrepareFailed(ran) => ("prepare", ran),
        };
        Some(Ran { failure: Some(format!("could not begin, because `{name}` {}", ran.failure?)), ..ran })
    }
}

impl Provisioner {
    /// Makes a sandbox hold what a build from nothing would give for the work, and runs `prepare`. That may take
    /// another sandbox than the one given.
    pub async fn provision(
        &self,
        sandbox: Sandbox,
        placement: &Placement,
        stop: &CancellationToken,
    ) -> Result<(Sandbox, Readiness)> {
        let (mut sandbox, setup) = self.check_out_and_set_up(sandbox, placement, stop).await?;
        if setup.failure.is_some() {
            return Ok((sandbox, Readiness::SetupFailed(setup)));
        }
        let Some(prepare) = &self.config().prepare else { return Ok((sandbox, Readiness::Ready)) };
        let ran = sandbox.shell(prepare, self.config(), stop).await?;
        if sandbox.agent.is_some() {
            sandbox.order(Order::AfterPrepare, None).await?;
        }
        Ok((sandbox, if ran.failure.is_some() { Readiness::PrepareFailed(ran) } else { Readiness::Ready }))
    }

    /// Tries `setup` on a commit, with nothing left of any earlier run.
    pub async fn set_up_from_nothing(&self, commit: Commit) -> Result<Ran> {
        self.set_up_at(&mut self.fresh_from(Origin::Nothing, None).await?, commit).await
    }

    /// Checks a commit of the target out, and runs `setup` on it.
    pub(super) async fn set_up_at(&self, sandbox: &mut Sandbox, commit: Commit) -> Result<Ran> {
        self.check_out(sandbox, &Placement::new(&Work::at(commit), "atoll/base")).await?;
        Ok(self.set_up(sandbox, commit, &CancellationToken::new()).await?.0)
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
            let latest = self.snapshot.lock().contents.clone();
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
    pub(super) async fn redo(&self, contents: &Contents, commit: Commit) -> Result<Redo> {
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
