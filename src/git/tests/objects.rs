//! What the store takes from a sandbox, and how it is shared.

use std::{
    collections::HashSet,
    io::{Read, Write},
    sync::mpsc,
    time::Duration,
};

use super::*;
use crate::core::checkpoint::{FILE_LIMIT, OBJECT_LIMIT};

fn file_with(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

#[tokio::test]
async fn a_sandbox_cannot_build_on_a_commit_that_it_only_names() {
    let repo = Fixture::new().await;
    let had = HashSet::from([repo.start]);
    let honest = repo.work(repo.start, "commit one; commit two").await.head;
    assert_eq!(repo.objects.sent(honest, &had).unwrap(), HashSet::from([honest, repo.parents(honest)[0]]));

    let private = repo.user("git switch -qc private; commit secret");
    for head in [private, repo.work(private, "commit own").await.head] {
        let error = repo.objects.sent(head, &had).unwrap_err().to_string();
        assert_eq!(error, format!("it builds on commit {}, which it was never given", private.short()));
    }
}

#[tokio::test]
async fn a_broken_or_oversized_pack_is_refused() {
    let repo = Fixture::new().await;
    let refusal = async |bytes: &[u8]| repo.store.receive(file_with(bytes)).await.unwrap_err().to_string();
    let mut pack = Vec::new();
    repo.sandbox(repo.start, "commit own").1.read_to_end(&mut pack).unwrap();
    assert_eq!(refusal(&pack[..8]).await, "the pack is cut short");
    assert!(refusal(&pack[..pack.len() / 2]).await.starts_with("git unpack-objects failed"));
    pack[8..12].copy_from_slice(&(OBJECT_LIMIT + 1).to_be_bytes());
    assert_eq!(refusal(&pack).await, "the commits hold more than 200000 objects");
}

#[tokio::test]
async fn a_pack_with_an_unsafe_path_or_a_missing_file_is_refused() {
    let repo = Fixture::new().await;
    let known_blob = repo.sh("git rev-parse HEAD:text");
    for (name, blob) in [(".git", known_blob.as_str()), ("..", &known_blob), ("lost", &"1".repeat(40))] {
        let folder = tempfile::tempdir_in(repo.home.path()).unwrap();
        let tree = format!("printf '100644 blob {blob}\\t{name}\\n' | git mktree --missing");
        sh(folder.path(), &format!("git init -q; {tree} | git pack-objects -q --stdout >pack"));
        assert!(repo.store.receive(File::open(folder.path().join("pack")).unwrap()).await.is_err(), "{name}");
    }
}

#[tokio::test]
async fn work_with_a_bad_name_a_huge_file_or_no_history_is_refused() {
    let repo = Fixture::new().await;
    let refusal = |head| repo.objects.accept(head, &Work::at(repo.start)).unwrap_err().to_string();
    let bad_name = repo.work(repo.start, r#"touch "$(printf 'a\tb')"; commit"#).await;
    assert_eq!(refusal(bad_name.head), r#"the path "a\tb" has a control character"#);
    let orphan = repo.work(repo.start, "git checkout -q --orphan new; commit own").await;
    assert_eq!(refusal(orphan.head), "the branch has lost its history");
    let huge = repo.user(&format!("head -c {} /dev/zero >huge; commit", FILE_LIMIT + 1));
    assert_eq!(refusal(huge), "huge is larger than 100.0 MiB");
}

#[tokio::test]
async fn work_that_gave_up_its_merge_is_measured_from_its_earlier_base() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "commit own").await;
    let tip = repo.user("commit theirs");
    let merged = repo.objects.catch_up(&squash(&work), tip).unwrap();
    for (head, expected_base) in [(merged.head, tip), (work.head, repo.start)] {
        let (base, changes) = repo.objects.accept(head, &merged).unwrap();
        assert_eq!(base, expected_base);
        assert_eq!(Vec::from_iter(changes.iter().map(|change| change.name())), ["own"]);
    }
}

#[tokio::test]
async fn one_piece_of_work_does_not_wait_for_another() {
    let repo = Fixture::new().await;
    let (to_first, at_first) = mpsc::channel();
    let (to_second, at_second) = mpsc::channel();
    let meet = |other: mpsc::Sender<()>, own: mpsc::Receiver<()>| {
        repo.store.with(move |_| {
            other.send(())?;
            Ok(own.recv_timeout(Duration::from_mins(1))?)
        })
    };
    tokio::try_join!(meet(to_second, at_first), meet(to_first, at_second)).unwrap();
}

#[tokio::test]
async fn a_ref_is_written_past_a_stale_lock_and_from_many_tasks() {
    let repo = Fixture::new().await;
    let work = repo.work(repo.start, "commit own").await;
    repo.objects.keep(&key(), Some(&work)).unwrap();
    repo.in_store("for ref in refs/issues/*; do touch $ref.lock; done");
    let writes = (0..60).map(|n| {
        let work = [Some(work.clone()), Some(Work::at(repo.start)), None][n % 3].clone();
        repo.store.with(move |objects| objects.keep(&key(), work.as_ref()))
    });
    futures::future::try_join_all(writes).await.unwrap();
    repo.objects.keep(&key(), None).unwrap();
    assert_eq!(repo.in_store("find refs -type f"), "");
}

#[tokio::test]
async fn a_commit_that_names_billions_of_files_is_refused() {
    let fixture = Fixture::new().await;
    let script = format!(
        r#"export GIT_DIR=.; tree=$(printf '100644 blob %s\tfile\n' $(echo x | git hash-object -w --stdin) | git mktree)
        for depth in $(seq 10); do
            tree=$(for name in $(seq 10); do printf '040000 tree %s\t%s\n' $tree $name; done | git mktree)
        done
        git commit-tree -p {} -m Bomb $tree"#,
        fixture.start
    );
    let head = fixture.in_store(&script).parse().unwrap();
    let refusal = fixture.objects.accept(head, &Work::at(fixture.start)).err().unwrap();
    assert!(refusal.to_string().contains("paths change"), "{refusal}");
}
