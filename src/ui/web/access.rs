//! Who may use the server: whoever has the token, and never another site through their browser.

use std::{io::Write, path::Path, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use super::{Site, api::Refusal};
use crate::core::digest::fingerprint;

const COOKIE_SECONDS: u32 = 30 * 24 * 3600;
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

    /// `NAME=VALUE`. A host's ports share their cookies, so two servers there need two names.
    fn cookie(&self) -> (String, String) {
        let derive = |purpose| fingerprint([purpose, self.0.expose_secret()]);
        (format!("atoll-{}", &derive("name")[..4]), derive("value"))
    }
}

fn same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub async fn admit(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let (headers, (name, value)) = (request.headers(), site.token.cookie());
    let bearer = text(headers, "authorization").and_then(|given| given.split_once(' '));
    let cookies = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let is_ours = |cookie: &str| same(cookie.trim(), &format!("{name}={value}"));
    if bearer.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && site.token.is(token))
        || cookies.into_iter().any(|line| line.split(';').any(is_ours))
    {
        next.run(request).await
    } else if request.uri().path() == "/" {
        Redirect::to("sign-in").into_response()
    } else {
        let refusal = Refusal(StatusCode::UNAUTHORIZED, "sign in, or send `Authorization: Bearer TOKEN`".into());
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    }
}

/// `SameSite` is not enough: to a browser, another port of this host is the same site.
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
        // Or nginx would hold the live streams back.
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

pub async fn sign_in(State(site): State<Arc<Site>>, Json(offer): Json<Offer>) -> Result<Response, Refusal> {
    let wrong = || Refusal(StatusCode::UNAUTHORIZED, "That is not this server's token.".into());
    site.token.is(&offer.token).then(|| set_cookie(&site, COOKIE_SECONDS)).ok_or_else(wrong)
}

pub async fn sign_out(State(site): State<Arc<Site>>) -> Response {
    set_cookie(&site, 0)
}

fn set_cookie(site: &Site, seconds: u32) -> Response {
    let (name, value) = site.token.cookie();
    let secure = if site.address.url().scheme() == "https" { "; Secure" } else { "" };
    let cookie = format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}");
    (StatusCode::NO_CONTENT, [(header::SET_COOKIE, cookie)]).into_response()
}
