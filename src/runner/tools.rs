//! The tools that every agent is offered, over MCP. They answer from the coordinator's state, and can
//! change nothing but their own issue's record.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::Router;
use rmcp::{
    handler::server::wrapper::Parameters,
    schemars::{self, JsonSchema},
    tool, tool_router,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde::Deserialize;

use super::{Coordinator, Handle};
use crate::core::{
    issue::Number,
    progress, prompt,
    record::{Park, Task},
    status::State,
    text,
};

const REPLY_LIMIT: usize = 24 << 10;
const TASK_LIMIT: usize = 200;

#[derive(Clone)]
struct Tools {
    coordinator: Handle,
    issue: Number,
}

pub fn routes(coordinator: Handle, issue: Number) -> Router {
    let tools = Tools { coordinator, issue };
    let config = StreamableHttpServerConfig::default().with_legacy_session_mode(false).with_json_response(true);
    let service =
        StreamableHttpService::new(move || Ok(tools.clone()), Arc::new(NeverSessionManager::default()), config);
    Router::new().route_service("/mcp", service)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ListIssues {
    /// Also list the issues that have landed.
    #[serde(default)]
    include_closed: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Summary {
    /// How many entries; 5 if left out.
    #[serde(default)]
    count: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Search {
    /// Words that must all be in an entry, in any case.
    search_term: String,
}

#[derive(Deserialize, JsonSchema)]
struct UpdateTasks {
    /// The whole list, in order.
    tasks: Vec<TaskInput>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct TaskInput {
    title: String,
    #[serde(default)]
    done: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Blocked {
    /// What a person must answer. Leave it out when you name an issue.
    #[serde(default)]
    question: String,
    /// The number of the issue that must land first.
    #[serde(default)]
    issue: u64,
}

type Reply = Result<String, String>;

#[tool_router(server_handler)]
impl Tools {
    #[tool(description = "List the issues of the backlog, and where each stands. Work only on your own.")]
    async fn list_open_issues(&self, Parameters(input): Parameters<ListIssues>) -> Reply {
        self.ask(move |c, _| {
            let mut issues = c.status().issues;
            // A skipped issue may be a stranger's, whose words must not reach an agent.
            issues.retain(|issue| {
                issue.state != State::Skipped && (input.include_closed || issue.state != State::Landed)
            });
            issues.sort_by_key(|issue| issue.state);
            Ok(issues.iter().map(|issue| format!("{} [{}] {}\n", issue.number, issue.state, issue.title)).collect())
        })
        .await
    }

    #[tool(description = "Show your issue's task list.")]
    async fn list_generated_tasks(&self) -> Reply {
        self.ask(|c, issue| Ok(checklist(&c.facts.tasks(c.planned(issue)?)))).await
    }

    #[tool(description = "Replace your issue's task list, to plan it or to tick a task off. Later iterations see it.")]
    async fn update_tasks(&self, Parameters(input): Parameters<UpdateTasks>) -> Reply {
        self.ask(move |c, issue| {
            ensure!(input.tasks.len() <= TASK_LIMIT, "a list can have at most {TASK_LIMIT} tasks");
            let task =
                |task: TaskInput| Task { title: text::head(&text::one_line(&task.title), 300).into(), done: task.done };
            let tasks: Vec<_> = input.tasks.into_iter().map(task).collect();
            c.update(&c.planned(issue)?.key.clone(), |record| record.tasks = Some(tasks.clone()))?;
            Ok(checklist(&tasks))
        })
        .await
    }

    #[tool(description = "Read the newest entries of the progress log, those of issues in flight included.")]
    async fn get_progress_summary(&self, Parameters(input): Parameters<Summary>) -> Reply {
        let count = if input.count == 0 { 5 } else { input.count };
        self.ask(move |c, issue| Ok(progress::fit(entries(c, issue).take(count), REPLY_LIMIT))).await
    }

    #[tool(description = "Search the whole progress log, and the notes of issues in flight. Newest first.")]
    async fn search_progress(&self, Parameters(input): Parameters<Search>) -> Reply {
        self.ask(move |c, issue| {
            let word = |word| regex::RegexBuilder::new(&regex::escape(word)).case_insensitive(true).build();
            let words = input.search_term.split_whitespace().take(20).map(word).collect::<Result<Vec<_>, _>>()?;
            Ok(progress::fit(
                entries(c, issue).filter(|entry| words.iter().all(|word| word.is_match(entry))),
                REPLY_LIMIT,
            ))
        })
        .await
    }

    #[tool(description = "Say that you cannot go on: ask a person a question, or name an issue that must land first.")]
    async fn blocked(&self, Parameters(input): Parameters<Blocked>) -> Reply {
        self.ask(move |c, issue| {
            if input.issue > 0 {
                c.wait_for(issue, Number(input.issue))?;
            } else {
                let question = Some(input.question.trim())
                    .filter(|text| !text.is_empty())
                    .context("give a question or an issue")?;
                let park = Park::Question { text: text::head(question, 2000).into() };
                c.update(&c.planned(issue)?.key.clone(), |record| record.park(park))?;
            }
            Ok("Noted. Write your notes, commit and end your turn; you will be started again when you can go on."
                .into())
        })
        .await
    }
}

impl Tools {
    async fn ask(&self, answer: impl FnOnce(&mut Coordinator, Number) -> Result<String> + Send + 'static) -> Reply {
        let issue = self.issue;
        let reply = self.coordinator.ask(move |c| answer(c, issue)).await.map_err(|error| format!("{error:#}"))?;
        Ok(if reply.is_empty() { "Nothing.".into() } else { text::head(&reply, REPLY_LIMIT).into() })
    }
}

fn entries(c: &Coordinator, issue: Number) -> impl Iterator<Item = &str> {
    let own = progress::entries(&c.facts.record(issue).notes);
    own.chain(prompt::entries_in_flight(&c.facts, issue)).chain(progress::entries(&c.log))
}

fn checklist(tasks: &[Task]) -> String {
    tasks.iter().map(|task| format!("{task}\n")).collect()
}
