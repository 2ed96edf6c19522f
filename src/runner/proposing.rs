//! Delivery by pull request: one for each verified issue, and one that rolls merged issues' notes into the
//! log. A pull request's branch only ever moves forward.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures::FutureExt;

use super::{Context, Coordinator, candidate, check};
use crate::{
    core::pull::{Pull, PullState},
    core::{
        comments::{self, LOG_BRANCH},
        commit::Commit,
        config::Mode,
        digest::fingerprint,
        event::EventKind,
        issue::{Key, Number},
        progress,
        record::{Park, Proposal, PullRequest, Record, ReworkReason, Work},
    },
    git::{Remote, Squash},
    tracker,
};

/// What a look at a pull request's branch found.
enum Branch {
    Proposed(Pull),
    /// A person has pushed to it. This is the work with their commits.
    Advanced(Commit, Work),
}

impl Context {
    fn remote(&self) -> Result<&Remote> {
        self.outside.remote.as_ref().context("there is no remote")
    }

    async fn open_pull_request(&self, head: &str, (title, body): (String, String)) -> Result<Pull> {
        let proposal = tracker::Proposal { head: head.into(), base: self.target.clone(), title, body };
        self.outside.tracker.as_ref().context("there is no tracker")?.propose(&proposal).await
    }

    /// The remote's branch, and the work with what it holds beyond `ours`, if anything. `given` is where
    /// it stood when its open pull request was last seen.
    async fn catch_up_with(
        &self,
        branch: &str,
        squash: Squash,
        ours: Commit,
        given: Option<Commit>,
        tip: Commit,
    ) -> Result<(Option<Commit>, Option<Work>)> {
        let Some(theirs) = self.remote()?.fetch(branch).await? else { return Ok((None, None)) };
        let work = self.supply.store.with(move |objects| {
            if objects.is_ancestor(theirs, ours) {
                return Ok(None);
            }
            // What an older pull request left there is followed, so that no force is needed, but not taken over.
            given.map_or(Ok(squash.work.clone()), |given| objects.adopt(&squash, given, theirs, tip)).map(Some)
        });
        Ok((Some(theirs), work.await?))
    }
}

impl Coordinator {
    /// Whether another issue may be begun without passing the limit on open pull requests.
    pub(super) fn has_room_to_propose(&self) -> bool {
        let deliver = &self.cx.supply.config().deliver;
        let is_open = |record: &&Record| {
            record.proposal.as_ref().is_some_and(|proposal| proposal.pull.is_some())
                && self.in_flight(record.number).is_none()
        };
        deliver.mode != Mode::PullRequest
            || self.facts.records.values().filter(is_open).count() + self.sessions.len() + self.queued.len()
                < deliver.max_open.get()
    }

    /// The issue stays in the queue's care until its pull request is open.
    pub(super) fn propose(&mut self, number: Number, work: Work) -> Result<()> {
        let (key, commit) = (self.planned(number)?.key.clone(), work.head);
        let (cx, config, record) = (self.cx.clone(), self.cx.supply.config(), self.facts.record(number));
        let letter =
            comments::proposal(record, commit, config.check(), config.prices.as_ref(), record.tracker_state.is_some());
        let (squash, tip, own_key) =
            (Squash { work: work.clone(), ..self.squash_of(number) }, self.queue.tip(), key.clone());
        let given = record.proposal.as_ref().filter(|proposal| proposal.pull.is_some()).map(|proposal| proposal.commit);
        let deliver = async move {
            let (branch, store) = (number.branch(), &cx.supply.store);
            let (theirs, advanced) = cx.catch_up_with(&branch, squash, commit, given, tip).await?;
            let work = advanced.clone().unwrap_or(work);
            let (key, kept) = (own_key.clone(), work.clone());
            store.with(move |objects| objects.keep(&key, Some(&kept))).await?;
            if let Some(theirs) = theirs.filter(|_| advanced.is_some()) {
                return Ok(Branch::Advanced(theirs, work));
            }
            store.export(&cx.project().repository, commit, work.base).await?;
            // Saved first: if the push is the last thing that happens, the next run must build on it.
            cx.coordinator.ask(move |c| c.follow(&own_key, commit, work)).await?;
            cx.remote()?.push(&branch, theirs, commit).await?;
            Ok(Branch::Proposed(cx.open_pull_request(&branch, letter).await?))
        };
        self.duty(deliver, move |c, branch| {
            c.dequeue(number);
            match branch {
                Branch::Advanced(theirs, work) => c.follow(&key, theirs, work)?,
                Branch::Proposed(Pull { number: pull, url, .. }) => {
                    c.tally.landed.push(number);
                    c.cx.events.emit(number, EventKind::Proposed { url: url.clone() });
                    let pull = Some(PullRequest { number: pull, url });
                    c.update(&key, |record| {
                        record.proposal.iter_mut().for_each(|own| (own.pull, own.current) = (pull.clone(), true))
                    })?;
                }
            }
            c.restage(number);
            Ok(())
        });
        Ok(())
    }

