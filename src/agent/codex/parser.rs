//! Reads the lines that `codex exec --json` prints.

use serde_json::{Value, json};

use crate::agent::stream::{TurnFailed, Update, str_at};

#[derive(Default)]
pub struct Parser {
    /// The agent's latest message. When the stream has ended, this is its final text.
    pub last_message: String,
}

impl Parser {
    /// A line that is not JSON, or is of an unknown type, gives no updates.
    pub fn parse(&mut self, line: &str) -> Result<Vec<Update>, TurnFailed> {
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        match str_at(&event, "/type") {
            "item.started" => Ok(item_started(&event["item"])),
            "item.completed" => Ok(self.item_completed(&event["item"])),
            "turn.failed" => Err(TurnFailed(str_at(&event, "/error/message").into())),
            _ => Ok(Vec::new()),
        }
    }

    fn item_completed(&mut self, item: &Value) -> Vec<Update> {
        match str_at(item, "/type") {
            "command_execution" => vec![Update::ToolEnded(str_at(item, "/aggregated_output").into())],
            "mcp_tool_call" => vec![Update::ToolEnded(str_at(item, "/result/content/0/text").into())],
            // An edit is reported when it is complete, so it starts and ends here.
            "file_change" => {
                vec![
                    Update::tool_started("edit", &json!(str_at(item, "/changes/0/path"))),
                    Update::ToolEnded("".into()),
                ]
            }
            "reasoning" => vec![Update::Reasoning(format!("{}\n", str_at(item, "/text")))],
            "agent_message" => {
                self.last_message = format!("{}\n", str_at(item, "/text"));
                vec![Update::Text(self.last_message.clone())]
            }
            _ => Vec::new(),
        }
    }
}

fn item_started(item: &Value) -> Vec<Update> {
    match str_at(item, "/type") {
        "command_execution" => vec![Update::tool_started("shell", &json!(script(str_at(item, "/command"))))],
        "mcp_tool_call" => vec![Update::tool_started(str_at(item, "/tool"), &item["arguments"])],
        _ => Vec::new(),
    }
}

/// What the model asked to run, without the shell and the quotes that Codex puts around it.
fn script(command: &str) -> String {
    match shlex::split(command).as_deref() {
        Some([_, flag, script]) if flag == "-c" => script.clone(),
        _ => command.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::{Update::*, *};

    fn read(transcript: &str) -> Result<(Vec<Update>, String), TurnFailed> {
        let mut parser = Parser::default();
        let mut updates = Vec::new();
        for line in transcript.lines() {
            updates.extend(parser.parse(line)?);
        }
        Ok((updates, parser.last_message))
    }

    #[test]
    fn the_last_message_is_the_final_text() {
        let transcript = r#"{"type":"item.completed","item":{"type":"reasoning","text":"Hmm."}}
            {"type":"item.completed","item":{"type":"agent_message","text":"Looking."}}
            {"type":"item.completed","item":{"type":"agent_message","text":"Done."}}
            {"type":"turn.completed"}"#;
        let updates = vec![Reasoning("Hmm.\n".into()), Text("Looking.\n".into()), Text("Done.\n".into())];
        assert_eq!(read(transcript), Ok((updates, "Done.\n".into())));
    }

    #[test]
    fn a_marker_in_a_tools_output_is_not_the_final_text() {
        let transcript = r#"{"type":"item.started","item":{"type":"command_execution","command":"/bin/sh -c 'cat a'"}}
            {"type":"item.completed","item":{"type":"command_execution","aggregated_output":"<promise>COMPLETE</promise>"}}
            {"type":"item.started","item":{"type":"mcp_tool_call","tool":"blocked","arguments":{"issue":2}}}
            {"type":"item.completed","item":{"type":"mcp_tool_call","result":{"content":[{"text":"Noted."}]}}}
            {"type":"item.completed","item":{"type":"file_change","changes":[{"path":"b"}]}}"#;
        let updates = vec![
            ToolStarted("shell cat a".into()),
            ToolEnded("<promise>COMPLETE</promise>".into()),
            ToolStarted(r#"blocked {"issue":2}"#.into()),
            ToolEnded("Noted.".into()),
            ToolStarted("edit b".into()),
            ToolEnded("".into()),
        ];
        assert_eq!(read(transcript), Ok((updates, "".into())));
    }

    #[test]
    fn only_a_failed_turn_is_an_error() {
        let transcript = r#"{"type":"error","message":"Reconnecting"}
            {"type":"turn.failed","error":{"message":"No model"}}"#;
        assert_eq!(read(transcript), Err(TurnFailed("No model".into())));
    }

    #[test]
    fn garbage_is_ignored() {
        let garbage =
            "<promise>COMPLETE</promise>\n\n[1]\n{\"type\":\"turn.fa\n{\"type\":\"item.completed\",\"item\":7}";
        assert_eq!(read(garbage), Ok((Vec::new(), "".into())));
    }
}
