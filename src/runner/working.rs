//! The coordinator's dealings with workers: who gets which issue, whether another iteration may run, and
//! what follows from each.

use anyhow::{Result, anyhow, ensure};
use futures::FutureExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Coordinator, Lifetime, free_lane,
    session::{IterationSpec, Session, Start},
};
use crate::{
    core::{
        capacity,
        config::Mode,
        event::EventKind,
        issue::{Key, Number},
        progress,
        record::{End, IterationResult, Park, ReworkReason, TrackerState, Work},
        usage::Usage,
    },
    git::{Squash, issue_branch::IssueBranch},
};

/// Enough for several workers to finish at once. Each spare holds an agent's runtime in memory.
const MOST_SPARES: usize = 16;

/// A worker's slot, while an issue has it.
pub struct WorkerSlot {
    pub stop: CancellationToken,
    lane: usize,
    taken: Instant,
    iteration_began: Option<Instant>,
    /// The issue needs a new sandbox, with the target merged in.
    is_stale: bool,
}

pub fn today() -> jiff::civil::Date {
    jiff::ZonedDateTime::now().date()
}

impl Coordinator {
    pub(super) fn worker_limit(&self) -> usize {
        self.controls.workers.unwrap_or(self.workers)
    }

    /// Tokens that the day's budget still allows, which only a server has.
    fn tokens_today(&self) -> u64 {
        match self.lifetime {
            Lifetime::Forever => {
                self.cx.supply.config().limits.day_tokens.saturating_sub(self.tally.tokens_on(today()))
            }
            Lifetime::Backlog => u64::MAX,
        }
    }

    fn may_iterate(&self) -> bool {
        let has_budget = self.cx.gateway.as_ref().is_none_or(|gateway| gateway.has_budget()) && self.tokens_today() > 0;
        self.halt.is_none()
            && !self.controls.paused
            && !self.queue.is_red()
            && self.tally.iterations_left() > 0
            && has_budget
    }

    pub(super) fn start_sessions(&mut self) {
        let issue_iterations = self.cx.supply.config().limits.issue_iterations;
        while self.sessions.len() < self.worker_limit() && self.may_iterate() {
            let may_begin = capacity::may_begin(
                self.tally.iterations_left(),
                self.sessions.len() + self.queued.len(),
                issue_iterations,
            );
            let Some(number) = self.schedule.next_to_work(may_begin && self.has_room_to_propose()) else { break };
            let started = self.start_session(number);
            self.or_fail(started);
        }
        self.tally.note_shortage(self.sessions.len() >= self.worker_limit() && self.schedule.has_ready_work());
        // One more than is foreseen, for a repair.
        let foreseen = if self.sessions.len() + self.queued.len() > 0 && self.halt.is_none() {
            self.schedule.unstarted() + 1
        } else {
            0
        };
        self.cx.workers.stock(foreseen.min(self.worker_limit().div_ceil(2).min(MOST_SPARES)));
    }

    fn start_session(&mut self, number: Number) -> Result<()> {
        let (key, title) = self.planned(number).map(|planned| (planned.key.clone(), planned.issue.title.clone()))?;
        let told = self.is_tracked(&key).then_some(TrackerState::Nothing);
        self.update(&key, |record| {
            record.reopen();
            record.tracker_state = record.tracker_state.take().or(told);
            (record.number, record.title) = (number, title.clone());
        })?;
        if let Some(park) = self.facts.record(number).exhausted(&self.cx.supply.config().limits) {
            return self.park(number, park);
        }
        let (lane, stop) = (free_lane(self.sessions.values().map(|slot| slot.lane)), self.ending.child_token());
        self.sessions.insert(
            number,
            WorkerSlot { stop: stop.clone(), lane, taken: Instant::now(), iteration_began: None, is_stale: false },
        );
        self.cx.events.emit(number, EventKind::Started { title, lane });
        self.tell_tracker(&key);
        let session = Session { cx: self.cx.clone(), number, key: key.clone(), stop }.run(self.cx.workers.take());
        self.duty(session.map(Ok), move |c, ended| c.end_session(number, &key, ended));
        Ok(())
    }

