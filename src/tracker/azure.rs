//! Azure Boards. Work items are issues, tags are labels, and predecessors and children are links.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use reqwest::Method;
use secrecy::SecretString;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use super::{
    Location, Proposal, Pull, Tracker, digest,
    http::{Http, MOST_PAGES, escape, unless},
    is_our_branch,
    mirror::{self, Mirror},
    unix,
};
use crate::core::{
    backlog,
    issue::{Author, Comment, Issue, Number},
    text,
    user_error::user_error,
};

/// The newest that Azure DevOps Server 2022 speaks.
const VERSION: &str = "api-version=7.0";
/// In small print, since Azure may strip what is hidden from a comment's HTML.
const MARKER: &str = "atoll-comment:";
const PAGE: usize = 200;

pub struct Azure {
    http: Http,
    /// The project's path.
    project: String,
    admit_label: String,
    process: OnceCell<Process>,
    mirror: Mutex<Mirror>,
}

/// What does not change during a run.
struct Process {
    me: String,
    types: Vec<ItemType>,
}

#[derive(Deserialize)]
struct ItemType {
    name: String,
    states: Vec<ItemState>,
}

#[derive(Deserialize)]
struct ItemState {
    name: String,
    category: String,
}

impl ItemState {
    fn is_closed(&self) -> bool {
        ["Completed", "Removed"].contains(&self.category.as_str())
    }
}

impl Process {
    /// Each process has its own names for the states of each type.
    fn states(&self, item: &Item) -> impl Iterator<Item = &ItemState> {
        self.types.iter().filter(|it| it.name == item.text("System.WorkItemType")).flat_map(|it| &it.states)
    }

    fn is_closed(&self, item: &Item, state: &str) -> bool {
        self.states(item).any(|it| it.name == state && it.is_closed())
    }
}

#[derive(Deserialize)]
struct Values<T> {
    value: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    id: Number,
    rev: u64,
    fields: Value,
    relations: Option<Vec<Relation>>,
    #[serde(default)]
    multiline_fields_format: Value,
}

#[derive(Deserialize)]
struct Relation {
    rel: String,
    url: String,
}

impl Item {
    fn text(&self, field: &str) -> &str {
        self.fields[field].as_str().unwrap_or_default()
    }

    fn tags(&self) -> Vec<String> {
        self.text("System.Tags").split(';').map(str::trim).filter(|tag| !tag.is_empty()).map(String::from).collect()
    }

    /// The numbers at the end of the addresses of one kind of link.
    fn linked(&self, kind: &str, prefix: &str) -> Vec<Number> {
        let links = self.relations.iter().flatten().filter(|link| link.rel == kind && link.url.starts_with(prefix));
        links.filter_map(|link| link.url.to_lowercase().replace("%2f", "/").rsplit('/').next()?.parse().ok()).collect()
    }

    fn body(&self) -> Result<String> {
        let mut parts = Vec::new();
        for (field, heading) in [
            ("System.Description", ""),
            ("Microsoft.VSTS.TCM.ReproSteps", "## Steps to reproduce\n\n"),
            ("Microsoft.VSTS.Common.AcceptanceCriteria", "## Acceptance criteria\n\n"),
        ] {
            let part = plain(self.text(field), &self.multiline_fields_format[field])?;
            parts.extend((!part.is_empty()).then(|| format!("{heading}{part}")));
        }
        Ok(parts.join("\n\n"))
    }
}

/// Rich text is HTML, unless it is marked as Markdown.
fn plain(rich: &str, format: &Value) -> Result<String> {
    if format.as_str().is_some_and(|format| format.eq_ignore_ascii_case("markdown")) {
        return Ok(unix(rich.trim()));
    }
    let text = html2text::config::plain().raw_mode(true).string_from_read(rich.as_bytes(), 10_000);
    Ok(text.context("cannot read the HTML in a work item")?.trim().into())
}

/// Only people who were let into the project can write on its boards, so nobody there is a stranger.
fn member(identity: &Value) -> Author {
    let name = identity["uniqueName"].as_str().or(identity["displayName"].as_str());
    Author { login: name.unwrap_or("ghost").into(), trusted: true }
}

fn no_pull_requests() -> anyhow::Error {
    user_error("Atoll cannot open pull requests in Azure Repos", "set `mode` under [deliver] to \"push\" or \"local\"")
}

