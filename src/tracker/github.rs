//! GitHub and GitHub Enterprise. Issues are read through GraphQL, which brings their comments and links
//! along; the rest is REST, where asking again for what has not changed is free.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use reqwest::Method;
use secrecy::SecretString;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use super::{
    Feedback, Location, Proposal, Pull, Tracker,
    forge::{self, Access, Forge, Remark, User},
    http::{Http, MOST_PAGES, escape, unless},
    is_our_branch,
    location::is_github_cloud,
    mirror::{self, Mirror},
    unix,
};
use crate::core::{
    issue::{Author, Comment, Issue, Number},
    mistake::mistake,
    text,
};

const ACTOR: &str = "{ __typename login }";
const LINK: &str = "number repository { nameWithOwner }";

pub struct Github {
    forge: Forge,
    graphql: &'static str,
    admit_label: String,
    server: OnceCell<Server>,
    /// With the list of latest changes as it was when the mirror was filled.
    mirror: Mutex<(Mirror, Bytes)>,
}

struct Server {
    me: String,
    /// The repository's name today, which is what links carry.
    repo: String,
    /// An older Enterprise Server lacks some.
    issue_fields: HashSet<String>,
}

/// A GraphQL connection: its name, its arguments besides paging, and the fields of its nodes.
struct List(&'static str, String, String);

impl List {
    fn select(&self, paging: &str) -> String {
        let Self(name, arguments, fields) = self;
        format!("{name}({paging} {arguments}) {{ pageInfo {{ hasNextPage endCursor }} nodes {{ {fields} }} }}")
    }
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
struct Actor {
    #[serde(rename = "__typename")]
    kind: String,
    login: String,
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

/// Who has write access: from one list if the token may read it, or else asked person by person.
struct Writers<'a> {
    forge: &'a Forge,
    known: HashMap<String, bool>,
    complete: bool,
}

impl<'a> Writers<'a> {
    async fn read(forge: &'a Forge) -> Result<Self> {
        let path = format!("{}/collaborators?per_page=100", forge.repo);
        let list: Option<Vec<Value>> = unless(&[403, 404], forge.http.pages(&path).await)?;
        let entry = |user: &Value| Some((user["login"].as_str()?.to_lowercase(), user["permissions"]["push"] == true));
        Ok(Self { forge, known: list.iter().flatten().filter_map(entry).collect(), complete: list.is_some() })
    }

    async fn include(&mut self, login: &str) -> Result<bool> {
        let login = login.to_lowercase();
        if !self.complete && !self.known.contains_key(&login) {
            let path = format!("{}/collaborators/{}/permission", self.forge.repo, escape(&login));
            match unless(&[403], unless(&[404], self.forge.http.get::<Access>(&path).await))? {
                Some(access) => _ = self.known.insert(login.clone(), access.is_some_and(|access| access.may_write())),
                // A token that can only read is told nothing.
                None => self.complete = true,
            }
        }
        let owner = self.forge.http.location.repo.split('/').next().unwrap_or_default();
        Ok(self.known.get(&login).copied().unwrap_or_else(|| login.eq_ignore_ascii_case(owner)))
    }

    async fn vet(&mut self, actor: &Option<Actor>) -> Result<Author> {
        let (login, trusted) = match actor {
            Some(Actor { kind, login }) if kind == "User" => (login.clone(), self.include(login).await?),
            // GraphQL leaves the suffix off, and an app may have the same name as a person.
            Some(Actor { login, .. }) => (format!("{login}[bot]"), false),
            None => ("ghost".into(), false),
        };
        Ok(Author { login, trusted })
    }
}

impl Github {
    pub fn new(location: Location, token: SecretString, admit_label: &str) -> Result<Self> {
        let (base, rest, graphql) = match location.host() {
            host if is_github_cloud(host) => (format!("https://api.{host}"), "", "/graphql"),
            _ => (location.url.to_string(), "/api/v3", "/api/graphql"),
        };
        let forge = Forge::new(Http::new(location, token, base)?, rest);
        Ok(Self { forge, graphql, admit_label: admit_label.into(), server: OnceCell::new(), mirror: Mutex::default() })
    }

    /// Runs a query with `root` at the top and `fields` inside the repository.
    async fn query(&self, root: &str, fields: &str) -> Result<Value> {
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
                    return Err(mistake(what, "check its name, and that the token may read issues and pull requests"));
                }
                _ => bail!(what),
            }
        }
        let data = reply.get_mut("data").filter(|data| data["repository"].is_object());
        Ok(data.with_context(|| format!("GitHub's reply about {location} holds no data; try again"))?.take())
    }

    /// The nodes of `list` after `cursor`. `within` selects the object that has it, from the repository down.
    async fn nodes(&self, within: &[&str], list: &List, mut size: u32, mut cursor: Value) -> Result<Vec<Value>> {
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

    async fn server(&self) -> Result<&Server> {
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

    async fn changed(&self, server: &Server, since: Option<Timestamp>) -> Result<Vec<Issue>> {
        let lists = server.issue_lists();
        let inner: Vec<_> = lists.iter().map(|list| list.select("first: 50")).collect();
        let filter = since.map_or("states: OPEN".into(), |since| format!(r#"filterBy: {{ since: "{since}" }}"#));
        let fields = format!("number state title body url author {ACTOR} {}", inner.join(" "));
        let mut writers = Writers::read(&self.forge).await?;
        let mut issues = Vec::new();
        // GitHub gives up on a query after ten seconds, which 100 busy issues can take.
        for mut node in self.nodes(&[], &List("issues", filter, fields), 50, Value::Null).await? {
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
    async fn claimed(&self, server: &Server) -> Result<HashSet<Number>> {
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

    async fn remarks(&self, number: u64) -> Result<Vec<Feedback>> {
        #[derive(Deserialize)]
        struct Reviewed {
            #[serde(flatten)]
            remark: Remark,
            state: Option<String>,
            pull_request_review_id: Option<u64>,
            line: Option<u64>,
            original_line: Option<u64>,
        }
        let Forge { http, repo } = &self.forge;
        let reviews: Vec<Reviewed> = http.pages(&format!("{repo}/pulls/{number}/reviews?per_page=100")).await?;
        let on_lines: Vec<Reviewed> = http.pages(&format!("{repo}/pulls/{number}/comments?per_page=100")).await?;
        let comments = self.forge.comments(number).await?;
        let (mut found, mut withdrawn) = (Vec::new(), Vec::new());
        for Reviewed { remark, state, .. } in &reviews {
            match state.as_deref() {
                Some("CHANGES_REQUESTED") => found.push((remark, remark.feedback("review", None, true))),
                Some("COMMENTED") => found.push((remark, remark.feedback("review", None, false))),
                Some("APPROVED") => {}
                _ => withdrawn.push(Some(remark.id)),
            }
        }
        for it in on_lines.iter().filter(|it| !withdrawn.contains(&it.pull_request_review_id)) {
            found.push((&it.remark, it.remark.feedback("line", it.line.or(it.original_line), false)));
        }
        found.extend(comments.iter().map(|remark| (remark, remark.feedback("comment", None, false))));
        let mut writers = Writers::read(&self.forge).await?;
        let mut feedback = Vec::new();
        for (remark, said) in found {
            if said.is_some() && writers.include(forge::login(&remark.user)).await? {
                feedback.extend(said);
            }
        }
        Ok(feedback)
    }

    /// Only GraphQL says whether a check is required, by branch protection or by a ruleset.
    async fn failed_checks(&self, number: u64, head: &str) -> Result<Vec<Feedback>> {
        let required = format!("isRequired(pullRequestNumber: {number})");
        let fields = format!(
            "... on CheckRun {{ name conclusion startedAt summary detailsUrl {required} \
             checkSuite {{ workflowRun {{ event workflow {{ name }} }} }} }} \
             ... on StatusContext {{ context state description targetUrl {required} }}"
        );
        let commit = format!("object(oid: {})", json!(head));
        let within = [commit.as_str(), "... on Commit", "statusCheckRollup"];
        let mut checks = self.nodes(&within, &List("contexts", String::new(), fields), 100, Value::Null).await?;
        // A check that was run again is listed twice, and the later run counts.
        checks.sort_by_key(|check| check["startedAt"].as_str().map_or((true, None), |at| (false, Some(at.to_owned()))));
        let mut latest = BTreeMap::new();
        for check in checks.iter().filter(|check| check["isRequired"] == true) {
            let field = |run: &str, status: &str| check[run].as_str().or(check[status].as_str());
            let failed = matches!(field("conclusion", "state"), Some("FAILURE" | "ERROR" | "TIMED_OUT"));
            let name = field("name", "context").unwrap_or_default();
            let details = [field("summary", "description"), field("detailsUrl", "targetUrl")];
            latest.insert(
                (name, check["checkSuite"].to_string()),
                failed.then(|| forge::failed_check(head, name, details)),
            );
        }
        Ok(latest.into_values().flatten().collect())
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

/// A node that the token may not see is null.
fn present(page: &Value) -> impl Iterator<Item = Value> {
    page["nodes"].as_array().into_iter().flatten().filter(|node| node.is_object()).cloned()
}

fn next_cursor(page: &Value) -> Option<Value> {
    (page["pageInfo"]["hasNextPage"] == true).then(|| page["pageInfo"]["endCursor"].clone())
}

fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    T::deserialize(value).context("cannot read GitHub's reply")
}

#[async_trait]
impl Tracker for Github {
    async fn issues(&self) -> Result<Vec<Issue>> {
        let Forge { http, repo } = &self.forge;
        let server = self.server().await?;
        let (mirror, seen) = &mut *self.mirror.lock().await;
        // This list holds pull requests too, and costs nothing while it stays the same.
        let latest = http.read(&format!("{repo}/issues?state=all&sort=updated&per_page=20"), None).await?;
        let since = mirror.since();
        if since.is_none() || *seen != latest.body {
            let changed = self.changed(server, since).await?;
            mirror.claimed = self.claimed(server).await?;
            mirror.update(since, latest.date(), changed);
            *seen = latest.body;
        }
        Ok(mirror.issues())
    }

    async fn comment(&self, issue: Number, id: &str, text: &str) -> Result<()> {
        self.forge.comment(&self.server().await?.me, issue, id, text).await
    }

    async fn close(&self, issue: Number) -> Result<()> {
        self.forge.close(issue).await
    }

    async fn set_label(&self, issue: Number, label: &str, on: bool) -> Result<()> {
        let Forge { http, repo } = &self.forge;
        let (labels, name) = (format!("{repo}/issues/{}/labels", issue.0), escape(label));
        if !on {
            return unless(&[404], http.write(Method::DELETE, &format!("{labels}/{name}"), None).await).map(drop);
        }
        let step = || async {
            if unless(&[404], http.read(&format!("{repo}/labels/{name}"), None).await)?.is_none() {
                let new = json!({ "name": label, "color": "1f9e9e" });
                http.write(Method::POST, &format!("{repo}/labels"), Some(new)).await?;
            }
            http.write(Method::POST, &labels, Some(json!({ "labels": [label] }))).await.map(drop)
        };
        http.settle(step).await
    }

    async fn is_protected(&self, branch: &str) -> Result<bool> {
        Ok(self.forge.branch(branch).await?.protected)
    }

    async fn propose(&self, proposal: &Proposal) -> Result<Pull> {
        let Forge { http, repo } = &self.forge;
        // Without the owner, GitHub ignores the filter.
        let owner = self.server().await?.repo.split('/').next().unwrap_or_default();
        let path = format!("{repo}/pulls?state=open&head={}", escape(&format!("{owner}:{}", proposal.head)));
        let step = || async {
            let open: Vec<forge::PullRequest> = http.pages(&path).await?;
            self.forge.propose(open.into_iter().find(|pull| pull.head.branch == proposal.head), proposal).await
        };
        self.pull(http.settle(step).await?).await
    }

    async fn pull(&self, number: u64) -> Result<Pull> {
        let pull = self.forge.pull(number).await?;
        if !pull.is_open() {
            return Ok(pull.into_pull(false, Vec::new()));
        }
        let mut feedback = self.remarks(number).await?;
        feedback.extend(self.failed_checks(number, &pull.head.sha).await?);
        // It is null while GitHub works it out.
        let conflicted = pull.mergeable == Some(false);
        Ok(pull.into_pull(conflicted, feedback))
    }

    fn git_credential(&self) -> Option<(String, SecretString)> {
        Some(self.forge.git_credential())
    }
}
