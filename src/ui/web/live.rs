//! The stream that keeps a page up to date. A connection is told everything first and then what changes,
//! so a page that reconnects has missed nothing, and a slow one skips to the present.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    extract::State,
    response::{IntoResponse, Sse, sse},
};
use futures::stream;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Reading, Site};
use crate::ui::board::Span;

/// The least and the most time between two looks.
const FRAME: Duration = Duration::from_millis(200);
const IDLE: Duration = Duration::from_secs(1);
/// The page takes a longer silence for a lost connection.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// What one page has been told.
#[derive(Default)]
struct TrackerState {
    parts: Map<String, Value>,
    reading: Option<Arc<Reading>>,
    spans: VecDeque<Span>,
    at: Option<Instant>,
}

pub async fn stream(State(site): State<Arc<Site>>) -> impl IntoResponse {
    Sse::new(stream::unfold((site, TrackerState::default()), async |(site, mut told)| {
        let event = sse::Event::default().data(told.next(&site).await.to_string());
        Some((Ok::<_, Infallible>(event), (site, told)))
    }))
}

impl TrackerState {
    async fn next(&mut self, site: &Site) -> Value {
        let mut board = site.board.subscribe();
        loop {
            if self.at.is_some() {
                tokio::time::sleep(FRAME).await;
            }
            board.mark_unchanged();
            let mut update = self.update(site).await;
            if !update.is_empty() || self.at.is_none_or(|at| at.elapsed() > HEARTBEAT) {
                self.at = Some(Instant::now());
                update.insert("now".into(), json!(Timestamp::now()));
                return update.into();
            }
            _ = tokio::time::timeout(IDLE, board.changed()).await;
        }
    }

    async fn update(&mut self, site: &Site) -> Map<String, Value> {
        let (mut update, mut parts) = (Map::new(), Vec::new());
        if self.reading.as_ref().is_none_or(|last| last.rests_until <= Instant::now()) {
            let now = site.read().await;
            parts.push(("unreadable", json!(now.as_ref().err().map(|error| format!("{error:#}")))));
            let is_new = |now: &Arc<Reading>| self.reading.as_ref().is_none_or(|last| !Arc::ptr_eq(last, now));
            if let Some(now) = now.ok().filter(is_new) {
                let old = self.reading.iter().flat_map(|last| &last.status.issues);
                update.extend(changes("issues", old, &now.status.issues, |issue| issue.number));
                parts.push(("overview", overview(&now)));
                self.reading = Some(now);
            }
        }
        let board = site.board.borrow();
        if board.spans != self.spans {
            update.extend(changes("spans", &self.spans, &board.spans, |span| span.id));
            self.spans.clone_from(&board.spans);
        }
        parts.extend([
            ("demo", json!(site.is_demo)),
            ("trouble", json!(*site.trouble.borrow())),
            ("workers", json!(board.workers)),
            ("queue", json!(board.queue)),
            ("news", json!(board.news)),
            ("limited_until", json!(board.limited_until)),
        ]);
        for (name, part) in parts {
            if self.parts.insert(name.into(), part.clone()).as_ref() != Some(&part) {
                update.insert(name.into(), part);
            }
        }
        update
    }
}

/// The items that are new or different, and the keys of those that are gone. None if there are neither.
fn changes<'a, T: PartialEq + Serialize + 'a, K: Eq + Hash + Serialize>(
    name: &str,
    old: impl IntoIterator<Item = &'a T>,
    new: impl IntoIterator<Item = &'a T>,
    key: impl Fn(&T) -> K,
) -> Option<(String, Value)> {
    let mut old: HashMap<_, _> = old.into_iter().map(|item| (key(item), item)).collect();
    let changed: Vec<_> = new.into_iter().filter(|item| old.remove(&key(item)) != Some(item)).collect();
    let gone: Vec<_> = old.into_keys().collect();
    (changed.len() + gone.len() > 0).then(|| (name.into(), json!({ "changed": changed, "gone": gone })))
}

fn overview(Reading { project, status, .. }: &Reading) -> Value {
    let folder = || project.repository.root.file_name().unwrap_or_default().to_string_lossy().into_owned();
    json!({
        "name": project.tracker_location().map_or_else(|_| folder(), |location| location.repo),
        "target": status.target,
        "run": status.run,
        "controls": project.controls(),
        "usage": status.usage,
        "cost": status.cost,
        "tokens_today": project.tokens_today(),
        "day_tokens": project.config.limits.day_tokens,
    })
}