impl Azure {
    pub fn new(location: Location, token: SecretString, admit_label: &str) -> Result<Self> {
        let project = format!("/{}", escape(location.repo.split('/').next().unwrap_or_default()));
        let base = location.url.to_string();
        let (process, mirror) = Default::default();
        Ok(Self { http: Http::new(location, token, base)?, project, admit_label: admit_label.into(), process, mirror })
    }

    async fn process(&self) -> Result<&Process> {
        let read = || async {
            let connection: Value = self.http.get("/_apis/connectionData").await?;
            let me = connection["authenticatedUser"]["id"].as_str().context("Azure does not say whose token it is")?;
            let types: Values<_> =
                self.http.get(&format!("{}/_apis/wit/workitemtypes?{VERSION}", self.project)).await?;
            Ok(Process { me: me.into(), types: types.value })
        };
        self.process.get_or_try_init(read).await
    }

    /// A list that is paged by position. `path` ends in a query.
    async fn skipping<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..MOST_PAGES {
            let page: Values<T> = self.http.get(&format!("{path}&$top={PAGE}&$skip={}", items.len())).await?;
            let last = page.value.len() < PAGE;
            items.extend(page.value);
            if last {
                return Ok(items);
            }
        }
        bail!("the list at {path} does not end")
    }

    /// The items that are open, or that changed since then, and the server's time before it looked.
    async fn search(&self, process: &Process, since: Option<Timestamp>) -> Result<(Vec<Number>, Timestamp)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Found {
            work_items: Vec<Reference>,
        }
        #[derive(Deserialize)]
        struct Reference {
            id: Number,
        }
        const MOST: usize = 10_000;
        let open = process.types.iter().flat_map(|it| &it.states).filter(|state| !state.is_closed());
        let open: BTreeSet<_> = open.map(|state| format!("'{}'", state.name.replace('\'', "''"))).collect();
        let filter = match since {
            Some(since) => format!("[System.ChangedDate] >= '{since}'"),
            None => format!("[System.State] IN ({})", Vec::from_iter(open).join(", ")),
        };
        let path = format!("{}/_apis/wit/wiql?timePrecision=true&$top={MOST}&{VERSION}", self.project);
        let (mut ids, mut began) = (Vec::<Number>::new(), Timestamp::MAX);
        for _ in 0..MOST_PAGES {
            // A query fails if it finds more than 20,000, so it goes by ranges of ids.
            let query = format!(
                "SELECT [System.Id] FROM WorkItems WHERE [System.TeamProject] = @project AND {filter} \
                 AND [System.WorkItemType] NOT IN GROUP 'Microsoft.HiddenCategory' \
                 AND [System.WorkItemType] NOT IN GROUP 'Microsoft.TestCaseCategory' \
                 AND [System.Id] > {} ORDER BY [System.Id]",
                ids.last().map_or(0, |id| id.0)
            );
            let reply = self.http.read(&path, Some(&json!({ "query": query }))).await?;
            let found = reply.json::<Found>()?.work_items;
            began = began.min(reply.date());
            ids.extend(found.iter().map(|item| item.id));
            if found.len() < MOST {
                return Ok((ids, began));
            }
        }
        bail!("the list of work items in {} does not end", self.http.location)
    }

    fn item_path(&self, id: Number) -> String {
        format!("{}/_apis/wit/workitems/{}", self.project, id.0)
    }

    async fn comments(&self, id: Number) -> Result<Vec<Value>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            comments: Vec<Value>,
            continuation_token: Option<String>,
        }
        let path = format!("{}/comments?$top={PAGE}&order=asc&{VERSION}-preview.3", self.item_path(id));
        let (mut comments, mut from) = (Vec::new(), String::new());
        for _ in 0..MOST_PAGES {
            let page: Page = self.http.get(&format!("{path}{from}")).await?;
            comments.extend(page.comments);
            match page.continuation_token.filter(|token| !token.is_empty()) {
                Some(token) => from = format!("&continuationToken={}", escape(&token)),
                None => return Ok(comments),
            }
        }
        bail!("the list of comments on {id} does not end")
    }

    async fn issue(&self, process: &Process, item: &Item) -> Result<Issue> {
        if process.is_closed(item, item.text("System.State")) {
            return Ok(mirror::closed(item.id));
        }
        let mut comments = Vec::new();
        if item.fields["System.CommentCount"] != 0 {
            for comment in self.comments(item.id).await? {
                let body = plain(comment["text"].as_str().unwrap_or_default(), &comment["format"])?;
                if !body.lines().any(|line| line.starts_with(MARKER)) {
                    comments.push(Comment { author: Some(member(&comment["createdBy"])), body });
                }
            }
        }
        let assignee = Some(&item.fields["System.AssignedTo"]).filter(|it| !it.is_null() && it["id"] != process.me);
        let issue = Issue {
            number: item.id,
            title: text::one_line(item.text("System.Title")),
            body: item.body()?,
            url: Some(format!("{}{}/_workitems/edit/{}", self.http.location.url, self.project, item.id.0)),
            labels: item.tags(),
            comments,
            author: Some(member(&item.fields["System.CreatedBy"])),
            assignees: assignee.map(|it| member(it).login).into_iter().collect(),
            reopened_at: self.reopened_at(process, item).await?,
            blocked_by: item.linked("System.LinkTypes.Dependency-Reverse", ""),
            sub_issues: item.linked("System.LinkTypes.Hierarchy-Forward", ""),
            ..Issue::default()
        };
        Ok(Issue { admitted: issue.has_label(&self.admit_label), ..issue })
    }

    async fn reopened_at(&self, process: &Process, item: &Item) -> Result<Option<Timestamp>> {
        if item.rev == 1 || item.text("Microsoft.VSTS.Common.StateChangeDate") == item.text("System.CreatedDate") {
            return Ok(None);
        }
        let updates: Vec<Value> = self.skipping(&format!("{}/updates?{VERSION}", self.item_path(item.id))).await?;
        let changes = updates.iter().map(|update| &update["fields"]);
        let was_closed =
            |it: &&Value| it["System.State"]["oldValue"].as_str().is_some_and(|s| process.is_closed(item, s));
        Ok(changes
            .filter(was_closed)
            .filter_map(|it| it["System.ChangedDate"]["newValue"].as_str()?.parse().ok())
            .max())
    }

    /// Those of `items` that are linked to someone's active pull request.
    async fn claimed(&self, items: &[Item]) -> Result<HashSet<Number>> {
        let pulls = |item: &Item| item.linked("ArtifactLink", "vstfs:///Git/PullRequestId/");
        if items.iter().all(|item| pulls(item).is_empty()) {
            return Ok(HashSet::new());
        }
        let path = format!("{}/_apis/git/pullrequests?searchCriteria.status=active&{VERSION}", self.project);
        let mut active: Vec<Value> = match unless(&[403, 404], self.skipping(&path).await) {
            // The token has just read the work items, so it lacks only the scope for code.
            Err(error) if error.is::<crate::core::user_error::UserError>() => Vec::new(),
            listed => listed?.unwrap_or_default(),
        };
        active.retain(|pull| !pull["sourceRefName"].as_str().is_some_and(is_our_branch));
        let is_active = |id: &Number| active.iter().any(|pull| pull["pullRequestId"] == id.0);
        Ok(items.iter().filter(|item| pulls(item).iter().any(is_active)).map(|item| item.id).collect())
    }

    /// Sets the field that `change` names, if any, unless someone else changed the item in between.
    async fn edit(&self, id: Number, change: impl Fn(&Item) -> Result<Option<(&'static str, String)>>) -> Result<()> {
        let path = format!("{}?{VERSION}", self.item_path(id));
        for _ in 0..5 {
            let item: Item = self.http.get(&path).await?;
            let Some((field, value)) = change(&item)? else { return Ok(()) };
            // On tags, "add" merges and so cannot take one off.
            let op = if item.fields[field].is_null() { "add" } else { "replace" };
            let patch = json!([
                { "op": "test", "path": "/rev", "value": item.rev },
                { "op": op, "path": format!("/fields/{field}"), "value": value },
            ]);
            if unless(&[409, 412], self.http.write(Method::PATCH, &path, Some(patch)).await)?.is_some() {
                return Ok(());
            }
        }
        bail!("work item {id} keeps changing while Atoll edits it; try again")
    }
}

