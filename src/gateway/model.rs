//! The model gateway: it adds the real key, meters usage, enforces budgets, and holds the whole fleet back
//! on a rate limit.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail};
use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::StreamExt;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{
    meter::Meter,
    request::{self, Endpoint},
    upstream::{Upstream, client},
};
use crate::{
    core::{
        backoff::{self, Reaction},
        config::{Agent, AgentKind, ProviderKind},
        failure, text,
        usage::Usage,
    },
    link::PORT,
};

const REQUEST_LIMIT: usize = 32 << 20;
/// Requests that one sandbox may have open. It bounds memory, and how far a budget can be overrun.
const AT_ONCE: usize = 4;
/// A runtime gives up on a request that is held for longer, so its iteration is cut short instead.
const LONGEST_HOLD: Duration = Duration::from_secs(90);
/// How long a request that meets an internal error is sent again, before its iteration is cut short.
const LONGEST_RESENDING: Duration = Duration::from_secs(20);

/// What the coordinator must hear of.
pub enum Alarm {
    Paused(Timestamp),
    /// A request has met an internal error, and is being sent again.
    Resending(String),
    Fatal(String),
}

pub struct Gateway {
    pub upstream: Upstream,
    client: reqwest::Client,
    agent: Agent,
    tokens_left: AtomicU64,
    state: Mutex<GatewayState>,
    alarm: Box<dyn Fn(Alarm) + Send + Sync>,
}

#[derive(Default)]
struct GatewayState {
    paused_until: Timestamp,
    provider: backoff::ProviderHistory,
    copilot_api: Option<String>,
    premium_multipliers: HashMap<String, f64>,
    is_billed_by_token: bool,
}

/// One iteration's use of the gateway.
pub struct Account {
    tokens_left: AtomicU64,
    open: Arc<Semaphore>,
    spent: Box<dyn Fn(Usage) + Send + Sync>,
    /// Cancelled when the iteration cannot go on, through no fault of its agent's.
    pub cut_short: CancellationToken,
    /// What went wrong, if that was neither a rate limit nor a spent budget.
    pub outage: OnceLock<String>,
    /// Grows while the model is answering, which is not silence.
    pub traffic: AtomicU64,
}

impl Account {
    pub fn new(tokens: u64, cut_short: CancellationToken, spent: impl Fn(Usage) + Send + Sync + 'static) -> Arc<Self> {
        let open = Arc::new(Semaphore::new(AT_ONCE));
        Arc::new(Self {
            tokens_left: tokens.into(),
            open,
            spent: Box::new(spent),
            cut_short,
            outage: OnceLock::new(),
            traffic: 0.into(),
        })
    }
}

/// Charges for a reply when it ends, however it ends.
struct Bill {
    meter: Meter,
    premium_requests: f64,
    gateway: Arc<Gateway>,
    account: Arc<Account>,
    _open: OwnedSemaphorePermit,
}

impl Bill {
    fn add(&mut self, chunk: &[u8]) {
        self.account.traffic.fetch_add(1, Relaxed);
        self.meter.feed(chunk);
    }
}

impl Drop for Bill {
    fn drop(&mut self) {
        let (usage, error) = self.meter.finish();
        let usage = Usage { premium_requests: self.premium_requests, ..usage };
        for left in [&self.gateway.tokens_left, &self.account.tokens_left] {
            _ = left.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(usage.tokens())));
        }
        (self.account.spent)(usage);
        let error = self.gateway.upstream.redact(&error.unwrap_or_default());
        if self.gateway.heed(backoff::react_in_stream(&error, Timestamp::now()), &error).is_err() {
            self.account.cut_short.cancel();
        }
    }
}

struct Call {
    method: Method,
    endpoint: Endpoint,
    path: String,
    headers: HeaderMap,
    body: Bytes,
}

impl Call {
    fn get(endpoint: Endpoint, path: &str) -> Self {
        Self { method: Method::GET, endpoint, path: path.into(), headers: HeaderMap::new(), body: Bytes::new() }
    }
}

