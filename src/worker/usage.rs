//! What a command or an agent used, and whether it ran into the sandbox's limits.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use tokio::time::Instant;
use walkdir::{WalkDir, os::unix::MetadataExt as _};

use crate::link::{LimitHits, Report};

/// The unit of a file's count of blocks.
const BLOCK: u64 = 512;
const SCAN_INTERVAL: Duration = Duration::from_secs(2);

/// Measures what has been used since it was made.
pub struct UsageMeter {
    kills: u64,
    refused_forks: u64,
    cpu_seconds: f64,
}

/// A counter of the sandbox's control group, from its place in version 2 or in version 1.
fn counter(files: [&str; 2], name: &str) -> u64 {
    let text = files.iter().find_map(|file| fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok());
    text.and_then(|text| text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok())).unwrap_or(0)
}

impl UsageMeter {
    pub fn new() -> Self {
        let used = getrusage(UsageWho::RUSAGE_CHILDREN).map(|used| used.user_time() + used.system_time());
        Self {
            kills: counter(["memory.events", "memory/memory.oom_control"], "oom_kill "),
            refused_forks: counter(["pids.events", "pids/pids.events"], "max "),
            cpu_seconds: used.map_or(0.0, |time| time.num_microseconds() as f64 / 1e6),
        }
    }

    pub fn limit_hits(&self) -> LimitHits {
        let now = Self::new();
        LimitHits { memory: now.kills > self.kills, processes: now.refused_forks > self.refused_forks }
    }

    pub fn cpu_seconds(&self) -> f64 {
        Self::new().cpu_seconds - self.cpu_seconds
    }
}

/// Watches the deleted files that the sandbox's processes hold open. They take disk space, but are in no folder.
pub struct DeletedFiles {
    next_scan: Instant,
    reported: u64,
}

impl DeletedFiles {
    pub fn new() -> Self {
        Self { next_scan: Instant::now() + SCAN_INTERVAL, reported: 0 }
    }

    /// Waits until their total size has changed. Safe to cancel.
    pub async fn changed(&mut self) -> Report {
        loop {
            tokio::time::sleep_until(self.next_scan).await;
            let bytes = size_of_deleted_files();
            self.next_scan = Instant::now() + SCAN_INTERVAL;
            if bytes != self.reported {
                self.reported = bytes;
                return Report::DeletedFiles { bytes };
            }
        }
    }
}

/// Processes come and go during the scan, so whatever cannot be read is passed over.
fn size_of_deleted_files() -> u64 {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let descriptors = entries(Path::new("/proc")).flat_map(|process| entries(&process.join("fd")));
    let mut sizes = HashMap::new();
    for descriptor in descriptors.filter(|descriptor| is_deleted_file_on_disk(descriptor)) {
        if let Ok(file) = fs::metadata(descriptor) {
            // For a deleted file, fuse-overlayfs reports one link and no blocks, and only the length is right.
            let size = if file.nlink() == 0 { file.blocks() * BLOCK } else { file.len() };
            sizes.insert((file.dev(), file.ino()), size);
        }
    }
    sizes.into_values().fold(0, u64::saturating_add)
}

/// Files in shared memory are left out, since they count against the limit on memory.
fn is_deleted_file_on_disk(descriptor: &Path) -> bool {
    let Ok(path) = fs::read_link(descriptor) else { return false };
    let path = path.to_string_lossy();
    path.ends_with(" (deleted)") && !path.starts_with("/dev/") && !path.starts_with("/memfd:")
}

/// The disk space that the files in these folders take. A file with several names counts once.
pub fn size_of_folders(folders: &[String]) -> u64 {
    let entries = folders.iter().flat_map(WalkDir::new).flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok());
    let sizes: HashMap<_, _> = files.map(|file| ((file.dev(), file.ino()), file.blocks() * BLOCK)).collect();
    sizes.into_values().sum()
}
