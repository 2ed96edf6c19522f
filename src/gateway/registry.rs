//! Read-only routes to private package registries.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use axum::{
    body::Body,
    extract::Request,
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use secrecy::{ExposeSecret, SecretString};

use super::upstream::{client, secret_from};
use crate::{
    core::config::{Config, Registry},
    link::PORT,
};

pub const PREFIX: &str = "/registries/";
const INDEX_LIMIT: usize = 128 << 20;

pub struct Registries(BTreeMap<String, Route>);

struct Route {
    registry: Registry,
    token: SecretString,
    client: reqwest::Client,
}

impl Registries {
    pub fn new(config: &Config) -> Result<Self> {
        let mut routes = BTreeMap::new();
        for (name, registry) in &config.registries {
            let token = secret_from(&registry.token_env, &format!("the registry {name}"))?;
            // reqwest drops the credential from a redirect to another host, such as a registry's file store.
            routes.insert(name.clone(), Route { registry: registry.clone(), token, client: client().build()? });
        }
        Ok(Self(routes))
    }

    pub async fn forward(&self, request: Request) -> Result<Response> {
        let rest = &request.uri().path()[PREFIX.len()..];
        let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
        let Route { registry, token, client } = self.0.get(name).context("there is no such registry")?;
        let base = format!("{}/", registry.url);
        let mut url = reqwest::Url::parse(&format!("{base}{path}"))?;
        url.set_query(request.uri().query());
        let decoded_path = path.to_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
        let is_under_base = url.as_str().starts_with(&base) && !decoded_path.contains("../");
        let is_read = [Method::GET, Method::HEAD].contains(request.method());
        if !is_read || !is_under_base {
            let message = "Atoll: this route only reads, and only under the registry's URL\n";
            return Ok((StatusCode::FORBIDDEN, message).into_response());
        }
        let mut outbound = client.request(request.method().clone(), url);
        for name in [header::ACCEPT, header::USER_AGENT] {
            for value in request.headers().get_all(&name) {
                outbound = outbound.header(&name, value);
            }
        }
        let outbound = match &registry.username {
            Some(user) => outbound.basic_auth(user, Some(token.expose_secret())),
            None => outbound.bearer_auth(token.expose_secret()),
        };
        let reply = outbound.send().await.map_err(reqwest::Error::without_url)?;
        tracing::debug!(registry = name, path, status = reply.status().as_u16(), "a registry answered");
        let kind = super::content_type(&reply);
        let is_index = kind.contains("json") || kind.contains("html") || reply.url().path().ends_with("/config.json");
        let response = Response::builder().status(reply.status()).header(header::CONTENT_TYPE, kind);
        if !reply.status().is_success() {
            // An error page may quote the request's headers.
            return Ok(reply.status().into_response());
        } else if !is_index {
            return Ok(response.body(Body::from_stream(reply.bytes_stream()))?);
        }
        // An index names its files by the registry's own address, which the sandbox cannot reach.
        let index = axum::body::to_bytes(Body::from_stream(reply.bytes_stream()), INDEX_LIMIT).await?;
        let index = String::from_utf8_lossy(&index).replace(&base, &format!("http://{PORT}{PREFIX}{name}/"));
        Ok(response.body(index.into())?)
    }
}
