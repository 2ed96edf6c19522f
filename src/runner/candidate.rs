//! Building a candidate: each issue squashed into one commit with its notes, and looked over on the way.

use std::sync::Arc;

use anyhow::Result;
use git2::Oid;

use super::{
    Context,
    inspection::{self, Findings, MergedChange},
};
use crate::{
    core::{
        commit::Commit,
        issue::{Issue, Number},
        message,
        objection::ObjectionKind,
        queue::Built,
        record::{Park, ReworkReason},
    },
    git::{Objects, Squash},
};

#[derive(Clone)]
pub struct Submission {
    pub issue: Issue,
    pub squash: Squash,
    pub approved: Option<String>,
    /// The fingerprint of what its agent was last told to take out.
    pub objected_to: Option<String>,
    pub earlier_bases: Vec<Commit>,
    /// The head of its open pull request, which the candidate must follow.
    pub proposed: Option<Commit>,
}

/// Why an issue leaves the queue without being checked.
pub enum Fault {
    Return(ReworkReason),
    Park(Park),
}

enum Finding {
    Fit {
        tree: Oid,
        message: String,
    },
    /// What is wrong may be due to a candidate ahead.
    Undecided,
    Faulty(Fault),
}

#[derive(Default)]
pub struct Candidate {
    pub built: Built,
    pub faults: Vec<(Number, Fault)>,
    /// Each issue's own commit.
    pub commits: Vec<(Number, Commit)>,
}

pub async fn build(cx: Arc<Context>, base: Commit, tip: Commit, submissions: Vec<Submission>) -> Result<Candidate> {
    let (mut candidate, mut last) = (Candidate::default(), None);
    for submission in submissions {
        let (number, proposed) = (submission.issue.number, submission.proposed);
        let onto = last.map_or(base, |(commit, _)| commit);
        let finding = match look_over(&cx, submission, onto, tip).await {
            Err(error) if !cx.is_disk_full(&error) => {
                Finding::Faulty(Fault::Park(Park::Broken { cause: format!("its work cannot be merged: {error:#}") }))
            }
            finding => finding?,
        };
        match finding {
            Finding::Undecided => candidate.built.deferred.push(number),
            Finding::Faulty(fault) => candidate.faults.push((number, fault)),
            Finding::Fit { tree, message } => {
                let commit = commit(&cx, tree, proposed, onto, message).await?;
                candidate.built.taken.push(number);
                candidate.commits.push((number, commit));
                last = Some((commit, tree));
            }
        }
    }
    candidate.built.commit = match last {
        // The check runs only on the last, so the others must stay off the first-parent line.
        Some((last, tree)) if candidate.commits.len() > 1 => {
            Some(write(&cx, tree, vec![base, last], message::for_batch(&candidate.built.taken)).await?)
        }
        last => last.map(|(commit, _)| commit),
    };
    Ok(candidate)
}

/// A commit on `onto`. If a pull request's branch stands at `proposed`, it follows that too.
pub async fn commit(
    cx: &Context,
    tree: Oid,
    proposed: Option<Commit>,
    onto: Commit,
    message: String,
) -> Result<Commit> {
    let parents = match proposed {
        None => vec![onto],
        Some(proposed) => {
            cx.supply
                .store
                .with(move |objects| {
                    Ok(match () {
                        () if objects.is_ancestor(proposed, onto) => vec![onto],
                        () if objects.is_ancestor(onto, proposed) => vec![proposed],
                        () => vec![proposed, onto],
                    })
                })
                .await?
        }
    };
    write(cx, tree, parents, message).await
}

async fn write(cx: &Context, tree: Oid, parents: Vec<Commit>, message: String) -> Result<Commit> {
    let (repository, store) = (&cx.project().repository, &cx.supply.store);
    if repository.signs() {
        return repository.commit_tree(&store.objects_dir(), &tree.to_string(), &parents, &message, true).await;
    }
    store.with(move |objects| objects.commit(tree, &parents, &message)).await
}

async fn look_over(cx: &Context, submission: Submission, onto: Commit, tip: Commit) -> Result<Finding> {
    let store = &cx.supply.store;
    let squash = submission.squash.clone();
    let (onto_tree, tree) = match store.with(move |objects| merge(objects, &squash, onto, tip)).await? {
        Ok(trees) => trees,
        Err(finding) => return Ok(finding),
    };
    let base = submission.squash.work.base;
    let merged_change = MergedChange { onto: onto_tree, tree, base, earlier_bases: submission.earlier_bases.clone() };
    let findings = inspection::inspect(&cx.project().repository, store, cx.protected.clone(), merged_change).await?;
    if let Some(fault) = judge(findings, &submission) {
        return Ok(Finding::Faulty(fault));
    }
    let Submission { issue, squash, .. } = submission;
    store
        .with(move |objects| {
            let message = message::for_issue(&issue, &objects.steps(&squash.work)?);
            Ok(Finding::Fit { tree: objects.with_notes(tree, &squash)?, message })
        })
        .await
}

/// The tree of `onto` and the merged one, or else why there is nothing to look at.
fn merge(objects: &Objects, squash: &Squash, onto: Commit, tip: Commit) -> Result<Result<(Oid, Oid), Finding>> {
    let (merged, onto_tree, tip_tree) = (objects.merge(squash, onto)?, objects.tree_of(onto)?, objects.tree_of(tip)?);
    if !merged.unmerged.is_empty() {
        let mut paths: Vec<_> = merged.unmerged.into_iter().map(|side| side.path).collect();
        paths.dedup();
        let is_ahead = |path: &String| objects.entry(onto_tree, path).ok() != objects.entry(tip_tree, path).ok();
        let undecided = onto != tip && (paths.iter().any(is_ahead) || objects.merge(squash, tip)?.unmerged.is_empty());
        let conflict = Finding::Faulty(Fault::Return(ReworkReason::Conflict { paths }));
        return Ok(Err(if undecided { Finding::Undecided } else { conflict }));
    }
    if merged.tree == onto_tree {
        let undecided = objects.merge(squash, tip)?.tree != tip_tree;
        return Ok(Err(if undecided { Finding::Undecided } else { Finding::Faulty(Fault::Park(Park::NoChange)) }));
    }
    Ok(Ok((onto_tree, merged.tree)))
}

/// An objection goes to the agent first. What it leaves exactly as it was, it stands by, and then a person decides.
fn judge(findings: Findings, submission: &Submission) -> Option<Fault> {
    let Findings { objections, objected_to, protected, fingerprint } = findings;
    let unfiltered = objections.iter().find(|objection| objection.kind == ObjectionKind::Unfiltered).cloned();
    let is_approved = submission.approved.as_ref() == Some(&fingerprint) && unfiltered.is_none();
    if is_approved || objections.is_empty() && protected.is_empty() {
        None
    } else if !objections.is_empty() && submission.objected_to.as_ref() != Some(&objected_to) {
        Some(Fault::Return(ReworkReason::Objections { objections, fingerprint: objected_to }))
    } else if let Some(objection) = unfiltered {
        Some(Fault::Park(Park::Unfiltered { objection }))
    } else {
        Some(Fault::Park(Park::Protected { paths: protected, objections, fingerprint }))
    }
}
