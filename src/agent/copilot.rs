//! GitHub Copilot, through its SDK. The runtime is slow to start, so one process serves all of an issue's
//! turns, each in a session of its own.

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use github_copilot_sdk::{
    Client,
    session::Session,
    subscription::RecvErrorKind,
    types::{McpHttpServerConfig, McpServerConfig, ProviderConfig, SessionConfig},
};
use serde_json::json;
use tokio::process::Child;

use super::{Agent, Voice, model_url, process::Launcher, str_at, tools_url};
use crate::{
    core::{
        config::{ProviderKind, WireApi},
        event::Stream,
    },
    link::{AgentSetup, Iteration, PLACEHOLDER_KEY, WORKTREE},
};

pub struct Copilot {
    setup: AgentSetup,
    launcher: Launcher,
    runtime: Option<(Client, Child)>,
}

impl Copilot {
    pub async fn start(setup: AgentSetup, launcher: Launcher) -> Result<Self> {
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

    fn session_config(&self) -> SessionConfig {
        let agent = &self.setup.agent;
        let tools = McpHttpServerConfig { url: tools_url(), tools: Some(vec!["*".into()]), ..Default::default() };
        let mut config = SessionConfig::default().approve_all_permissions();
        config.model = agent.model.clone();
        config.reasoning_effort = agent.reasoning_effort.clone();
        config.streaming = Some(true);
        config.working_directory = Some(WORKTREE.into());
        config.mcp_servers = Some([("atoll".to_owned(), McpServerConfig::Http(tools))].into_iter().collect());
        config.available_tools = Some(agent.allow_tools.clone()).filter(|names| !names.is_empty());
        config.excluded_tools = Some(agent.deny_tools.clone()).filter(|names| !names.is_empty());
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

#[async_trait]
impl Agent for Copilot {
    async fn turn(&mut self, iteration: &Iteration, voice: Voice) -> Result<String> {
        let client = self.client().await?;
        let session = client.create_session(self.session_config()).await.context("could not open a session")?;
        let (_, runtime) = self.runtime.as_mut().context("is not running")?;
        let said = tokio::select! {
            said = converse(&session, &iteration.prompt, voice) => said?,
            status = runtime.wait() => bail!("exited with status {}", super::process::code(status?)),
        };
        // The SDK's own way to end a session is newer than the pinned runtime.
        client.call("session.destroy", Some(json!({ "sessionId": session.id() }))).await.context("did not end")?;
        Ok(said)
    }

    fn rest(&mut self, finished: bool) {
        if !finished {
            self.runtime = None;
            self.launcher.kill_all();
        }
    }
}

async fn converse(session: &Session, prompt: &str, mut voice: Voice) -> Result<String> {
    let mut events = session.subscribe();
    session.send(prompt).await.context("did not take the prompt")?;
    let mut said = String::new();
    loop {
        let event = match events.recv().await {
            Ok(event) => event,
            Err(error) if matches!(error.kind(), RecvErrorKind::Lagged(_)) => continue,
            Err(_) => bail!("closed its session"),
        };
        let data = &event.data;
        let is_own = event.agent_id.is_none() && data["parentToolCallId"].is_null();
        match event.event_type.as_str() {
            "assistant.reasoning_delta" => voice.say(Stream::Reasoning, str_at(data, "/deltaContent")).await,
            "assistant.message_delta" => voice.say(Stream::Text, str_at(data, "/deltaContent")).await,
            "assistant.message" if is_own => said = str_at(data, "/content").to_owned(),
            "tool.execution_start" => voice.tool_started(str_at(data, "/toolName"), &data["arguments"]).await,
            "tool.execution_complete" => voice.tool_ended(str_at(data, "/result/content")).await,
            "session.error" if is_own => bail!("failed: {}", str_at(data, "/message")),
            "session.idle" if is_own => return Ok(said),
            _ => {}
        }
    }
}