    /// Records that the pull request's branch stands at `commit`, which `work` holds.
    fn follow(&mut self, key: &Key, commit: Commit, work: Work) -> Result<()> {
        self.update(key, |record| {
            record.proposal.get_or_insert(Proposal { commit, pull: None, current: false, heard: Vec::new() }).commit =
                commit;
            record.rework = None;
            if !work.unmerged.is_empty() {
                record.send_back(ReworkReason::Conflict { paths: work.unmerged_paths() });
            }
            record.work = Some(work);
        })
    }

    pub(super) fn hear_of_pull(&mut self, key: &Key, pull: Pull) -> Result<()> {
        let Some((number, proposal)) =
            self.facts.records.get(key).and_then(|record| Some((record.number, record.proposal.clone()?)))
        else {
            return Ok(());
        };
        match pull.state {
            PullState::Merged => {
                self.withdraw(number);
                self.record_landing(
                    key,
                    self.facts.history.get(key).map_or(self.queue.tip(), |landing| landing.commit),
                )?;
                self.cx.events.emit(number, EventKind::Landed { commit: self.queue.tip() });
                self.restage(number);
            }
            PullState::Closed => {
                self.withdraw(number);
                self.update(key, |record| {
                    record.proposal = Some(Proposal { pull: None, current: false, heard: Vec::new(), ..proposal });
                    record.park(Park::Declined { url: pull.url });
                })?;
                self.announce_park(number);
            }
            PullState::Open if proposal.current && self.facts.plan.issues.contains_key(&number) => {
                self.review(key.clone(), number, proposal, pull)
            }
            PullState::Open => {}
        }
        Ok(())
    }

    /// Sends a pull request back to its agent if it has new feedback or a conflict.
    fn review(&mut self, key: Key, number: Number, proposal: Proposal, mut pull: Pull) {
        pull.feedback.retain(|feedback| !proposal.heard.contains(&feedback.id));
        if pull.feedback.is_empty() && !pull.conflicted {
            return;
        }
        let (cx, mut squash, tip, ours) = (self.cx.clone(), self.squash_of(number), self.queue.tip(), proposal.commit);
        let look = async move {
            let (theirs, advanced) = cx.catch_up_with(&number.branch(), squash.clone(), ours, Some(ours), tip).await?;
            squash.work = advanced.clone().unwrap_or(squash.work);
            // A tracker that is still working a merge out reports it as a conflict.
            let unmerged = cx.supply.store.with(move |objects| objects.merge(&squash, tip)).await?.unmerged;
            anyhow::Ok((theirs.zip(advanced), Work { unmerged, ..Work::at(tip) }.unmerged_paths()))
        };
        self.duty(look.map(Ok), move |c, found| {
            let (advanced, paths) = match found {
                Ok(found) if c.facts.record(number).proposal.as_ref() == Some(&proposal) => found,
                Ok(_) => return Ok(()),
                Err(error) => {
                    c.warn_once(format!("Cannot read the branch of {number}: {error:#}"));
                    return Ok(());
                }
            };
            advanced.map(|(theirs, work)| c.follow(&key, theirs, work)).transpose()?;
            let text = pull.feedback.iter().map(|feedback| feedback.text.trim()).collect::<Vec<_>>().join("\n\n");
            if !pull.feedback.is_empty() {
                c.send_back(number, ReworkReason::Review { text })?;
                let ids = pull.feedback.into_iter().map(|feedback| feedback.id).collect::<Vec<_>>();
                c.update(&key, |record| record.proposal.iter_mut().for_each(|own| own.heard.extend(ids.clone())))?;
            } else if !paths.is_empty() {
                c.send_back(number, ReworkReason::Conflict { paths })?;
            }
            Ok(())
        });
    }

