//! Claude Code, started afresh for each turn.

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;
use serde_json::{Value, json};

use super::{Agent, OutputSink, model_url, process::Launcher, str_at, tools_url};
use crate::{
    core::event::Stream,
    link::{AgentSetup, Iteration, PLACEHOLDER_KEY},
};

/// They would take the work off its branch, or put it off until after the iteration.
const UNFIT_TOOLS: [&str; 8] = [
    "Monitor",
    "EnterWorktree",
    "ExitWorktree",
    "CronCreate",
    "CronDelete",
    "CronList",
    "ScheduleWakeup",
    "RemoteTrigger",
];

pub struct Claude {
    pub setup: AgentSetup,
    pub launcher: Launcher,
}

impl Claude {
    fn command(&self) -> tokio::process::Command {
        let agent = &self.setup.agent;
        let tools = json!({ "mcpServers": { "atoll": { "type": "http", "url": tools_url() } } });
        let mut command = self.launcher.command(&self.setup.program);
        command.args(["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]);
        command.args(["--dangerously-skip-permissions", "--no-session-persistence", "--strict-mcp-config"]);
        command.arg(format!("--mcp-config={tools}"));
        command.args(agent.model.iter().map(|model| format!("--model={model}")));
        command.args(agent.reasoning_effort.iter().map(|effort| format!("--effort={effort}")));
        command.args((!agent.allow_tools.is_empty()).then(|| format!("--tools={}", agent.allow_tools.join(","))));
        // The gateway takes the search out of WebSearch's request, so its results would be made up.
        let unfit = UNFIT_TOOLS.into_iter().chain((!agent.provider_tools).then_some("WebSearch"));
        let denied: Vec<_> = unfit.chain(agent.deny_tools.iter().map(String::as_str)).collect();
        command.arg(format!("--disallowedTools={}", denied.join(",")));
        let key = if self.setup.subscription { "CLAUDE_CODE_OAUTH_TOKEN" } else { "ANTHROPIC_API_KEY" };
        command.env("ANTHROPIC_BASE_URL", model_url()).env(key, PLACEHOLDER_KEY).env("ENABLE_TOOL_SEARCH", "false");
        command.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1").env("CLAUDE_CODE_DISABLE_AUTO_MEMORY", "1");
        // It would not exit while one runs, and a server runs for ever.
        command.env("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1");
        command
    }
}

#[async_trait]
impl Agent for Claude {
    async fn turn(&mut self, iteration: &Iteration, mut sink: OutputSink) -> Result<String> {
        let mut conversation = self.launcher.converse(&mut self.command(), &iteration.prompt, &sink)?;
        let mut result = None;
        while let Some(line) = conversation.line().await {
            let message: Value = serde_json::from_str(&line).unwrap_or_default();
            let blocks = message.pointer("/message/content").and_then(Value::as_array).into_iter().flatten();
            match str_at(&message, "/type") {
                "stream_event" if matches!(str_at(&message, "/event/type"), "message_start" | "message_stop") => {
                    sink.end_message().await
                }
                "stream_event" => {
                    sink.say(Stream::Reasoning, str_at(&message, "/event/delta/thinking")).await;
                    sink.say(Stream::Text, str_at(&message, "/event/delta/text")).await;
                }
                "assistant" => {
                    for call in blocks.filter(|block| block["type"] == "tool_use") {
                        sink.tool_started(str_at(call, "/name"), &call["input"]).await;
                    }
                }
                "user" => {
                    for reply in blocks.filter(|block| block["type"] == "tool_result") {
                        sink.tool_ended(reply["content"].as_str().unwrap_or(str_at(reply, "/content/0/text"))).await;
                    }
                }
                "result" if message["is_error"] == true => {
                    let causes = ["/result", "/errors/0", "/subtype"].map(|place| str_at(&message, place));
                    result =
                        Some(Err(causes.into_iter().find(|cause| !cause.is_empty()).unwrap_or_default().to_owned()));
                }
                "result" => result = Some(Ok(str_at(&message, "/result").to_owned())),
                _ => {}
            }
        }
        match (result, conversation.end().await) {
            (Some(Err(cause)), _) => bail!("failed: {cause}"),
            (Some(Ok(said)), ended) => ended.map(|()| said),
            (None, ended) => Err(ended.err().unwrap_or_else(|| anyhow!("ended with no result"))),
        }
    }

    fn rest(&mut self, _finished: bool) {
        self.launcher.kill_all();
    }
}
