//! Errors that the user can fix by changing a flag, a setting or a file. They exit with status 2.

use std::fmt;

#[derive(Debug, thiserror::Error)]
#[error("{}\nhint: {hint}", what.trim_end())]
pub struct UserError {
    what: String,
    hint: String,
}

/// An error that says what is wrong, and what to do about it.
pub fn user_error(what: impl fmt::Display, hint: impl fmt::Display) -> anyhow::Error {
    UserError { what: what.to_string(), hint: hint.to_string() }.into()
}
