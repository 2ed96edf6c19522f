//! What Atoll knows and decides. Nothing here does I/O or reads a clock.

pub mod backlog;
pub mod capacity;
pub mod commit;
pub mod config;
pub mod event;
pub mod hosts;
pub mod issue;
pub mod message;
pub mod mistake;
pub mod plan;
pub mod progress;
pub mod prompt;
pub mod protect;
pub mod queue;
pub mod record;
pub mod references;
pub mod schedule;
pub mod signal;
pub mod status;
pub mod text;
pub mod usage;
