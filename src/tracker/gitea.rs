//! Gitea and Forgejo. An issue's timeline holds its comments and its history, and is read when the issue changes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use globset::Glob;
use jiff::Timestamp;
use regex::Regex;
use reqwest::Method;
use secrecy::SecretString;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use super::{
    Feedback, Location, Proposal, Pull, Tracker, digest,
    forge::{self, Access, Forge, PullRequest, Remark, User, login},
    http::{Http, MOST_PAGES, escape, unless},
    is_our_branch,
    mirror::{self, Mirror},
    unix,
};
use crate::core::{
    backlog,
    issue::{Author, Comment, Issue, Number},
    text,
};

pub struct Gitea {
    forge: Forge,
    admit_label: String,
    /// Holds a file for each labelled issue, with a digest of the text that was let in.
    admissions: PathBuf,
    me: OnceCell<User>,
    mirror: Mutex<Mirror>,
}

#[derive(Deserialize)]
struct Repository {
    created_at: Timestamp,
    #[serde(default)]
    open_issues_count: usize,
}

#[derive(Deserialize)]
struct Entry {
    number: Number,
    title: String,
    body: String,
    html_url: String,
    state: String,
    user: Option<User>,
    labels: Option<Vec<Label>>,
    assignees: Option<Vec<User>>,
    created_at: Timestamp,
    updated_at: Timestamp,
    pull_request: Option<Value>,
    repository: Value,
}

#[derive(Deserialize)]
struct Label {
    id: u64,
    name: String,
}

#[derive(Deserialize)]
struct Event {
    id: u64,
    #[serde(rename = "type")]
    kind: String,
    user: Option<User>,
    body: String,
    created_at: Timestamp,
    label: Option<Label>,
}

/// Who was found to have write access, during one reading.
#[derive(Default)]
struct Writers {
    asked: Mutex<HashMap<String, bool>>,
    listed: OnceCell<Vec<User>>,
}

impl Gitea {
    pub fn new(location: Location, token: SecretString, admit_label: &str, cache_dir: &Path) -> Result<Self> {
        let base = format!("{}/api/v1", location.url);
        Ok(Self {
            forge: Forge::new(Http::new(location, token, base)?, ""),
            admit_label: admit_label.into(),
            admissions: cache_dir.join("admitted"),
            me: OnceCell::new(),
            mirror: Mutex::default(),
        })
    }

    async fn me(&self) -> Result<&str> {
        Ok(&self.me.get_or_try_init(|| self.forge.http.get("/user")).await?.login)
    }