/// An error in a form that every runtime reads, with a status that none retries.
fn refusal(message: impl ToString) -> Response {
    let error = json!({ "type": "invalid_request_error", "message": format!("Atoll: {}", message.to_string()) });
    (StatusCode::BAD_REQUEST, Json(json!({ "type": "error", "error": error }))).into_response()
}

impl Gateway {
    pub fn new(
        upstream: Upstream,
        agent: &Agent,
        tokens: Option<u64>,
        alarm: impl Fn(Alarm) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let client = client().redirect(reqwest::redirect::Policy::none()).build()?;
        let tokens_left = tokens.unwrap_or(u64::MAX).into();
        Ok(Arc::new(Self {
            upstream,
            client,
            agent: agent.clone(),
            tokens_left,
            state: Mutex::default(),
            alarm: Box::new(alarm),
        }))
    }

    fn state(&self) -> MutexGuard<'_, GatewayState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_budget(&self) -> bool {
        self.tokens_left.load(Relaxed) > 0
    }

    /// How much of a rate limit is left.
    pub fn pause(&self) -> Option<Duration> {
        Timestamp::now().duration_until(self.state().paused_until).try_into().ok()
    }

    pub async fn wait_out_pause(&self) {
        // In steps, since timers stand still while a laptop sleeps.
        while let Some(left) = self.pause() {
            tokio::time::sleep(left.min(Duration::from_secs(10))).await;
        }
    }

    pub fn routes(self: &Arc<Self>, account: Arc<Account>) -> Router {
        let gateway = self.clone();
        let answer = async move |request| {
            gateway.forward(account, request).await.unwrap_or_else(|error| refusal(format!("{error:#}")))
        };
        Router::new().nest_service("/model", axum::routing::any(answer))
    }

    async fn forward(self: Arc<Self>, account: Arc<Account>, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let Some((endpoint, path)) = request::endpoint(self.upstream.kind, &head.method, head.uri.path()) else {
            return Ok(StatusCode::NOT_FOUND.into_response());
        };
        let open = account.open.clone().acquire_owned().await?;
        let mut call =
            Call { method: head.method, endpoint, path, headers: request::headers(&head.headers), body: Bytes::new() };
        let mut premium_requests = 0.0;
        if call.method == Method::POST {
            let body = axum::body::to_bytes(body, REQUEST_LIMIT).await.context("the request is too large")?;
            let mut body: Value = serde_json::from_slice(&body).context("the request is not JSON")?;
            if !self.agent.provider_tools {
                request::confine(&mut body, self.agent.model.as_deref()).map_err(anyhow::Error::msg)?;
            }
            request::ask_for_usage(&call.path, &mut body);
            if let Some(effort) = &self.agent.reasoning_effort
                && self.agent.kind == AgentKind::Copilot
                && self.upstream.kind != ProviderKind::Copilot
            {
                request::ask_for_effort(&call.path, &mut body, effort);
            }
            premium_requests = self.premium_requests(&call.headers, &body);
            call.body = serde_json::to_vec(&body)?.into();
        }
        if endpoint == Endpoint::Generate && (!self.has_budget() || account.tokens_left.load(Relaxed) == 0) {
            account.cut_short.cancel();
            bail!("the token budget is spent");
        }
        let reply = match self.find_and_send(&call).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(passed_on)) => return Ok(passed_on),
            Err(error) => {
                if self.pause().is_none() {
                    account
                        .outage
                        .get_or_init(|| format!("the model provider at {} fails: {error:#}", self.upstream.base));
                }
                account.cut_short.cancel();
                return Err(error);
            }
        };
        if endpoint != Endpoint::Generate {
            return Ok(Json(self.learn_from(endpoint, reply.json().await?)).into_response());
        }
        let kind = reply
            .headers()
            .get(header::CONTENT_TYPE)
            .and_then(|kind| kind.to_str().ok())
            .unwrap_or_default()
            .to_owned();
        let meter = Meter::new(kind.contains("event-stream"), call.body.len());
        let mut bill = Bill { meter, premium_requests, gateway: self, account, _open: open };
        let chunks = reply.bytes_stream().map(move |chunk| chunk.inspect(|chunk| bill.add(chunk)));
        Ok(([(header::CONTENT_TYPE, kind)], Body::from_stream(chunks)).into_response())
    }

    /// Copilot's older plans charge for a prompt, and not for the tool calls that follow it.
    fn premium_requests(&self, headers: &HeaderMap, body: &Value) -> f64 {
        let (state, is_prompt) = (self.state(), headers.get("x-initiator").is_none_or(|who| who == "user"));
        let is_charged = self.upstream.kind == ProviderKind::Copilot && !state.is_billed_by_token && is_prompt;
        let multiplier = body["model"].as_str().and_then(|model| state.premium_multipliers.get(model).copied());
        if is_charged { multiplier.unwrap_or(1.0) } else { 0.0 }
    }

    /// Notes what Copilot's account and list of models say, and returns what the sandbox may know of them.
    fn learn_from(&self, endpoint: Endpoint, mut reply: Value) -> Value {
        let mut state = self.state();
        if let (Endpoint::Account, Some(account)) = (endpoint, reply.as_object_mut()) {
            let endpoints = account.insert("endpoints".into(), json!({ "api": format!("http://{PORT}/model") }));
            let api = endpoints.as_ref().and_then(|endpoints| endpoints["api"].as_str());
            state.copilot_api = Some(api.unwrap_or("https://api.githubcopilot.com").trim_end_matches('/').into());
            state.is_billed_by_token = account.get("token_based_billing") == Some(&Value::Bool(true));
            account.retain(|name, _| !name.contains("token") && !name.contains("tracking"));
        }
        let multiplier =
            |model: &Value| Some((model["id"].as_str()?.to_owned(), model["billing"]["multiplier"].as_f64()?));
        state.premium_multipliers.extend(reply["data"].as_array().into_iter().flatten().filter_map(multiplier));
        reply
    }

    async fn send(&self, call: &Call) -> reqwest::Result<reqwest::Response> {
        let base = self.state().copilot_api.clone().filter(|_| call.endpoint != Endpoint::Account);
        let url = format!("{}{}", base.as_ref().unwrap_or(&self.upstream.base), call.path);
        let mut request = self.client.request(call.method.clone(), url).headers(call.headers.clone());
        if call.method == Method::POST {
            request = request.header(header::CONTENT_TYPE, "application/json").body(call.body.clone());
        }
        self.upstream.authorize(request).send().await
    }

    /// Copilot's runtime goes straight to the models, but only the account says where those are.
    async fn find_and_send(&self, call: &Call) -> Result<Result<reqwest::Response, Response>> {
        let is_lost = self.upstream.kind == ProviderKind::Copilot && self.state().copilot_api.is_none();
        if is_lost && call.endpoint != Endpoint::Account {
            match self.send_patiently(&Call::get(Endpoint::Account, request::ACCOUNT)).await? {
                Ok(account) => _ = self.learn_from(Endpoint::Account, account.json().await?),
                refused => return Ok(refused),
            }
        }
        self.send_patiently(call).await
    }

    /// A good reply, or a bad one for the runtime. An error means that the iteration cannot go on.
    async fn send_patiently(&self, call: &Call) -> Result<Result<reqwest::Response, Response>> {
        let began = tokio::time::Instant::now();
        let mut failures = 0;
        loop {
            if let Some(pause) = self.pause() {
                anyhow::ensure!(began.elapsed() + pause <= LONGEST_HOLD, "the provider's rate limit is reached");
                self.wait_out_pause().await;
            }
            let (status, headers, complaint) = match self.send(call).await {
                Ok(reply) if reply.status().is_success() => {
                    self.state().provider = backoff::ProviderHistory { has_answered: true, ..Default::default() };
                    return Ok(Ok(reply));
                }
                Ok(reply) => (Some(reply.status()), reply.headers().clone(), reply.text().await.unwrap_or_default()),
                Err(error) => (None, HeaderMap::new(), format!("{:#}", anyhow::Error::from(error))),
            };
            let (complaint, now) = (self.upstream.redact(&complaint), Timestamp::now());
            let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.to_owned());
            let provider = self.state().provider;
            let reaction = backoff::react(status.map(|status| status.as_u16()), header, &complaint, provider, now);
            if reaction == Reaction::PassOn {
                let status = status.unwrap_or(StatusCode::BAD_GATEWAY);
                // Without GitHub's id for the request, Copilot blames a firewall and hides the complaint.
                let id = header("x-github-request-id").map(|id| [("x-github-request-id", id)]);
                let kind = [(header::CONTENT_TYPE, "application/json")];
                return Ok(Err((status, kind, id, complaint).into_response()));
            }
            if reaction == Reaction::Resend {
                let cause = format!("it answers 500: {}", text::one_line(&text::head(&complaint, 300)));
                anyhow::ensure!(began.elapsed() < LONGEST_RESENDING, cause);
                if failures == 0 {
                    (self.alarm)(Alarm::Resending(cause));
                }
                failures += 1;
                tokio::time::sleep(failure::delay(failures, began.elapsed(), fastrand::f64())).await;
            }
            self.heed(reaction, &complaint)?;
        }
    }

    /// Holds the fleet back, or ends the run, which is an error.
    fn heed(&self, reaction: Reaction, complaint: &str) -> Result<()> {
        let (mut state, now) = (self.state(), Timestamp::now());
        match reaction {
            Reaction::PassOn | Reaction::Resend => {}
            Reaction::WaitUntil(until) if state.paused_until > now => {
                state.paused_until = state.paused_until.max(until)
            }
            Reaction::WaitUntil(until) => {
                state.provider.waits += 1;
                state.provider.since.get_or_insert(now);
                state.paused_until = until;
                (self.alarm)(Alarm::Paused(until));
            }
            Reaction::EndRun(why) => {
                (self.alarm)(Alarm::Fatal(self.explain(why, complaint)));
                bail!("the provider {why}");
            }
        }
        Ok(())
    }

    fn explain(&self, why: &str, complaint: &str) -> String {
        let Upstream { base, key_source, .. } = &self.upstream;
        let complaint = text::one_line(&text::head(complaint, 400));
        format!(
            "the model provider at {base} {why}: {complaint}\nhint: check [provider] in atoll.toml, and {key_source}"
        )
    }

    /// The names of the models on offer. It spends nothing, so it also serves to try the credential.
    pub async fn models(&self) -> Result<Vec<String>> {
        let mut listing = Value::Null;
        let account = (self.upstream.kind == ProviderKind::Copilot).then_some((Endpoint::Account, request::ACCOUNT));
        for (endpoint, path) in account.into_iter().chain([(Endpoint::Free, "/models")]) {
            let mut call = Call::get(endpoint, path);
            if self.upstream.kind == ProviderKind::Anthropic {
                call.path += "?limit=1000";
                call.headers.insert("anthropic-version", "2023-06-01".parse()?);
                call.headers.extend(self.upstream.is_subscription().then(|| {
                    (
                        header::HeaderName::from_static("anthropic-beta"),
                        header::HeaderValue::from_static("oauth-2025-04-20"),
                    )
                }));
            } else if self.upstream.kind == ProviderKind::Copilot {
                // The list depends on the client, so ask for the runtime's.
                call.headers.insert("copilot-integration-id", "copilot-developer-cli".parse()?);
            }
            let reply = self.send(&call).await.map_err(|error| {
                anyhow::anyhow!(self.explain("cannot be reached", &format!("{:#}", anyhow::Error::from(error))))
            })?;
            if !reply.status().is_success() {
                bail!(
                    self.explain(&format!("answered {}", reply.status()), &self.upstream.redact(&reply.text().await?))
                );
            }
            listing =
                self.learn_from(endpoint, reply.json().await.context("the provider's list of models is not JSON")?);
        }
        Ok(listing["data"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|model| model["id"].as_str())
            .map(String::from)
            .collect())
    }
}
