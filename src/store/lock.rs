//! The lock that allows one coordinator in a repository. The operating system releases it when its process ends.

use std::{
    fs::{File, TryLockError},
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail};

pub struct Lock(#[expect(dead_code, reason = "held until dropped")] File);

impl Lock {
    pub async fn take(state_dir: &Path) -> Result<Self> {
        std::fs::create_dir_all(state_dir)?;
        let file = File::options().create(true).append(true).open(state_dir.join("lock"))?;
        // Try more than once, because `running` in another process takes the lock for an instant to test it.
        for _ in 0..10 {
            match file.try_lock() {
                Ok(()) => {
                    let since = jiff::ZonedDateTime::now().strftime("%F %R");
                    std::fs::write(state_dir.join("owner"), format!("process {}, since {since}", std::process::id()))?;
                    return Ok(Self(file));
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(30)).await,
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        let owner = std::fs::read_to_string(state_dir.join("owner")).unwrap_or_default();
        bail!("Atoll is already running in this repository ({owner})\nhint: see `atoll status`, or stop that one first")
    }
}

/// Whether a coordinator holds the lock.
pub fn running(state_dir: &Path) -> bool {
    File::open(state_dir.join("lock")).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
