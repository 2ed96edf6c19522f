//! The dashboard and its API. `docs/server.md` lists the routes.

mod access;
mod api;
mod live;
mod metrics;
pub mod webhook;

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

pub use access::Token;
use anyhow::{Context, Result};
use axum::{
    Router,
    http::header::CONTENT_TYPE,
    middleware,
    routing::{MethodRouter, get},
};
use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::{Mutex, Notify, watch};

use super::board::Board;
use crate::{
    core::{config::WebUrl, event::EventKind, facts::Facts, status::Status},
    events::Events,
    events::Feed,
    project::Project,
    store,
};

const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// What the server knows. It outlives the coordinator, which comes and goes with outages.
pub struct Site {
    token: Token,
    /// Where people reach the dashboard.
    address: WebUrl,
    is_demo: bool,
    events: Events,
    project: watch::Sender<Option<Arc<Project>>>,
    board: watch::Sender<Board>,
    trouble: watch::Sender<Option<Trouble>>,
    reading: Mutex<Option<Arc<Reading>>>,
    /// Someone has asked not to wait out the pause after a failure.
    pub impatience: Notify,
}

/// Why no coordinator is running.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Trouble {
    pub cause: String,
    pub since: Timestamp,
    pub retry_at: Timestamp,
}

/// The state on disk, which all who are watching share until it changes.
struct Reading {
    project: Arc<Project>,
    facts: Facts,
    status: Status,
    stamp: Stamp,
    /// Reading again before this would take too much of the machine.
    rests_until: Instant,
}

/// Whether a coordinator runs, and when the backlog and the database were written.
type Stamp = (bool, [Option<SystemTime>; 3]);

impl Site {
    pub fn new(token: Token, address: WebUrl, is_demo: bool, events: Events) -> Arc<Self> {
        let (project, board, trouble, reading, impatience) = Default::default();
        Arc::new(Self { token, address, is_demo, events, project, board, trouble, reading, impatience })
    }

    /// Shows this project from now on.
    pub fn show(&self, project: &Project) {
        if self.project.send_replace(Some(Arc::new(project.clone()))).is_none() {
            let saved = project.database().ok().flatten().and_then(|database| database.memo("timeline").ok()?);
            self.board.send_modify(|board| board.spans = saved.unwrap_or_default());
        }
    }

    pub fn report(&self, trouble: Trouble) {
        self.trouble.send_replace(Some(trouble));
    }

    /// Keeps the board up to date, until the feed ends.
    pub fn follow(&self, feed: Feed) {
        for event in feed {
            self.board.send_modify(|board| board.absorb(&event));
            match event.kind {
                // This thread may be behind, and the trouble that of this very run.
                EventKind::RunStarted { .. } => {
                    self.trouble.send_modify(|trouble| _ = trouble.take_if(|old| old.since < event.at))
                }
                EventKind::RunEnded { .. } => _ = self.save_timeline(),
                _ => {}
            }
        }
    }

    fn save_timeline(&self) -> Result<()> {
        let spans = self.board.borrow().spans.clone();
        self.project()?.database()?.map_or(Ok(()), |database| database.set_memo("timeline", &spans))
    }

    fn project(&self) -> Result<Arc<Project>> {
        self.project.borrow().clone().context("the repository is not ready yet")
    }

    /// Costs a few system calls while nothing changes.
    async fn read(&self) -> Result<Arc<Reading>> {
        let (mut last, project) = (self.reading.lock().await, self.project()?);
        let state_dir = project.repository.state_dir();
        let files =
            [project.path(&project.scope.issues_file), state_dir.join("state.db"), state_dir.join("state.db-wal")];
        let stamp = (store::running(&state_dir), files.map(|file| file.metadata().ok()?.modified().ok()));
        if let Some(last) = last.as_ref().filter(|last| last.stamp == stamp && Arc::ptr_eq(&last.project, &project)) {
            return Ok(last.clone());
        }
        let began = Instant::now();
        let (facts, live) = project.facts().await?;
        let status = facts.status(live, project.config.prices.as_ref());
        let rests_until = Instant::now() + began.elapsed() * 3;
        Ok(last.insert(Arc::new(Reading { project, facts, status, stamp, rests_until })).clone())
    }

    pub fn router(self: Arc<Self>) -> Router {
        let private = Router::new()
            .route("/metrics", get(metrics::metrics))
            .nest("/api", api::routes())
            .fallback(api::no_such_route)
            .layer(middleware::from_fn_with_state(self.clone(), access::admit));
        // A browser adds no header when it loads a page, so the pages are public. They hold no data.
        Router::new()
            .route("/healthz", get("ok\n"))
            .route("/sign-in", asset(HTML, include_str!("assets/sign-in.html")).post(access::sign_in))
            .route("/sign-in.js", asset(SCRIPT, include_str!("assets/sign-in.js")))
            .route("/", asset(HTML, include_str!("assets/index.html")))
            .route("/app.js", asset(SCRIPT, include_str!("assets/app.js")))
            .route("/backlog.js", asset(SCRIPT, include_str!("assets/backlog.js")))
            .route("/common.js", asset(SCRIPT, include_str!("assets/common.js")))
            .route("/issue.js", asset(SCRIPT, include_str!("assets/issue.js")))
            .route("/live.js", asset(SCRIPT, include_str!("assets/live.js")))
            .route("/timeline.js", asset(SCRIPT, include_str!("assets/timeline.js")))
            .route("/transcript.js", asset(SCRIPT, include_str!("assets/transcript.js")))
            .route("/dashboard.css", asset("text/css", include_str!("assets/dashboard.css")))
            .route("/issue.css", asset("text/css", include_str!("assets/issue.css")))
            .route("/credential.js", asset(SCRIPT, include_str!("assets/credential.js")))
            .route("/base.css", asset("text/css", include_str!("assets/base.css")))
            .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
            .merge(private)
            .layer(middleware::from_fn(access::shield))
            .with_state(self)
    }
}

fn asset(kind: &'static str, content: &'static str) -> MethodRouter<Arc<Site>> {
    get(([(CONTENT_TYPE, kind)], content))
}
