//! GitHub Copilot, through its SDK. The runtime is slow to start, so one process serves all of an issue's
//! turns, each in a session of its own.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use github_copilot_sdk::{
    Client,
    session::Session,
    subscription::RecvErrorKind,
    types::{McpHttpServerConfig, McpServerConfig, ProviderConfig, SessionConfig},
};
use serde_json::{Value, json};
use tokio::process::Child;

use super::{Agent, OutputSink, model_url, process::Launcher, str_at, tools_url};
use crate::{
    core::{
        config::{ProviderKind, WireApi},
        event::Stream,
    },
    link::{AgentSetup, Iteration, PLACEHOLDER_KEY, WORKTREE},
};

/// How long the runtime may take to go on after an answer that called no tool.
const AFTERTHOUGHT: Duration = Duration::from_secs(2);
const ATOLLS_TOOLS: [&str; 6] =
    ["list_open_issues", "list_generated_tasks", "update_tasks", "get_progress_summary", "search_progress", "blocked"];

pub struct Copilot {
    setup: AgentSetup,
    launcher: Launcher,
    runtime: Option<(Client, Child)>,
}

impl Copilot {
    pub async fn start(setup: AgentSetup, launcher: Launcher) -> Result<Self> {
        // Without it the runtime starts, and then every shell command fails.
        launcher.command("bash").arg("--version").output().await.context("Copilot needs `bash` in the image")?;
        let mut copilot = Self { setup, launcher, runtime: None };
        copilot.client().await?;
        Ok(copilot)
    }

    async fn client(&mut self) -> Result<Client> {
        if let Some((client, _)) = &self.runtime {
            return Ok(client.clone());
        }
        let mut command = self.launcher.command(&self.setup.program);
        command
            .args(["--server", "--stdio", "--no-auto-update", "--no-auto-login"])
            .stderr(std::process::Stdio::null());
        if self.setup.provider == Some(ProviderKind::Copilot) {
            command
                .args(["--auth-token-env", "ATOLL_MODEL_KEY"])
                .env("ATOLL_MODEL_KEY", format!("gho_{PLACEHOLDER_KEY}"));
            command.env("COPILOT_API_URL", model_url()).env("COPILOT_DEBUG_GITHUB_API_URL", model_url());
        } else {
            command.env("COPILOT_OFFLINE", "true").env("COPILOT_PROVIDER_BASE_URL", model_url());
            command.envs(self.setup.agent.model.iter().map(|model| ("COPILOT_MODEL", model)));
        }
        let mut child = self.launcher.spawn(&mut command)?;
        let (stdout, stdin) = child.stdout.take().zip(child.stdin.take()).context("has no pipes")?;
        let client = Client::from_streams(stdout, stdin, WORKTREE.into())?;
        client.verify_protocol_version().await.context("did not start")?;
        self.runtime = Some((client.clone(), child));
        Ok(client)
    }

    async fn in_new_session(&mut self, prompt: &str, sink: OutputSink) -> Result<String> {
        let client = self.client().await?;
        let session = client.create_session(self.session_config()).await.context("could not open a session")?;
        let (_, runtime) = self.runtime.as_mut().context("is not running")?;
        let said = tokio::select! {
            said = converse(&session, prompt, sink) => said?,
            status = runtime.wait() => bail!("exited with status {}", super::process::code(status?)),
        };
        // The SDK's own way to end a session is newer than the pinned runtime.
        client.call("session.destroy", Some(json!({ "sessionId": session.id() }))).await.context("did not end")?;
        Ok(said)
    }

    fn session_config(&self) -> SessionConfig {
        let agent = &self.setup.agent;
        let tools = McpHttpServerConfig { url: tools_url(), tools: Some(vec!["*".into()]), ..Default::default() };
        let mut config = SessionConfig::default().approve_all_permissions();
        // GitHub's names are in lower case, and Coralph's users write them as "GPT-5.1-Codex".
        let is_subscribed = self.setup.provider == Some(ProviderKind::Copilot);
        config.model = agent.model.clone().map(|model| if is_subscribed { model.to_lowercase() } else { model });
        config.reasoning_effort = agent.reasoning_effort.clone();
        config.streaming = Some(true);
        config.working_directory = Some(WORKTREE.into());
        config.mcp_servers = Some([("atoll".to_owned(), McpServerConfig::Http(tools))].into_iter().collect());
        // The prompt relies on Atoll's tools, so they are always allowed.
        config.available_tools = tools_named(&agent.allow_tools)
            .map(|names| [names, ATOLLS_TOOLS.map(|name| format!("atoll-{name}")).into()].concat());
        config.excluded_tools = tools_named(&agent.deny_tools);
        config.provider = self.setup.provider.filter(|&kind| kind != ProviderKind::Copilot).map(|kind| {
            let mut provider = ProviderConfig::default();
            provider.provider_type = Some(if kind == ProviderKind::Anthropic { "anthropic" } else { "openai" }.into());
            provider.wire_api = (self.setup.wire_api == Some(WireApi::Responses)).then(|| "responses".into());
            provider.base_url = model_url();
            provider.api_key = Some(PLACEHOLDER_KEY.into());
            provider
        });
        config
    }
}

