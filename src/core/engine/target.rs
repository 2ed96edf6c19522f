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

#[derive(Default)]
pub struct Target {
    job: Option<JobId>,
    landing: Option<PendingLanding>,
    read_at: Option<Timestamp>,
    /// A poll of the tracker waits for a reading that begins after it.
    is_reading_wanted: bool,
    is_reading_for_poll: bool,
}

impl Target {
    pub fn land(&mut self, cx: &Context, to: Commit) {
        self.landing = Some(PendingLanding { to, not_before: cx.now(), retries: Retries::default() });
    }

    /// The train that was to land no longer stands on the tip.
    pub fn forget_landing(&mut self) {
        self.landing = None;
    }

    pub fn read_for_poll(&mut self) {
        self.is_reading_wanted = true;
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
        } else if self.is_reading_wanted || is_local_poll_due {
            self.is_reading_for_poll = std::mem::take(&mut self.is_reading_wanted);
            self.job = Some(cx.start(Job::ReadTarget { merged: merged() }));
        }
    }

    /// Returns whether a poll was waiting for this reading.
    pub fn reading_ended(&mut self, cx: &Context) -> bool {
        self.job = None;
        self.read_at = Some(cx.now());
        std::mem::take(&mut self.is_reading_for_poll)
    }

    /// The landing had an answer, of whatever kind.
    pub fn landing_ended(&mut self, cx: &Context) {
        self.job = None;
        self.landing = None;
        self.read_at = Some(cx.now());
    }

    /// Returns whether to give the landing up. Otherwise it is tried again, unless the run is ending.
    pub fn landing_failed(&mut self, cx: &mut Context, failure: &Failure) -> bool {
        self.job = None;
        let Some(landing) = &mut self.landing else { return false };
        match cx.decide(failure, &mut landing.retries, None) {
            Decision::RetryAt(at) => landing.not_before = at,
            Decision::GiveUp => self.landing = None,
            Decision::Halt => {}
        }
        self.landing.is_none()
    }
}
