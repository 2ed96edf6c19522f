//! Integration tests: a file for each behaviour, and helpers in `support`.

mod backlog;
mod delivery;
mod support;
mod trackers;
