//! Git's LFS filter, so that an image needs no `git-lfs`. Objects come and go over the link.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use anyhow::{Context, Result};

use crate::core::{digest, lfs};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Direction {
    Clean,
    Smudge,
}

pub fn filter(direction: Direction) -> Result<()> {
    let git_dir = Path::new(".git");
    let mut input = io::stdin().lock();
    let mut output = io::stdout().lock();
    let mut start = Vec::new();
    input.by_ref().take(lfs::POINTER_LIMIT as u64).read_to_end(&mut start)?;
    let object = lfs::object_path(&start).map(|path| git_dir.join(path));
    let mut whole = start.as_slice().chain(input);
    match (direction, object) {
        (Direction::Smudge, Some(object)) if object.exists() => {
            io::copy(&mut File::open(object)?, &mut output)?;
        }
        (Direction::Clean, None) if !start.is_empty() => {
            let mut kept = tempfile::NamedTempFile::new_in(git_dir)?;
            let (hash, size) = digest::copy(whole, &mut kept)?;
            let pointer = lfs::pointer(&hash, size);
            let object = git_dir.join(lfs::object_path(pointer.as_bytes()).context("a pointer has no path")?);
            fs::create_dir_all(object.parent().unwrap_or(git_dir))?;
            kept.persist(object)?;
            output.write_all(pointer.as_bytes())?;
        }
        // An empty file, or a pointer that needs no cleaning or has no object here, passes through unchanged.
        _ => {
            io::copy(&mut whole, &mut output)?;
        }
    }
    Ok(output.flush()?)
}
