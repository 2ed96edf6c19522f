//! Integration tests: a file for each behaviour, and helpers in `support`.

mod backlog;
mod support;
mod trackers;
