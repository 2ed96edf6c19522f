//! Git LFS pointers: the small files that git tracks in place of large ones.

use std::path::{Path, PathBuf};

const VERSION: &str = "version https://git-lfs.github.com/spec/v1\n";
/// No pointer is larger.
pub const POINTER_LIMIT: usize = 1024;

pub fn pointer(hash: &str, size: u64) -> String {
    format!("{VERSION}oid sha256:{hash}\nsize {size}\n")
}

/// Where, under a git directory, the file that `pointer` stands for is kept.
pub fn object_path(pointer: &[u8]) -> Option<PathBuf> {
    let fields = std::str::from_utf8(pointer).ok()?.strip_prefix(VERSION)?;
    let hash = fields.lines().find_map(|line| line.strip_prefix("oid sha256:"))?;
    let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash.then(|| Path::new("lfs/objects").join(&hash[..2]).join(&hash[2..4]).join(hash))
}
