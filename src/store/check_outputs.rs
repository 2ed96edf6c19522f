//! The whole output of the last check that each issue failed, for its repair to read.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::core::{digest::fingerprint, issue::Key};

fn path(state_dir: &Path, key: &Key) -> PathBuf {
    state_dir.join("checks").join(fingerprint([&key.0]))
}

pub fn save(state_dir: &Path, key: &Key, output: &str) -> io::Result<()> {
    fs::create_dir_all(state_dir.join("checks"))?;
    fs::write(path(state_dir, key), output)
}

pub fn open(state_dir: &Path, key: &Key) -> Option<File> {
    File::open(path(state_dir, key)).ok()
}

pub fn remove(state_dir: &Path, key: &Key) -> io::Result<()> {
    match fs::remove_file(path(state_dir, key)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
