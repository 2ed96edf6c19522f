//! The ways in which a request to a tracker fails, for callers that must tell them apart.

use anyhow::Result;
use reqwest::StatusCode;

/// The server understood the request, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{status}: {message}")]
pub struct Refused {
    pub status: StatusCode,
    pub message: String,
}

/// The server answered with a status of 500 or more.
#[derive(Debug, thiserror::Error)]
#[error("{status}: {message}")]
pub struct ServerError {
    pub status: StatusCode,
    pub message: String,
}

/// A write got no clear answer.
#[derive(Debug, thiserror::Error)]
#[error("the tracker may or may not have made the change; it is safe to try again")]
pub struct OutcomeUnknown;

pub fn is_refused_with(statuses: &[u16], error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|refused| statuses.contains(&refused.status.as_u16()))
}

/// Turns a refusal with one of these statuses into None.
pub fn none_if_refused<T>(statuses: &[u16], result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_refused_with(statuses, &error) => Ok(None),
        result => result.map(Some),
    }
}
