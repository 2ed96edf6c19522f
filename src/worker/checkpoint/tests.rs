//! Each test has a script do what agents do, makes a checkpoint, and looks at what a new sandbox gets.

use std::{collections::HashSet, path::Path, process::Command};

use tempfile::TempDir;

use super::*;
use crate::{
    git::{Identity, Store, Tags, Wanted},
    link::{Checkout, CheckoutFiles},
    worker::{checkout, setup_artifacts},
};

const HELPERS: &str = r#"commit() { for name; do echo "$name" >"$name"; done; git add -A; git commit -qm "$1"; }
own() { git -c user.name=A -c user.email=a@example.test "$@"; }"#;

#[track_caller]
fn sh(folder: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    let output = shell.current_dir(folder).args(["-ec", &format!("{HELPERS}\n{script}")]).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// An issue whose target has the files `a` and `b`, each from a commit of its own.
struct Issue {
    home: TempDir,
    store: Store,
    base: Commit,
    last: Checkpoint,
    sandbox: Worktree,
    prepared: Vec<PreparedFile>,
}

impl Issue {
    async fn new() -> Self {
        let home = TempDir::new().unwrap();
        let start = "git init -q user; cd user; git config user.name U; git config user.email u@example.test
            commit a; commit b; git rev-parse HEAD";
        let base = sh(home.path(), start).parse().unwrap();
        let identity = Identity { name: "U".into(), email: "u@example.test".into() };
        let store = Store::at(home.path().join("user/.git"), identity).unwrap();
        let last = Checkpoint {
            head: base,
            unmerged: Vec::new(),
            saved: Vec::new(),
            remarks: Vec::new(),
            has_loose_work: false,
        };
        let mut issue = Self { sandbox: Worktree::at(home.path()), home, store, base, last, prepared: Vec::new() };
        issue.new_sandbox().await;
        issue
    }

    async fn new_sandbox(&mut self) {
        self.sandbox = Worktree::at(tempfile::tempdir_in(self.home.path()).unwrap().keep().canonicalize().unwrap());
        let saved = self.last.saved.iter().map(|one| one.commit);
        let tips: Vec<_> = [self.last.head, self.base].into_iter().chain(saved).collect();
        let parcel = self.store.with(move |objects| {
            objects.parcel(&Wanted { tips: &tips, unmerged: &[], depth: 50, tags: &Tags::default() }, &HashSet::new())
        });
        let parcel = parcel.await.unwrap();
        let order = Checkout {
            folder: String::new(),
            files: CheckoutFiles::Nothing,
            commit: self.last.head,
            branch: "issue".into(),
            refs: vec![("refs/heads/main".into(), self.base)],
            saved: self.last.saved.clone(),
            history: parcel.history,
            unmerged: Vec::new(),
            excludes: "*.swp\n".into(),
        };
        checkout::check_out(&self.sandbox, &order, self.store.pack(&parcel.objects).await.unwrap()).await.unwrap();
    }

    /// Runs one iteration, and goes on in the same sandbox.
    async fn iterate(&mut self, script: &str, claimed: bool) {
        self.sh(script);
        let order = CheckpointOrder {
            branch: "issue".into(),
            target: "main".into(),
            start: self.last.head,
            base: self.base,
            is_merging: false,
            saved: self.last.saved.iter().map(|one| one.commit).collect(),
            claimed,
        };
        let (checkpoint, pack) = make(&self.sandbox, &order, &self.prepared).await.unwrap();
        if pack.metadata().unwrap().len() > 0 {
            self.store.receive(pack).await.unwrap();
        }
        assert_eq!(
            self.sh("git symbolic-ref HEAD; git rev-parse HEAD main"),
            format!("refs/heads/issue {} {}", checkpoint.head, self.base)
        );
        self.last = checkpoint;
    }

    /// The issue after one iteration, in a new sandbox.
    async fn after(script: &str, claimed: bool) -> Self {
        let mut issue = Self::new().await;
        issue.iterate(script, claimed).await;
        issue.new_sandbox().await;
        issue
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        sh(&self.sandbox.root, script)
    }

    fn files(&self) -> String {
        self.sh("git ls-tree -r --name-only HEAD")
    }

    #[track_caller]
    fn assert_remark(&self, words: &str) {
        assert!(self.last.remarks.iter().any(|remark| remark.contains(words)), "{:?}", self.last.remarks);
    }
}

#[tokio::test]
async fn a_tidy_iteration_has_nothing_to_remark_on() {
    let issue =
        Issue::after("commit new; echo x >loose; touch notes.swp .git/index.lock .git/refs/heads/issue.lock", true)
            .await;
    assert_eq!(issue.files(), "a b loose new");
    assert!(issue.last.remarks.is_empty() && issue.last.saved.is_empty() && !issue.last.has_loose_work);
}

#[tokio::test]
async fn stashes_side_branches_and_tags_come_back_under_their_names() {
    let script =
        "git switch -qc side; commit side; git switch -q --detach; commit tagged; git tag mark; git switch -q issue
        echo 1 >one; git stash -qu -m first; echo 2 >>a; git stash -q -m second";
    let mut issue = Issue::after(script, true).await;
    assert!(issue.last.has_loose_work);
    assert_eq!(issue.sh("git stash list --format=%gs"), "On issue: second On issue: first");

    // The prompt has listed them now, so a claim beside them is meant.
    issue.iterate("git stash pop -q", true).await;
    assert!(!issue.last.has_loose_work);
    issue.new_sandbox().await;
    issue.iterate("git stash pop -q; git merge -q side mark", true).await;
    assert_eq!(issue.files(), "a b one side tagged");
}

#[tokio::test]
async fn work_that_is_ahead_of_the_branch_is_the_work_wherever_it_was_done() {
    for elsewhere in ["git switch -qc feature", "git switch -q --detach", "git switch -q main", "git branch -m other"] {
        let issue = Issue::after(&format!("{elsewhere}; commit new; echo x >loose"), true).await;
        assert_eq!((issue.files().as_str(), issue.last.has_loose_work), ("a b loose new", false), "{elsewhere}");
    }
}

#[tokio::test]
async fn a_look_at_an_older_commit_loses_neither_the_branch_nor_the_experiment() {
    let issue = Issue::after("commit new; git checkout -q main~1; commit trial; echo x >loose", false).await;
    assert_eq!(issue.files(), "a b new");
    assert_eq!(issue.sh("git show atoll/saved/detached:trial stash:loose"), "trial x");
    issue.assert_remark("You were on a detached HEAD");
}

#[tokio::test]
async fn an_agent_that_begins_again_elsewhere_and_finishes_there_keeps_both() {
    let issue = Issue::after("commit first; git switch -qc again main; commit second", true).await;
    assert_eq!((issue.files().as_str(), issue.last.has_loose_work), ("a b second", true));
    assert_eq!(issue.sh("git show atoll/saved/earlier-work:first"), "first");
}

#[tokio::test]
async fn an_orphan_branch_and_commits_on_the_target_are_set_aside() {
    let issue =
        Issue::after("commit new; git switch -q main; commit stray; git switch -q --orphan pages; echo x >page", false)
            .await;
    assert_eq!(issue.files(), "a b new");
    assert_eq!(issue.sh("git show pages:page atoll/saved/main:stray"), "x stray");
}

#[tokio::test]
async fn a_stopped_rebase_keeps_its_commits_and_edits() {
    let script = "commit one; commit two; GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi main
        commit during; echo x >loose";
    let issue = Issue::after(script, false).await;
    assert_eq!(issue.files(), "a b one two");
    assert_eq!(issue.sh("git stash pop -q; cat loose; git show atoll/saved/rebase:during"), "x during");
}

#[tokio::test]
async fn a_rebase_that_stopped_at_a_conflict_keeps_the_half_made_resolution() {
    let script = "git switch -qc side; echo side >a; commit s; git switch -q issue; echo own >a; commit x
        git rebase -q side || echo half >>a";
    let issue = Issue::after(script, false).await;
    assert_eq!(issue.sh("cat a; git show stash:a | tail -1"), "own half");
}

#[tokio::test]
async fn an_abandoned_am_leaves_no_markers_and_blocks_no_claim() {
    for three_way in ["", "-3"] {
        let script = format!(
            "echo one >a; commit x; git format-patch -1 --stdout >../patch; echo two >a; commit y
            git am {three_way} ../patch || echo z >loose"
        );
        let issue = Issue::after(&script, true).await;
        assert_eq!((issue.files().as_str(), issue.sh("cat a").as_str()), ("a b loose x y", "two"));
        assert!(!issue.last.has_loose_work);
    }
}

#[tokio::test]
async fn a_stopped_cherry_pick_or_merge_is_committed_as_it_stands() {
    for operation in ["cherry-pick side~1 side", "merge side"] {
        let script = format!(
            "git switch -qc side; echo side >a; commit s; commit t; git switch -q issue; echo own >a; commit x
            git {operation} || true"
        );
        let mut issue = Issue::new().await;
        issue.iterate(&script, false).await;
        issue.assert_remark("conflict markers");
        assert_eq!(issue.sh("git status | tail -n +2; git show side:t"), "nothing to commit, working tree clean t");
    }
}

#[tokio::test]
async fn a_bisect_is_reset() {
    let script = "commit one; commit two; commit three; git bisect start HEAD main; echo x >probe";
    let issue = Issue::after(script, false).await;
    assert_eq!((issue.files().as_str(), issue.sh("git show stash:probe").as_str()), ("a b one three two", "x"));
}

#[tokio::test]
async fn a_generated_project_is_part_of_the_change_even_with_its_own_repository() {
    let script = "git init -q empty; echo x >empty/file; git init -q empty/inner; echo y >empty/inner/file
        git init -q app; echo z >app/file; (cd app; git add .; own commit -qm Generated); git add app 2>&1; git commit -qm App";
    let issue = Issue::after(script, true).await;
    assert_eq!(issue.files(), "a app/file b empty/file empty/inner/file");
    assert_eq!(issue.sh("git log --format=%s atoll/saved/history-app"), "Generated");
    assert!(!issue.last.has_loose_work);
}

#[tokio::test]
async fn a_linked_worktree_is_kept_but_is_no_part_of_the_change() {
    let script = "git worktree add -q -b side inside; (cd inside; commit side; echo x >loose)
        git worktree add -q --detach ../outside; (cd ../outside; commit far); commit new 2>&1";
    let mut issue = Issue::new().await;
    issue.iterate(script, true).await;
    assert!(!issue.last.has_loose_work);
    issue.iterate("commit more 2>&1", true).await;
    issue.new_sandbox().await;
    assert_eq!(issue.files(), "a b more new");
    assert_eq!(
        issue.sh("git show side:side atoll/saved/worktree-inside:loose atoll/saved/worktree-outside:far"),
        "side x far"
    );
}

#[tokio::test]
async fn a_clone_is_kept_but_is_no_part_of_the_change() {
    let issue = Issue::after("git clone -q . copy; echo x >copy/loose; echo y >new", true).await;
    assert_eq!((issue.files().as_str(), issue.sh("git show atoll/saved/clone-copy:loose").as_str()), ("a b new", "x"));
    assert!(issue.last.has_loose_work);
}

#[tokio::test]
async fn a_file_that_cannot_be_kept_costs_only_itself() {
    let script = "commit one; truncate -s 101M committed; commit two; echo x >'line
        break'; git stash -qu; truncate -s 5G core; echo y >loose";
    let issue = Issue::after(script, false).await;
    assert_eq!(issue.files(), "a b loose one two");
    assert_eq!(issue.sh("git log --format=%s main..; git stash list | wc -l"), "Checkpoint two one 1");
    for name in ["\"committed\" was not kept", "\"core\" was not kept", "control character"] {
        issue.assert_remark(name);
    }
}

#[tokio::test]
async fn what_prepare_wrote_is_not_the_agents_unless_it_edits_it() {
    let mut issue = Issue::new().await;
    issue.sh("mkdir data; echo rows >data/dev.db; echo prepared | tee a b");
    issue.prepared = setup_artifacts::after_prepare(&issue.sandbox).await.unwrap();
    issue.iterate("echo own >b; commit data/schema", true).await;
    assert_eq!(issue.sh("git diff --name-only main HEAD; cat a"), "b data/schema prepared");
}
