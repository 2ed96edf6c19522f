//! Codex, started afresh for each turn.

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde_json::{Value, json};

use super::{Agent, OutputSink, model_url, process::Launcher, str_at, tools_url};
use crate::{
    core::event::Stream,
    link::{AgentSetup, Iteration, PLACEHOLDER_KEY},
};

pub struct Codex {
    pub setup: AgentSetup,
    pub launcher: Launcher,
}

impl Codex {
    fn command(&self) -> tokio::process::Command {
        let agent = &self.setup.agent;
        let mut settings = vec![
            ("model_provider", "atoll".to_owned()),
            ("model_providers.atoll.name", "atoll".into()),
            ("model_providers.atoll.base_url", model_url() + "/v1"),
            ("model_providers.atoll.env_key", "ATOLL_MODEL_KEY".into()),
            ("model_providers.atoll.wire_api", "responses".into()),
            ("mcp_servers.atoll.url", tools_url()),
        ];
        settings.extend(agent.model.clone().map(|model| ("model", model)));
        settings.extend(agent.reasoning_effort.clone().map(|effort| ("model_reasoning_effort", effort)));
        let mut command = self.launcher.command(&self.setup.program);
        command.args(["exec", "--json", "--ephemeral", "--disable", "plugins", "--disable", "apps"]);
        command.args(["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]);
        command.args(["-c", "analytics.enabled=false", "-c", "mcp_servers.atoll.required=true"]);
        // A login shell resets PATH, and with it loses the image's toolchains.
        command.args(["-c", "allow_login_shell=false"]);
        for (key, value) in settings {
            command.arg("-c").arg(format!("{key}={}", toml::Value::from(value)));
        }
        command.arg("-").env("ATOLL_MODEL_KEY", PLACEHOLDER_KEY);
        command
    }
}

/// What the model asked to run, without the shell and the quotes that Codex puts around it.
fn script(command: &str) -> String {
    match shlex::split(command).as_deref() {
        Some([_, flag, script]) if flag == "-c" => script.clone(),
        _ => command.into(),
    }
}

#[async_trait]
impl Agent for Codex {
    async fn turn(&mut self, iteration: &Iteration, mut sink: OutputSink) -> Result<String> {
        // Codex cannot move what its first start left in the image's layer, and would say so in every turn.
        if let Some(home) = dirs::home_dir() {
            _ = std::fs::remove_dir_all(home.join(".codex/tmp"));
        }
        let mut conversation = self.launcher.converse(&mut self.command(), &iteration.prompt, &sink)?;
        let mut said = String::new();
        while let Some(line) = conversation.line().await {
            let event: Value = serde_json::from_str(&line).unwrap_or_default();
            let item = &event["item"];
            match (str_at(&event, "/type"), str_at(item, "/type")) {
                ("item.started", "command_execution") => {
                    sink.tool_started("shell", &json!(script(str_at(item, "/command")))).await
                }
                ("item.started", "mcp_tool_call") => sink.tool_started(str_at(item, "/tool"), &item["arguments"]).await,
                ("item.completed", "command_execution") => sink.tool_ended(str_at(item, "/aggregated_output")).await,
                ("item.completed", "mcp_tool_call") => sink.tool_ended(str_at(item, "/result/content/0/text")).await,
                ("item.completed", "file_change") => {
                    sink.tool_started("edit", &json!(str_at(item, "/changes/0/path"))).await;
                    sink.tool_ended("").await;
                }
                ("item.completed", "reasoning") => {
                    sink.say(Stream::Reasoning, &format!("{}\n", str_at(item, "/text"))).await
                }
                ("item.completed", "agent_message") => {
                    said = format!("{}\n", str_at(item, "/text"));
                    sink.say(Stream::Text, &said).await;
                }
                ("turn.failed", _) => bail!("failed: {}", str_at(&event, "/error/message")),
                _ => {}
            }
        }
        conversation.end().await.map(|()| said)
    }

    fn rest(&mut self, _finished: bool) {
        self.launcher.kill_all();
    }
}
