//! Errors that the user can mend by changing a flag, a setting or a file. They exit with status 2.

use std::fmt;

#[derive(Debug)]
pub struct Mistake {
    what: String,
    hint: String,
}

/// An error that says what is wrong, and what to do about it.
pub fn mistake(what: impl fmt::Display, hint: impl fmt::Display) -> anyhow::Error {
    Mistake { what: what.to_string(), hint: hint.to_string() }.into()
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nhint: {}", self.what.trim_end(), self.hint)
    }
}

impl std::error::Error for Mistake {}
