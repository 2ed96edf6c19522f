//! The agents, as they run in a sandbox. Each turn has a fresh context, and no agent holds a real key.

mod claude;
mod codex;
mod command;
mod copilot;
pub mod process;

use anyhow::Result;
use async_trait::async_trait;
use process::Launcher;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::{
    core::{config::AgentKind, event::Stream, text},
    link::{AgentSetup, Iteration, PORT, Report},
};

#[async_trait]
pub trait Agent: Send {
    /// Runs one iteration, and returns the agent's own final text. An error's words follow "the agent".
    async fn turn(&mut self, iteration: &Iteration, sink: OutputSink) -> Result<String>;

    /// Ends every process that the turn started. `finished` is false if it failed or was cut short.
    fn rest(&mut self, finished: bool);
}

pub async fn start(setup: AgentSetup, launcher: Launcher) -> Result<Box<dyn Agent>> {
    Ok(match setup.agent.kind {
        AgentKind::Command => Box::new(command::Command { setup, launcher }),
        AgentKind::Claude => Box::new(claude::Claude { setup, launcher }),
        AgentKind::Codex => Box::new(codex::Codex { setup, launcher }),
        AgentKind::Copilot => Box::new(copilot::Copilot::start(setup, launcher).await?),
    })
}

fn model_url() -> String {
    format!("http://{PORT}/model")
}

fn tools_url() -> String {
    format!("http://{PORT}/mcp")
}

/// Tells the coordinator what an agent is doing.
#[derive(Clone)]
pub struct OutputSink {
    reports: mpsc::Sender<Report>,
    tools_running: usize,
}

impl OutputSink {
    pub fn new(reports: mpsc::Sender<Report>) -> Self {
        Self { reports, tools_running: 0 }
    }

    async fn say(&self, stream: Stream, text: &str) {
        if !text.is_empty() {
            _ = self.reports.send(Report::Agent { stream, text: text::head(text, 256 << 10).into() }).await;
        }
    }

    /// Streamed text has no line end of its own, and would run into the next message, or into its own retry.
    async fn end_message(&self) {
        self.say(Stream::Text, "\n").await;
    }

    async fn tool_started(&mut self, name: &str, input: &Value) {
        let name = name.trim_start_matches("mcp__atoll__").trim_start_matches("atoll-");
        let gist = ["command", "path", "file_path", "pattern"].iter().find_map(|key| input[key].as_str());
        let gist = gist.or(input.as_str()).map_or_else(|| input.to_string(), str::to_owned);
        self.say(Stream::Tool, &format!("{name} {}\n", text::head(&text::one_line(&gist), 300))).await;
        self.tools_running += 1;
        _ = self.reports.send(Report::ToolsRunning(self.tools_running)).await;
    }

    async fn tool_ended(&mut self, output: &str) {
        if !output.trim().is_empty() {
            self.say(Stream::Output, &format!("{}\n", text::tail(output.trim_end(), 2000))).await;
        }
        self.tools_running = self.tools_running.saturating_sub(1);
        _ = self.reports.send(Report::ToolsRunning(self.tools_running)).await;
    }
}

fn str_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
