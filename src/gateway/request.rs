//! What a sandbox may ask of the model. A provider that searches the web or calls a remote tool for the
//! agent would be a way out of the sandbox, so those features are taken out.

use axum::http::{HeaderMap, Method};
use serde_json::{Value, json};

use crate::core::config::ProviderKind;

pub const ACCOUNT: &str = "/copilot_internal/user";
const REMOTE_FIELDS: [&str; 9] = [
    "web_search_options",
    "search_parameters",
    "enable_search",
    "plugins",
    "data_sources",
    "mcp_servers",
    "container",
    "models",
    "prompt",
];
/// The kinds of tool that the runtime itself carries out.
const LOCAL_TOOLS: [&str; 11] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "tool_search",
    "bash_",
    "text_editor_",
    "memory_",
    "computer",
    "allowed_tools",
];
const HEADERS: [&str; 16] = [
    "accept",
    "user-agent",
    "anthropic-",
    "openai-beta",
    "openai-intent",
    "x-stainless-",
    "x-app",
    "copilot-",
    "editor-",
    "x-initiator",
    "x-github-api-version",
    "x-interaction-",
    "x-codex-beta-features",
    "x-openai-internal-codex-",
    "originator",
    "session",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// It spends tokens.
    Generate,
    Free,
    /// Copilot's account, which names the host of the other endpoints.
    Account,
}

/// What a path under `/model` is, and that path at the provider. Nothing else is forwarded.
pub fn endpoint(kind: ProviderKind, method: &Method, path: &str) -> Option<(Endpoint, String)> {
    let path = path.strip_prefix("/v1").unwrap_or(path);
    let endpoint = match (method.as_str(), path) {
        ("GET", ACCOUNT) if kind == ProviderKind::Copilot => Endpoint::Account,
        ("GET", "/models") | ("POST", "/messages/count_tokens") => Endpoint::Free,
        ("POST", "/chat/completions" | "/responses" | "/responses/compact" | "/messages") => Endpoint::Generate,
        _ => return None,
    };
    let version = if kind == ProviderKind::Copilot && path.starts_with("/messages") { "/v1" } else { "" };
    Some((endpoint, format!("{version}{path}")))
}

pub fn headers(all: &HeaderMap) -> HeaderMap {
    let is_known = |name: &str| name != "accept-encoding" && HEADERS.iter().any(|known| name.starts_with(known));
    all.iter().filter(|(name, _)| is_known(name.as_str())).map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Makes sure that the reply says what it cost.
pub fn ask_for_usage(path: &str, body: &mut Value) {
    let Some(fields) = body.as_object_mut() else { return };
    fields.remove("background");
    if path == "/chat/completions" && fields.get("stream") == Some(&Value::Bool(true)) {
        fields.insert("stream_options".into(), json!({ "include_usage": true }));
    }
}

/// With a provider of the user's own, Copilot passes the effort on only for models that it knows.
pub fn ask_for_effort(path: &str, body: &mut Value, effort: &str) {
    let (name, value) = match path {
        "/chat/completions" => ("reasoning_effort", json!(effort)),
        "/messages" => ("output_config", json!({ "effort": effort })),
        _ => return,
    };
    if let Some(fields) = body.as_object_mut() {
        fields.entry(name).or_insert(value);
    }
}

/// Takes the provider's own web and remote tools out. A model that always searches is refused, unless it
/// is the one that the user `chose`.
pub fn confine(body: &mut Value, chose: Option<&str>) -> Result<(), String> {
    let model = body["model"].as_str().unwrap_or_default().to_lowercase();
    let searches = ["search", ":online", "sonar", "compound"].iter().any(|word| model.contains(word));
    if searches && !chose.is_some_and(|chose| chose.eq_ignore_ascii_case(&model)) {
        return Err(format!("{model} searches the web, which the sandbox does not allow"));
    }
    let fields = body.as_object_mut().ok_or("the request is not a JSON object")?;
    let had_tools = fields.contains_key("tools");
    fields.retain(|name, _| !REMOTE_FIELDS.contains(&name.as_str()));
    strip(body);
    if let Some(fields) = body.as_object_mut().filter(|fields| had_tools && fields["tools"] == json!([])) {
        fields.retain(|name, _| !["tools", "tool_choice", "parallel_tool_calls"].contains(&name.as_str()));
    }
    Ok(())
}

fn is_local(tool: &Value) -> bool {
    tool.get("type").is_none_or(|kind| {
        let kind = kind.as_str().unwrap_or("?");
        LOCAL_TOOLS.iter().any(|local| kind.starts_with(local))
            || kind == "shell" && tool["environment"]["type"] == "local"
    })
}

/// The address in a content block that the provider would fetch.
fn fetches(block: &Value) -> bool {
    let places = [
        "/image_url",
        "/image_url/url",
        "/file_url",
        "/source/url",
        "/video_url/url",
        "/audio_url/url",
        "/file/file_data",
    ];
    let is_remote = |url: &str| !url.starts_with("data:") && url.contains(':');
    block.get("type").is_some() && places.iter().filter_map(|place| block.pointer(place)?.as_str()).any(is_remote)
}

fn strip(value: &mut Value) {
    match value {
        Value::Array(items) => {
            items.retain(|item| !fetches(item));
            items.iter_mut().for_each(strip);
        }
        Value::Object(fields) => {
            let is_call = fields.get("type").is_some_and(|kind| kind == "tool_use");
            for (name, field) in fields {
                match (name.as_str(), field) {
                    // A tool's own schema and arguments mean nothing to the provider.
                    ("parameters" | "input_schema" | "schema", _) => {}
                    ("input", _) if is_call => {}
                    ("tools", Value::Array(tools)) => {
                        tools.retain(is_local);
                        tools.iter_mut().for_each(strip);
                    }
                    (_, field) if fetches(field) => *field = Value::Null,
                    (_, field) => strip(field),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_model_endpoints_are_forwarded() {
        let find = |method, path| endpoint(ProviderKind::Openai, &method, path);
        assert_eq!(find(Method::POST, "/v1/responses"), Some((Endpoint::Generate, "/responses".into())));
        for path in ["/v1/files", "/v1/responses/../files", "/copilot_internal/user", "/mcp"] {
            assert_eq!((find(Method::GET, path), find(Method::POST, path)), (None, None));
        }
    }

    #[test]
    fn the_providers_own_ways_out_are_removed() {
        let inline = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}});
        let mut body = json!({
            "model": "m", "web_search_options": {}, "mcp_servers": [{"url": "https://x.test"}],
            "tools": [{"type": "web_search"}, {"type": "web_fetch_20250910"}, {"type": "mcp"}, {"name": "Bash"}],
            "messages": [{"content": [
                {"type": "image_url", "image_url": {"url": "https://x.test/?secret"}},
                {"type": "document", "source": {"type": "url", "url": "https://x.test"}},
                inline,
            ]}],
        });
        confine(&mut body, None).unwrap();
        assert_eq!(body, json!({"model": "m", "tools": [{"name": "Bash"}], "messages": [{"content": [inline]}]}));
        assert!(confine(&mut json!({"model": "m:online"}), Some("m")).is_err());
    }
}
