//! The coordinator's dealings with the merge queue: it carries out the queue's actions, and reports back.

use std::io::Write;

use anyhow::{Result, anyhow};
use tokio::{task::AbortHandle, time::Instant};

use super::{
    Coordinator, Lifetime,
    candidate::{self, Candidate, Fault, Submission},
    check::{self, Checked},
    free_lane, reporting,
    sandbox::Ran,
    target::Errand,
    working::today,
};
use crate::{
    core::{
        commit::Commit,
        config::Mode,
        event::{EventKind, Verdict},
        excerpt,
        issue::{Key, Number},
        progress,
        queue::{Action, Id},
        record::{Landed, ReworkReason, Work},
        status::{Landing, holding_branch},
        text,
    },
    git::issue_branch::IssueBranch,
    project::target::Sighting,
    store::check_outputs,
};

/// Old objects are collected after this many landings.
const HOUSEKEEPING: usize = 200;

/// A check that is running, or one that failed and that the queue has yet to act on.
pub struct Check {
    pub issues: Vec<Number>,
    work: Work,
    lane: usize,
    began: Instant,
    task: AbortHandle,
    failure: Option<Ran>,
}

impl Check {
    pub fn is_running(&self) -> bool {
        self.failure.is_none()
    }
}

impl Coordinator {
    pub(super) fn drive_queue(&mut self) {
        while let Some(number) = self.schedule.next_to_queue() {
            self.queued.insert(number, (Instant::now(), None));
            self.queue.submit(number);
            self.cx.events.emit(number, EventKind::Submitted);
        }
        let (config, machine) = (self.cx.supply.config(), self.cx.supply.backend.machine());
        let fitting = machine.verifiers(self.worker_limit(), config.sandbox.memory.0, self.tally.cpus_per_check());
        let verifiers = config.verifiers.map_or(fitting, usize::from);
        let ready = if config.check().is_some() { self.cx.verifiers.ready() } else { usize::MAX };
        self.queue.set_verifiers(verifiers, ready);
        for action in self.queue.actions() {
            let done = self.carry_out(action);
            self.or_fail(done);
        }
        let is_wanted = self.cx.supply.config().check().is_some()
            && self.halt.is_none()
            && self.sessions.len() + self.queued.len() > 0;
        self.cx.verifiers.stock(if is_wanted { verifiers.div_ceil(4) } else { 0 });
    }

