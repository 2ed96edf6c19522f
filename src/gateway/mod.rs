//! The host's side of a sandbox's loopback port: the model gateway, the egress proxy and private registries.
//! Credentials are added here, and never cross the link.

mod egress;
mod meter;
pub mod model;
mod registry;
mod request;
pub mod upstream;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use hyper_util::rt::TokioIo;
use tower::ServiceExt;

use crate::{
    core::{config::Config, hosts::HostRule},
    link,
};

/// How many refused hosts are remembered for one sandbox.
const REFUSAL_LIMIT: usize = 50;

/// What every sandbox of a run may reach.
pub struct Network {
    egress: egress::Egress,
    registries: registry::Registries,
}

impl Network {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            egress: egress::Egress::new(&config.sandbox.allow_hosts),
            registries: registry::Registries::new(config)?,
        })
    }
}

/// One sandbox's port.
pub struct Port {
    network: Arc<Network>,
    /// The model and the tools. A verifier has none.
    routes: Mutex<Router>,
    refused: Mutex<Vec<HostRule>>,
}

impl Port {
    pub fn new(network: Arc<Network>) -> Self {
        Self { network, routes: Mutex::default(), refused: Mutex::default() }
    }

    pub fn offer(&self, routes: Router) {
        *self.routes.lock().unwrap_or_else(PoisonError::into_inner) = routes;
    }

    /// The rules that would have allowed what was refused since the last call.
    pub fn take_refusals(&self) -> Vec<HostRule> {
        std::mem::take(&mut self.refused.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub async fn serve(self: Arc<Self>, connection: link::Stream) {
        let service = hyper::service::service_fn(|request: Request<_>| {
            let port = self.clone();
            async move { Ok::<_, Infallible>(port.answer(request.map(Body::new)).await) }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        _ = server.max_buf_size(128 << 10).serve_connection(TokioIo::new(connection), service).with_upgrades().await;
    }

    async fn answer(&self, request: Request) -> Response {
        let is_for_elsewhere = request.uri().authority().is_some_and(|authority| authority != link::PORT);
        if request.method() == Method::CONNECT || is_for_elsewhere {
            self.network.egress.pass(request).await.unwrap_or_else(|refusal| self.refuse(refusal))
        } else if request.uri().path().starts_with(registry::PREFIX) {
            self.network.registries.pass(request).await.unwrap_or_else(bad_gateway)
        } else {
            let routes = self.routes.lock().unwrap_or_else(PoisonError::into_inner).clone();
            routes.oneshot(request).await.into_response()
        }
    }

    fn refuse(&self, rule: HostRule) -> Response {
        let advice = advice(std::slice::from_ref(&rule));
        let mut refused = self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        if refused.len() < REFUSAL_LIMIT && !refused.contains(&rule) {
            refused.push(rule);
        }
        let mut response = (StatusCode::FORBIDDEN, format!("{advice}\n")).into_response();
        // Of a refused tunnel, most clients show only the status line.
        if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(advice) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}

/// Names what was refused, and the line that would allow it.
pub fn advice(refused: &[HostRule]) -> String {
    let hosts = refused.iter().map(|rule| format!("{:?}", rule.to_string())).collect::<Vec<_>>().join(", ");
    format!("The sandbox refused a connection. To allow it, add to [sandbox] in atoll.toml: allow_hosts = [{hosts}]")
}

/// Whether none of these exact rules would open the user's own network.
pub async fn are_public(rules: &[HostRule]) -> bool {
    let is_public = async |rule: &HostRule| {
        let found = tokio::net::lookup_host((rule.host(), 0)).await;
        found.into_iter().flatten().all(|address| crate::core::hosts::Reach::Public.covers(address.ip()))
    };
    futures::future::join_all(rules.iter().map(is_public)).await.into_iter().all(|is_public| is_public)
}

fn bad_gateway(error: anyhow::Error) -> Response {
    (StatusCode::BAD_GATEWAY, format!("Atoll: {error:#}\n")).into_response()
}
