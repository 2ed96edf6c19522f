//! Integration tests: a file for each behaviour, and helpers in `support`.

mod backlog;
mod containment;
mod crashes;
mod delivery;
mod exec;
mod input;
mod promises;
mod repositories;
mod support;
mod trackers;
mod user;
