//! Serves a fake's state on loopback, logs its requests, and plays the faults that a test lines up.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::Query,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{AppendHeaders, IntoResponse, Response},
};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub struct Request {
    pub method: Method,
    /// The path's segments, decoded.
    pub path: Vec<String>,
    pub query: HashMap<String, String>,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.query.get(name).map(|value| value.parse().unwrap())
    }
}

pub fn reply(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

/// Goes wrong once, on the next request whose method and address hold `on`.
#[derive(Default)]
pub struct Fault {
    pub on: &'static str,
    /// None: the real reply, with the headers added.
    pub status: Option<u16>,
    pub headers: Vec<(&'static str, String)>,
    pub body: &'static str,
    /// The request takes effect all the same.
    pub after_effect: bool,
}

impl Fault {
    pub fn status(on: &'static str, status: u16) -> Self {
        Self { on, status: Some(status), ..Self::default() }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

#[derive(Default)]
struct Script {
    faults: VecDeque<Fault>,
    log: Vec<String>,
}

pub struct Stage<S> {
    pub url: String,
    state: Arc<Mutex<S>>,
    script: Arc<Mutex<Script>>,
    _server: AbortOnDropHandle<()>,
}

impl<S: Send + 'static> Stage<S> {
    pub async fn start(state: S, answer: fn(&mut S, &Request) -> Response) -> Self {
        super::set_up_tls();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (state, script) = (Arc::new(Mutex::new(state)), Arc::new(Mutex::new(Script::default())));
        let shared = (state.clone(), script.clone());
        let handler = move |method: Method, uri: Uri, Query(query), headers, body: Bytes| async move {
            let (mut state, mut script) = (shared.0.lock().unwrap(), shared.1.lock().unwrap());
            let line = format!("{method} {uri}");
            let path = uri.path().split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy().into());
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let request = Request { method, path: path.collect(), query, headers, body };
            let fault = script.faults.pop_front_if(|fault| line.contains(fault.on)).unwrap_or_default();
            let real = (fault.status.is_none() || fault.after_effect).then(|| answer(&mut state, &request));
            let faulty = fault.status.map(|status| (StatusCode::from_u16(status).unwrap(), fault.body).into_response());
            let response = faulty.or(real).unwrap();
            script.log.push(format!("{} {line}", response.status().as_u16()));
            (AppendHeaders(fault.headers), response).into_response()
        };
        let server = tokio::spawn(async { axum::serve(listener, Router::new().fallback(handler)).await.unwrap() });
        Self { url, state, script, _server: AbortOnDropHandle::new(server) }
    }

    pub fn state(&self) -> MutexGuard<'_, S> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, fault: Fault) {
        self.script.lock().unwrap().faults.push_back(fault);
    }

    /// The requests since the last call, as "200 GET /path". Every fault must have been played by now.
    pub fn requests(&self) -> Vec<String> {
        let mut script = self.script.lock().unwrap();
        assert!(script.faults.is_empty(), "no request met the fault on {:?}", script.faults[0].on);
        std::mem::take(&mut script.log)
    }
}
