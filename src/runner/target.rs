//! The branch that work lands on: the user's own, or with delivery the remote's. One task moves it and
//! watches it, so the coordinator hears of every move in order.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;

use super::{Coordinator, Handle, Project};
use crate::project::target::{Sighting, holding_refs, sight};
use crate::{
    core::{commit::Commit, config::Mode, issue::Number, status::holding_branch, user_error::user_error},
    git::{
        Remote, Store,
        history::{self, Reading},
        land::{self, Move, Outcome},
    },
};

const LOCAL_POLL: Duration = Duration::from_secs(3);
const PUSH_TRIES: u32 = 6;

pub enum Errand {
    Land {
        from: Commit,
        to: Commit,
        issues: Vec<Number>,
    },
    /// Then this runs on the coordinator, with whether the target could be read.
    Look(Option<AfterLook>),
}

type AfterLook = Box<dyn FnOnce(&mut Coordinator, bool) + Send>;

pub struct Target {
    project: Project,
    store: Store,
    name: String,
    remote: Option<Remote>,
    pub seen: Sighting,
    /// The remote has no such branch yet.
    is_unborn: bool,
}

impl Target {
    pub async fn open(project: &Project, store: &Store, remote: Option<Remote>, earlier: Reading) -> Result<Self> {
        let (name, repository) = (project.target().await?, &project.repository);
        land::recover(repository).await?;
        let mut is_unborn = false;
        match &remote {
            Some(remote) => is_unborn = remote.fetch(&name).await?.is_none(),
            None if repository.branch(&name).await?.is_none() => repository.git(["branch", "--", &name]).run().await?,
            None => {}
        }
        let seen = sight(project, &name, earlier).await?;
        let mut target = Self { project: project.clone(), store: store.clone(), name, remote, seen, is_unborn };
        target.check_remote().await?;
        target.settle().await?;
        Ok(target)
    }

    /// Before anything is spent: may this user push, and does the remote have all that has landed?
    async fn check_remote(&self) -> Result<()> {
        let (Some(remote), repository) = (&self.remote, &self.project.repository) else { return Ok(()) };
        let push_first = format!("push it first: git push {} {}", remote.name, self.name);
        if self.is_unborn && self.project.config.deliver.mode == Mode::PullRequest {
            return Err(user_error(format!("{} has no branch {}", remote.name, self.name), push_first));
        }
        if let Some(local) = repository.branch(&self.name).await? {
            let unpushed = Reading { tip: Some(self.seen.branch), ..Reading::default() };
            if repository.is_ancestor(self.seen.branch, local).await
                && !history::read(repository, local, unpushed).await?.landed.is_empty()
            {
                return Err(user_error(
                    format!("{} has landed issues that {} lacks", self.name, remote.name),
                    push_first,
                ));
            }
        }
        let refused = |error| {
            user_error(
                format!("cannot push to {}: {error:#}", remote.name),
                "check your git credentials, or set mode = \"local\" under [deliver]",
            )
        };
        remote.try_push(self.seen.branch, "atoll/probe").await.map_err(refused)
    }

    pub async fn keep(mut self, mut errands: mpsc::UnboundedReceiver<Errand>, coordinator: Handle) {
        loop {
            // A remote is looked at when the tracker is.
            let errand = tokio::select! {
                errand = errands.recv() => match errand { Some(errand) => errand, None => return },
                () = tokio::time::sleep(LOCAL_POLL), if self.remote.is_none() => Errand::Look(None),
            };
            let done = match errand {
                Errand::Land { from, to, issues } if from == self.seen.tip => self.land(to, issues, &coordinator).await,
                // The coordinator has been told of a move since.
                Errand::Land { .. } => Ok(()),
                Errand::Look(then) => {
                    let fault = self.look(&coordinator).await.err();
                    coordinator.tell(move |c| {
                        then.into_iter().for_each(|then| then(c, fault.is_none()));
                        fault.inspect(|fault| c.warn_once(format!("Cannot read the target: {fault:#}")));
                    });
                    Ok(())
                }
            };
            if let Err(error) = done {
                coordinator.tell(move |c| {
                    c.queue.give_up_landing();
                    c.fail(error);
                });
            }
        }
    }

