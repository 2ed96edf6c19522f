//! What the gateway learns about a Copilot subscription from the replies that pass through it.

use std::collections::HashMap;

use axum::http::HeaderMap;
use serde_json::{Value, json};

use crate::{gateway::request::Endpoint, link::PORT};

#[derive(Default)]
pub struct Subscription {
    /// The address that serves the models. It is None until the account has been read.
    pub api: Option<String>,
    /// How many premium requests one prompt costs, by model.
    premium_multipliers: HashMap<String, f64>,
    is_billed_by_token: bool,
}

impl Subscription {
    /// Reads the account or the list of models, and returns the reply as a sandbox may see it.
    pub fn learn_from(&mut self, endpoint: Endpoint, mut reply: Value) -> Value {
        if endpoint == Endpoint::Account
            && let Some(account) = reply.as_object_mut()
        {
            // The runtime must send its requests to the gateway, and must not see the account's tokens.
            let endpoints = account.insert("endpoints".into(), json!({ "api": format!("http://{PORT}/model") }));
            let api = endpoints.as_ref().and_then(|endpoints| endpoints["api"].as_str());
            self.api = Some(api.unwrap_or("https://api.githubcopilot.com").trim_end_matches('/').into());
            self.is_billed_by_token = account.get("token_based_billing") == Some(&Value::Bool(true));
            account.retain(|name, _| !name.contains("token") && !name.contains("tracking"));
        }
        for model in reply["data"].as_array().into_iter().flatten() {
            if let Some(name) = model["id"].as_str()
                && let Some(multiplier) = model["billing"]["multiplier"].as_f64()
            {
                self.premium_multipliers.insert(name.to_owned(), multiplier);
            }
        }
        reply
    }

    /// Copilot's older plans charge for a prompt, and not for the tool calls that follow it.
    pub fn premium_requests(&self, headers: &HeaderMap, body: &Value) -> f64 {
        let is_prompt = headers.get("x-initiator").is_none_or(|initiator| initiator == "user");
        if self.is_billed_by_token || !is_prompt {
            return 0.0;
        }
        let multiplier = body["model"].as_str().and_then(|model| self.premium_multipliers.get(model));
        multiplier.copied().unwrap_or(1.0)
    }
}