    fn carry_out(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Build { id, base, tip, issues } => {
                let submissions = issues.iter().map(|&number| self.submission(number)).collect::<Result<_>>()?;
                self.duty(candidate::build(self.cx.clone(), base, tip, submissions), move |c, built| {
                    c.built(id, built)
                });
            }
            Action::Check { id, .. } if self.cx.supply.config().check().is_none() => {
                self.duty(async { Ok(()) }, move |c, ()| {
                    c.queue.checked(id, true);
                    Ok(())
                })
            }
            Action::Check { id, base, commit, issues } => {
                self.start_check(id, Work { head: commit, ..Work::at(base) }, issues)
            }
            Action::Cancel(id) => self.cancel_check(id),
            Action::Land { from, to, issues } => self.send_errand(Errand::Land { from, to, issues })?,
            Action::Blame { id, issue } => self.blame(id, issue)?,
            Action::Propose { issue, base, commit } => self.propose(issue, Work { head: commit, ..Work::at(base) })?,
            Action::TipIsRed(id) => self.tip_is_red(id),
        }
        Ok(())
    }

    pub(super) fn send_errand(&self, errand: Errand) -> Result<()> {
        self.target.send(errand).map_err(|_| anyhow!("the target is no longer watched"))
    }

    fn submission(&self, number: Number) -> Result<Submission> {
        let record = self.facts.record(number);
        let objected_to = match &record.rework {
            Some(ReworkReason::Objections { fingerprint, .. }) => Some(fingerprint.clone()),
            _ => None,
        };
        Ok(Submission {
            issue: self.planned(number)?.issue.clone(),
            squash: self.squash_of(number),
            approved: record.approved.clone(),
            objected_to,
            earlier_bases: record.earlier_bases.clone(),
            proposed: record.proposal.as_ref().map(|proposal| proposal.commit),
        })
    }

    fn built(&mut self, id: Id, candidate: Candidate) -> Result<()> {
        if !self.queue.built(id, &candidate.built) {
            return Ok(());
        }
        for (number, commit) in candidate.commits {
            self.queued.entry(number).and_modify(|(_, own)| *own = Some(commit));
        }
        for (number, fault) in candidate.faults {
            self.dequeue(number);
            match fault {
                Fault::Return(rework) => self.send_back(number, rework)?,
                Fault::Park(park) => self.park(number, park)?,
            }
        }
        Ok(())
    }

    pub(super) fn dequeue(&mut self, number: Number) -> Option<Commit> {
        let (since, commit) = self.queued.remove(&number)?;
        self.tally.time.queued += since.elapsed().as_secs_f64();
        commit
    }

    pub(super) fn send_back(&mut self, number: Number, rework: ReworkReason) -> Result<()> {
        self.cx.events.emit(number, EventKind::Returned { reason: rework.to_string() });
        self.update(&self.planned(number)?.key.clone(), |record| record.send_back(rework))?;
        self.restage(number);
        Ok(())
    }

    fn start_check(&mut self, id: Id, work: Work, issues: Vec<Number>) {
        // A red target ends the run, and a suite that has flaked once will do so again.
        let second_chance = issues.is_empty() || !self.tally.flaky.is_empty();
        let lane = free_lane(self.checks.values().filter(|check| check.is_running()).map(|check| check.lane));
        self.cx.events.emit(None, EventKind::CheckStarted { commit: work.head, issues: issues.clone(), lane });
        let check = check::check(self.cx.clone(), work.clone(), second_chance);
        let task = self.chores.spawn(reporting(check, move |c, checked| {
            c.checked(id, checked);
            Ok(())
        }));
        self.checks.insert(id, Check { issues, work, lane, began: Instant::now(), task, failure: None });
    }

    fn checked(&mut self, id: Id, Checked { ran, flake }: Checked) {
        let Some(mut check) = self.checks.remove(&id) else { return };
        let passed = ran.failure.is_none();
        self.end_check(&check, if passed { Verdict::Passed } else { Verdict::Failed });
        self.queue.checked(id, passed);
        flake.inspect(|flake| self.flaked(flake));
        if passed {
            self.tally.measure(ran.exit.cpu_seconds, ran.seconds);
        } else {
            check.failure = Some(ran);
            self.checks.insert(id, check);
        }
    }

    fn end_check(&mut self, Check { issues, work, lane, began, .. }: &Check, verdict: Verdict) {
        let seconds = began.elapsed().as_secs_f64();
        self.tally.time.checks += seconds;
        self.cx.events.emit(
            None,
            EventKind::CheckEnded { commit: work.head, issues: issues.clone(), lane: *lane, verdict, seconds },
        );
    }

    fn cancel_check(&mut self, id: Id) {
        if let Some(check) = self.checks.remove(&id).filter(Check::is_running) {
            check.task.abort();
            self.end_check(&check, Verdict::Cancelled);
        }
    }

    pub(super) fn cancel_checks(&mut self) {
        self.checks.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.cancel_check(id));
    }

    fn blame(&mut self, id: Id, number: Number) -> Result<()> {
        let Some(Check { work, failure: Some(ran), .. }) = self.checks.remove(&id) else { return Ok(()) };
        check_outputs::save(&self.cx.project().repository.state_dir(), &self.planned(number)?.key, &ran.whole_output)?;
        self.dequeue(number);
        self.send_back(
            number,
            ReworkReason::Red { ending: ran.failure.clone().unwrap_or_default(), output: ran.output.clone() },
        )?;
        // The repair does not wait for this. It only finds out whether the suite is flaky.
        if self.tally.wants_second_opinion() {
            self.chores.spawn(reporting(check::check(self.cx.clone(), work, false), move |c, again| {
                if again.ran.failure.is_none() {
                    c.flaked(&ran);
                }
                Ok(())
            }));
        }
        Ok(())
    }

    fn flaked(&mut self, failed: &Ran) {
        let evidence = text::evidence(&failed.output);
        self.warn_once(format!(
            "The check is flaky: it failed and then passed on one commit ({evidence}). Failures now get a second run."
        ));
        self.tally.flaky.insert(evidence);
    }

    fn tip_is_red(&mut self, id: Id) {
        let Some(Check { work, failure: Some(ran), .. }) = self.checks.remove(&id) else { return };
        let what = format!(
            "{} is already red: on {}, the check {}\n{}",
            self.facts.target,
            work.head.short(),
            ran.failure.unwrap_or_default(),
            excerpt::of(&ran.output, 3000).trim_end()
        );
        if !self.cx.project().named.is_empty() {
            self.cx.events.warn(
                None,
                format!("{what}\nGoing on, since you named the issues. Only work that makes it pass will land."),
            );
            self.queue.trust_tip();
        } else if self.lifetime == Lifetime::Forever {
            self.cx.events.warn(None, format!("{what}\nNothing starts until the branch moves."));
        } else {
            self.fail(anyhow!("{what}\nhint: fix it, or have an agent do so with `atoll --issue N`. `atoll exec` runs a command as the check does"));
        }
    }

    /// The queue's candidates are on the target, or on the holding branch if there is an `obstacle`.
    pub(super) fn landed(&mut self, issues: &[Number], obstacle: Option<String>) {
        self.queue.landed();
        let (tip, held) = (self.queue.tip(), obstacle.is_some());
        if let Some(obstacle) = obstacle {
            let (target, holding) = (&self.facts.target, holding_branch(&self.facts.target));
            self.warn_once(format!("{target} cannot move ({obstacle}), so verified work waits on {holding}."));
        } else {
            self.facts.history.values_mut().for_each(|landing| landing.held = false);
        }
        for &number in issues {
            let commit = self.dequeue(number).unwrap_or(tip);
            let Ok(key) = self.planned(number).map(|planned| planned.key.clone()) else { continue };
            self.facts.history.insert(key, Landing { commit, at: jiff::Timestamp::now(), held });
            self.log += &format!("\n{}", progress::entry(&self.facts.record(number).notes, number, today()));
            self.restage(number);
            self.tally.landed.push(number);
            self.cx.events.emit(number, EventKind::Landed { commit });
        }
        let recorded = self.record_landings();
        self.or_fail(recorded);
        self.keep_house(issues.len());
    }

    /// Someone else has moved the target, or held work has reached it.
    pub(super) fn sighted(&mut self, seen: Sighting) {
        _ = self.database.set_memo("history", &seen.reading);
        self.facts.history = seen.history;
        if seen.tip != self.queue.tip() {
            self.cx.events.notice(format!(
                "{} has moved to {}. Work is merged with that from now on.",
                self.facts.target,
                seen.tip.short()
            ));
            self.queue.restart(seen.tip);
            self.queued.clear();
            self.read_log();
            self.keep_house(0);
        }
        self.reschedule();
        let recorded = self.record_landings();
        self.or_fail(recorded);
    }

    pub(super) fn read_log(&mut self) {
        let (project, store, tip) = (self.cx.project().clone(), self.cx.supply.store.clone(), self.queue.tip());
        let is_tracked = self.is_log_tracked;
        let read = async move {
            let path = project.progress_file.clone();
            let tracked = store.with(move |objects| Ok(progress::read(&objects.read(tip, &path)?)));
            if is_tracked { tracked.await } else { Ok(project.log()) }
        };
        self.duty(read, |c, log| {
            c.log = log;
            Ok(())
        });
    }

    /// Brings the records up to what git says has landed. It is safe to repeat after a crash.
    pub(super) fn record_landings(&mut self) -> Result<()> {
        let unrecorded = self.facts.records.iter().filter(|(_, record)| record.claimed).filter_map(|(key, record)| {
            let planned = self.facts.plan.issues.get(&record.number).filter(|planned| planned.key == *key);
            let landing = planned.map_or(self.facts.history.get(key).copied(), |planned| self.facts.landing(planned));
            Some((key.clone(), landing.filter(|landing| !landing.held)?))
        });
        let mut unrecorded: Vec<_> = unrecorded.collect();
        unrecorded.sort_by_key(|(_, landing)| landing.at);
        unrecorded.into_iter().try_for_each(|(key, landing)| self.record_landing(&key, landing.commit))
    }

    pub(super) fn record_landing(&mut self, key: &Key, commit: Commit) -> Result<()> {
        let project = self.cx.project();
        let by_pull_request = project.config.deliver.mode == Mode::PullRequest;
        let unlogged = by_pull_request && self.is_log_tracked;
        let log_length =
            (!self.is_log_tracked).then(|| project.path(&project.progress_file).metadata().map_or(0, |log| log.len()));
        let (target, at) = (self.facts.target.clone(), jiff::Timestamp::now());
        self.update(key, |record| {
            record.land(Landed { target, commit, at, log_length, unlogged, loose_ends: true, by_pull_request })
        })?;
        self.tie_up(key)
    }

    /// What follows a landing. Each step is safe to repeat.
    pub(super) fn tie_up(&mut self, key: &Key) -> Result<()> {
        let Some(record) = self.facts.records.get(key).cloned() else { return Ok(()) };
        if let Some(length) = record.landed.as_ref().and_then(|landed| landed.log_length) {
            let path = self.cx.project().path(&self.cx.project().progress_file);
            let log = std::fs::read(&path).unwrap_or_default();
            let (old, written) = log.split_at(log.len().min(length as usize));
            let whole = progress::addition(old, &progress::entry(&record.notes, record.number, today()));
            let is_there = progress::read(&log)
                .get(progress::read(old).len()..)
                .is_some_and(|new| new.contains(record.notes.trim()));
            let rest = whole.strip_prefix(written).unwrap_or(if is_there { &[] } else { &whole });
            std::fs::File::options().create(true).append(true).open(path)?.write_all(rest)?;
            self.update(key, |record| record.landed.iter_mut().for_each(|landed| landed.log_length = None))?;
        }
        self.tell_tracker(key);
        let (cx, key) = (self.cx.clone(), key.clone());
        let tidy = async move {
            IssueBranch::new(&cx.project().repository, &cx.supply.store, record.number, &key).retire().await?;
            check_outputs::remove(&cx.project().repository.state_dir(), &key)?;
            let release = move |objects: &crate::git::Objects| {
                objects.keep(&key, None)?;
                objects.keep_saved(&key, &[])?;
                Ok(key)
            };
            cx.supply.store.with(release).await
        };
        self.duty(tidy, |c, key| {
            c.update(&key, |record| record.landed.iter_mut().for_each(|landed| landed.loose_ends = false))
        });
        Ok(())
    }

    fn keep_house(&mut self, just_landed: usize) {
        let (cx, tip) = (self.cx.clone(), self.queue.tip());
        cx.supply.follow(tip);
        let collect = self.tally.landed.len() % HOUSEKEEPING < just_landed;
        let unstarted = self.schedule.unstarted();
        let has_more = unstarted > 0 || self.lifetime == Lifetime::Forever;
        let chore = async move {
            let is_rebuilt = has_more && cx.supply.refresh(tip, unstarted).await;
            if collect {
                _ = cx
                    .supply
                    .store
                    .collect_if_large(std::time::SystemTime::now() - std::time::Duration::from_hours(24))
                    .await;
            }
            Ok(is_rebuilt)
        };
        self.chores.spawn(reporting(chore, |c, is_rebuilt| {
            if is_rebuilt {
                c.queue.doubt_tip();
            }
            Ok(())
        }));
    }
}
