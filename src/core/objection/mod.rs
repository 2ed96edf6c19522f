//! What a change may hold that is not its issue's own work. It goes back to its agent with the reason, and if the
//! agent stands by it, a person decides.

pub mod build_output;
pub mod undo;

use std::fmt;

use serde::{Deserialize, Serialize};

use super::text;

/// An objection lists no more paths than this.
const PATH_LIMIT: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objection {
    pub kind: ObjectionKind,
    pub paths: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectionKind {
    Markers,
    UndoesLandedWork,
    Ignored,
    BuildOutput,
    /// One of the user's git filters would have rewritten the file. Nobody can approve this.
    Unfiltered,
}

impl Objection {
    /// None if there are no paths.
    pub fn new(kind: ObjectionKind, mut paths: Vec<String>) -> Option<Self> {
        paths.sort();
        paths.dedup();
        paths.truncate(PATH_LIMIT);
        (!paths.is_empty()).then_some(Self { kind, paths })
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            ObjectionKind::Markers => "leaves conflict markers in",
            ObjectionKind::UndoesLandedWork => "undoes work that landed meanwhile, in",
            ObjectionKind::Ignored => "adds files that the target ignores:",
            ObjectionKind::BuildOutput => "adds installed packages or build output:",
            ObjectionKind::Unfiltered => "writes to paths that a git filter would have encrypted or rewritten:",
        };
        write!(f, "it {what} {}", text::list(&self.paths))
    }
}

/// The objections as one clause after another.
pub fn describe(objections: &[Objection]) -> String {
    objections.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

/// Whether a git filter that is not set up in this clone is one that encrypts, going by its name.
pub fn is_encrypting_filter(name: &str) -> bool {
    let name = name.to_lowercase();
    let signs = ["crypt", "secret", "sops", "vault", "gpg", "cipher", "seal", "strongbox"];
    signs.iter().any(|sign| name.contains(sign)) || name.split(['-', '_']).any(|word| word == "age")
}

/// Whether a file starts as those of git-crypt, transcrypt, age and strongbox do. A person's commit has such files.
pub fn is_encrypted(content: &[u8]) -> bool {
    let starts: [&[u8]; 5] =
        [b"\0GITCRYPT\0", b"U2FsdGVk", b"age-encryption.org/", b"-----BEGIN AGE ENCRYPTED", b"# STRONGBOX ENCRYPTED"];
    starts.iter().any(|start| content.starts_with(start))
}
