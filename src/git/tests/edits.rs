//! How two commits differ, as far as `setup` is concerned.

use super::*;
use crate::core::setup::{EditKind, Inputs};

#[tokio::test]
async fn an_edit_names_the_folder_whose_listing_changed() {
    let repo = Fixture::new().await;
    let from = repo.user("mkdir -p src gone/deep; commit src/old gone/deep/file");
    let to = repo.user("rm -r gone; mkdir src/new; ln -s text link; commit src/new/file text");
    let edits = repo.objects.edits(from, to, &Inputs::default()).unwrap();
    let edits: Vec<_> = edits.iter().map(|edit| (edit.path.as_str(), edit.kind.clone(), edit.is_link)).collect();
    let expected = [
        ("link", EditKind::Added { folder: "".into() }, true),
        ("src/new/file", EditKind::Added { folder: "src/".into() }, false),
        ("text", EditKind::Modified, false),
        ("gone/deep/file", EditKind::Deleted { folder: "".into() }, false),
    ];
    assert_eq!(edits, expected);
}

#[tokio::test]
async fn a_version_changes_only_in_a_file_that_setup_read() {
    let repo = Fixture::new().await;
    let from = repo.user("for name in bumped edited unread; do echo 'VERSION = 1' >$name; done; commit");
    let to = repo.user("echo 'VERSION = 2' | tee bumped >unread; echo more >>edited; commit");
    let inputs = Inputs { files: ["bumped", "edited"].map(String::from).into(), ..Inputs::default() };
    let edits = repo.objects.edits(from, to, &inputs).unwrap();
    let edits: Vec<_> = edits.iter().map(|edit| (edit.path.as_str(), edit.changes_version)).collect();
    assert_eq!(edits, [("bumped", true), ("edited", false), ("unread", false)]);
}
