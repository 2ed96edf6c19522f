//! Merging work with the target, and taking in a person's commits.

use super::*;

#[tokio::test]
async fn changes_to_other_files_and_other_lines_merge_cleanly() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "{ echo first; seq 2 9; } >text; commit own").await;
    let tip = repo.user("commit theirs");
    let merged = repo.objects.merge(&squash(&work), tip).unwrap();
    assert_eq!(repo.files(merged.tree), "own progress.txt text theirs");

    let tip = repo.user("{ seq 8; echo last; } >text; commit");
    let caught_up = repo.objects.catch_up(&squash(&work), tip).unwrap();
    assert_eq!(repo.read(caught_up.head, "text"), "first\n2\n3\n4\n5\n6\n7\n8\nlast");
    assert_eq!(repo.parents(caught_up.head), [work.head, tip]);
    assert_eq!(caught_up, Work { head: caught_up.head, earlier_base: Some(repo.start), ..Work::at(tip) });
    assert_eq!(repo.objects.catch_up(&squash(&caught_up), tip).unwrap().head, caught_up.head);
}

#[tokio::test]
async fn a_conflict_has_markers_and_all_three_sides() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "echo ours >text; commit").await;
    let tip = repo.user("echo theirs >text; commit");
    let work = repo.objects.catch_up(&squash(&work), tip).unwrap();
    assert_eq!(repo.read(work.head, "text"), "<<<<<<< HEAD\nours\n=======\ntheirs\n>>>>>>> target");
    assert_eq!(work.unmerged_paths(), ["text"]);
    let first_line = |blob: &str| repo.in_store(&format!("git show {blob} | head -1"));
    let sides: Vec<_> = work.unmerged.iter().map(|side| format!("{} {}", side.stage, first_line(&side.blob))).collect();
    assert_eq!(sides, ["1 1", "2 ours", "3 theirs"]);
}

#[tokio::test]
async fn an_edit_follows_a_rename_and_conflicts_with_a_deletion() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "echo 10 >>text; commit").await;
    let merged = repo.objects.merge(&squash(&work), repo.user("git mv text moved; commit")).unwrap();
    assert_eq!(repo.files(merged.tree), "moved progress.txt");
    assert!(repo.read(merged.tree, "moved").ends_with("9\n10") && merged.unmerged.is_empty());

    let merged = repo.objects.merge(&squash(&work), repo.user("rm moved; commit")).unwrap();
    assert_eq!(Vec::from_iter(merged.unmerged.iter().map(|side| side.stage)), [1, 2]);
    assert_eq!(repo.files(merged.tree), "progress.txt text");
}

#[tokio::test]
async fn a_file_moves_aside_for_a_folder_on_either_side() {
    let (file, folder) = ("commit place", "mkdir place; commit place/inner");
    for (ours, theirs) in [(file, folder), (folder, file)] {
        let repo = Fixture::new().await;
        let work = repo.work(repo.start, ours).await;
        let work = repo.objects.catch_up(&squash(&work), repo.user(theirs)).unwrap();
        assert_eq!(repo.files(work.head), "place/inner place~file progress.txt text");
        assert_eq!(work.unmerged_paths(), ["place~file"]);
    }
}

#[tokio::test]
async fn the_log_gains_the_entry_and_none_of_the_branchs_edits() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "echo Overwritten >progress.txt; commit own").await;
    let tip = repo.user("echo Landed >>progress.txt; commit");
    let squash = Squash { entry: Some("## Own\n".into()), ..squash(&work) };
    assert_eq!(repo.read(repo.objects.merge(&squash, tip).unwrap().tree, LOG), "Old\nLanded");
    let work = repo.objects.catch_up(&squash, tip).unwrap();
    assert_eq!(repo.read(work.head, LOG), "Old\nLanded\n\n## Own");
    assert_eq!(work.unmerged, []);
}

#[tokio::test]
async fn what_a_rewritten_target_dropped_leaves_the_works_files_and_history() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.user("commit secret"), "commit own").await;
    let tip = repo.user("git reset -q --hard HEAD^; commit other");
    let moved = repo.objects.catch_up(&squash(&work), tip).unwrap();
    assert_eq!(repo.files(moved.head), "other own progress.txt text");
    assert_eq!(repo.parents(moved.head), [tip]);
    assert_eq!(moved, Work { head: moved.head, ..Work::at(tip) });
}

#[tokio::test]
async fn a_persons_commits_are_adopted_with_the_target_that_they_merged() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "commit own").await;
    repo.store.export(&repo.repository, work.head, work.base).await.unwrap();
    let tip = repo.user("commit later");
    let theirs = repo.user(&format!("git checkout -q {}; commit by-hand; git merge -q --no-edit main", work.head));
    let adopted = repo.objects.adopt(&squash(&work), work.head, theirs, tip).unwrap();
    assert_eq!(adopted, Work { head: theirs, ..Work::at(tip) });
}

#[tokio::test]
async fn a_persons_commits_are_merged_with_what_the_agent_did_meanwhile() {
    let repo = Fixture::new().await;
    let given = repo.work(repo.start, "commit own").await.head;
    repo.store.export(&repo.repository, given, repo.start).await.unwrap();
    let work = Work { base: repo.start, ..repo.work(given, "echo agent >own; commit more").await };
    let theirs = repo.user(&format!("git checkout -q {given}; echo person >own; commit by-hand"));
    let adopted = repo.objects.adopt(&squash(&work), given, theirs, repo.start).unwrap();
    assert_eq!(repo.files(adopted.head), "by-hand more own progress.txt text");
    assert_eq!(repo.parents(adopted.head), [theirs, work.head]);
    assert_eq!(adopted.unmerged_paths(), ["own"]);
}
