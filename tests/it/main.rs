//! Integration tests: a file for each behaviour, and helpers in `support`.

mod support;
mod trackers;