    fn end_session(&mut self, number: Number, key: &Key, ended: Result<Option<String>>) -> Result<()> {
        if let Some(slot) = self.sessions.remove(&number) {
            self.cx.events.emit(number, EventKind::Released { lane: slot.lane });
        }
        self.restage(number);
        if let Some(cause) = ended? {
            self.update(key, |record| record.park(Park::Broken { cause }))?;
        }
        if self.facts.records.get(key).is_some_and(|record| record.parked.is_some()) {
            self.announce_park(number);
        } else if !self.facts.plan.issues.contains_key(&number) {
            self.hand_over(key);
        }
        Ok(())
    }

    pub(super) fn squash_of(&self, number: Number) -> Squash {
        let record = self.facts.record(number);
        // Pull requests would all conflict over the log.
        let takes_notes = self.is_log_tracked && self.cx.supply.config().deliver.mode != Mode::PullRequest;
        Squash {
            work: record.work.clone().unwrap_or(Work::at(self.queue.tip())),
            log_path: self.cx.project().progress_file.clone(),
            entry: takes_notes.then(|| progress::entry(&record.notes, number, today())),
        }
    }

    pub(super) fn start_of(&self, number: Number) -> Result<Start> {
        let record = self.facts.record(number);
        let (behind, saved) = (record.behind, record.saved.clone());
        Ok(Start { squash: self.squash_of(number), tip: self.queue.tip(), behind, saved })
    }

    /// None ends the session: the issue is claimed, blocked or out of allowance, or the run is.
    pub(super) fn begin_iteration(&mut self, number: Number) -> Result<Option<IterationSpec>> {
        let (record, limits) = (self.facts.record(number), &self.cx.supply.config().limits);
        let is_stopped = self.sessions.get(&number).is_none_or(|slot| slot.stop.is_cancelled() || slot.is_stale);
        if is_stopped || record.claimed || record.parked.is_some() || !self.schedule.is_ready(number) {
            return Ok(None);
        } else if let Some(park) = record.exhausted(limits) {
            return self.update(&self.planned(number)?.key.clone(), |record| record.park(park)).map(|()| None);
        } else if !self.may_iterate() || self.sessions.len() > self.worker_limit() {
            return Ok(None);
        }
        let brief = IterationSpec {
            number: record.iterations + 1,
            prompt: self.prompter.render(&self.facts, number, &self.log, today())?,
            own_entry: self.squash_of(number).entry.filter(|_| matches!(record.rework, Some(ReworkReason::Red { .. }))),
            tokens: record.tokens_left(limits).min(self.tokens_today()),
        };
        self.tally.iterations += 1;
        if let Some(slot) = self.sessions.get_mut(&number) {
            self.tally.time.starting += if slot.iteration_began.replace(Instant::now()).is_none() {
                slot.taken.elapsed().as_secs_f64()
            } else {
                0.0
            };
        }
        self.cx.events.emit(number, EventKind::Iteration { number: brief.number });
        Ok(Some(brief))
    }

    /// `advice` is on the hosts that the sandbox refused meanwhile.
    pub(super) fn end_iteration(
        &mut self,
        number: Number,
        key: &Key,
        turn: IterationResult,
        touched: &[String],
        advice: Option<String>,
    ) -> Result<()> {
        let (commit, end) = (turn.work.head, turn.end.clone());
        for remark in turn.remarks.iter().filter(|remark| remark.contains("not kept")) {
            self.cx.events.warn(number, remark);
        }
        self.tally.time.agents += self
            .sessions
            .get(&number)
            .and_then(|slot| slot.iteration_began)
            .map_or(0.0, |began| began.elapsed().as_secs_f64());
        self.tally.iterations -= u32::from(end == End::Interrupted);
        let saved = self.update(key, |record| {
            record.absorb(turn);
            record.last_error = record.last_error.take().or(advice.clone());
        });
        saved.inspect_err(|error| self.fail(anyhow!("{error:#}")))?;
        self.schedule.touches(number, &touched[..touched.len().min(100)]);
        let failure = if let End::Failed(cause) = &end { Some(cause.clone()) } else { None };
        self.cx.events.emit(
            number,
            EventKind::Checkpoint { commit, error: failure.as_ref().map(|cause| format!("the agent {cause}")) },
        );
        advice.inspect(|advice| self.cx.events.warn(number, advice));
        if end != End::Interrupted
            && let Some(cause) = self.tally.common_failure(number, failure)
        {
            self.fail(anyhow!(
                "issue after issue fails the same way: the agent {cause}\nhint: see `atoll logs {}` and `atoll doctor`",
                number.0
            ));
        }
        Ok(())
    }