    /// A list that has no `Link` header. A short page is not the last: some are filtered after they are cut.
    async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for page in 1..MOST_PAGES {
            match self.forge.http.get::<Option<Vec<T>>>(&format!("{path}?limit=50&page={page}")).await? {
                Some(page) if !page.is_empty() => items.extend(page),
                _ => return Ok(items),
            }
        }
        bail!("the list at {path} does not end")
    }

    async fn may_write(&self, writers: &Writers, user: &Option<User>) -> Result<bool> {
        let Some(User { login }) = user else { return Ok(false) };
        let mut asked = writers.asked.lock().await;
        if let Some(known) = asked.get(login) {
            return Ok(*known);
        }
        let path = format!("{}/collaborators/{}/permission", self.forge.repo, escape(login));
        // Only the repository's administrators may ask about other people, and the answer leaves out
        // teams whose access is set for each part of the repository.
        let access = unless(&[403, 404], self.forge.http.get::<Access>(&path).await)?;
        let may = access.is_some_and(|access| access.may_write())
            || writers.listed.get_or_try_init(|| self.listed_writers()).await?.iter().any(|it| it.login == *login);
        asked.insert(login.clone(), may);
        Ok(may)
    }

    /// As many of the writers as this account may learn of.
    async fn listed_writers(&self) -> Result<Vec<User>> {
        let Forge { http, repo } = &self.forge;
        // A person's repository has no teams, and says so with 405.
        let teams = unless(&[403], unless(&[405], http.pages::<Value>(&format!("{repo}/teams")).await))?;
        let Some(teams) = teams.map(Option::unwrap_or_default) else { return Ok(Vec::new()) };
        let writes =
            |team: &Value| matches!(team["units_map"]["repo.code"].as_str(), Some("write" | "admin" | "owner"));
        // Those who can be assigned are those who can write, unless a team has less than write access.
        if teams.iter().all(writes) {
            return http.pages(&format!("{repo}/assignees")).await;
        }
        let mut members = Vec::new();
        for team in teams.iter().filter(|team| writes(team)) {
            let listed = self.list(&format!("/teams/{}/members", team["id"])).await;
            members.extend(unless(&[403, 404], listed)?.unwrap_or_default());
        }
        Ok(members)
    }

    /// What is older than the repository was migrated, and is credited to whoever ran the migration.
    async fn vet(&self, writers: &Writers, user: &Option<User>, migrated: bool) -> Result<Author> {
        Ok(match migrated {
            true => Author { login: "(migrated)".into(), trusted: false },
            false => Author { login: login(user).into(), trusted: self.may_write(writers, user).await? },
        })
    }

    async fn issue(&self, writers: &Writers, founded: Timestamp, entry: Entry) -> Result<Issue> {
        if entry.state != "open" {
            return Ok(mirror::closed(entry.number));
        }
        let path = format!("{}/issues/{}", self.forge.repo, entry.number.0);
        let timeline: Vec<Event> = self.list(&format!("{path}/timeline")).await?;
        let mut comments = Vec::new();
        for event in timeline.iter().filter(|event| event.kind == "comment" && !forge::is_ours(&event.body)) {
            let author = self.vet(writers, &event.user, event.created_at < founded).await?;
            comments.push(Comment { author: Some(author), body: unix(&event.body) });
        }
        let mut blockers: Vec<Entry> = Vec::new();
        if timeline.iter().any(|event| event.kind == "add_dependency") {
            // Not found, if dependencies have since been turned off.
            blockers = unless(&[404], self.list(&format!("{path}/dependencies")).await)?.unwrap_or_default();
        }
        blockers.retain(|blocker| blocker.repository["id"] == entry.repository["id"]);
        let author = self.vet(writers, &entry.user, entry.created_at < founded).await?;
        let me = self.me().await?;
        Ok(Issue {
            admitted: self.is_admitted(writers, &entry, &timeline, author.trusted).await?,
            author: Some(author),
            number: entry.number,
            title: text::one_line(&entry.title),
            body: unix(&entry.body),
            url: Some(entry.html_url),
            labels: entry.labels.into_iter().flatten().map(|label| label.name).collect(),
            comments,
            assignees: entry.assignees.into_iter().flatten().map(|user| user.login).filter(|it| it != me).collect(),
            reopened_at: timeline.iter().filter(|event| event.kind == "reopen").map(|event| event.created_at).max(),
            blocked_by: blockers.iter().map(|blocker| blocker.number).collect(),
            ..Issue::default()
        })
    }

    /// The API does not say who edited a body, or when. So a stranger's text is let in only if the label was
    /// the last thing to happen to the issue when Atoll first saw it there, and the text is still the same.
    async fn is_admitted(&self, writers: &Writers, entry: &Entry, timeline: &[Event], trusted: bool) -> Result<bool> {
        let admits = |label: &Label| label.name.eq_ignore_ascii_case(&self.admit_label);
        // A body of "1" means that the label was put on, not taken off.
        let labelled = timeline.iter().rfind(|event| event.body == "1" && event.label.as_ref().is_some_and(admits));
        let Some(labelled) = labelled.filter(|_| entry.labels.iter().flatten().any(admits)) else { return Ok(false) };
        let by_writer = self.may_write(writers, &labelled.user).await?;
        if trusted || !by_writer {
            return Ok(by_writer);
        }
        let file = self.admissions.join(digest(&format!("{} {}", entry.html_url, labelled.id)));
        let text = digest(&json!([entry.title, entry.body]).to_string());
        if let Ok(admitted) = tokio::fs::read_to_string(&file).await {
            return Ok(admitted == text);
        }
        // The label and the issue are stamped one after the other, in whole seconds.
        let untouched = entry.updated_at.duration_since(labelled.created_at).as_secs() <= 1
            && !timeline.iter().any(|event| event.kind == "change_title" && event.id > labelled.id);
        if untouched {
            let saved = tokio::fs::create_dir_all(&self.admissions).await.and(tokio::fs::write(&file, text).await);
            saved.with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(untouched)
    }

    async fn open_pulls(&self) -> Result<Vec<PullRequest>> {
        let Forge { http, repo } = &self.forge;
        // Not found, if the repository is empty or takes no pull requests.
        Ok(unless(&[404], http.pages(&format!("{repo}/pulls?state=open&limit=50")).await)?.unwrap_or_default())
    }

    async fn claimed(&self) -> Result<HashSet<Number>> {
        static CLOSING: LazyLock<Regex> = LazyLock::new(|| {
            let pattern = r"(?i)\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):? (\S*?)(?:#|/issues/)([0-9]+)";
            Regex::new(pattern).expect("a valid pattern")
        });
        let location = &self.forge.http.location;
        let here = [String::new(), location.repo.to_lowercase(), location.to_string().to_lowercase()];
        let mut claimed = HashSet::new();
        for pull in self.open_pulls().await?.into_iter().filter(|pull| !is_our_branch(&pull.head.branch)) {
            let text = format!("{}\n{}", pull.title, pull.body.unwrap_or_default());
            let ours = CLOSING.captures_iter(&text).filter(|found| here.contains(&found[1].to_lowercase()));
            claimed.extend(ours.filter_map(|found| found[2].parse::<Number>().ok()));
        }
        Ok(claimed)
    }

    async fn remarks(&self, number: u64) -> Result<Vec<Feedback>> {
        #[derive(Deserialize)]
        struct Review {
            #[serde(flatten)]
            remark: Remark,
            state: String,
            dismissed: bool,
            comments_count: u64,
        }
        #[derive(Deserialize)]
        struct OnLine {
            #[serde(flatten)]
            remark: Remark,
            position: u64,
            original_position: u64,
        }
        let Forge { http, repo } = &self.forge;
        let mut found = Vec::new();
        for review in self.list::<Review>(&format!("{repo}/pulls/{number}/reviews")).await? {
            if review.dismissed || review.state == "PENDING" {
                continue;
            }
            let path = format!("{repo}/pulls/{number}/reviews/{}/comments", review.remark.id);
            if review.state != "APPROVED" {
                found.push((review.remark.feedback("review", None, review.state == "REQUEST_CHANGES"), review.remark));
            }
            if review.comments_count > 0 {
                for OnLine { remark, position, original_position } in http.pages(&path).await? {
                    let line = [position, original_position].into_iter().find(|line| *line > 0);
                    found.push((remark.feedback("line", line, false), remark));
                }
            }
        }
        found
            .extend(self.forge.comments(number).await?.into_iter().map(|it| (it.feedback("comment", None, false), it)));
        let (writers, mut feedback) = (Writers::default(), Vec::new());
        for (said, remark) in found {
            if said.is_some() && self.may_write(&writers, &remark.user).await? {
                feedback.extend(said);
            }
        }
        Ok(feedback)
    }

    async fn failed_checks(&self, pull: &PullRequest) -> Result<Vec<Feedback>> {
        #[derive(Deserialize)]
        struct Status {
            id: u64,
            context: String,
            status: String,
            description: Option<String>,
            target_url: Option<String>,
        }
        let base = self.forge.branch(&pull.base.branch).await?;
        if !base.enable_status_check {
            return Ok(Vec::new());
        }
        let patterns = base.status_check_contexts.unwrap_or_default();
        let fits = |pattern: &str, name: &str| Glob::new(pattern).is_ok_and(|it| it.compile_matcher().is_match(name));
        let required = |name: &str| patterns.is_empty() || patterns.iter().any(|it| it == name || fits(it, name));
        let mut statuses: Vec<Status> =
            self.list(&format!("{}/commits/{}/statuses", self.forge.repo, pull.head.sha)).await?;
        statuses.sort_by_key(|status| status.id);
        let latest: BTreeMap<_, _> = statuses.iter().map(|status| (&status.context, status)).collect();
        let failed =
            latest.into_values().filter(|it| ["failure", "error"].contains(&&*it.status) && required(&it.context));
        let report = |it: &Status| {
            forge::failed_check(&pull.head.sha, &it.context, [it.description.as_deref(), it.target_url.as_deref()])
        };
        Ok(failed.map(report).collect())
    }
}

