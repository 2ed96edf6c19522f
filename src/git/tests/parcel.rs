//! Which commits, files and tags a sandbox is sent.

use std::collections::HashSet;

use super::*;
use crate::git::{Tags, Wanted, parcel::Parcel};

fn parcel(repo: &Fixture, tip: Commit, depth: usize, tags: &Tags, had: &[Commit]) -> Parcel {
    let wanted = Wanted { tips: &[tip], unmerged: &[], depth, tags };
    repo.objects.parcel(&wanted, &HashSet::from_iter(had.iter().copied())).unwrap()
}

fn holds(repo: &Fixture, parcel: &Parcel, revision: &str) -> bool {
    parcel
        .objects
        .contains(&repo.objects.git.revparse_single(&repo.sh(&format!("git rev-parse {revision}"))).unwrap().id())
}

#[tokio::test]
async fn history_is_cut_at_the_depth_and_older_files_stay_behind() {
    let repo = Fixture::new().await;
    repo.user("commit secret");
    let second = repo.user("rm secret; commit");
    let tip = repo.user("commit new");
    let parcel = parcel(&repo, tip, 2, &Tags::default(), &[]);
    assert_eq!(parcel.history.complete, [tip, second]);
    assert_eq!(parcel.history.shallow, [second]);
    assert!(holds(&repo, &parcel, "HEAD:new") && holds(&repo, &parcel, "HEAD:text"));
    assert!(!holds(&repo, &parcel, "HEAD~2") && !holds(&repo, &parcel, "HEAD~2:secret"));
}

#[tokio::test]
async fn a_sandbox_gets_only_what_it_lacks() {
    let repo = Fixture::new().await;
    let tip = repo.user("commit new");
    let update = parcel(&repo, tip, 50, &Tags::default(), &[repo.start]);
    assert_eq!(update.objects.len(), 3, "a commit, a tree and a file");
    assert_eq!(update.history.shallow, []);
    assert_eq!(parcel(&repo, tip, 50, &Tags::default(), &[tip]).objects, []);
}

#[tokio::test]
async fn tags_come_with_stand_ins_for_the_commits_beyond_the_depth() {
    let repo = Fixture::new().await;
    let tagged = repo.user("commit secret; git tag -am Release v1");
    repo.sh("git switch -qc side; commit side; git tag elsewhere; git switch -q main");
    let tip = repo.user("rm secret; commit; git tag light");
    let tags = Tags::behind(&repo.repository, tip).await.unwrap();
    let parcel = parcel(&repo, tip, 1, &tags, &[]);
    assert_eq!(Vec::from_iter(parcel.history.tags.iter().map(|(name, _)| name)), ["refs/tags/light", "refs/tags/v1"]);
    assert!(holds(&repo, &parcel, "v1") && !holds(&repo, &parcel, "v1:secret"));
    assert_eq!(parcel.history.shallow, []);

    let [(first, stand_in), (second, _)] = parcel.history.stand_ins[..] else { panic!("{:?}", parcel.history) };
    assert_eq!([first, second], [tagged, repo.start]);
    assert_eq!(repo.files(stand_in), "OLD-FILES-ARE-NOT-IN-THIS-SANDBOX");
    assert_eq!(repo.parents(stand_in), [repo.start]);
    assert!(repo.store.pack(&parcel.objects).await.is_ok());

    repo.sh("git tag -d light");
    assert_ne!(Tags::behind(&repo.repository, tip).await.unwrap().fingerprint, tags.fingerprint);
}
