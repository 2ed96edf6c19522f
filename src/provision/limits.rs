//! Holding a sandbox to its limits. It is done from outside, since nothing inside is trusted.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow};
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use crate::{
    core::{
        config::{Config, Size},
        limit::LimitExceeded,
    },
    link::{LimitHits, Receiver, Report},
    sandbox::Container,
};

/// Time is counted in ticks, and missed ones are not made up for, so neither a laptop's sleep nor a
/// starved host is charged to an issue.
const TICK: Duration = Duration::from_millis(250);
/// What a message counts for beyond its text, which makes the limit on output one on their number too.
const MESSAGE_SIZE: u64 = 64;
/// In bytes a second.
const BRISK_WRITING: u64 = 512 << 20;

pub struct Watch<'a> {
    pub timeout: Duration,
    pub silence: Option<Duration>,
    pub output: Size,
    pub disk: Size,
    pub stop: &'a CancellationToken,
    /// How long a worker has to wind up after it is told to stop.
    pub grace: Duration,
    /// Whether the clock stands still, as it does under a rate limit.
    pub is_paused: &'a (dyn Fn() -> bool + Sync),
    /// Grows while something goes on that the link does not report.
    pub traffic: Option<&'a AtomicU64>,
}

/// Words for the kernel's limits that were hit, to follow "the agent" or "the check".
pub fn describe(limit_hits: LimitHits, config: &Config) -> Option<String> {
    let memory = limit_hits.memory.then(|| format!("ran out of memory (the limit is {})", config.sandbox.memory));
    memory.or_else(|| {
        limit_hits.processes.then(|| format!("started too many processes (the limit is {})", config.sandbox.processes))
    })
}

/// Whether an error is the machinery's, to be retried, rather than the work's, to be charged.
pub fn is_machinery(error: &anyhow::Error) -> bool {
    speaks_of_full_disk(error)
        || error.is::<crate::link::Closed>()
        || error.chain().any(|cause| cause.is::<std::io::Error>())
}

pub fn speaks_of_full_disk(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}").to_lowercase();
    ["no space left on device", "disk is full", "disk quota exceeded"].iter().any(|sign| text.contains(sign))
}

impl<'a> Watch<'a> {
    pub fn new(config: &Config, timeout: Duration, stop: &'a CancellationToken) -> Self {
        let (silence, output, disk) = (config.limits.silence, config.limits.output, config.sandbox.disk);
        Self {
            timeout,
            silence,
            output,
            disk,
            stop,
            grace: Duration::from_mins(1),
            is_paused: &|| false,
            traffic: None,
        }
    }

    /// Passes output to `listen` until some other report comes, and returns that with the limit that was
    /// broken, if one was. `halt` tells the worker to stop.
    pub async fn attend<F: Future<Output = ()>>(
        &self,
        reports: &mut Receiver<Report>,
        container: &dyn Container,
        halt: &CancellationToken,
        mut listen: impl FnMut(Report) -> F,
    ) -> Result<(Report, Option<LimitExceeded>)> {
        let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut disk_full = std::pin::pin!(self.disk_full(container));
        let (mut elapsed, mut quiet, mut winding_up) = Default::default();
        let (mut output, mut tools_running, mut traffic) = (0, 0, 0);
        let mut exceeded = None;
        loop {
            let broken = tokio::select! {
                report = reports.next() => {
                    let report = report?;
                    output += MESSAGE_SIZE + match &report {
                        Report::Output { bytes, .. } => bytes.len() as u64,
                        Report::Agent { text, .. } => text.len() as u64,
                        Report::ToolsRunning(count) => { tools_running = *count; 0 }
                        _ => return Ok((report, exceeded)),
                    };
                    quiet = Duration::ZERO;
                    if output <= self.output.0 {
                        listen(report).await;
                    }
                    (output > self.output.0).then_some(LimitExceeded::Output(self.output))
                }
                _ = ticks.tick() => {
                    let last_traffic = std::mem::replace(&mut traffic, self.traffic.map_or(0, |count| count.load(Relaxed)));
                    let tick = if (self.is_paused)() { Duration::ZERO } else { TICK };
                    elapsed = tick + elapsed;
                    quiet = if tools_running > 0 || traffic != last_traffic { Duration::ZERO } else { quiet + tick };
                    winding_up = exceeded.map_or(Duration::ZERO, |_| TICK + winding_up);
                    if let Some(exceeded) = exceeded.filter(|_| winding_up > self.grace) {
                        return Err(anyhow!(exceeded));
                    }
                    let silence = self.silence.filter(|&limit| quiet >= limit).map(LimitExceeded::Silence);
                    (elapsed >= self.timeout).then_some(LimitExceeded::Timeout(self.timeout)).or(silence)
                }
                () = self.stop.cancelled(), if exceeded.is_none() => Some(LimitExceeded::Stopped),
                () = &mut disk_full, if exceeded.is_none() => Some(LimitExceeded::Disk(self.disk)),
            };
            exceeded = exceeded.or(broken);
            if exceeded.is_some() {
                halt.cancel();
            }
        }
    }

    /// Few storage drivers have quotas, so ask.
    async fn disk_full(&self, container: &dyn Container) {
        let (mut used, mut asking) = (0, Duration::ZERO);
        while let Some(room) = self.disk.0.checked_sub(used) {
            tokio::time::sleep(next_disk_poll(room, asking)).await;
            let asked = Instant::now();
            used = container.disk_used().await.unwrap_or(used);
            asking = asked.elapsed();
        }
    }
}

/// Asking can make the daemon walk the whole image. So wait until the `room` that is left could have been
/// filled, and spend no more than a tenth of the time on asking.
fn next_disk_poll(room: u64, asking: Duration) -> Duration {
    Duration::from_secs((room / BRISK_WRITING).clamp(2, 60)).max(asking * 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_disk_is_polled_more_often_as_it_fills_unless_asking_is_slow() {
        let seconds = |room: u64, asking| next_disk_poll(room << 30, Duration::from_secs(asking)).as_secs();
        assert_eq!([seconds(500, 0), seconds(20, 0), seconds(5, 0), seconds(0, 0), seconds(0, 3)], [60, 40, 10, 2, 30]);
    }
}