/// Gitea also calls a draft unmergeable, and a pull request that it is still checking.
fn seems_conflicted(pull: &PullRequest) -> bool {
    let behind = pull.merge_base.as_ref() != Some(&pull.base.sha);
    pull.is_open() && pull.mergeable == Some(false) && behind && !pull.draft
}

#[async_trait]
impl Tracker for Gitea {
    async fn issues(&self) -> Result<Vec<Issue>> {
        let Forge { http, repo } = &self.forge;
        let mut mirror = self.mirror.lock().await;
        let reply = http.read(repo, None).await?;
        let began = reply.date();
        let Repository { created_at: founded, open_issues_count } = reply.json()?;
        backlog::check_open_count(open_issues_count)?;
        let since = mirror.since();
        // Pull requests are among the changes, so that an empty answer means that nothing at all happened.
        let filter = since.map_or("state=open&type=issues".into(), |since| format!("state=all&since={since}"));
        let entries: Vec<Entry> = http.pages(&format!("{repo}/issues?{filter}&limit=50")).await?;
        if since.is_none() || entries.iter().any(|entry| entry.pull_request.is_some()) {
            mirror.claimed = self.claimed().await?;
        }
        let writers = Writers::default();
        let issues = entries.into_iter().filter(|entry| entry.pull_request.is_none());
        let reads: Vec<_> = issues.map(|entry| self.issue(&writers, founded, entry)).collect();
        mirror.update(since, began, stream::iter(reads).buffered(4).try_collect().await?);
        Ok(mirror.issues())
    }