#[async_trait]
impl Tracker for Azure {
    async fn issues(&self) -> Result<Vec<Issue>> {
        let process = self.process().await?;
        let mut mirror = self.mirror.lock().await;
        let since = mirror.since();
        let (ids, began) = self.search(process, since).await?;
        if since.is_none() {
            backlog::check_open_count(ids.len())?;
        }
        let path = format!("{}/_apis/wit/workitemsbatch?{VERSION}", self.project);
        let mut items = Vec::new();
        for ids in ids.chunks(PAGE) {
            // An item that was deleted since the query comes back as null.
            let batch = json!({ "ids": ids, "$expand": "all", "errorPolicy": "omit" });
            let reply: Values<Option<Item>> = self.http.read(&path, Some(&batch)).await?.json()?;
            items.extend(reply.value.into_iter().flatten());
        }
        let claimed = self.claimed(&items).await?;
        let reads: Vec<_> = items.iter().map(|item| self.issue(process, item)).collect();
        mirror.update(since, began, stream::iter(reads).buffered(4).try_collect().await?);
        mirror.claimed.retain(|id| ids.binary_search(id).is_err());
        mirror.claimed.extend(claimed);
        Ok(mirror.issues())
    }

    async fn comment(&self, issue: Number, id: &str, text: &str) -> Result<()> {
        let me = &self.process().await?.me;
        let marker = format!("{MARKER}{}", digest(id));
        let is_it =
            |it: &Value| it["createdBy"]["id"] == *me && it["text"].as_str().is_some_and(|t| t.contains(&marker));
        let html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\n', "<br>");
        let body = json!({ "text": format!("<div>{html}</div><div><small>{marker}</small></div>") });
        let path = format!("{}/comments?{VERSION}-preview.3", self.item_path(issue));
        let step = || async {
            if !self.comments(issue).await?.iter().any(is_it) {
                self.http.write(Method::POST, &path, Some(body.clone())).await?;
            }
            Ok(())
        };
        self.http.write_once(step).await
    }