/// Takes tools' own names, and the kinds of permission that Coralph's users write. None for no words.
fn tools_named(words: &[String]) -> Option<Vec<String>> {
    let names = words.iter().flat_map(|word| match word.to_lowercase().as_str() {
        "shell" | "bash" => vec!["bash", "read_bash", "write_bash", "stop_bash", "list_bash"],
        "write" => vec!["create", "edit", "apply_patch", "str_replace_editor"],
        "read" => vec!["view", "grep", "rg", "glob"],
        "url" => vec!["web_fetch"],
        _ => vec![word.as_str()],
    });
    (!words.is_empty()).then(|| names.map(String::from).collect())
}

/// The model that the subscription itself offers first.
async fn services_default() -> Option<String> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().ok()?;
    let listing: Value = client.get(model_url() + "/models").send().await.ok()?.json().await.ok()?;
    Some(listing["data"].as_array()?.iter().find(|model| model["is_chat_default"] == true)?["id"].as_str()?.into())
}

#[async_trait]
impl Agent for Copilot {
    async fn turn(&mut self, iteration: &Iteration, sink: OutputSink) -> Result<String> {
        match self.in_new_session(&iteration.prompt, sink.clone()).await {
            // The runtime's default is built into it, and a plan may lack that model or GitHub may retire it.
            Err(error) if self.setup.agent.model.is_none() && error.to_string().contains("No model available") => {
                let model = services_default().await.context("has no default model on this plan; pass --model")?;
                sink.say(Stream::Output, &format!("Using {model}, the subscription's default model.\n")).await;
                self.setup.agent.model = Some(model);
                self.in_new_session(&iteration.prompt, sink).await
            }
            said => said,
        }
    }

    fn rest(&mut self, finished: bool) {
        if !finished {
            self.runtime = None;
        }
        self.launcher.kill_all_but(self.runtime.as_ref().and_then(|(_, runtime)| runtime.id()));
    }
}

async fn converse(session: &Session, prompt: &str, mut sink: OutputSink) -> Result<String> {
    let mut events = session.subscribe();
    session.send(prompt).await.context("did not take the prompt")?;
    let (mut said, mut has_answered, mut is_resting, mut helpers) = (String::new(), false, false, 0);
    loop {
        // A session is not idle while a command of its own runs in the background, and a server runs for ever.
        let next = tokio::select! {
            next = events.recv() => next,
            () = tokio::time::sleep(AFTERTHOUGHT), if is_resting && helpers <= 0 => return Ok(said),
        };
        let event = match next {
            Ok(event) => event,
            Err(error) if matches!(error.kind(), RecvErrorKind::Lagged(_)) => continue,
            Err(_) => bail!("closed its session"),
        };
        let data = &event.data;
        let is_own = event.agent_id.is_none() && data["parentToolCallId"].is_null();
        match event.event_type.as_str() {
            "assistant.reasoning_delta" => sink.say(Stream::Reasoning, str_at(data, "/deltaContent")).await,
            "assistant.message_delta" => sink.say(Stream::Text, str_at(data, "/deltaContent")).await,
            "assistant.message_start" => sink.end_message().await,
            "assistant.message" if is_own => {
                said = str_at(data, "/content").to_owned();
                has_answered = data["toolRequests"].as_array().is_none_or(Vec::is_empty);
                sink.end_message().await;
            }
            "assistant.turn_start" if is_own => (has_answered, is_resting) = (false, false),
            "assistant.turn_end" if is_own => is_resting = has_answered,
            "subagent.started" => helpers += 1,
            "subagent.completed" | "subagent.failed" => helpers -= 1,
            "tool.execution_start" => sink.tool_started(str_at(data, "/toolName"), &data["arguments"]).await,
            "tool.execution_complete" => {
                let output = data["error"]["message"].as_str().unwrap_or(str_at(data, "/result/content"));
                let quiet = output.rsplit_once("<shellId: ").filter(|(_, end)| end.ends_with(" exit code 0>"));
                sink.tool_ended(quiet.map_or(output, |(output, _)| output)).await
            }
            "session.error" if is_own && !event.is_transient_error() => bail!("failed: {}", str_at(data, "/message")),
            "session.idle" if is_own => return Ok(said),
            _ => {}
        }
    }
}
