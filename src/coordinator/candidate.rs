//! Building a candidate: each issue squashed into one commit with its notes, and looked over on the way.

use std::sync::Arc;

use anyhow::Result;
use git2::Oid;

use super::Context;
use crate::{
    core::{
        commit::Commit,
        digest::fingerprint,
        issue::{Issue, Number},
        message,
        protect::Protected,
        queue::Built,
        record::{Park, Setback},
        text,
    },
    git::{
        Objects, Squash,
        trees::{Change, Entry, SUBMODULE},
    },
};

#[derive(Clone)]
pub struct Submission {
    pub issue: Issue,
    pub squash: Squash,
    pub approved: Option<String>,
    /// The agent was told of conflict markers and stands by them, so a person decides.
    pub means_markers: bool,
    /// The head of its open pull request, which the candidate must follow.
    pub proposed: Option<Commit>,
}

/// Why an issue leaves the queue without being checked.
pub enum Fault {
    Return(Setback),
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
        let (onto, shared) = (last.map_or(base, |(commit, _)| commit), cx.clone());
        let finding = match cx
            .supply
            .store
            .with(move |objects| look_over(objects, &shared.protected, &submission, onto, tip))
            .await
        {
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

fn look_over(
    objects: &Objects,
    protected: &Protected,
    submission: &Submission,
    onto: Commit,
    tip: Commit,
) -> Result<Finding> {
    let Submission { issue, squash, .. } = submission;
    let (merged, onto_tree, tip_tree) = (objects.merge(squash, onto)?, objects.tree_of(onto)?, objects.tree_of(tip)?);
    if !merged.unmerged.is_empty() {
        let mut paths: Vec<_> = merged.unmerged.into_iter().map(|side| side.path).collect();
        paths.dedup();
        let is_ahead = |path: &String| objects.entry(onto_tree, path).ok() != objects.entry(tip_tree, path).ok();
        let undecided = onto != tip && (paths.iter().any(is_ahead) || objects.merge(squash, tip)?.unmerged.is_empty());
        return Ok(if undecided {
            Finding::Undecided
        } else {
            Finding::Faulty(Fault::Return(Setback::Conflict { paths }))
        });
    }
    let changes = objects.tree_changes(Some(onto_tree), merged.tree)?;
    if changes.is_empty() {
        let undecided = objects.merge(squash, tip)?.tree != tip_tree;
        return Ok(if undecided { Finding::Undecided } else { Finding::Faulty(Fault::Park(Park::NoChange)) });
    }
    let (mut marked, mut held) = (Vec::new(), Vec::new());
    for change in &changes {
        let (old, new) = (objects.content(change.old)?, objects.content(change.new)?);
        let adds_markers = text::conflict_markers(&new) > text::conflict_markers(&old);
        if adds_markers && !submission.means_markers {
            marked.push(change.name().into_owned());
        } else if adds_markers || is_protected(protected, change, &old, &new) {
            held.push(change);
        }
    }
    let fingerprint = fingerprint(held.iter().map(|change| format!("{} {:?}", change.name(), change.new)));
    Ok(if !marked.is_empty() {
        Finding::Faulty(Fault::Return(Setback::Markers { paths: marked }))
    } else if !held.is_empty() && submission.approved.as_ref() != Some(&fingerprint) {
        Finding::Faulty(Fault::Park(Park::Protected {
            paths: held.iter().map(|change| change.name().into()).collect(),
            fingerprint,
        }))
    } else {
        Finding::Fit {
            tree: objects.with_notes(merged.tree, squash)?,
            message: message::for_issue(issue, &objects.steps(&squash.work)?),
        }
    })
}

fn is_protected(protected: &Protected, change: &Change, old: &[u8], new: &[u8]) -> bool {
    let (path, mut sides) = (change.name(), [change.old, change.new].into_iter().flatten());
    let is_package = path.rsplit('/').next().is_some_and(|name| name.eq_ignore_ascii_case("package.json"));
    let is_link = sides.clone().any(Entry::is_link);
    protected.covers(&path, is_link)
        // No sandbox can have checked a submodule's commit that the user lacks.
        || sides.any(|side| side.mode == SUBMODULE)
        || is_package && (is_link || protected.covers_package(old, new))
}
