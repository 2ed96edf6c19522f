//! Reading what a reply cost as it streams past, in any of the providers' forms.

use serde_json::Value;

use crate::core::usage::Usage;

const LINE_LIMIT: usize = 8 << 20;
const BYTES_PER_TOKEN: u64 = 4;

pub struct Meter {
    is_stream: bool,
    line: Vec<u8>,
    seen: Usage,
    sent_bytes: u64,
    events: u64,
    /// Azure can answer 200, and then end the stream with a rate limit.
    pub is_limited: bool,
}

impl Meter {
    pub fn new(is_stream: bool, sent_bytes: usize) -> Self {
        Self {
            is_stream,
            line: Vec::new(),
            seen: Usage::default(),
            sent_bytes: sent_bytes as u64,
            events: 0,
            is_limited: false,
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
        self.is_limited |= event["response"]["error"]["code"] == "rate_limit_exceeded";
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

    /// A reply that was cut short, or that names no usage, is estimated: it was paid for all the same.
    pub fn finish(&mut self) -> Usage {
        self.read_line();
        let or = |seen, estimate| if seen == 0 && !self.is_limited { estimate } else { seen };
        Usage {
            requests: 1,
            input_tokens: or(self.seen.input_tokens, self.sent_bytes / BYTES_PER_TOKEN),
            output_tokens: or(self.seen.output_tokens, self.events),
            ..self.seen
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(is_stream: bool, reply: &str) -> (u64, u64, u64) {
        let mut meter = Meter::new(is_stream, 400);
        reply.as_bytes().chunks(7).for_each(|chunk| meter.feed(chunk));
        let usage = meter.finish();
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
    fn a_rate_limit_inside_a_stream_is_free() {
        assert_eq!(tokens(true, r#"data: {"response":{"error":{"code":"rate_limit_exceeded"}}}"#), (0, 0, 0));
    }

    #[test]
    fn a_stream_cut_short_is_not_free() {
        assert_eq!(tokens(true, "data: {\"choices\":[]}\n\ndata: {\"cho"), (100, 0, 2));
    }
}
