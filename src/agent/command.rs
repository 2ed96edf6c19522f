//! Any program as an agent: the prompt is its stdin, and its stdout is its text.

use anyhow::Result;
use async_trait::async_trait;

use super::{Agent, OutputSink, model_url, process::Launcher, tools_url};
use crate::{
    core::{event::Stream, text},
    link::{AgentSetup, Iteration, PLACEHOLDER_KEY},
};

const TEXT_LIMIT: usize = 1 << 20;

pub struct Command {
    pub setup: AgentSetup,
    pub launcher: Launcher,
}

#[async_trait]
impl Agent for Command {
    async fn turn(&mut self, iteration: &Iteration, sink: OutputSink) -> Result<String> {
        let mut command = self.launcher.command(&self.setup.program);
        command.args(self.setup.agent.command.iter().skip(1));
        command.env("ATOLL_ISSUE", iteration.issue.0.to_string()).env("ATOLL_ITERATION", iteration.number.to_string());
        command
            .env("ATOLL_TOOLS_URL", tools_url())
            .envs(self.setup.agent.model.iter().map(|model| ("ATOLL_MODEL", model)));
        if self.setup.provider.is_some() {
            command.env("OPENAI_BASE_URL", model_url() + "/v1").env("ANTHROPIC_BASE_URL", model_url());
            command.env("OPENAI_API_KEY", PLACEHOLDER_KEY).env("ANTHROPIC_API_KEY", PLACEHOLDER_KEY);
        }
        let mut conversation = self.launcher.converse(&mut command, &iteration.prompt, &sink)?;
        let mut said = String::new();
        while let Some(line) = conversation.line().await {
            sink.say(Stream::Text, &line).await;
            said += &line;
            if said.len() > 2 * TEXT_LIMIT {
                said = text::tail(&said, TEXT_LIMIT).into_owned();
            }
        }
        conversation.end().await?;
        // An echo of the prompt is not the agent's own word.
        Ok(said.replace(iteration.prompt.trim(), ""))
    }

    fn rest(&mut self, _finished: bool) {
        self.launcher.kill_all();
    }
}
