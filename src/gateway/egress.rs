//! The proxy that passes `allow_hosts` only, through the user's own proxy if they have one.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, Method, Uri, header},
    response::Response,
};
use hyper_util::{
    client::proxy::matcher::{Intercept, Matcher},
    rt::TokioIo,
};
use tokio::net::TcpStream;

use crate::core::hosts::{self, HostRule, Reach};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);

pub struct Egress {
    rules: Vec<HostRule>,
    proxies: Matcher,
}

enum Route {
    /// The addresses that were checked, so that a second lookup cannot give others.
    Direct(Vec<SocketAddr>),
    Proxied(Intercept),
}

impl Egress {
    pub fn new(rules: &[HostRule]) -> Self {
        Self { rules: rules.to_vec(), proxies: Matcher::from_env() }
    }

    /// A refusal is the rule that would have allowed the request.
    pub async fn pass(&self, request: Request) -> Result<Response, HostRule> {
        let is_tunnel = request.method() == Method::CONNECT;
        let host = request.uri().host().unwrap_or_default().to_owned();
        let port = request.uri().port_u16().unwrap_or(if is_tunnel { 443 } else { 80 });
        let route = self.route(&host, port, is_tunnel).await.ok_or_else(|| HostRule::exactly(&host, port))?;
        let passed = if is_tunnel { tunnel(request, route).await } else { relay(request, route).await };
        Ok(passed.with_context(|| format!("cannot reach {host}:{port}")).unwrap_or_else(super::bad_gateway))
    }

    async fn route(&self, host: &str, port: u16, is_tunnel: bool) -> Option<Route> {
        // A name that is not allowed is never looked up: a lookup would carry it out.
        let reach = Some(hosts::reach(&self.rules, host, port)).filter(|&reach| reach != Reach::Nowhere)?;
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
        let addresses: Vec<_> = found.into_iter().flatten().collect();
        addresses.iter().all(|address| reach.covers(address.ip())).then_some(())?;
        let uri: Uri = format!("{}://{host}:{port}", if is_tunnel { "https" } else { "http" }).parse().ok()?;
        Some(self.proxies.intercept(&uri).map_or(Route::Direct(addresses), Route::Proxied))
    }
}

async fn connect(route: &Route) -> Result<TcpStream> {
    let stream = async {
        match route {
            Route::Direct(addresses) => TcpStream::connect(&addresses[..]).await,
            Route::Proxied(proxy) => {
                TcpStream::connect((proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80))).await
            }
        }
    };
    let stream = tokio::time::timeout(CONNECT_LIMIT, stream).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn tunnel(request: Request, route: Route) -> Result<Response> {
    let mut outside: Box<dyn crate::link::Duplex> = match route {
        Route::Direct(_) => Box::new(connect(&route).await?),
        Route::Proxied(_) => {
            let reply = relay(Request::connect(request.uri()).body(Body::empty())?, route).await?;
            ensure!(reply.status().is_success(), "your proxy answered {}", reply.status());
            Box::new(TokioIo::new(hyper::upgrade::on(reply).await?))
        }
    };
    tokio::spawn(async move {
        if let Ok(inside) = hyper::upgrade::on(request).await {
            _ = tokio::io::copy_bidirectional_with_sizes(&mut TokioIo::new(inside), &mut outside, 64 << 10, 64 << 10)
                .await;
        }
    });
    Ok(Response::default())
}

async fn relay(mut request: Request, route: Route) -> Result<Response> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(connect(&route).await?)).await?;
    tokio::spawn(connection.with_upgrades());
    // The sandbox's own Host header could name another site on the same server.
    let host = HeaderValue::from_str(request.uri().authority().map_or("", |authority| authority.as_str()))?;
    request.headers_mut().insert(header::HOST, host);
    request.headers_mut().remove("proxy-connection");
    request.headers_mut().remove(header::PROXY_AUTHORIZATION);
    match &route {
        Route::Direct(_) => {
            *request.uri_mut() = request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?
        }
        Route::Proxied(proxy) => {
            request.headers_mut().extend(proxy.basic_auth().map(|auth| (header::PROXY_AUTHORIZATION, auth.clone())))
        }
    }
    Ok(sender.send_request(request).await?.map(Body::new))
}
