//! Telling failures that point to the settings from those that are each issue's own.

use std::collections::HashMap;

use crate::core::issue::Number;

/// This many issues that each fail twice in the same way, with no success between, point to the settings. A model that
/// refuses a few issues on one subject stays below it.
const COMMON_FAILURE: usize = 6;

/// How often each issue has failed in each way since an iteration last ended well.
#[derive(Default)]
pub struct CommonFailures(HashMap<(Number, String), u32>);

impl CommonFailures {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns whether issue after issue fails in this way.
    pub fn note(&mut self, issue: Number, cause: &str) -> bool {
        // Numbers in the cause, such as a request's id, differ from one time to the next.
        let way: String = cause.chars().filter(|c| c.is_alphabetic()).take(60).collect();
        *self.0.entry((issue, way.clone())).or_default() += 1;
        self.0.iter().filter(|((_, own), times)| *own == way && **times > 1).count() >= COMMON_FAILURE
    }
}
