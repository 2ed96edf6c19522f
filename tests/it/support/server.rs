//! `atoll serve` on a free port, and a client for it.

use reqwest::{Client, RequestBuilder, redirect::Policy};
use serde_json::{Value, json};

use super::{
    gitea::eventually,
    repo::{Repo, Running},
};

pub const TOKEN: &str = "dummy-dashboard-token";

pub struct Api {
    pub url: String,
    pub token: String,
}

/// Returns once it listens, which is before it works.
pub fn serve(repo: &Repo, address: &str) -> (Running, Api) {
    let mut server = repo.spawn(&["serve", "--listen", address]);
    let notice = server.until(json!({ "event": "notice" }));
    let url = notice["text"].as_str().unwrap().strip_prefix("The dashboard is at ").unwrap().into();
    let given = repo.env.iter().find(|(name, _)| name == "ATOLL_TOKEN").map(|(_, token)| token.clone());
    (server, Api { url, token: given.unwrap_or_else(|| repo.read(".git/atoll/token").trim().into()) })
}

impl Api {
    /// A request such as `"GET /healthz"`, with no token.
    pub fn request(&self, call: &str) -> RequestBuilder {
        super::set_up_tls();
        let (method, path) = call.split_once(' ').unwrap();
        let client = Client::builder().no_proxy().redirect(Policy::none()).build().unwrap();
        client.request(method.parse().unwrap(), format!("{}{path}", self.url))
    }

    pub async fn text(&self, path: &str) -> reqwest::Result<String> {
        self.request(&format!("GET {path}")).bearer_auth(&self.token).send().await?.error_for_status()?.text().await
    }

    pub async fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.text(path).await.unwrap()).unwrap()
    }

    pub async fn post(&self, path: &str, body: Value) -> u16 {
        let request = self.request(&format!("POST {path}")).bearer_auth(&self.token).json(&body);
        request.send().await.unwrap().status().as_u16()
    }

    /// Waits until the part of `/api/status` at this JSON pointer has this value.
    pub async fn until(&self, pointer: &str, value: Value) {
        eventually(&format!("{pointer} to be {value}"), async || {
            let status: Value = serde_json::from_str(&self.text("/api/status").await.ok()?).unwrap();
            (status.pointer(pointer) == Some(&value)).then_some(())
        })
        .await;
    }
}
