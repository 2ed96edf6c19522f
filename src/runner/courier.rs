//! The tracker's side of a run: polling it, and telling it what became of each issue. What it should hear
//! is derived from the records, so a write that failed, or that a crash cut off, is simply made again.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::FutureExt;
use tokio::time::Instant;

use super::{Coordinator, Events, Project, reporting, target::Errand};
use crate::project::tracker as tracking;
use crate::{
    core::pull::Pull,
    core::{
        comments,
        config::{Mode, TrackerKind},
        digest::fingerprint,
        issue::{Issue, IssueState, Key},
        record::{Record, TrackerState},
        user_error::user_error,
    },
    git::Remote,
    tracker::Tracker,
};

const POLL: Duration = Duration::from_mins(1);

/// The ways out of the machine that the user has asked for.
#[derive(Clone, Default)]
pub struct Outside {
    pub tracker: Option<Arc<dyn Tracker>>,
    pub remote: Option<Remote>,
}

#[derive(Default)]
pub struct Courier {
    /// None while a poll is under way.
    next_poll: Option<Instant>,
    /// The tracker's open issues, as of the last poll.
    open: Option<Vec<Issue>>,
    telling: HashSet<Key>,
}

/// What a poll found.
#[derive(Default)]
pub struct News {
    open: Option<Vec<Issue>>,
    pulls: Vec<(Key, Pull)>,
}

enum Letter {
    Taken,
    Parked { id: String, text: String },
    Landed { id: String, text: String },
}

impl Outside {
    pub async fn connect(project: &Project, events: &Events) -> Result<Self> {
        let (deliver, tracker) = (&project.config.deliver, &project.config.tracker);
        let name = deliver.remote.clone();
        if deliver.mode == Mode::Local && !project.follows_tracker {
            return Ok(Self::default());
        } else if deliver.mode != Mode::Local && project.repository.setting(&format!("remote.{name}.url")).is_none() {
            return Err(user_error(
                format!("there is no remote called {name} to deliver to"),
                "add it, or fix [deliver]",
            ));
        }
        let remote = |login| {
            (deliver.mode != Mode::Local).then(|| Remote { repository: project.repository.clone(), name, login })
        };
        let location = match project.tracker_location() {
            Err(_) if deliver.mode == Mode::Push && tracker.kind.is_none() && !project.follows_tracker => {
                events.notice("No tracker is known for the remote, so work is pushed but no issue is closed. [tracker] names one.");
                return Ok(Self { tracker: None, remote: remote(None) });
            }
            location => location?,
        };
        if deliver.mode == Mode::PullRequest && location.kind == TrackerKind::Azure {
            return Err(user_error(
                "Atoll does not open pull requests in Azure Repos",
                "set mode = \"push\" under [deliver]",
            ));
        }
        let tracker = project.tracker().await?;
        let branch = if deliver.mode == Mode::Push { Some(project.target().await?) } else { None };
        if deliver.mode != Mode::Local && !tracker.may_push(branch.as_deref()).await? {
            let hint =
                "use a token with write access; for a protected branch, set mode = \"pull-request\" under [deliver]";
            return Err(user_error(format!("cannot push to {}: {location} does not allow it", deliver.remote), hint));
        }
        Ok(Self { remote: remote(tracking::login(&location, &*tracker)), tracker: Some(tracker) })
    }

    pub fn poll(&self, records: &HashMap<Key, Record>) -> impl Future<Output = Result<News>> + use<> {
        let proposed = records
            .iter()
            .filter_map(|(key, record)| Some((key.clone(), record.proposal.as_ref()?.pull.as_ref()?.number)));
        let (tracker, proposed): (_, Vec<_>) = (self.tracker.clone(), proposed.collect());
        async move {
            let Some(tracker) = tracker else { return Ok(News::default()) };
            let mut news = News { open: Some(tracker.issues().await?), pulls: Vec::new() };
            for (key, number) in proposed {
                news.pulls.extend(tracker.pull(number).await?.map(|pull| (key, pull)));
            }
            Ok(news)
        }
    }
}

impl News {
    /// A project that follows its tracker reads its backlog from a file of Atoll's own, so `atoll status` can too.
    pub fn file(&self, project: &Project) -> Result<()> {
        self.open.iter().filter(|_| project.follows_tracker).try_for_each(|open| project.write_backlog(open))
    }
}

