//! Keeping the worker alive whatever an agent signals, since the agent's work leaves the sandbox through it.
//!
//! Under Docker the worker is the container's first process, which the kernel shields even from `kill -9`. In a pod
//! it is not, and only the signals that can be caught are harmless.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use nix::sys::{
    prctl,
    signal::Signal::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2},
    wait::{WaitPidFlag, waitpid},
};
use tokio::signal::unix::{SignalKind, signal};

/// Catches the signals that would end or stop this process. A caught signal, unlike an ignored one, is back to
/// normal in the programs that the worker starts.
pub fn shield() -> Result<()> {
    for caught in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP] {
        // The handler stays when its listener is dropped.
        drop(signal(SignalKind::from_raw(caught as i32))?);
    }
    // This closes /proc/PID/fd to the agent, where `echo >/proc/1/fd/1` would write into the link.
    Ok(prctl::set_dumpable(false)?)
}

/// Runs `work` on a thread of its own, while this one reaps the orphans that a first process inherits.
pub fn reap_orphans_beside(work: impl FnOnce() -> ExitCode + Send + 'static) -> ! {
    std::thread::spawn(|| std::process::exit(i32::from(work() != ExitCode::SUCCESS)));
    loop {
        // Orphans go to the main thread. With this flag, the other thread keeps its own children's statuses.
        if waitpid(None, Some(WaitPidFlag::__WNOTHREAD)).is_err() {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
