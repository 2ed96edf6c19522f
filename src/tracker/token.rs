//! Finds the user's token for a tracker.

use std::{process::Stdio, time::Duration};

use anyhow::Result;
use secrecy::SecretString;
use tokio::process::Command;

use super::location::{Location, is_github_cloud};
use crate::{
    core::{config::TrackerKind, user_error::user_error},
    logging,
};

pub(super) async fn find(location: &Location) -> Result<SecretString> {
    let token = match location.kind {
        TrackerKind::Github => github_token(location.host()).await,
        TrackerKind::Gitea => variable(&["GITEA_TOKEN", "FORGEJO_TOKEN"]),
        TrackerKind::Azure => variable(&["AZURE_DEVOPS_EXT_PAT", "AZURE_DEVOPS_PAT", "SYSTEM_ACCESSTOKEN"]),
    };
    token.ok_or_else(|| user_error(format!("found no token for {}", location.url), hint(location)))
}

/// How to give Atoll a token that works.
pub(super) fn hint(location: &Location) -> String {
    let host = location.host();
    match location.kind {
        TrackerKind::Github if is_github_cloud(host) => "set GITHUB_TOKEN, or run `gh auth login`".into(),
        TrackerKind::Github => format!("set GH_ENTERPRISE_TOKEN, or run `gh auth login --hostname {host}`"),
        TrackerKind::Gitea => format!("set GITEA_TOKEN to a token from {}/user/settings/applications", location.url),
        TrackerKind::Azure => {
            format!("set AZURE_DEVOPS_EXT_PAT to a token from {}/_usersSettings/tokens", location.url)
        }
    }
}

/// The user's token for `host`, which the caller must know to be GitHub.
pub async fn github_token(host: &str) -> Option<SecretString> {
    const USUAL: &[&str] = &["GH_TOKEN", "GITHUB_TOKEN"];
    let own = if is_github_cloud(host) { USUAL } else { &["GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"] };
    match variable(own) {
        Some(token) => Some(token),
        // The usual variables come last on an Enterprise Server: outside its Actions, they are for github.com.
        None => ask_gh(host).await.or_else(|| variable(USUAL)),
    }
}

async fn ask_gh(host: &str) -> Option<SecretString> {
    let mut gh = Command::new("gh");
    gh.args(["auth", "token", "--hostname", host]).stdin(Stdio::null()).kill_on_drop(true);
    // A locked keyring can make it wait for ever.
    let output = tokio::time::timeout(Duration::from_secs(20), gh.output()).await.ok()?.ok()?;
    let token = str::from_utf8(&output.stdout).ok()?.trim();
    if !output.status.success() || token.is_empty() {
        tracing::debug!(host, status = output.status.code(), "`gh` has no token");
        return None;
    }
    Some(secret(token))
}

/// The value of the first of these variables that is set.
fn variable(names: &[&str]) -> Option<SecretString> {
    names.iter().find_map(|name| crate::env::variable(name)).as_deref().map(secret)
}

fn secret(token: &str) -> SecretString {
    logging::register_secret(token);
    token.into()
}
