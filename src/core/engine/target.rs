//! Moving the target and watching it. One job at a time does either, so the engine hears of every move in order.

use std::time::Duration;

use jiff::Timestamp;

use super::{Job, JobId, context::Context};
use crate::core::{
    commit::Commit,
    config::Mode,
    failure::{Decision, Failure, Retries},
};

/// How often the user's own branch is looked at. A remote is read when the tracker is.
const LOCAL_POLL: Duration = Duration::from_secs(3);

/// A train that is verified, and has yet to land.
struct PendingLanding {
    to: Commit,
    not_before: Timestamp,
    retries: Retries,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReadingFor {
    #[default]
    Itself,
    /// A poll of the tracker waits for a reading that begins after it.
    Poll,
}

#[derive(Default)]
pub struct TargetJobs {
    job: Option<JobId>,
    landing: Option<PendingLanding>,
    read_at: Option<Timestamp>,
    next_reading: ReadingFor,
    running_reading: ReadingFor,
}

impl TargetJobs {
    /// [`Self::advance`] starts the job, once no other is at the target.
    pub fn schedule_landing(&mut self, cx: &Context, to: Commit) {
        self.landing = Some(PendingLanding { to, not_before: cx.now(), retries: Retries::for_server() });
    }

    /// The train that was to land no longer stands on the tip.
    pub fn forget_landing(&mut self) {
        self.landing = None;
    }

    pub fn read_for_poll(&mut self) {
        self.next_reading = ReadingFor::Poll;
    }

    /// `merged` lists the commits of merged pull requests, which the target must still have.
    pub fn advance(&mut self, cx: &mut Context, merged: impl FnOnce() -> Vec<Commit>) {
        if self.job.is_some() {
            return;
        }
        let last_read = *self.read_at.get_or_insert(cx.now());
        let is_local_poll_due = cx.settings().mode() == Mode::Local && last_read + LOCAL_POLL <= cx.now();
        if let Some(landing) = self.landing.as_ref().filter(|landing| landing.not_before <= cx.now()) {
            self.job = Some(cx.start(Job::Land { to: landing.to }));
        } else if self.next_reading == ReadingFor::Poll || is_local_poll_due {
            self.running_reading = std::mem::take(&mut self.next_reading);
            self.job = Some(cx.start(Job::ReadTarget { merged: merged() }));
        }
    }

    pub fn reading_ended(&mut self, cx: &Context) -> ReadingFor {
        self.job = None;
        self.read_at = Some(cx.now());
        self.running_reading
    }

    /// The landing had an answer, of whatever kind.
    pub fn landing_ended(&mut self, cx: &Context) {
        self.job = None;
        self.landing = None;
        self.read_at = Some(cx.now());
    }

    pub fn landing_failed(&mut self, cx: &mut Context, failure: &Failure) -> Decision {
        self.job = None;
        let Some(landing) = &mut self.landing else { return Decision::Halt };
        let decision = cx.decide(failure, &mut landing.retries, None);
        if let Decision::RetryAt(at) = decision {
            landing.not_before = at;
        }
        decision
    }
}
