//! What reviewers and required checks have to say of a pull request.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Github, graphql::List, writers::Writers};
use crate::tracker::{
    Feedback,
    forge::{self, Forge, Remark},
};

impl Github {
    pub(super) async fn remarks(&self, number: u64) -> Result<Vec<Feedback>> {
        #[derive(Deserialize)]
        struct Reviewed {
            #[serde(flatten)]
            remark: Remark,
            state: Option<String>,
            pull_request_review_id: Option<u64>,
            line: Option<u64>,
            original_line: Option<u64>,
        }
        let Forge { http, repo } = &self.forge;
        let reviews: Vec<Reviewed> = http.pages(&format!("{repo}/pulls/{number}/reviews?per_page=100")).await?;
        let on_lines: Vec<Reviewed> = http.pages(&format!("{repo}/pulls/{number}/comments?per_page=100")).await?;
        let comments = self.forge.comments(number).await?;
        let (mut found, mut withdrawn) = (Vec::new(), Vec::new());
        for Reviewed { remark, state, .. } in &reviews {
            match state.as_deref() {
                Some("CHANGES_REQUESTED") => found.push((remark, remark.feedback("review", None, true))),
                Some("COMMENTED") => found.push((remark, remark.feedback("review", None, false))),
                Some("APPROVED") => {}
                _ => withdrawn.push(Some(remark.id)),
            }
        }
        for it in on_lines.iter().filter(|it| !withdrawn.contains(&it.pull_request_review_id)) {
            found.push((&it.remark, it.remark.feedback("line", it.line.or(it.original_line), false)));
        }
        found.extend(comments.iter().map(|remark| (remark, remark.feedback("comment", None, false))));
        let mut writers = Writers::read(&self.forge).await?;
        let mut feedback = Vec::new();
        for (remark, said) in found {
            if said.is_some() && writers.include(forge::login(&remark.user)).await? {
                feedback.extend(said);
            }
        }
        Ok(feedback)
    }

    /// Only GraphQL says whether a check is required, by branch protection or by a ruleset.
    pub(super) async fn failed_checks(&self, number: u64, head: &str) -> Result<Vec<Feedback>> {
        let required = format!("isRequired(pullRequestNumber: {number})");
        let fields = format!(
            "... on CheckRun {{ name conclusion startedAt summary detailsUrl {required} \
             checkSuite {{ workflowRun {{ event workflow {{ name }} }} }} }} \
             ... on StatusContext {{ context state description targetUrl {required} }}"
        );
        let commit = format!("object(oid: {})", json!(head));
        let within = [commit.as_str(), "... on Commit", "statusCheckRollup"];
        let mut checks = self.nodes(&within, &List("contexts", String::new(), fields), 100, Value::Null).await?;
        // A check that was run again is listed twice, and the later run counts.
        checks.sort_by_key(|check| check["startedAt"].as_str().map_or((true, None), |at| (false, Some(at.to_owned()))));
        let mut latest = BTreeMap::new();
        for check in checks.iter().filter(|check| check["isRequired"] == true) {
            let field = |run: &str, status: &str| check[run].as_str().or(check[status].as_str());
            let failed = matches!(field("conclusion", "state"), Some("FAILURE" | "ERROR" | "TIMED_OUT"));
            let name = field("name", "context").unwrap_or_default();
            let details = [field("summary", "description"), field("detailsUrl", "targetUrl")];
            latest.insert(
                (name, check["checkSuite"].to_string()),
                failed.then(|| forge::failed_check(head, name, details)),
            );
        }
        Ok(latest.into_values().flatten().collect())
    }
}
