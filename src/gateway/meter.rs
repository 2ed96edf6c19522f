//! Reading what a reply cost as it streams past, in any of the providers' forms.

use serde_json::Value;

use crate::core::usage::Usage;

const LINE_LIMIT: usize = 8 << 20;
const BYTES_PER_TOKEN: u64 = 4;
/// As in Responses: created, in progress, error, failed.
const EVENTS_WITHOUT_OUTPUT: u64 = 4;

pub struct Meter {
    is_stream: bool,
    line: Vec<u8>,
    seen: Usage,
    sent_bytes: u64,
    events: u64,
    /// A provider can answer 200, and then end the stream with an error.
    error: Option<String>,
}

impl Meter {
    pub fn new(is_stream: bool, sent_bytes: usize) -> Self {
        Self {
            is_stream,
            line: Vec::new(),
            seen: Usage::default(),
            sent_bytes: sent_bytes as u64,
            events: 0,
            error: None,
        }
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            if self.line.len() < LINE_LIMIT {
                self.line.extend_from_slice(piece);
            }
            if self.is_stream && piece.ends_with(b"\n") {
                self.read_line();
            }
        }
    }

    fn read_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let Some(json) = (if self.is_stream { line.strip_prefix(b"data:") } else { Some(&line[..]) }) else { return };
        self.events += 1;
        let event: Value = serde_json::from_slice(json).unwrap_or_default();
        let bare = if event["type"] == "error" { &event } else { &Value::Null };
        if let Some(error) = [&event["error"], &event["response"]["error"], bare].iter().find(|error| error.is_object())
        {
            self.error.get_or_insert_with(|| error.to_string());
        }
        for usage in ["/usage", "/message/usage", "/response/usage"].iter().filter_map(|place| event.pointer(place)) {
            let sum = |places: &[&str]| {
                let of = |usage: &Value| {
                    places.iter().filter_map(|place| usage.pointer(place)?.as_u64()).fold(0, u64::saturating_add)
                };
                // Anthropic's totals leave out the compaction that it lists among the iterations.
                of(usage).max(usage["iterations"].as_array().into_iter().flatten().map(of).fold(0, u64::saturating_add))
            };
            // Anthropic counts cached tokens apart from the input, and OpenAI within it. Counts only grow.
            let input = sum(&["/prompt_tokens"]).max(sum(&[
                "/input_tokens",
                "/cache_read_input_tokens",
                "/cache_creation_input_tokens",
            ]));
            let cached = sum(&["/prompt_tokens_details/cached_tokens"])
                .max(sum(&["/input_tokens_details/cached_tokens", "/cache_read_input_tokens"]));
            self.seen.input_tokens = self.seen.input_tokens.max(input);
            self.seen.cached_tokens = self.seen.cached_tokens.max(cached);
            self.seen.output_tokens =
                self.seen.output_tokens.max(sum(&["/completion_tokens"]).max(sum(&["/output_tokens"])));
        }
    }

    /// The usage, and the error that ended the reply. A reply that was cut short, or that names no usage, is
    /// estimated: it was paid for all the same, unless the error came before any output.
    pub fn finish(&mut self) -> (Usage, Option<String>) {
        self.read_line();
        let is_free = self.error.is_some() && self.events <= EVENTS_WITHOUT_OUTPUT;
        let or = |seen, estimate| if seen == 0 && !is_free { estimate } else { seen };
        let usage = Usage {
            requests: 1,
            input_tokens: or(self.seen.input_tokens, self.sent_bytes / BYTES_PER_TOKEN),
            output_tokens: or(self.seen.output_tokens, self.events),
            ..self.seen
        };
        (usage, self.error.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(is_stream: bool, reply: &str) -> (u64, u64, u64) {
        let mut meter = Meter::new(is_stream, 400);
        reply.as_bytes().chunks(7).for_each(|chunk| meter.feed(chunk));
        let (usage, _) = meter.finish();
        (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
    }

    #[test]
    fn every_form_of_reply_counts_alike() {
        let chat = r#"{"usage": {"prompt_tokens": 30, "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 20}}}"#;
        let responses = r#"data: {"response":{"usage":{"input_tokens":30,"output_tokens":5,"input_tokens_details":{"cached_tokens":20}}}}"#;
        let messages = "data: {\"message\":{\"usage\":{\"input_tokens\":10,\"cache_read_input_tokens\":20,\"output_tokens\":1}}}\r\n\r\n\
            event: message_delta\ndata: {\"usage\":{\"output_tokens\":5}}\n\n";
        assert_eq!([tokens(false, chat), tokens(true, responses), tokens(true, messages)], [(30, 20, 5); 3]);
    }

    #[test]
    fn an_error_inside_a_stream_is_found_and_is_free_before_any_output() {
        for event in [
            r#"{"type":"response.failed","response":{"error":{"code":"slow_down"}}}"#,
            r#"{"type":"error","error":{"type":"slow_down"}}"#,
            r#"{"type":"error","code":"slow_down"}"#,
        ] {
            let mut meter = Meter::new(true, 400);
            meter.feed(format!("data: {{\"response\":{{\"error\":null}}}}\n\ndata: {event}\n\n").as_bytes());
            let (usage, error) = meter.finish();
            assert!(usage.tokens() == 0 && error.unwrap().contains("slow_down"), "{event}");
            assert_eq!(tokens(true, &format!("{}data: {event}", "data: {}\n".repeat(9))), (100, 0, 10));
        }
    }

    #[test]
    fn a_stream_cut_short_is_not_free() {
        assert_eq!(tokens(true, "data: {\"choices\":[]}\n\ndata: {\"cho"), (100, 0, 2));
    }
}
