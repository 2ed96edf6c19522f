//! Accepting connections, and keeping their number so low that the coordinator has file descriptors left.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, extract::Request};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};
use tower::ServiceExt;

/// How long a connection may take to send a request's head. A reply may take any time, as an event stream does.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_CONNECTIONS: usize = 256;

/// Whether a connection has shown the token. Each request carries that of its connection as an extension.
#[derive(Clone, Default)]
pub struct SignedIn(Arc<AtomicBool>);

impl SignedIn {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

struct Connection {
    task: JoinHandle<()>,
    signed_in: SignedIn,
}

/// At the limit, a new connection replaces the oldest one that has not shown the token, or else the oldest of all.
/// If it had to wait instead, a real client would wait behind every silent connection.
pub async fn serve(listener: TcpListener, router: Router) {
    let limit = connection_limit();
    let mut open: Vec<Connection> = Vec::new();
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= limit {
            let oldest = open.iter().position(|connection| !connection.signed_in.get()).unwrap_or(0);
            close(open.remove(oldest)).await;
        }
        let signed_in = SignedIn::default();
        let task = tokio::spawn(answer(socket, router.clone(), signed_in.clone()));
        open.push(Connection { task, signed_in });
    }
}

/// Returns once its socket is closed.
async fn close(connection: Connection) {
    connection.task.abort();
    if let Err(error) = connection.task.await {
        tracing::debug!("closed a connection to make room for another: {error}");
    }
}

async fn answer(socket: TcpStream, router: Router, signed_in: SignedIn) {
    let service = service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(signed_in.clone());
        router.clone().oneshot(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    if let Err(error) = http.serve_connection(TokioIo::new(socket), service).await {
        tracing::debug!("a connection to the dashboard ended: {error}");
    }
}

/// No more than a quarter of the files that this process may have open.
fn connection_limit() -> usize {
    #[cfg(unix)]
    if let Ok((files, _)) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE) {
        return (files / 4).clamp(1, MOST_CONNECTIONS as _) as usize;
    }
    MOST_CONNECTIONS
}