    async fn close(&self, issue: Number) -> Result<()> {
        let process = self.process().await?;
        let change = |item: &Item| {
            if process.is_closed(item, item.text("System.State")) {
                return Ok(None);
            }
            let done = process.states(item).find(|state| state.category == "Completed");
            let done = done.with_context(|| format!("work item {issue} has no completed state; close it by hand"))?;
            Ok(Some(("System.State", done.name.clone())))
        };
        self.edit(issue, change).await
    }

    async fn set_label(&self, issue: Number, label: &str, on: bool) -> Result<()> {
        let change = |item: &Item| {
            let (had, mut tags): (Vec<_>, Vec<_>) =
                item.tags().into_iter().partition(|it| it.eq_ignore_ascii_case(label));
            tags.extend(on.then(|| label.to_owned()));
            Ok((had.is_empty() == on).then(|| ("System.Tags", tags.join("; "))))
        };
        self.edit(issue, change).await
    }

    async fn is_protected(&self, branch: &str) -> Result<bool> {
        let Some((_, repo)) = self.http.location.repo.split_once('/') else { return Ok(false) };
        let git = format!("{}/_apis/git", self.project);
        let repo: Value = self.http.get(&format!("{git}/repositories/{}?{VERSION}", escape(repo))).await?;
        let id = escape(repo["id"].as_str().context("Azure does not give the repository's id")?);
        let name = escape(&format!("refs/heads/{branch}"));
        let path = format!("{git}/policy/configurations?repositoryId={id}&refName={name}&{VERSION}-preview.1");
        // Policies on the whole repository, such as a limit on file size, are listed too, and allow pushes.
        let protects = |policy: &Value| {
            let mut scopes = policy["settings"]["scope"].as_array().into_iter().flatten();
            policy["isEnabled"] == true && policy["isBlocking"] == true && scopes.any(|it| it["matchKind"].is_string())
        };
        Ok(self.http.get::<Values<Value>>(&path).await?.value.iter().any(protects))
    }

    async fn propose(&self, _: &Proposal) -> Result<Pull> {
        Err(no_pull_requests())
    }

    async fn pull(&self, _: u64) -> Result<Option<Pull>> {
        Err(no_pull_requests())
    }

    fn git_credential(&self) -> Option<(String, SecretString)> {
        Some(("atoll".into(), self.http.token.clone()))
    }
}
