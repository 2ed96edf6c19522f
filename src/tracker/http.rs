//! What every tracker's API needs: paging, retries, rate limits, timeouts and conditional requests.
//! The token goes to one origin, whatever a reply points to.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Client, Method, StatusCode, Url,
    header::{ACCEPT, CONTENT_TYPE, HeaderMap, IF_NONE_MATCH},
    redirect,
};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until},
};

use super::{Location, token};
use crate::core::{config::TrackerKind, text, user_error::user_error};

const ATTEMPTS: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(60);
/// A limit that lasts longer is reported, so that nobody waits an hour in silence.
const LONGEST_WAIT: Duration = Duration::from_mins(3);
/// Against a server that gives a next page for ever.
pub const MOST_PAGES: usize = 5000;
const MOST_CACHED: usize = 500;

pub struct Http {
    pub location: Location,
    pub token: SecretString,
    client: Client,
    base: String,
    quiet_until: Mutex<Instant>,
    next_write: Mutex<Instant>,
    writing_once: Mutex<()>,
    tagged: Mutex<HashMap<Url, Reply>>,
}

#[derive(Clone)]
pub struct Reply {
    url: Url,
    status: StatusCode,
    headers: HeaderMap,
    pub body: Bytes,
}

/// The server understood, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{0}: {1}")]
pub struct Refused(StatusCode, String);

/// A write got no clear answer.
#[derive(Debug, thiserror::Error)]
#[error("the tracker may or may not have made the change; it is safe to try again")]
struct Unsure;

