//! Atoll works through a backlog with coding agents in sandboxes, and lands only verified commits.
//!
//! This library exists for the `atoll` binary, its tests and its benchmarks; it is not a stable API.
//! `docs/architecture.md` follows one issue through the modules.

pub mod core;
