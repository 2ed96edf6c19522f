//! Who may use the server: whoever has the token, and never another site through their browser.
//!
//! There is no cookie, since a browser would send it to every port of the host, where landed code may be listening.

use std::{io::Write, path::Path, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::{Site, api::Refusal, connections::SignedIn};
use crate::core::digest::fingerprint;

/// With Trusted Types required and no policy allowed, the browser itself refuses to parse a string as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

#[derive(Clone)]
pub struct Token(pub SecretString);

impl Token {
    /// The token that was made on the first start, or else a new one.
    pub fn kept_in(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("token");
        if let Some(token) = std::fs::read_to_string(&path).ok().filter(|token| !token.trim().is_empty()) {
            return Ok(Self(token.trim().into()));
        }
        let mut random = [0; 24];
        getrandom::fill(&mut random)?;
        let token = hex::encode(random);
        let keep = || {
            std::fs::create_dir_all(state_dir)?;
            // Only its owner can read a temporary file.
            let mut draft = tempfile::NamedTempFile::new_in(state_dir)?;
            writeln!(draft, "{token}")?;
            anyhow::Ok(draft.persist(&path)?)
        };
        keep().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self(token.into()))
    }

    fn is(&self, offered: &str) -> bool {
        // Hashed, so that the time taken does not tell its length either.
        same(&fingerprint([offered.trim()]), &fingerprint([self.0.expose_secret()]))
    }

    /// What a browser keeps and sends in place of the token, which may not be fit for a header.
    fn browser_credential(&self) -> String {
        fingerprint(["browser", self.0.expose_secret()])
    }
}

fn same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub async fn admit(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let authorization = text(request.headers(), "authorization").and_then(|given| given.split_once(' '));
    let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    if bearer.is_some_and(|(_, given)| site.token.is(given) || same(given, &site.token.browser_credential())) {
        if let Some(signed_in) = request.extensions().get::<SignedIn>() {
            signed_in.set();
        }
        next.run(request).await
    } else {
        let refusal = Refusal(StatusCode::UNAUTHORIZED, "sign in, or send `Authorization: Bearer TOKEN`".into());
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    }
}

/// A browser counts another port of this host as the same site, so the test is for the same origin.
fn is_from_elsewhere(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        (Some(site), _) => site != "same-origin",
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) != text(headers, "host"),
        (None, None) => false,
    }
}

pub async fn shield(request: Request, next: Next) -> Response {
    let mut response = if !request.method().is_safe() && is_from_elsewhere(request.headers()) {
        Refusal(StatusCode::FORBIDDEN, "this request came from another site".into()).into_response()
    } else {
        next.run(request).await
    };
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
        // Without this, nginx would buffer the event streams.
        ("x-accel-buffering", "no"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[derive(Deserialize)]
pub struct Offer {
    token: String,
}

pub async fn sign_in(State(site): State<Arc<Site>>, Json(offer): Json<Offer>) -> Result<Json<Value>, Refusal> {
    if site.token.is(&offer.token) {
        Ok(Json(json!({ "credential": site.token.browser_credential() })))
    } else {
        Err(Refusal(StatusCode::UNAUTHORIZED, "That is not this server's token.".into()))
    }
}