    async fn comment(&self, issue: Number, id: &str, text: &str) -> Result<()> {
        self.forge.comment(self.me().await?, issue, id, text).await
    }

    async fn close(&self, issue: Number) -> Result<()> {
        self.forge.close(issue).await
    }

    async fn set_label(&self, issue: Number, label: &str, on: bool) -> Result<()> {
        let Forge { http, repo } = &self.forge;
        let path = format!("{repo}/issues/{}/labels", issue.0);
        let find = |labels: Vec<Label>| labels.into_iter().find(|it| it.name.eq_ignore_ascii_case(label));
        let step = || async {
            match find(http.pages(&path).await?) {
                Some(label) if !on => http.write(Method::DELETE, &format!("{path}/{}", label.id), None).await.map(drop),
                None if on => {
                    let new = Some(json!({ "name": label, "color": "#1f9e9e" }));
                    let label = match find(self.list(&format!("{repo}/labels")).await?) {
                        Some(label) => label,
                        None => http.write(Method::POST, &format!("{repo}/labels"), new).await?.json()?,
                    };
                    http.write(Method::POST, &path, Some(json!({ "labels": [label.id] }))).await.map(drop)
                }
                _ => Ok(()),
            }
        };
        http.write_once(step).await
    }

    async fn is_protected(&self, branch: &str) -> Result<bool> {
        Ok(self.forge.branch(branch).await?.protected)
    }

    /// Gitea lets any reader begin a push, since that is also a way to open a pull request.
    async fn may_push(&self, branch: Option<&str>) -> Result<bool> {
        let Forge { http, repo } = &self.forge;
        let own = match branch {
            Some(branch) => {
                unless(&[404], http.get::<serde_json::Value>(&format!("{repo}/branches/{}", escape(branch))).await)?
            }
            None => None,
        };
        Ok(match own {
            Some(branch) => branch["user_can_push"] != false,
            None => http.get::<serde_json::Value>(repo).await?["permissions"]["push"] != false,
        })
    }

    async fn propose(&self, proposal: &Proposal) -> Result<Pull> {
        // A fork may have a branch of the same name.
        let is_it = |pull: &PullRequest| pull.head.branch == proposal.head && pull.head.repo_id == pull.base.repo_id;
        let step = || async { self.forge.propose(self.open_pulls().await?.into_iter().find(is_it), proposal).await };
        self.pull(self.forge.http.write_once(step).await?)
            .await?
            .context("the pull request was deleted as soon as it was opened")
    }

    async fn pull(&self, number: u64) -> Result<Option<Pull>> {
        let Some(mut pull) = self.forge.pull(number).await? else { return Ok(None) };
        for _ in 0..3 {
            if seems_conflicted(&pull) {
                tokio::time::sleep(Duration::from_secs(1)).await;
                pull = self.forge.pull(number).await?.unwrap_or(pull);
            }
        }
        if !pull.is_open() {
            return Ok(Some(pull.into_pull(false, Vec::new())));
        }
        let mut feedback = self.remarks(number).await?;
        feedback.extend(self.failed_checks(&pull).await?);
        let conflicted = seems_conflicted(&pull);
        Ok(Some(pull.into_pull(conflicted, feedback)))
    }

    fn git_credential(&self) -> Option<(String, SecretString)> {
        Some(self.forge.git_credential())
    }
}
