//! Reading issues. GraphQL brings their comments, edits and links along.

use std::collections::HashSet;

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Github,
    graphql::{List, decode, next_cursor, present},
    writers::{Actor, Writers},
};
use crate::{
    core::{
        backlog,
        issue::{Comment, Issue, Number},
        text::{self, unix},
    },
    tracker::{
        forge::{self, User},
        is_our_branch, mirror,
    },
};

const ACTOR: &str = "{ __typename login }";
const LINK: &str = "number repository { nameWithOwner }";

pub struct Server {
    pub me: String,
    /// The repository's name today, which is what links carry.
    pub repo: String,
    /// An older Enterprise Server lacks some.
    issue_fields: HashSet<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    number: Number,
    title: String,
    body: String,
    url: String,
    author: Option<Actor>,
    labels: Vec<Name>,
    assignees: Vec<User>,
    comments: Vec<Said>,
    timeline_items: Vec<Event>,
    user_content_edits: Vec<Event>,
    #[serde(default)]
    blocked_by: Vec<Link>,
    #[serde(default)]
    sub_issues: Vec<Link>,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

#[derive(Deserialize)]
struct Said {
    author: Option<Actor>,
    body: String,
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "__typename")]
    kind: String,
    #[serde(rename = "createdAt", alias = "editedAt")]
    at: Timestamp,
    #[serde(alias = "editor")]
    actor: Option<Actor>,
    label: Option<Name>,
}

#[derive(Deserialize)]
struct Link {
    number: Number,
    repository: Value,
}

impl Github {
    pub(super) async fn server(&self) -> Result<&Server> {
        let read = || async {
            let root = r#"viewer { login } __type(name: "Issue") { fields { name } }"#;
            let data = self.query(root, "nameWithOwner").await?;
            Ok(Server {
                me: decode(&data["viewer"]["login"])?,
                repo: decode(&data["repository"]["nameWithOwner"])?,
                issue_fields: decode::<Vec<Name>>(&data["__type"]["fields"])?.into_iter().map(|f| f.name).collect(),
            })
        };
        self.server.get_or_try_init(read).await
    }

    pub(super) async fn changed(&self, server: &Server, since: Option<Timestamp>) -> Result<Vec<Issue>> {
        let lists = server.issue_lists();
        let inner: Vec<_> = lists.iter().map(|list| list.select("first: 50")).collect();
        let filter = since.map_or("states: OPEN".into(), |since| format!(r#"filterBy: {{ since: "{since}" }}"#));
        let fields = format!("number state title body url author {ACTOR} {}", inner.join(" "));
        let mut writers = Writers::read(&self.forge).await?;
        let mut issues = Vec::new();
        // GitHub gives up on a query after ten seconds, which 100 busy issues can take.
        let nodes = self.nodes(&[], &List("issues", filter, fields), 50, Value::Null).await?;
        backlog::check_open_count(nodes.iter().filter(|node| node["state"] != "CLOSED").count())?;
        for mut node in nodes {
            let number: Number = decode(&node["number"])?;
            if node["state"] == "CLOSED" {
                issues.push(mirror::closed(number));
                continue;
            }
            for list in &lists {
                let mut all: Vec<_> = present(&node[list.0]).collect();
                if let Some(cursor) = next_cursor(&node[list.0]) {
                    all.extend(self.nodes(&[&format!("issue(number: {})", number.0)], list, 100, cursor).await?);
                }
                node[list.0] = all.into();
            }
            issues.push(self.issue(server, &mut writers, decode(&node)?).await?);
        }
        Ok(issues)
    }

    async fn issue(&self, server: &Server, writers: &mut Writers<'_>, node: Node) -> Result<Issue> {
        let mut comments = Vec::new();
        for said in node.comments.iter().filter(|said| !forge::is_ours(&said.body)) {
            comments.push(Comment { author: Some(writers.vet(&said.author).await?), body: unix(&said.body) });
        }
        Ok(Issue {
            admitted: self.is_admitted(writers, &node).await?,
            author: Some(writers.vet(&node.author).await?),
            number: node.number,
            title: text::one_line(&node.title),
            body: unix(&node.body),
            url: Some(node.url),
            labels: node.labels.into_iter().map(|label| label.name).collect(),
            comments,
            assignees: node.assignees.into_iter().map(|user| user.login).filter(|login| *login != server.me).collect(),
            reopened_at: node.timeline_items.iter().filter(|event| event.kind == "ReopenedEvent").map(|e| e.at).max(),
            blocked_by: server.ours(node.blocked_by),
            sub_issues: server.ours(node.sub_issues),
            ..Issue::default()
        })
    }

    async fn is_admitted(&self, writers: &mut Writers<'_>, node: &Node) -> Result<bool> {
        let admits = |label: &Name| label.name.eq_ignore_ascii_case(&self.admit_label);
        let labelled = node.timeline_items.iter().rfind(|event| event.label.as_ref().is_some_and(admits));
        let Some(labelled) = labelled.filter(|_| node.labels.iter().any(admits)) else { return Ok(false) };
        let renames = node.timeline_items.iter().filter(|event| event.kind == "RenamedTitleEvent");
        let mut deeds: Vec<_> = renames.chain(&node.user_content_edits).filter(|edit| edit.at >= labelled.at).collect();
        deeds.push(labelled);
        for deed in deeds {
            if !writers.vet(&deed.actor).await?.trusted {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Read from the pull requests' side, since opening or closing one does not touch the issue.
    pub(super) async fn claimed(&self, server: &Server) -> Result<HashSet<Number>> {
        let closing = List("closingIssuesReferences", String::new(), LINK.into());
        let pulls = List("pullRequests", "states: OPEN".into(), format!("headRefName {}", closing.select("first: 50")));
        let mut claimed = HashSet::new();
        for pull in self.nodes(&[], &pulls, 100, Value::Null).await? {
            if !pull["headRefName"].as_str().is_some_and(is_our_branch) {
                claimed.extend(server.ours(decode(&present(&pull[closing.0]).collect())?));
            }
        }
        Ok(claimed)
    }
}

impl Server {
    fn issue_lists(&self) -> Vec<List> {
        let list = |name, fields: &str| List(name, String::new(), fields.into());
        let events = format!(
            "__typename ... on LabeledEvent {{ createdAt actor {ACTOR} label {{ name }} }} \
             ... on RenamedTitleEvent {{ createdAt actor {ACTOR} }} ... on ReopenedEvent {{ createdAt }}"
        );
        let mut lists = vec![
            list("labels", "name"),
            list("assignees", "login"),
            list("comments", &format!("body author {ACTOR}")),
            list("userContentEdits", &format!("__typename editedAt editor {ACTOR}")),
            List("timelineItems", "itemTypes: [LABELED_EVENT, RENAMED_TITLE_EVENT, REOPENED_EVENT]".into(), events),
        ];
        let links = ["blockedBy", "subIssues"].into_iter().filter(|name| self.issue_fields.contains(*name));
        lists.extend(links.map(|name| list(name, LINK)));
        lists
    }

    fn ours(&self, links: Vec<Link>) -> Vec<Number> {
        links.iter().filter(|link| link.repository["nameWithOwner"] == self.repo).map(|link| link.number).collect()
    }
}