    /// Keeps one pull request open that adds the notes which the target's log lacks.
    pub(super) fn propose_log(&mut self) {
        let merged = self.facts.records.iter().filter_map(|(key, record)| {
            Some((record.landed.as_ref().filter(|landed| landed.unlogged)?.at, key, record))
        });
        let mut merged: Vec<_> = merged.collect();
        merged.sort_by_key(|(at, _, record)| (*at, record.number));
        let entry = |(at, key, record): (jiff::Timestamp, &Key, &Record)| {
            (
                key.clone(),
                record.number,
                progress::entry(&record.notes, record.number, jiff::tz::TimeZone::UTC.to_datetime(at).date()),
            )
        };
        let entries: Vec<_> = merged.into_iter().map(entry).collect();
        if entries.is_empty() || std::mem::replace(&mut self.is_proposing_log, true) {
            return;
        }
        let done = self.database.memo::<String>("log proposal").ok().flatten();
        let roll = roll(self.cx.clone(), self.queue.tip(), entries, done);
        self.duty(self.ending.clone().run_until_cancelled_owned(roll).map(Ok), |c, rolled| {
            c.is_proposing_log = false;
            match rolled {
                None => {}
                Some(Ok((logged, done))) => {
                    c.database.set_memo("log proposal", &done)?;
                    for key in logged {
                        c.update(&key, |record| record.landed.iter_mut().for_each(|landed| landed.unlogged = false))?;
                    }
                }
                Some(Err(error)) => {
                    c.warn_once(format!("The notes of merged issues are kept, but could not be proposed: {error:#}"))
                }
            }
            Ok(())
        });
    }
}

/// Each of `entries` is an issue's key, number and entry. Returns those that the log has already, and a
/// name for what has been proposed, which `done` is from last time.
async fn roll(
    cx: Arc<Context>,
    tip: Commit,
    entries: Vec<(Key, Number, String)>,
    done: Option<String>,
) -> Result<(Vec<Key>, String)> {
    let (store, log_path) = (&cx.supply.store, cx.project().progress_file.clone());
    let path = log_path.clone();
    let log = store.with(move |objects| Ok(progress::read(&objects.read(tip, &path)?))).await?;
    let (logged, missing): (Vec<_>, Vec<_>) = entries.into_iter().partition(|(.., entry)| log.contains(entry.trim()));
    let entry = missing.iter().map(|(.., entry)| entry.as_str()).collect::<Vec<_>>().join("\n");
    let name = fingerprint([&log, &entry]);
    if !missing.is_empty() && done.as_ref() != Some(&name) {
        let theirs = cx.remote()?.fetch(LOG_BRANCH).await?;
        let squash = Squash { work: Work::at(tip), log_path, entry: Some(entry) };
        let tree = store.with(move |objects| objects.with_notes(objects.tree_of(tip)?, &squash)).await?;
        let commit = candidate::commit(&cx, tree, theirs, tip, "Add the notes of merged issues\n".into()).await?;
        match check::check(cx.clone(), Work { head: commit, ..Work::at(tip) }, false).await?.ran.failure {
            Some(failure) => cx
                .events
                .warn(None, format!("The notes of merged issues are not proposed: with them, the check {failure}.")),
            None => {
                store.export(&cx.project().repository, commit, tip).await?;
                cx.remote()?.push(LOG_BRANCH, theirs, commit).await?;
                let issues: Vec<_> = missing.iter().map(|(_, number, ..)| *number).collect();
                let pull = cx
                    .open_pull_request(LOG_BRANCH, comments::log_proposal(&issues, commit, cx.supply.config().check()))
                    .await?;
                cx.events.notice(format!("The notes of merged issues are proposed: {}", pull.url));
            }
        }
    }
    Ok((logged.into_iter().map(|(key, ..)| key).collect(), name))
}
