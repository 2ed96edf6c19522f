//! Finding a project's tracker, and writing its issues to a file.

use std::{io::Write, sync::Arc};

use anyhow::{Context, Result};

use super::Project;
use crate::{
    core::{config::Mode, issue::Issue, text},
    git::Login,
    tracker::{self, Location, Tracker},
};

pub fn login(location: &Location, tracker: &dyn Tracker) -> Option<Login> {
    let (user, token) = tracker.git_credential()?;
    Some(Login { url: location.url.url().origin().ascii_serialization(), user, token })
}

impl Project {
    pub fn tracker_location(&self) -> Result<Location> {
        tracker::locate(
            &self.config.tracker,
            self.repository.setting(&format!("remote.{}.url", self.config.deliver.remote)),
        )
    }

    pub async fn tracker(&self) -> Result<Arc<dyn Tracker>> {
        tracker::connect(self.tracker_location()?, &self.config.issues.admit_label, &self.repository.state_dir()).await
    }

    /// Whether a run talks to the tracker, and so sends it a token.
    pub fn uses_tracker(&self) -> bool {
        self.follows_tracker || self.config.deliver.mode != Mode::Local
    }

    /// Takes the backlog from the tracker: by default, only what is labelled for Atoll.
    pub fn follow_tracker(&mut self) {
        self.follows_tracker = true;
        self.scope.issues_file = self.repository.state_dir().join("issues.json");
        if self.config.issues.labels.is_empty() {
            self.config.issues.labels.push(self.config.issues.admit_label.clone());
        }
    }

    /// What `atoll --refresh-issues` does, and what it says.
    pub async fn refresh_issues(&self) -> Result<String> {
        let issues = self.tracker().await?.issues().await?;
        self.write_backlog(&issues)?;
        let wrote = format!(
            "Wrote {} from {} to {}.",
            text::count(issues.len(), "open issue"),
            self.tracker_location()?,
            self.scope.issues_file.display()
        );
        Ok([vec![wrote], self.plan(issues).remarks].concat().join("\n"))
    }

    /// A failure leaves the old file whole.
    pub fn write_backlog(&self, issues: &[Issue]) -> Result<()> {
        let (path, json) = (self.path(&self.scope.issues_file), serde_json::to_string_pretty(issues)? + "\n");
        let write = || {
            let folder = path.parent().context("it is in no folder")?;
            std::fs::create_dir_all(folder)?;
            let mut draft = tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
            draft.write_all(json.as_bytes())?;
            anyhow::Ok(draft.persist(&path).map(drop)?)
        };
        if std::fs::read(&path).is_ok_and(|old| old == json.as_bytes()) {
            Ok(())
        } else {
            write().with_context(|| format!("cannot write {}", path.display()))
        }
    }
}
