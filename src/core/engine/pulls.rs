//! The life of a pull request: opening it, sending it back to its agent, and hearing how it ended. Its branch only ever
//! moves forward.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::{
    Comparison, Delivery, Job, JobId, ProposalPush, RemoteBranch,
    context::Context,
    issues::{Arrival, Handle, Issues},
};
use crate::core::{
    candidate::Squash,
    comments,
    commit::Commit,
    config::Mode,
    event::EventKind,
    facts::Phase,
    failure::{Decision, Failure, Retries},
    issue::Number,
    pull::{Feedback, Pull, PullState},
    record::{Park, Proposal, PullRequest, Record, ReworkReason, Work},
};

/// Verified work on its way into a pull request. Each try first compares the remote's branch, and then pushes.
struct Opening {
    issue: Handle,
    work: Work,
    step: Step,
    retries: Retries,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    DueAt(Timestamp),
    Comparing(JobId),
    /// `from` is where the remote's branch stood.
    Pushing {
        job: JobId,
        from: Option<Commit>,
    },
}

/// A pull request that has new feedback or a conflict, while its branch is fetched.
struct Review {
    issue: Handle,
    proposal: Proposal,
    feedback: Vec<Feedback>,
}

#[derive(Default)]
pub struct Pulls {
    openings: BTreeMap<Number, Opening>,
    reviews: HashMap<JobId, Review>,
}

impl Pulls {
    pub fn issues(&self) -> impl Iterator<Item = &Handle> {
        self.openings.values().map(|opening| &opening.issue)
    }

    /// How many more issues may be begun without passing the limit on open pull requests.
    pub fn room(cx: &Context, issues: &Issues) -> usize {
        let settings = cx.settings();
        if settings.mode() != Mode::PullRequest {
            return usize::MAX;
        }
        let is_open = |record: &&Record| record.open_pull().is_some() && issues.activity(record.number).is_none();
        let taken = issues.facts().records.values().filter(is_open).count() + issues.active().count();
        settings.config.deliver.max_open.get().saturating_sub(taken)
    }

    pub fn open(&mut self, cx: &Context, issue: Handle, work: Work) {
        let opening = Opening { issue, work, step: Step::DueAt(cx.now()), retries: Retries::default() };
        self.openings.insert(opening.issue.number, opening);
    }

    /// Gives up opening the issue's pull request. Returns false while a job is at it, since that cannot be taken back.
    pub fn withdraw(&mut self, issues: &mut Issues, number: Number) -> bool {
        if self.openings.get(&number).is_some_and(|opening| !matches!(opening.step, Step::DueAt(_))) {
            return false;
        }
        self.close_opening(issues, number);
        true
    }

    fn close_opening(&mut self, issues: &mut Issues, number: Number) -> Option<Opening> {
        issues.release(number);
        self.openings.remove(&number)
    }

    pub fn advance(&mut self, cx: &mut Context, issues: &Issues, tip: Commit) {
        for Opening { issue, work, step, .. } in self.openings.values_mut() {
            if matches!(*step, Step::DueAt(at) if at <= cx.now()) {
                let squash = Squash { work: work.clone(), ..issues.squash(cx, issue, tip) };
                *step = Step::Comparing(cx.start(comparison(issues, issue, squash, work.head, tip)));
            }
        }
    }

    /// `answered_at` is when the tracker last answered a poll.
    pub fn branch_compared(
        &mut self,
        cx: &mut Context,
        issues: &mut Issues,
        job: JobId,
        result: Result<RemoteBranch, Failure>,
        answered_at: Option<Timestamp>,
    ) {
        if let Some(review) = self.reviews.remove(&job) {
            return finish_review(cx, issues, review, result);
        }
        let Some(opening) = self.openings.values_mut().find(|opening| opening.step == Step::Comparing(job)) else {
            return;
        };
        let (issue, work) = (opening.issue.clone(), opening.work.clone());
        let is_wanted = !cx.is_halted() && issues.is_chosen(&issue) && issues.record(&issue.key).landed.is_none();
        match result {
            Err(failure) => self.retry(cx, issues, issue.number, &failure, answered_at),
            Ok(_) if !is_wanted => {
                self.close_opening(issues, issue.number);
                issues.offer_branch(cx, &issue);
            }
            // The work has grown by a person's commits, so it goes through the queue again.
            Ok(RemoteBranch { head: Some(theirs), advanced: Some(advanced), .. }) => {
                self.close_opening(issues, issue.number);
                issues.update(cx, &issue, |record| record.follow_branch(theirs, advanced));
            }
            Ok(RemoteBranch { head: from, .. }) => {
                // This is saved first: if the push is the last thing that happens, the next run must build on it.
                issues.update(cx, &issue, |record| record.follow_branch(work.head, work.clone()));
                let (config, record) = (&cx.settings().config, issues.record(&issue.key));
                let (title, body) = comments::proposal(record, work.head, config.check(), config.prices.as_ref());
                let job = cx.start(Job::PushProposal(ProposalPush { number: issue.number, work, from, title, body }));
                opening.step = Step::Pushing { job, from };
            }
        }
    }

