//! An issue, as `issues.json` holds it after a refresh.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Serialize};

use super::text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Number(pub u64);

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("#{}", self.0))
    }
}

impl FromStr for Number {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().trim_start_matches('#').parse().map(Self)
    }
}

impl Number {
    /// The branch that holds this issue's unlanded work.
    pub fn branch(self) -> String {
        format!("atoll/issue-{}", self.0)
    }
}

/// What an issue is known by in the store and in commit trailers, since numbers get reused.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum IssueState {
    #[default]
    Open,
    Closed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Author {
    pub login: String,
    /// Known to have write access.
    pub trusted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Comment {
    /// None: the user typed it into the file.
    pub author: Option<Author>,
    pub body: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Issue {
    pub number: Number,
    pub title: String,
    pub body: String,
    pub url: Option<String>,
    pub state: IssueState,
    pub labels: Vec<String>,
    pub comments: Vec<Comment>,
    /// None: the user chose it for the file.
    pub author: Option<Author>,
    /// A maintainer's label lets it in, and no stranger has edited it since.
    pub admitted: bool,
    /// Assignees other than the account that read the tracker.
    pub assignees: Vec<String>,
    /// Someone's open pull request would close it.
    pub has_pull_request: bool,
    pub reopened_at: Option<jiff::Timestamp>,
    pub blocked_by: Vec<Number>,
    pub sub_issues: Vec<Number>,
}

impl Issue {
    pub fn key(&self) -> Key {
        let name = self.url.clone().unwrap_or_else(|| format!("{} {}", self.number, self.title));
        Key(text::one_line(&text::printable(&name)))
    }

    pub fn has_label(&self, wanted: &str) -> bool {
        self.labels.iter().any(|label| label.eq_ignore_ascii_case(wanted))
    }
}
