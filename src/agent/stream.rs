//! What an agent is doing, in one form for all runtimes. Each runtime has a parser that turns its own events into
//! [`Update`]s. The parsers do no I/O.

use serde_json::Value;

use crate::core::text;

const SUMMARY_LIMIT: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    /// A piece of the agent's text. Readers join the pieces.
    Text(String),
    Reasoning(String),
    /// The tool's name, and the most telling part of its input, on one line.
    ToolStarted(String),
    /// The tool's output.
    ToolEnded(String),
}

/// The runtime says that the turn failed. The message continues a sentence that starts with "the agent".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("failed: {0}")]
pub struct TurnFailed(pub String);

impl Update {
    /// Streamed text has no line end, so without this it would run into the next message, or into a retry of itself.
    pub fn message_break() -> Self {
        Self::Text("\n".into())
    }

    pub fn tool_started(name: &str, input: &Value) -> Self {
        let name = name.trim_start_matches("mcp__atoll__").trim_start_matches("atoll-");
        let main_field = ["command", "path", "file_path", "pattern"].iter().find_map(|key| input[key].as_str());
        let summary = match main_field.or(input.as_str()) {
            Some(summary) => summary.to_owned(),
            None => input.to_string(),
        };
        Self::ToolStarted(format!("{name} {}", text::head(&text::one_line(&summary), SUMMARY_LIMIT)))
    }
}

/// The string at a JSON pointer. It is empty if there is none.
pub fn str_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tool_call_is_summed_up_on_one_short_line() {
        let started = |line: &str| Update::ToolStarted(line.into());
        assert_eq!(
            Update::tool_started("Bash", &json!({ "command": "ls\n  -l", "timeout": 5 })),
            started("Bash ls -l")
        );
        assert_eq!(Update::tool_started("atoll-blocked", &json!({ "issue": 2 })), started(r#"blocked {"issue":2}"#));
        let cut = format!("edit {}…", "a".repeat(SUMMARY_LIMIT - '…'.len_utf8()));
        assert_eq!(Update::tool_started("edit", &json!("a".repeat(1000))), started(&cut));
    }
}
