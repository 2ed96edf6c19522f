//! Sandboxes that are started ahead of need. Each is used once.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Handle, sandbox::Sandbox, supply::Supply};
use crate::link::AgentSetup;

/// A sandbox that is ready, or on its way. Dropping it removes it.
pub type Spare = BoxFuture<'static, Result<Sandbox>>;

struct Stocked {
    spare: Spare,
    is_ready: Arc<AtomicBool>,
    taken: CancellationToken,
}

pub struct Pool {
    supply: Arc<Supply>,
    agent: Option<AgentSetup>,
    coordinator: Handle,
    /// Oldest first.
    spares: Mutex<Vec<Stocked>>,
}

impl Pool {
    pub fn new(supply: Arc<Supply>, agent: Option<AgentSetup>, coordinator: Handle) -> Self {
        Self { supply, agent, coordinator, spares: Mutex::default() }
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Stocked>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self) -> Stocked {
        let (supply, agent, coordinator) = (self.supply.clone(), self.agent.clone(), self.coordinator.clone());
        let (is_ready, taken) = (Arc::new(AtomicBool::new(false)), CancellationToken::new());
        let (flag, is_taken) = (is_ready.clone(), taken.clone());
        let task = tokio::spawn(async move {
            let offer = || {
                flag.store(true, SeqCst);
                coordinator.tell(|_| {});
            };
            let early = async {
                let sandbox = supply.fresh(agent.as_ref()).await;
                offer();
                is_taken.cancelled().await;
                sandbox
            };
            // An idle spare gives its place up, or spares could fill a quota and leave no room for a check.
            let in_the_way = supply.backend.crowded().map(|_| !is_taken.is_cancelled());
            tokio::select! {
                sandbox = early => return sandbox,
                true = in_the_way => {}
            }
            // It now starts only once it is taken, so nothing may wait for it to be ready.
            offer();
            is_taken.cancelled().await;
            supply.fresh(agent.as_ref()).await
        });
        Stocked { spare: AbortOnDropHandle::new(task).map(|ended| ended?).boxed(), is_ready, taken }
    }

    pub fn ready(&self) -> usize {
        self.spares().iter().filter(|stocked| stocked.is_ready.load(SeqCst)).count()
    }

    pub fn take(&self) -> Spare {
        let mut spares = self.spares();
        let best =
            spares.iter().position(|stocked| stocked.is_ready.load(SeqCst)).or((!spares.is_empty()).then_some(0));
        let Stocked { spare, taken, .. } = best.map_or_else(|| self.start(), |place| spares.remove(place));
        taken.cancel();
        spare
    }

    /// Keeps at least `count` in hand, or with 0 none.
    pub fn stock(&self, count: usize) {
        let mut spares = self.spares();
        let wanted = if count == 0 { 0 } else { count.max(spares.len()) };
        spares.resize_with(wanted, || self.start());
    }
}
