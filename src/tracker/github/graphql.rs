//! Asking GitHub's GraphQL API about the repository, page by page.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Github;
use crate::{
    core::{text, user_error::user_error},
    tracker::http::MOST_PAGES,
};

/// A GraphQL connection: its name, its arguments besides paging, and the fields of its nodes.
pub struct List(pub &'static str, pub String, pub String);

impl List {
    pub fn select(&self, paging: &str) -> String {
        let Self(name, arguments, fields) = self;
        format!("{name}({paging} {arguments}) {{ pageInfo {{ hasNextPage endCursor }} nodes {{ {fields} }} }}")
    }
}

impl Github {
    /// Runs a query with `root` at the top and `fields` inside the repository.
    pub(super) async fn query(&self, root: &str, fields: &str) -> Result<Value> {
        let location = &self.forge.http.location;
        let (owner, name) = location.repo.split_once('/').unwrap_or_default();
        let query = format!("{{ {root} repository(owner: {}, name: {}) {{ {fields} }} }}", json!(owner), json!(name));
        let mut reply: Value = self.forge.http.read(self.graphql, Some(&json!({ "query": query }))).await?.json()?;
        for error in reply["errors"].as_array().into_iter().flatten() {
            // These may lead where the token cannot follow: to another repository, or to checks.
            let optional = ["blockedBy", "subIssues", "closingIssuesReferences", "statusCheckRollup"];
            let aside = error["path"].as_array().is_some_and(|path| optional.iter().any(|o| path.contains(&json!(o))));
            let what = format!("cannot read {location}: {}", text::printable(error["message"].as_str().unwrap_or("?")));
            match error["type"].as_str() {
                Some("FORBIDDEN" | "NOT_FOUND") if aside => {}
                Some("FORBIDDEN" | "NOT_FOUND" | "INSUFFICIENT_SCOPES") => {
                    return Err(user_error(
                        what,
                        "check its name, and that the token may read issues and pull requests",
                    ));
                }
                _ => bail!(what),
            }
        }
        let data = reply.get_mut("data").filter(|data| data["repository"].is_object());
        Ok(data.with_context(|| format!("GitHub's reply about {location} holds no data; try again"))?.take())
    }

    /// The nodes of `list` after `cursor`. `within` selects the object that has it, from the repository down.
    pub(super) async fn nodes(
        &self,
        within: &[&str],
        list: &List,
        mut size: u32,
        mut cursor: Value,
    ) -> Result<Vec<Value>> {
        let mut nodes = Vec::new();
        for _ in 0..MOST_PAGES {
            let selection = list.select(&format!("first: {size} after: {cursor}"));
            let fields = within.iter().rfold(selection, |inner, outer| format!("{outer} {{ {inner} }}"));
            let data = match self.query("", &fields).await {
                // GitHub gives up on a page that is too much work, however often it is asked.
                Err(error)
                    if size > 10
                        && ["502", "504", "Resource limits"].iter().any(|sign| format!("{error:#}").contains(sign)) =>
                {
                    size /= 4;
                    continue;
                }
                data => data?,
            };
            let names = within.iter().filter(|step| !step.starts_with("...")).filter_map(|step| step.split('(').next());
            let page = &names.fold(&data["repository"], |object, name| &object[name])[list.0];
            if within.is_empty() && !page["nodes"].is_array() {
                bail!("GitHub's reply holds no list of {}; try again", list.0);
            }
            nodes.extend(present(page));
            match next_cursor(page) {
                Some(next) => cursor = next,
                None => return Ok(nodes),
            }
        }
        bail!("GitHub's list of {} does not end", list.0)
    }
}

/// A node that the token may not see is null.
pub fn present(page: &Value) -> impl Iterator<Item = Value> {
    page["nodes"].as_array().into_iter().flatten().filter(|node| node.is_object()).cloned()
}

pub fn next_cursor(page: &Value) -> Option<Value> {
    (page["pageInfo"]["hasNextPage"] == true).then(|| page["pageInfo"]["endCursor"].clone())
}

pub fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    T::deserialize(value).context("cannot read GitHub's reply")
}