    pub(super) fn spent(&mut self, number: Number, key: &Key, usage: Usage) {
        self.tally.spend(usage, today());
        let saved = self
            .update(key, |record| record.usage += usage)
            .and_then(|()| self.database.set_memo("day", &self.tally.day));
        self.or_fail(saved);
        self.cx.events.emit(number, EventKind::Usage { usage });
        if self.tokens_today() == 0 {
            self.sessions.values().for_each(|slot| slot.stop.cancel());
            self.warn_once(format!("The budget for {} is spent. Work goes on tomorrow.", today()));
        }
    }

    /// Makes an issue wait for another, at its agent's word.
    pub(super) fn wait_for(&mut self, number: Number, other: Number) -> Result<()> {
        ensure!(other != number, "an issue cannot wait for itself");
        self.planned(other)?;
        let key = self.planned(number)?.key.clone();
        self.update(&key, |record| record.waits_for.extend((!record.waits_for.contains(&other)).then_some(other)))?;
        if self.facts.schedule(|_| None).cycles().iter().any(|cycle| cycle.contains(&number)) {
            self.update(&key, |record| record.waits_for.retain(|&own| own != other))?;
            return Err(anyhow!("{other} is waiting for your issue"));
        }
        // If the other has landed already, this sandbox lacks it all the same.
        self.update(&key, |record| record.behind = true)?;
        self.sessions.entry(number).and_modify(|slot| slot.is_stale = true);
        self.reschedule();
        Ok(())
    }

    pub(super) fn park(&mut self, number: Number, park: Park) -> Result<()> {
        self.update(&self.planned(number)?.key.clone(), |record| record.park(park))?;
        self.announce_park(number);
        Ok(())
    }

    pub(super) fn announce_park(&mut self, number: Number) {
        self.restage(number);
        let record = self.facts.record(number);
        if let (Some(park), Ok(planned)) = (&record.parked, self.planned(number)) {
            self.cx.events.emit(number, EventKind::Parked { reason: record.explain(park) });
            let key = planned.key.clone();
            self.hand_over(&key);
            self.tell_tracker(&key);
        }
    }

    /// Puts an issue's work on its branch in the user's repository.
    fn hand_over(&mut self, key: &Key) {
        let offer = self.offer(key);
        self.duty(offer.map(Ok), |_, ()| Ok(()));
    }

    fn offer(&self, key: &Key) -> impl Future<Output = ()> + use<> {
        let (cx, key, record) = (self.cx.clone(), key.clone(), self.facts.records.get(key));
        let work =
            record.and_then(|record| Some((record.number, record.work.clone().filter(|work| work.head != work.base)?)));
        async move {
            let Some((number, work)) = work else { return };
            if let Err(error) =
                IssueBranch::new(&cx.project().repository, &cx.supply.store, number, &key).offer(&work).await
            {
                cx.events
                    .warn(number, format!("its latest work is kept, but is not on {}: {error:#}", number.branch()));
            }
        }
    }

    pub(super) async fn hand_over_all(&mut self) {
        let unlanded = self.facts.plan.issues.values().filter(|planned| self.facts.landing(planned).is_none());
        for offer in unlanded.map(|planned| self.offer(&planned.key)).collect::<Vec<_>>() {
            offer.await;
        }
    }
}