/// Turns a refusal with one of these statuses into None.
pub fn unless<T>(statuses: &[u16], result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref().is_some_and(|Refused(status, _)| statuses.contains(&status.as_u16())) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Makes text one segment of a path, or one value in a query.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

impl Http {
    /// Paths are appended to `base`.
    pub fn new(location: Location, token: SecretString, base: String) -> Result<Self> {
        let client = Client::builder()
            .user_agent(concat!("atoll/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(TIMEOUT / 4)
            .timeout(TIMEOUT)
            .build()
            .context("cannot set up HTTPS")?;
        let now = || Mutex::new(Instant::now());
        let (writing_once, tagged) = Default::default();
        Ok(Self { location, token, client, base, quiet_until: now(), next_write: now(), writing_once, tagged })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.read(path, None).await?.json()
    }

    /// A request that changes nothing: a GET, or the POST of a query.
    pub async fn read(&self, path: &str, query: Option<&Value>) -> Result<Reply> {
        let method = if query.is_some() { Method::POST } else { Method::GET };
        self.send(method, self.url(path)?, query, true).await
    }

    /// Every page of a list, by its `Link` header.
    pub async fn pages<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let first = self.url(path)?;
        let (mut url, mut items, mut total) = (first.clone(), Vec::new(), None);
        for _ in 0..MOST_PAGES {
            let reply = self.send(Method::GET, url.clone(), None, true).await?;
            let count = reply.number("x-total-count");
            if std::mem::replace(&mut total, count) > count {
                // The list shrank, so an item has slipped back onto a page that was already read.
                (url, items) = (first.clone(), Vec::new());
                continue;
            }
            items.extend(reply.json::<Option<Vec<T>>>()?.unwrap_or_default());
            // Only the query is taken: a server behind a proxy may name a host that is not ours.
            match reply.next_query() {
                Some(query) => url.set_query(Some(query)),
                None => return Ok(items),
            }
        }
        bail!("the list at {first} does not end")
    }

    /// A change. A POST is sent at most once, so it belongs inside [`Self::write_once`] unless it cannot double.
    pub async fn write(&self, method: Method, path: &str, body: Option<Value>) -> Result<Reply> {
        let mut next = self.next_write.lock().await;
        sleep_until(*next).await;
        let repeatable = method != Method::POST;
        let reply = self.send(method, self.url(path)?, body.as_ref(), repeatable).await;
        if self.location.kind == TrackerKind::Github {
            // GitHub asks for one write at a time, a second apart.
            *next = Instant::now() + Duration::from_secs(1);
        }
        reply
    }

    /// Runs a step that looks before it writes, again while the write's fate is unknown, and never two at once.
    pub async fn write_once<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> Result<T> {
        let _alone = self.writing_once.lock().await;
        for attempt in 1..ATTEMPTS {
            match step().await {
                Err(error) if error.is::<Unsure>() => sleep(backoff(attempt + 2)).await,
                result => return result,
            }
        }
        step().await
    }

    fn url(&self, path: &str) -> Result<Url> {
        format!("{}{path}", self.base).parse().with_context(|| format!("{}{path} is not an address", self.base))
    }

    async fn send(&self, method: Method, mut url: Url, body: Option<&Value>, repeatable: bool) -> Result<Reply> {
        let what = format!("{method} {}{}", url.origin().ascii_serialization(), url.path());
        let mut attempt = 0;
        loop {
            attempt += 1;
            self.wait_for_limit().await?;
            let (error, unsure) = match self.exchange(&method, &url, body).await {
                Err(error) => {
                    let unsure = !error.is_connect() && !error.is_builder();
                    (anyhow!(error.without_url()), unsure)
                }
                Ok(reply) if self.note_limit(&reply).await => (anyhow!("the rate limit is used up"), false),
                Ok(reply) if reply.status.is_redirection() => {
                    let target = reply.header("location").and_then(|target| url.join(target).ok());
                    url = target.filter(|target| target.origin() == url.origin()).ok_or_else(|| {
                        let hint = "check the token, and `url` under [tracker] in atoll.toml";
                        user_error(format!("{what} was redirected to another server, which gets no token"), hint)
                    })?;
                    ensure!(attempt < ATTEMPTS, "{what} is redirected in a circle");
                    continue;
                }
                Ok(reply) if reply.status.is_server_error() => (anyhow!("{}", reply.refusal()), true),
                Ok(reply) if reply.status == StatusCode::OK && reply.body.is_empty() => {
                    (anyhow!("the reply is empty"), true)
                }
                Ok(reply) => return self.judge(reply, &what),
            };
            let error = error.context(format!("{what} failed"));
            if unsure && !repeatable {
                return Err(error.context(Unsure));
            }
            if attempt >= ATTEMPTS {
                return Err(error);
            }
            sleep(backoff(attempt)).await;
        }
    }

    async fn exchange(&self, method: &Method, url: &Url, body: Option<&Value>) -> reqwest::Result<Reply> {
        let token = self.token.expose_secret();
        let request = self.client.request(method.clone(), url.clone());
        let mut request = match self.location.kind {
            TrackerKind::Github => request.bearer_auth(token).header(ACCEPT, "application/vnd.github+json"),
            TrackerKind::Gitea => request.bearer_auth(token).header(ACCEPT, "application/json"),
            TrackerKind::Azure => request
                .basic_auth("", Some(token))
                .header(ACCEPT, "application/json")
                .header("x-tfs-fedauthredirect", "Suppress"),
        };
        if let Some(body) = body {
            let kind = if body.is_array() { "application/json-patch+json" } else { "application/json" };
            request = request.header(CONTENT_TYPE, kind).json(body);
        }
        let known = self.tagged.lock().await.get(url).filter(|_| method == Method::GET).cloned();
        if let Some(tag) = known.as_ref().and_then(|known| known.header("etag")) {
            request = request.header(IF_NONE_MATCH, tag);
        }
        let response = request.send().await?;
        let (status, mut headers) = (response.status(), response.headers().clone());
        if let Some(known) = known.filter(|_| status == StatusCode::NOT_MODIFIED) {
            headers.extend(known.headers.get("link").map(|link| (reqwest::header::LINK, link.clone())));
            return Ok(Reply { headers, ..known });
        }
        let reply = Reply { url: url.clone(), status, headers, body: response.bytes().await? };
        if method == Method::GET && reply.is_cacheable() {
            let mut tagged = self.tagged.lock().await;
            if tagged.len() >= MOST_CACHED {
                tagged.clear();
            }
            tagged.insert(url.clone(), reply.clone());
        }
        Ok(reply)
    }

    fn judge(&self, reply: Reply, what: &str) -> Result<Reply> {
        let location = &self.location;
        // Azure answers an expired token with 203 and a sign-in page.
        let unknown = matches!(reply.status.as_u16(), 203 | 401);
        if reply.status.is_success() && !unknown {
            return Ok(reply);
        }
        let refusal = anyhow::Error::new(reply.refusal());
        let what = format!("{what} was refused");
        Err(match reply.status.as_u16() {
            _ if unknown => {
                let what = format!("{} does not accept the token: it is wrong, expired or lacks a scope", location.url);
                user_error(what, token::hint(location))
            }
            403 | 404 => {
                refusal.context(format!("{what}; check that {location} exists and that the token may do this"))
            }
            _ => refusal.context(what),
        })
    }

    /// Remembers how long the server wants to be left alone. True if it turned this request away.
    async fn note_limit(&self, reply: &Reply) -> bool {
        let limited = reply.is_limited();
        let until = |time: Timestamp| Duration::try_from(time.duration_since(reply.date())).unwrap_or_default();
        // Azure asks for a pause in replies that succeed, too.
        let asked = reply.number("retry-after").map(Duration::from_secs).or(reply.time("retry-after").map(until));
        let reset = reply.header("x-ratelimit-reset").and_then(|at| Timestamp::from_second(at.parse().ok()?).ok());
        let spent = reset.filter(|_| reply.number("x-ratelimit-remaining") == Some(0) && limited).map(until);
        if let Some(wait) = asked.or(spent).or(limited.then_some(Duration::from_mins(1))) {
            let mut quiet_until = self.quiet_until.lock().await;
            *quiet_until = (*quiet_until).max(Instant::now() + wait.min(Duration::from_hours(1)));
        }
        limited
    }

    async fn wait_for_limit(&self) -> Result<()> {
        let wait = self.quiet_until.lock().await.saturating_duration_since(Instant::now());
        let (url, minutes) = (&self.location.url, wait.as_secs().div_ceil(60));
        ensure!(wait <= LONGEST_WAIT, "the rate limit of {url} is used up; try again in {minutes} minutes");
        sleep(wait).await;
        Ok(())
    }
}

fn backoff(attempt: u32) -> Duration {
    Duration::from_millis(125) * 2u32.pow(attempt)
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).with_context(|| {
            format!("cannot read the reply from {}; check `kind` and `url` under [tracker] in atoll.toml", self.url)
        })
    }

    /// The server's clock, which is the one that stamps its issues.
    pub fn date(&self) -> Timestamp {
        self.time("date").unwrap_or_else(Timestamp::now)
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    fn time(&self, name: &str) -> Option<Timestamp> {
        Some(jiff::fmt::rfc2822::parse(self.header(name)?).ok()?.timestamp())
    }

    fn next_query(&self) -> Option<&str> {
        let link = self.header("link")?.split('<').find(|link| link.contains("rel=\"next\""))?;
        Some(link.split_once('>')?.0.split_once('?')?.1)
    }

    /// A full last page keeps its tag when a page is added after it, so its `Link` cannot be reused.
    fn is_cacheable(&self) -> bool {
        let full = self.json::<Vec<serde::de::IgnoredAny>>().is_ok_and(|page| page.len() >= 100);
        let whole = self.status == StatusCode::OK && !self.body.is_empty();
        whole && self.header("etag").is_some() && (!full || self.next_query().is_some())
    }

    fn is_limited(&self) -> bool {
        let spent = self.number("x-ratelimit-remaining") == Some(0) || self.header("retry-after").is_some();
        let says_so = |message: &str| message.to_lowercase().contains("rate limit");
        match self.status.as_u16() {
            429 => true,
            403 => spent || says_so(&self.refusal().1),
            200 if self.url.path().ends_with("/graphql") => self.json::<Value>().is_ok_and(|reply| {
                let mut errors = reply["errors"].as_array().into_iter().flatten();
                errors.any(|error| error["type"] == "RATE_LIMITED" || error["message"].as_str().is_some_and(says_so))
            }),
            _ => false,
        }
    }

    fn refusal(&self) -> Refused {
        let reply: Value = self.json().unwrap_or_default();
        let details = reply["errors"].as_array().into_iter().flatten().map(|error| &error["message"]);
        let messages: Vec<_> = std::iter::once(&reply["message"]).chain(details).filter_map(Value::as_str).collect();
        let message = if messages.is_empty() { "no reason given".into() } else { messages.join(": ") };
        Refused(self.status, text::printable(&text::head(&text::one_line(&message), 400)).into_owned())
    }
}
