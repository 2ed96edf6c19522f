//! The coordinator. One task owns all state: something happens, it decides, and the effects run as tasks
//! of their own that report back through a [`Handle`].
//!
//! An issue goes through [`working`] and a [`session`], then [`merging`], a [`candidate`] and its [`check`],
//! and onto the [`target`].

mod candidate;
mod check;
mod courier;
mod inspection;
mod merging;
mod proposing;
mod session;
mod start;
mod tally;
mod target;
mod tools;
mod working;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result};
pub use start::{Lifetime, run};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    core::{
        commit::Commit,
        issue::{Key, Number},
        plan::{Plan, Planned},
        prompt::Prompter,
        protect::Protected,
        queue::{Id, Queue},
        record::{Record, Request},
        schedule::{Schedule, Stage},
        status::{Controls, Facts, Live, Status, Summary},
        text,
    },
    events::Events,
    gateway::model::Gateway,
    project::Project,
    provision::{
        self, Provisioner, checkout, limits,
        pool::{self, Pool},
        sandbox,
    },
    store::Database,
};

/// How often the coordinator looks for people's requests and for a changed backlog.
const TICK: Duration = Duration::from_millis(500);

/// What the coordinator's effects share. None of it changes during a run.
struct Context {
    supply: Arc<Provisioner>,
    workers: Pool,
    verifiers: Pool,
    gateway: Option<Arc<Gateway>>,
    protected: Arc<Protected>,
    outside: courier::Outside,
    /// The target branch's own name.
    target: String,
    events: Events,
    coordinator: Handle,
}

impl Context {
    fn project(&self) -> &Project {
        &self.supply.project
    }

    /// A sandbox can put any words in an error, so they are believed only if a write fails too.
    fn is_disk_full(&self, error: &anyhow::Error) -> bool {
        let has_room = |folder| {
            tempfile::tempfile_in(folder).and_then(|mut file| std::io::Write::write_all(&mut file, &vec![1; 16 << 20]))
        };
        limits::speaks_of_full_disk(error)
            && [self.project().repository.state_dir(), std::env::temp_dir()].into_iter().try_for_each(has_room).is_err()
    }
}

type Message = Box<dyn FnOnce(&mut Coordinator) + Send>;

/// Runs a step on the coordinator's task.
#[derive(Clone)]
struct Handle(mpsc::UnboundedSender<Message>);

impl Handle {
    fn tell(&self, step: impl FnOnce(&mut Coordinator) + Send + 'static) {
        _ = self.0.send(Box::new(step));
    }

    async fn ask<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut Coordinator) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(move |coordinator| _ = reply.send(step(coordinator)));
        answer.await.context("the run has ended")?
    }
}

/// Why a run ends before its backlog does.
pub enum Halt {
    Interrupted,
    Failed(anyhow::Error),
}

pub struct Outcome {
    pub summary: Summary,
    pub halt: Option<Halt>,
}

struct Coordinator {
    cx: Arc<Context>,
    lifetime: Lifetime,
    database: Database,
    prompter: Prompter,
    facts: Facts,
    /// The shared log, as far as it has landed.
    log: String,
    is_log_tracked: bool,
    schedule: Schedule,
    queue: Queue,
    target: mpsc::UnboundedSender<target::Errand>,
    workers: usize,
    controls: Controls,
    sessions: BTreeMap<Number, working::WorkerSlot>,
    /// The issues in the queue, since when, and each one's commit in the latest candidate.
    queued: HashMap<Number, (Instant, Option<Commit>)>,
    checks: HashMap<Id, merging::Check>,
    courier: courier::Courier,
    is_proposing_log: bool,
    tally: tally::Tally,
    halt: Option<Halt>,
    ending: CancellationToken,
    /// Effects that must finish before the run ends, and those that need not.
    duties: JoinSet<Message>,
    chores: JoinSet<Message>,
    warned: HashSet<String>,
    backlog_written: Option<SystemTime>,
    live: Live,
}