impl Coordinator {
    pub(super) fn poll_if_due(&mut self) {
        if self.courier.next_poll.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        let poll = self.cx.outside.poll(&self.facts.records);
        self.chores.spawn(reporting(poll.map(Ok), |c, news| {
            match news {
                // The target is read after the tracker, so that the tip holds all that the tracker calls merged.
                Ok(news) => c.send_errand(Errand::Look(Some(Box::new(move |c: &mut Self, seen| {
                    let heard = if seen { c.hear(news) } else { Ok(()) };
                    c.or_fail(heard);
                    c.plan_next_poll();
                }))))?,
                Err(error) => {
                    c.warn_once(format!("Cannot read the tracker: {error:#}"));
                    c.plan_next_poll();
                }
            }
            Ok(())
        }));
    }

    pub(super) fn plan_next_poll(&mut self) {
        let is_connected = self.cx.outside.tracker.is_some() || self.cx.outside.remote.is_some();
        self.courier.next_poll =
            is_connected.then(|| Instant::now() + self.cx.supply.config().tracker.poll.unwrap_or(POLL));
    }

    pub(super) fn hear(&mut self, news: News) -> Result<()> {
        news.file(self.cx.project())?;
        for (key, pull) in news.pulls {
            self.hear_of_pull(&key, pull)?;
        }
        if news.open.is_some() && news.open != self.courier.open {
            self.courier.open = news.open;
            self.read_backlog();
        }
        for key in self.facts.records.keys().cloned().collect::<Vec<_>>() {
            self.tell_tracker(&key);
        }
        self.propose_log();
        Ok(())
    }

    /// The backlog file, with the tracker's word on what has been closed or reopened since it was written.
    pub(super) fn read_backlog(&mut self) {
        let mut backlog = match self.cx.project().backlog() {
            Ok(backlog) => backlog,
            Err(error) => return self.warn_once(format!("{error:#}")),
        };
        if let Some(open) = &self.courier.open {
            let open: HashMap<_, _> = open.iter().map(|issue| (issue.key(), issue.reopened_at)).collect();
            for issue in backlog.iter_mut().filter(|issue| issue.url.is_some()) {
                let found = open.get(&issue.key());
                (issue.state, issue.reopened_at) =
                    found.map_or((IssueState::Closed, None), |&reopened| (IssueState::Open, reopened));
            }
        }
        self.replan(self.cx.project().plan(backlog));
    }

    /// Whether the tracker is to hear of this issue. One that was typed into the file only shares a number with it.
    pub(super) fn is_tracked(&self, key: &Key) -> bool {
        self.cx.outside.remote.is_some()
            && self.courier.open.iter().flatten().any(|issue| issue.url.as_ref() == Some(&key.0))
    }

    fn letter(&self, key: &Key) -> Option<Letter> {
        let record = self.facts.records.get(key)?;
        let told = record.tracker_state.as_ref().filter(|_| self.cx.outside.remote.is_some())?;
        let letter = match (&record.landed, &record.parked) {
            (Some(landed), _) => {
                let text = comments::landed(&landed.target, landed.commit, self.cx.supply.config().check());
                Letter::Landed { id: format!("landed-{}", landed.commit), text }
            }
            (None, Some(park)) => {
                let text = comments::parked(record, park);
                Letter::Parked { id: fingerprint([&text, &record.forgiven.iterations.to_string()]), text }
            }
            (None, None) => Letter::Taken,
        };
        (*told != letter.told()).then_some(letter)
    }

    pub(super) fn tell_tracker(&mut self, key: &Key) {
        let Some((letter, tracker)) = self.letter(key).zip(self.cx.outside.tracker.clone()) else { return };
        if !self.courier.telling.insert(key.clone()) {
            return;
        }
        let (key, number) = (key.clone(), self.facts.records[key].number);
        let send = async move {
            if let Letter::Parked { id, text } | Letter::Landed { id, text } = &letter {
                tracker.comment(number, id, text).await?;
            }
            tracker.set_label(number, comments::TAKEN_LABEL, matches!(letter, Letter::Taken)).await?;
            if matches!(letter, Letter::Landed { .. }) {
                tracker.close(number).await?;
            }
            anyhow::Ok(letter.told())
        };
        self.duty(send.map(Ok), move |c, sent| {
            c.courier.telling.remove(&key);
            match sent {
                Ok(told) => {
                    c.update(&key, |record| record.tracker_state = Some(told)).map(|()| c.tell_tracker(&key))?
                }
                Err(error) => {
                    c.warn_once(format!("The tracker has yet to hear of {number}, and will be tried again: {error:#}"))
                }
            }
            Ok(())
        });
    }
}

impl Letter {
    fn told(&self) -> TrackerState {
        match self {
            Self::Taken => TrackerState::Taken,
            Self::Parked { id, .. } | Self::Landed { id, .. } => TrackerState::Comment(id.clone()),
        }
    }
}
