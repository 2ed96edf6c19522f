//! Atoll's own environment.

/// A variable's value. One that is blank, as an unfilled `.env` leaves it, counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