    pub fn pushed(
        &mut self,
        cx: &mut Context,
        issues: &mut Issues,
        job: JobId,
        result: Result<Delivery<Pull>, Failure>,
        answered_at: Option<Timestamp>,
    ) {
        let pushing = self.openings.values().find_map(|opening| match opening.step {
            Step::Pushing { job: own, from } if own == job => Some((opening.issue.clone(), from)),
            _ => None,
        });
        let Some((issue, from)) = pushing else { return };
        if issues.record(&issue.key).landed.is_some() {
            self.close_opening(issues, issue.number);
            return;
        }
        match result {
            Err(failure) => self.retry(cx, issues, issue.number, &failure, answered_at),
            Ok(Delivery::Refused(words)) => {
                self.close_opening(issues, issue.number);
                // The next candidate must not have the refused commit behind it, or it would be refused for that.
                issues.update(cx, &issue, |record| record.reset_branch(from));
                issues.refused(cx, &issue, words);
            }
            Ok(Delivery::Accepted(Pull { number, url, .. })) => {
                issues.update(cx, &issue, |record| record.propose(PullRequest { number, url: url.clone() }));
                self.close_opening(issues, issue.number);
                issues.forget_failures(issue.number);
                cx.emit(issue.number, EventKind::Proposed { url });
            }
        }
    }

    fn retry(
        &mut self,
        cx: &mut Context,
        issues: &mut Issues,
        number: Number,
        failure: &Failure,
        answered_at: Option<Timestamp>,
    ) {
        let Some(opening) = self.openings.get_mut(&number) else { return };
        let decision = cx.decide(failure, &mut opening.retries, answered_at);
        if let Decision::RetryAt(at) = decision {
            opening.step = Step::DueAt(at);
        } else if let Some(Opening { issue, .. }) = self.close_opening(issues, number)
            && decision == Decision::GiveUp
            && issues.record(&issue.key).landed.is_none()
        {
            issues.park(cx, &issue, Park::Broken { cause: format!("its pull request cannot be opened: {failure}") });
        }
    }

    /// Acts on what a poll says of an issue's pull request, which is None if it has been deleted. `missing` are the
    /// merge commits that the target lacks.
    pub fn polled(
        &mut self,
        cx: &mut Context,
        issues: &mut Issues,
        issue: &Handle,
        pull: Option<Pull>,
        tip: Commit,
        missing: &[Commit],
    ) {
        let Some(known) = issues.record(&issue.key).open_pull().cloned() else { return };
        let Some(pull) = pull.filter(|pull| pull.state != PullState::Closed) else {
            issues.update(cx, issue, Record::forget_pull);
            return issues.park(cx, issue, Park::Declined { url: known.url });
        };
        if pull.state == PullState::Open {
            self.begin_review(cx, issues, issue, pull, tip);
        } else if pull.base != cx.settings().branch {
            issues.update(cx, issue, Record::forget_pull);
            issues.park(cx, issue, Park::MergedElsewhere { branch: pull.base, url: pull.url });
        } else if let Some(commit) = pull.merge_commit.filter(|commit| missing.contains(commit)) {
            issues.mark_removed(cx, issue, commit);
        } else {
            issues.mark_landed(cx, issue, pull.merge_commit.unwrap_or(tip), Arrival::PullRequest);
        }
    }

    fn begin_review(&mut self, cx: &mut Context, issues: &Issues, issue: &Handle, mut pull: Pull, tip: Commit) {
        let Some(Phase::Proposed(proposal)) = issues.phase(issue.number).filter(|_| issues.is_chosen(issue)) else {
            return;
        };
        pull.feedback.retain(|feedback| !proposal.heard.contains(&feedback.id));
        let is_under_review = self.reviews.values().any(|review| review.issue == *issue);
        if !is_under_review && (pull.conflicted || !pull.feedback.is_empty()) {
            let review = Review { issue: issue.clone(), proposal: proposal.clone(), feedback: pull.feedback };
            let squash = issues.squash(cx, issue, tip);
            self.reviews.insert(cx.start(comparison(issues, issue, squash, proposal.commit, tip)), review);
        }
    }
}

fn comparison(issues: &Issues, issue: &Handle, squash: Squash, ours: Commit, tip: Commit) -> Job {
    let proposal = issues.record(&issue.key).proposal.as_ref();
    let last_seen = proposal.filter(|proposal| proposal.pull.is_some()).map(|proposal| proposal.commit);
    Job::CompareBranch(Comparison { number: issue.number, key: issue.key.clone(), squash, ours, last_seen, tip })
}

/// Sends the work back to its agent. A tracker that is still working a merge out reports a conflict, so only one that
/// git confirms counts.
fn finish_review(cx: &mut Context, issues: &mut Issues, review: Review, result: Result<RemoteBranch, Failure>) {
    let Review { issue, proposal, feedback } = review;
    let branch = match result {
        Ok(branch) => branch,
        Err(failure) => return cx.warn_once(format!("Cannot read the branch of {}: {failure}", issue.number)),
    };
    if issues.phase(issue.number) != Some(Phase::Proposed(&proposal)) || !issues.is_chosen(&issue) {
        return;
    }
    if let (Some(theirs), Some(advanced)) = (branch.head, branch.advanced) {
        issues.update(cx, &issue, |record| record.follow_branch(theirs, advanced));
    }
    if !feedback.is_empty() {
        let text = feedback.iter().map(|feedback| feedback.text.trim()).collect::<Vec<_>>().join("\n\n");
        issues.send_back(cx, &issue, ReworkReason::Review { text });
        issues.update(cx, &issue, |record| record.hear_feedback(feedback.into_iter().map(|feedback| feedback.id)));
    } else if !branch.conflicts.is_empty() {
        issues.send_back(cx, &issue, ReworkReason::Conflict { paths: branch.conflicts });
    }
}
