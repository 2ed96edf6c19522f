//! Running `verify` on exactly one commit, in a sandbox that nothing else has used.

use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::{Context, checkout::Placement, pool::Spare, sandbox::Ran};
use crate::core::record::Work;

/// A check that takes its sandbox down this often in a row has failed.
const LOSSES: u32 = 5;

pub struct Checked {
    pub ran: Ran,
    /// The run that failed before this one passed.
    pub flake: Option<Ran>,
}

/// With a `second_chance`, a failure counts only if it happens twice.
pub fn check(cx: Arc<Context>, work: Work, second_chance: bool) -> impl Future<Output = Result<Checked>> {
    // Taken now, so that the pool knows at once that it is gone.
    let sandbox = cx.supply.config().check().map(|_| cx.verifiers.take());
    async move {
        let ran = once(&cx, &work, sandbox).await?;
        if ran.failure.is_none() || !second_chance {
            return Ok(Checked { ran, flake: None });
        }
        let again = once(&cx, &work, None).await?;
        Ok(Checked { flake: again.failure.is_none().then_some(ran), ran: again })
    }
}

async fn once(cx: &Context, work: &Work, mut first: Option<Spare>) -> Result<Ran> {
    let (config, never) = (cx.supply.config(), CancellationToken::new());
    let Some(command) = config.check() else { return Ok(Ran::default()) };
    let mut losses = 0;
    loop {
        let sandbox = first.take().unwrap_or_else(|| cx.verifiers.take()).await?;
        let attempt = async {
            match cx.supply.provision(sandbox, &Placement::new(work, "atoll/check"), &never).await? {
                (_, Some(failed)) => Ok(failed),
                (mut sandbox, None) => sandbox.shell(command, config, &never).await,
            }
        };
        match attempt.await {
            Err(error) if cx.is_disk_full(&error) => return Err(error),
            Err(error) if losses == LOSSES => {
                return Ok(Ran {
                    failure: Some("kept breaking its sandbox".into()),
                    output: format!("{error:#}"),
                    ..Ran::default()
                });
            }
            Err(_) => losses += 1,
            ran => return ran,
        }
    }
}
