//! The part of a failed command's output that shows the failure, wherever in the output that is.

use std::sync::LazyLock;

use regex::Regex;

use super::text;

const LINE_LIMIT: usize = 400;
const LINES_BEFORE: usize = 2;
const LINES_AFTER: usize = 20;
const GAP: &str = "[…]\n";

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// How test runners, compilers and linters name what failed.
static FAILURE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) \b(?:FAIL|FAILED|FAILURES?)\b | \bpanicked\ at\b | \b[1-9][0-9]*\ (?:failed|failing)\b
        | ^\s*(?:not\ ok\b|E\ {3}|Failed\b|Failure:|[✕✖✗×●]) | \berror(?:\[\w+\]|\ [A-Z]+[0-9]+)?:",
    )
});

/// These words are common in the logs of passing tests too, so they come second.
static ERROR: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\b(?:ERRORS?|FATAL|Traceback)\b|(?:Error|Exception)\b:|(?i:\bassert(?:ion)?\b)"));

/// A row of a coverage table: several numbers in columns.
static TABLE_ROW: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:[\s|]+[0-9][0-9.]*%?){3}|[0-9]%\s*$"));

/// At most `limit` bytes of `output`: the lines that name a failure, what follows them, and the end.
pub fn of(output: &str, limit: usize) -> String {
    if output.len() <= limit {
        return output.to_owned();
    }
    let lines: Vec<_> = output.lines().collect();
    let matching = |pattern: &Regex| (0..lines.len()).filter(|&place| pattern.is_match(lines[place])).collect();
    let failures: Vec<usize> = matching(&FAILURE);
    let errors: Vec<usize> = matching(&ERROR);
    let around = |&place: &usize| place.saturating_sub(LINES_BEFORE)..lines.len().min(place + LINES_AFTER);
    let is_no_row = |place: &usize| !TABLE_ROW.is_match(lines[*place]);
    let from_the_end = || (0..lines.len()).rev();

    let mut choice = Choice { lines: &lines, chosen: vec![false; lines.len()], size: 0 };
    choice.add(from_the_end().take(3), limit / 8);
    choice.add(failures.iter().copied(), limit * 3 / 8);
    choice.add(failures.iter().flat_map(around).filter(is_no_row), limit * 6 / 8);
    choice.add(errors.iter().rev().flat_map(around).filter(is_no_row), limit * 7 / 8);
    choice.add(from_the_end().filter(is_no_row), limit);
    choice.add(from_the_end(), limit);
    choice.text()
}

struct Choice<'a> {
    lines: &'a [&'a str],
    chosen: Vec<bool>,
    /// No less than the length of the text.
    size: usize,
}

impl Choice<'_> {
    /// Takes lines in the order given, until the text would grow past `limit`.
    fn add(&mut self, places: impl Iterator<Item = usize>, limit: usize) {
        for place in places {
            if self.chosen[place] {
                continue;
            }
            let has_neighbour = place > 0 && self.chosen[place - 1] || self.chosen.get(place + 1) == Some(&true);
            let gap = if has_neighbour { 0 } else { GAP.len() };
            let size = self.size + self.lines[place].len().min(LINE_LIMIT) + 1 + gap;
            if size > limit {
                return;
            }
            self.size = size;
            self.chosen[place] = true;
        }
    }

    fn text(&self) -> String {
        let mut excerpt = String::new();
        for place in (0..self.lines.len()).filter(|&place| self.chosen[place]) {
            if place > 0 && !self.chosen[place - 1] {
                excerpt += GAP;
            }
            excerpt += &text::head(self.lines[place], LINE_LIMIT);
            excerpt += "\n";
        }
        excerpt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
        (0..count).map(|n| line(n) + "\n").collect()
    }

    #[test]
    fn a_failure_is_found_between_noise_and_a_coverage_table() {
        let noise = lines(3000, |n| format!("ERROR connection {n} refused, as the test wanted"));
        let tables = [
            lines(2000, |n| format!("src/errors_{n}.py  120  8  93%")),
            lines(2000, |n| format!(" file{n}.js |   95.5 |   80 |  100 | 12-14")),
        ];
        for failure in [
            "FAILED tests/test_a.py::test_rounding\nassert 2 == 3",
            "thread 'rounding' panicked at src/lib.rs:3:5:\n  left: 2",
            "--- FAIL: TestRounding (0.00s)\n    a_test.go:9: got 2",
            "  ● rounding › halves\n    Received: 2",
            "src/a.ts(3,5): error TS2322: Type 'string'\n  is not a number",
            "The rounding went wrong,\nsays a runner that nobody knows",
        ] {
            for table in &tables {
                let excerpt = of(&format!("{noise}{failure}\n{table}Done in 3s\n"), 3200);
                assert!(excerpt.contains(failure) && excerpt.ends_with("Done in 3s\n"), "{excerpt}");
                assert!(excerpt.len() <= 3200);
            }
        }
    }

    #[test]
    fn short_output_is_kept_whole_and_one_long_line_is_cut() {
        assert_eq!(of("a\nb", 100), "a\nb");
        assert_eq!(of(&"x".repeat(5000), 3200).len(), LINE_LIMIT + 1);
    }
}
