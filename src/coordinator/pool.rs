//! Sandboxes that are started ahead of need. Each is used once.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use tokio_util::task::AbortOnDropHandle;

use super::{Handle, sandbox::Sandbox, supply::Supply};
use crate::link::AgentSetup;

/// A sandbox that is ready, or on its way. Dropping it removes it.
pub type Spare = BoxFuture<'static, Result<Sandbox>>;

pub struct Pool {
    supply: Arc<Supply>,
    agent: Option<AgentSetup>,
    coordinator: Handle,
    /// Oldest first, each with whether it is ready.
    spares: Mutex<Vec<(Spare, Arc<AtomicBool>)>>,
}

impl Pool {
    pub fn new(supply: Arc<Supply>, agent: Option<AgentSetup>, coordinator: Handle) -> Self {
        Self { supply, agent, coordinator, spares: Mutex::default() }
    }

    fn spares(&self) -> MutexGuard<'_, Vec<(Spare, Arc<AtomicBool>)>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self) -> (Spare, Arc<AtomicBool>) {
        let (supply, agent, coordinator) = (self.supply.clone(), self.agent.clone(), self.coordinator.clone());
        let is_ready = Arc::new(AtomicBool::new(false));
        let flag = is_ready.clone();
        let task = tokio::spawn(async move {
            let sandbox = supply.fresh(agent.as_ref()).await;
            flag.store(true, SeqCst);
            coordinator.tell(|_| {});
            sandbox
        });
        (AbortOnDropHandle::new(task).map(|ended| ended?).boxed(), is_ready)
    }

    pub fn ready(&self) -> usize {
        self.spares().iter().filter(|(_, is_ready)| is_ready.load(SeqCst)).count()
    }

    pub fn take(&self) -> Spare {
        let mut spares = self.spares();
        let best = spares.iter().position(|(_, is_ready)| is_ready.load(SeqCst)).or((!spares.is_empty()).then_some(0));
        best.map_or_else(|| self.start(), |place| spares.remove(place)).0
    }

    /// Keeps at least `count` in hand, or with 0 none.
    pub fn stock(&self, count: usize) {
        let mut spares = self.spares();
        let wanted = if count == 0 { 0 } else { count.max(spares.len()) };
        spares.resize_with(wanted, || self.start());
    }
}
