//! Sandboxes that are started ahead of need. Each is used once.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use tokio_util::task::AbortOnDropHandle;

use super::{sandbox::Sandbox, supply::Supply};
use crate::link::AgentSetup;

pub struct Pool {
    supply: Arc<Supply>,
    agent: Option<AgentSetup>,
    spares: Mutex<VecDeque<AbortOnDropHandle<Result<Sandbox>>>>,
}

impl Pool {
    pub fn new(supply: Arc<Supply>, agent: Option<AgentSetup>) -> Self {
        Self { supply, agent, spares: Mutex::default() }
    }

    fn spares(&self) -> MutexGuard<'_, VecDeque<AbortOnDropHandle<Result<Sandbox>>>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self) -> AbortOnDropHandle<Result<Sandbox>> {
        let (supply, agent) = (self.supply.clone(), self.agent.clone());
        AbortOnDropHandle::new(tokio::spawn(async move { supply.fresh(agent.as_ref()).await }))
    }

    pub fn take(&self) -> impl Future<Output = Result<Sandbox>> + use<> {
        let spare = self.spares().pop_front().unwrap_or_else(|| self.start());
        async { spare.await? }
    }

    pub fn stock(&self, count: usize) {
        let mut spares = self.spares();
        while spares.len() < count {
            spares.push_back(self.start());
        }
    }

    pub fn empty(&self) {
        self.spares().clear();
    }
}
