//! What Atoll knows and decides. Nothing here does I/O or reads a clock.

pub mod backlog;
pub mod commit;
pub mod config;
pub mod hosts;
pub mod issue;
pub mod mistake;
pub mod references;
pub mod text;