impl Coordinator {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>, stop: CancellationToken) -> Outcome {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        self.tick();
        while self.advance() {
            let step = tokio::select! {
                Some(step) = inbox.recv() => Ok(step),
                Some(step) = self.duties.join_next() => step,
                Some(step) = self.chores.join_next() => step,
                _ = ticks.tick() => Ok(Box::new(Self::tick) as Message),
                () = stop.cancelled(), if self.halt.is_none() => Ok(Box::new(|c: &mut Self| c.end(Halt::Interrupted)) as Message),
            };
            match step {
                Ok(step) => step(&mut self),
                Err(error) if error.is_panic() => self.fail(error.into()),
                Err(_cancelled) => {}
            }
        }
        self.chores.shutdown().await;
        self.hand_over_all().await;
        Outcome { summary: self.summary(), halt: self.halt }
    }

    /// Starts all that can start. Returns false when the run is over.
    fn advance(&mut self) -> bool {
        if self.halt.is_none() {
            self.drive_queue();
        }
        if self.halt.is_none() {
            self.start_sessions();
        }
        self.publish();
        let is_busy = !self.sessions.is_empty() || !self.duties.is_empty() || self.queue.is_landing();
        let has_more = !self.queue.is_empty() || self.lifetime == Lifetime::Forever || self.controls.paused;
        is_busy || self.halt.is_none() && has_more
    }

    /// Runs an effect that must finish before the run ends, and then `then` with its result.
    fn duty<T: Send + 'static>(
        &mut self,
        effect: impl Future<Output = Result<T>> + Send + 'static,
        then: impl FnOnce(&mut Self, T) -> Result<()> + Send + 'static,
    ) {
        self.duties.spawn(reporting(effect, then));
    }

    fn end(&mut self, halt: Halt) {
        self.halt.get_or_insert(halt);
        self.ending.cancel();
        self.cancel_checks();
        self.cx.workers.stock(0);
        self.cx.verifiers.stock(0);
    }

    fn fail(&mut self, error: anyhow::Error) {
        self.end(Halt::Failed(error));
    }

    fn or_fail(&mut self, result: Result<()>) {
        result.unwrap_or_else(|error| self.fail(error));
    }

    fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            self.cx.events.warn(None, warning);
        }
    }

    fn planned(&self, number: Number) -> Result<&Planned> {
        self.facts.plan.issues.get(&number).with_context(|| format!("{number} is not in the backlog"))
    }

    /// Changes an issue's record, and saves it before anything acts on the change.
    fn update(&mut self, key: &Key, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.facts.records.get(key).cloned().unwrap_or_default();
        change(&mut record);
        self.database.save(key, &record)?;
        self.facts.records.insert(key.clone(), record);
        Ok(())
    }

    /// Puts an issue that neither a worker nor the queue has where its record says.
    fn restage(&mut self, number: Number) {
        if let Some(planned) = self.facts.plan.issues.get(&number).filter(|_| self.in_flight(number).is_none()) {
            self.schedule.set(number, self.facts.stage(planned));
        }
    }

    fn in_flight(&self, number: Number) -> Option<Stage> {
        let working = self.sessions.contains_key(&number).then_some(Stage::Working);
        working.or(self.queued.contains_key(&number).then_some(Stage::Queued))
    }

    fn reschedule(&mut self) {
        self.schedule = self.facts.schedule(|number| self.in_flight(number));
        for cycle in self.schedule.cycles().to_vec() {
            self.warn_once(format!(
                "These issues depend on each other in a cycle, so none can start: {}.",
                text::list(cycle)
            ));
        }
    }

    /// Takes up a changed backlog. An issue that has left it is stopped, and its work kept.
    fn replan(&mut self, plan: Plan) {
        if plan == self.facts.plan {
            return;
        }
        for number in self.sessions.keys().chain(self.queued.keys()).copied().collect::<Vec<_>>() {
            let key = |plan: &Plan| {
                plan.issues.get(&number).filter(|planned| planned.skip.is_none()).map(|planned| planned.key.clone())
            };
            if key(&plan) != key(&self.facts.plan) && self.withdraw(number) {
                self.cx.events.warn(number, "it is closed or no longer chosen, so it is stopped; its work is kept");
            }
        }
        for remark in plan.remarks.iter().filter(|remark| !self.facts.plan.remarks.contains(remark)) {
            self.cx.events.notice(remark);
        }
        self.facts.plan = plan;
        self.reschedule();
    }

    /// Takes an issue from its worker or from the queue. Returns false if it is landing, which cannot be undone.
    fn withdraw(&mut self, number: Number) -> bool {
        self.sessions.get(&number).inspect(|slot| slot.stop.cancel());
        let withdrawn = !self.queued.contains_key(&number) || self.queue.withdraw(number);
        if withdrawn {
            self.dequeue(number);
        }
        withdrawn
    }

    fn tick(&mut self) {
        let heard = self.hear_people();
        self.or_fail(heard);
        let project = self.cx.project();
        let written = project.path(&project.scope.issues_file).metadata().and_then(|file| file.modified()).ok();
        if self.lifetime == Lifetime::Forever && std::mem::replace(&mut self.backlog_written, written) != written {
            self.read_backlog();
        }
        if self.halt.is_none() {
            self.poll_if_due();
        }
    }

    fn hear_people(&mut self) -> Result<()> {
        self.controls = self.database.memo("controls")?.unwrap_or_default();
        for pending in self.database.pending()? {
            let number = self
                .facts
                .plan
                .issues
                .values()
                .find(|planned| planned.key == pending.key)
                .map(|planned| planned.issue.number);
            if pending.request != Request::Stop
                && number.is_some_and(|number| self.sessions.get(&number).is_some_and(|slot| slot.stop.is_cancelled()))
            {
                // Its worker is still winding up.
                break;
            }
            let in_queue = number.filter(|number| self.queued.contains_key(number) || pending.request == Request::Stop);
            if in_queue.is_none_or(|number| self.withdraw(number)) {
                self.update(&pending.key, |record| record.grant(&pending.request))?;
                self.reschedule();
                number
                    .filter(|number| pending.request == Request::Stop && self.in_flight(*number).is_none())
                    .inspect(|&number| self.announce_park(number));
            }
            self.database.settle(&pending)?;
        }
        Ok(())
    }

    /// Lets `atoll status` see what only this process knows.
    fn publish(&mut self) {
        let mut checking: Vec<_> =
            self.checks.values().filter(|check| check.is_running()).flat_map(|check| check.issues.clone()).collect();
        checking.sort();
        let working = self.sessions.keys().copied().collect();
        let live = Live {
            pid: std::process::id(),
            workers: self.worker_limit(),
            paused: self.controls.paused,
            working,
            checking,
        };
        if live != self.live {
            _ = self.database.set_memo("live", &live);
            self.live = live;
        }
    }

    fn status(&self) -> Status {
        self.facts.status(Some(self.live.clone()), self.cx.supply.config().prices.as_ref())
    }
}

async fn reporting<T: Send + 'static>(
    effect: impl Future<Output = Result<T>>,
    then: impl FnOnce(&mut Coordinator, T) -> Result<()> + Send + 'static,
) -> Message {
    let result = effect.await;
    Box::new(move |coordinator| {
        let followed = result.and_then(|value| then(coordinator, value));
        coordinator.or_fail(followed);
    })
}

/// The lowest number that is not in use, so that a timeline has as few lanes as it can.
fn free_lane(used: impl Iterator<Item = usize>) -> usize {
    let used: HashSet<_> = used.collect();
    (0..).find(|lane| !used.contains(lane)).unwrap_or_default()
}