    /// Tells the coordinator if someone else has moved the branch or held work has reached it.
    async fn look(&mut self, coordinator: &Handle) -> Result<()> {
        let before = self.seen.branch;
        let now = match &self.remote {
            Some(remote) => remote.fetch(&self.name).await?,
            None => self.project.repository.branch(&self.name).await?,
        };
        anyhow::ensure!(now.is_some() || self.is_unborn, "the branch {} is gone", self.name);
        self.is_unborn = now.is_none();
        if now.is_some_and(|now| now != before) {
            self.seen = sight(&self.project, &self.name, self.seen.reading.clone()).await?;
        } else if self.seen.tip == before {
            return Ok(());
        }
        let settled = self.settle().await;
        if self.seen.branch != before {
            let seen = self.seen.clone();
            coordinator.tell(move |c| c.sighted(seen));
        }
        settled
    }

    /// Brings the user's branch up to the tip, if their edits now allow.
    async fn settle(&mut self) -> Result<()> {
        let (repository, Sighting { branch, tip, .. }) = (&self.project.repository, self.seen.clone());
        repository.fetch_files(tip).await?;
        if self.remote.is_some() {
            return self.follow(tip).await;
        }
        if tip != branch && self.fast_forward(branch, tip).await? == Outcome::Moved {
            self.seen = sight(&self.project, &self.name, self.seen.reading.clone()).await?;
        }
        if self.seen.tip == self.seen.branch { self.hold(None).await } else { Ok(()) }
    }

    async fn land(&mut self, to: Commit, issues: Vec<Number>, coordinator: &Handle) -> Result<()> {
        let from = self.seen.branch;
        self.store.export(&self.project.repository, to, self.seen.tip).await?;
        let outcome = match self.remote.clone() {
            Some(remote) => self.push(&remote, to).await?,
            None => self.fast_forward(from, to).await?,
        };
        let obstacle = match outcome {
            Outcome::Raced => {
                let tip = self.seen.tip;
                self.look(coordinator).await?;
                // If the user has only taken the held work, the candidate still stands on the tip.
                return if self.seen.tip == tip { Box::pin(self.land(to, issues, coordinator)).await } else { Ok(()) };
            }
            Outcome::Moved => None,
            Outcome::Blocked(obstacle) => Some(obstacle),
        };
        if obstacle.is_some() || self.seen.tip != from {
            self.hold(obstacle.as_ref().map(|_| to)).await?;
        }
        (self.seen.branch, self.seen.tip) = (if obstacle.is_some() { from } else { to }, to);
        if self.remote.is_some() {
            self.follow(to).await?;
        }
        coordinator.tell(move |c| c.landed(&issues, obstacle));
        Ok(())
    }

    async fn fast_forward(&self, from: Commit, to: Commit) -> Result<Outcome> {
        land::fast_forward(&self.project.repository, &Move { branch: self.name.clone(), from, to }).await
    }

    async fn hold(&self, tip: Option<Commit>) -> Result<()> {
        let (repository, name) = (&self.project.repository, holding_branch(&self.name));
        let ([held, held_on], branch) = (holding_refs(&self.name), format!("refs/heads/{name}"));
        let [was_held, shown] = repository.resolve_all([&held, &branch]).await?;
        if tip.or(was_held).is_none() {
            return Ok(());
        }
        let mut refs = vec![(held.as_str(), tip), (held_on.as_str(), tip.map(|_| self.seen.branch))];
        if (shown.is_none() || shown == was_held) && repository.worktree_of(&name).await?.is_none() {
            refs.push((&branch, tip));
        }
        repository.set_refs(&refs).await
    }

    async fn push(&mut self, remote: &Remote, to: Commit) -> Result<Outcome> {
        let from = (!self.is_unborn).then_some(self.seen.branch);
        for tries in 1.. {
            let Err(error) = remote.push(&self.name, from, to).await else { break };
            match remote.fetch(&self.name).await {
                Ok(now) if now == Some(to) => break,
                Ok(now) if now != from => return Ok(Outcome::Raced),
                _ if tries == PUSH_TRIES => {
                    return Err(error.context("the work is verified and kept, but cannot be pushed"));
                }
                _ => tokio::time::sleep(Duration::from_millis(250 << tries)).await,
            }
        }
        self.is_unborn = false;
        Ok(Outcome::Moved)
    }

    /// The remote is the truth. The user's own branch follows it where that is a clean fast-forward.
    async fn follow(&self, tip: Commit) -> Result<()> {
        let repository = &self.project.repository;
        match repository.branch(&self.name).await? {
            Some(local) if local != tip && repository.is_ancestor(local, tip).await => {
                self.fast_forward(local, tip).await.map(drop)
            }
            _ => Ok(()),
        }
    }
}
