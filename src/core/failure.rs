//! The three kinds of failure, and what follows from each. The few retries within a job wait as long as [`delay`] says.

use std::time::Duration;

use jiff::Timestamp;

use super::user_error::UserError;

/// How often in a row something may fail for a cause of its own.
pub const TRIES: u32 = 6;

/// Why a job did not do its work. Code that knows the kind returns one of these as its error. Any other error is
/// given a kind by the job in which it arose.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    pub kind: FailureKind,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// A service is down, and is expected back.
    Transient,
    /// It concerns one issue, and the others can go on.
    Issue,
    /// Nothing can go on. With `is_user_error`, a setting or a flag must change first.
    Fatal { is_user_error: bool },
}

impl Failure {
    pub fn transient(cause: impl ToString) -> Self {
        Self { kind: FailureKind::Transient, cause: cause.to_string() }
    }

    pub fn of_issue(cause: impl ToString) -> Self {
        Self { kind: FailureKind::Issue, cause: cause.to_string() }
    }

    pub fn fatal(cause: impl ToString) -> Self {
        Self { kind: FailureKind::Fatal { is_user_error: false }, cause: cause.to_string() }
    }
}

/// Whether a setting or a flag must change before another try.
pub fn is_user_error(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<Failure>().map(|failure| failure.kind);
    error.is::<UserError>() || kind == Some(FailureKind::Fatal { is_user_error: true })
}

/// The wait before another try. It doubles from half a second up to half a minute, and in a long outage grows with the
/// time `waited` so far. `jitter`, from 0 to 1, keeps things that failed together from trying again together.
pub fn delay(failures: u32, waited: Duration, jitter: f64) -> Duration {
    let longest = (waited / 10).clamp(Duration::from_secs(30), Duration::from_mins(10));
    let doubled = Duration::from_millis(250).saturating_mul(1 << failures.min(16));
    doubled.min(longest).mul_f64(0.8 + 0.4 * jitter)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    RetryAt(Timestamp),
    /// Stop trying this one thing. Its issue is parked, or goes back to its agent.
    GiveUp,
    Halt,
}

/// What a decision depends on besides the failure.
pub struct Circumstances {
    pub now: Timestamp,
    /// How long an outage is waited out. A server has no limit.
    pub patience: Option<Duration>,
    /// When the service that failed last answered some other request.
    pub answered_at: Option<Timestamp>,
    pub jitter: f64,
}

/// The failures in a row of one thing.
#[derive(Clone, Debug, Default)]
pub struct Retries {
    failures: u32,
    own_failures: u32,
    first_at: Option<Timestamp>,
    last_at: Option<Timestamp>,
    /// Since when nothing has shown that the service is up.
    down_since: Option<Timestamp>,
    /// It is not given up before this much time has passed.
    least_time: Duration,
}

impl Retries {
    /// For a push. A server can be down in part, so that uploads fail for a while although it answers all else.
    pub fn for_server() -> Self {
        Self { least_time: Duration::from_mins(5), ..Self::default() }
    }

    pub fn decide(&mut self, kind: FailureKind, circumstances: &Circumstances) -> Decision {
        let &Circumstances { now, patience, answered_at, jitter } = circumstances;
        // A service that answers others between two tries is not down: it is this request that it cannot take.
        let is_service_up = self.last_at.is_some() && answered_at > self.last_at;
        if kind == FailureKind::Issue || is_service_up {
            self.own_failures += 1;
            self.down_since = None;
        } else {
            self.down_since.get_or_insert(now);
        }
        self.failures += 1;
        self.last_at = Some(now);
        let since = |then: Timestamp| now.duration_since(then).unsigned_abs();
        let waited = since(*self.first_at.get_or_insert(now));
        let has_lost_patience = self.down_since.zip(patience).is_some_and(|(down, patience)| since(down) >= patience);

        if matches!(kind, FailureKind::Fatal { .. }) || has_lost_patience {
            Decision::Halt
        } else if self.own_failures >= TRIES && waited >= self.least_time {
            Decision::GiveUp
        } else {
            Decision::RetryAt(now + delay(self.failures, waited, jitter))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many seconds pass before the tries end, and how they end.
    fn ending(kind: FailureKind, patience: Option<Duration>, others_get_answers: bool) -> (i64, Decision) {
        let (mut retries, mut now) = (Retries::default(), Timestamp::UNIX_EPOCH);
        loop {
            let circumstances =
                Circumstances { now, patience, answered_at: others_get_answers.then_some(now), jitter: 0.5 };
            match retries.decide(kind, &circumstances) {
                Decision::RetryAt(later) if later.as_second() < 100_000 => now = later,
                decision => return (now.as_second(), decision),
            }
        }
    }

    #[test]
    fn an_outage_is_waited_out_for_as_long_as_the_run_is_patient() {
        assert_eq!(ending(FailureKind::Transient, Some(Duration::from_mins(2)), false), (121, Decision::Halt));
        assert!(matches!(ending(FailureKind::Transient, None, false).1, Decision::RetryAt(_)));
    }

    #[test]
    fn one_issues_failure_never_halts_the_run() {
        assert_eq!(ending(FailureKind::Issue, Some(Duration::ZERO), false), (15, Decision::GiveUp));
    }

    #[test]
    fn a_request_that_fails_while_others_get_answers_is_given_up() {
        assert_eq!(ending(FailureKind::Transient, None, true), (31, Decision::GiveUp));
    }

    #[test]
    fn a_second_outage_is_not_charged_to_what_met_the_first() {
        let mut retries = Retries::default();
        let at = |minute: i64| Timestamp::from_second(60 * minute).unwrap();
        let patience = Some(Duration::from_mins(15));
        for minute in [0].into_iter().chain(20..30) {
            let circumstances =
                Circumstances { now: at(minute), patience, answered_at: Some(at(minute.min(19))), jitter: 0.5 };
            assert!(matches!(retries.decide(FailureKind::Transient, &circumstances), Decision::RetryAt(_)), "{minute}");
        }
    }

    #[test]
    fn a_fatal_failure_is_not_tried_again() {
        assert_eq!(ending(FailureKind::Fatal { is_user_error: true }, None, false), (0, Decision::Halt));
    }
}
