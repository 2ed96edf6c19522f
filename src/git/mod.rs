//! Git. [`Objects`] is Atoll's own store, through git2. [`Repository`] is the user's, through the `git`
//! program, where their credentials, filters and signing apply, and their hooks never do.

pub mod handover;
pub mod history;
pub mod land;
mod merge;
mod objects;
mod program;
mod remote;
mod repository;
pub mod trees;

pub use merge::{Merged, Squash};
pub use objects::{Identity, Objects, Parcel, Store};
pub use program::Git;
pub use remote::{Login, Remote};
pub use repository::Repository;
