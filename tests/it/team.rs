//! A team and its server at work beside a run: hooks, outages, red commits and forced pushes.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use serde_json::json;

use crate::support::{
    gate::Gate,
    repo::{Repo, SIMPLE},
};

/// A repository that pushes to `../remote`, which a teammate has cloned to `../teammate`.
fn pushing(issues: u64, agent: &str) -> Repo {
    let repo = Repo::new(issues, agent);
    repo.sh("git clone -q --bare . ../remote && git remote add origin ../remote && git fetch -q");
    repo.sh("git clone -q ../remote ../teammate -c user.name=Teammate -c user.email=teammate@example.test");
    repo.set("deliver.mode = 'push'\ntracker.poll = '1s'");
    repo
}

fn teammate_pushes(repo: &Repo, change: &str) {
    repo.sh(&format!("cd ../teammate; git pull -q; {change}; git add -A; git commit -qm Theirs; git push -q"));
}

fn files_on_remote(repo: &Repo) -> String {
    repo.sh("git -C ../remote ls-tree --name-only main | grep -e file- -e secret | xargs")
}

#[test]
fn a_refused_push_goes_back_with_the_servers_words_and_then_parks_its_issue_alone() {
    let agent = format!(
        r#"case $n:$prompt in
        1:*"no secrets here"*) git rm -q secret-1 ;;
        1:* | 2:*) echo key >"secret-$n" ;;
        esac; {SIMPLE}"#
    );
    let repo = pushing(4, &agent);
    let hook = "#!/bin/sh\nread old new ref\nif git log --name-only $old..$new | grep -q secret; then\n\
        echo 'no secrets here' >&2; exit 1\nfi\n";
    repo.write("../remote/hooks/pre-receive", hook);
    repo.sh("chmod +x ../remote/hooks/pre-receive");

    repo.atoll(&["--workers", "4"]).expect(3);
    assert_eq!(files_on_remote(&repo), "file-1 file-3 file-4");
    let parked = repo.status(2);
    assert!(parked["reason"].as_str().unwrap().contains("no secrets here"), "{parked}");
    assert_eq!((&parked["state"], &parked["iterations"]), (&json!("parked"), &json!(2)));
}

#[test]
fn an_outage_of_the_remote_is_waited_out_for_a_bounded_time() {
    let repo = pushing(1, &format!("gate one; {SIMPLE}"));
    let mut gate = Gate::open_to(&repo);
    let mut run = repo.set("limits.outage = '1s'").spawn(&[]);
    let agent = gate.wait_for("one");
    repo.sh("mv ../remote ../away");
    drop(agent);
    run.finish().expect(1).says("Waiting, and trying again").says("`outage` under [limits]");

    repo.sh("mv ../away ../remote");
    repo.set("limits.outage = '5m'");
    teammate_pushes(&repo, "echo 'test ! -e file-1 || curl -sf $GATE/check' >check.sh");
    let mut run = repo.spawn(&[]);
    let check = gate.wait_for("check");
    repo.sh("mv ../remote ../away");
    drop(check);
    while !run.until(json!({ "event": "warning" }))["text"].as_str().unwrap().contains("Waiting, and trying again") {}
    repo.sh("mv ../away ../remote");
    run.finish().expect(0);
    assert_eq!(files_on_remote(&repo), "file-1");
}

#[test]
fn a_teammates_red_commit_pauses_landing_and_blames_nobody() {
    let repo = pushing(2, &format!("gate $n; {SIMPLE}"));
    let mut gate = Gate::open_to(&repo);
    let mut run = repo.spawn(&[]);
    let (first, second) = (gate.wait_for("1"), gate.wait_for("2"));
    run.until(json!({ "event": "check_ended", "verdict": "passed" }));
    teammate_pushes(&repo, "echo oops >broken");
    drop(first);
    let paused = run.until(json!({ "event": "landing_paused" }));
    assert!(paused["reason"].as_str().unwrap().contains("FAIL oops"), "{paused}");

    drop(second);
    run.until(json!({ "event": "submitted", "issue": 2 }));
    teammate_pushes(&repo, "rm broken");
    run.finish().expect(0).lacks("\"returned\"");
    assert_eq!(files_on_remote(&repo), "file-1 file-2");
}

/// A server that answers every request with 200 while its flag is set, and with 503 otherwise.
fn registry() -> (SocketAddr, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    let (address, is_up) = (listener.local_addr().unwrap(), Arc::new(AtomicBool::new(true)));
    let flag = is_up.clone();
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            let status = if is_up.load(SeqCst) { 200 } else { 503 };
            write!(connection, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
        }
    });
    (address, flag)
}

#[test]
fn a_setup_that_fails_for_a_passing_cause_pauses_landing_and_blames_nobody() {
    let repo = Repo::new(1, &format!("gate agent; echo more >>deps; {SIMPLE}"));
    repo.write("deps", "one\n");
    repo.commit("Add dependencies");
    let (address, is_up) = registry();
    let mut gate = Gate::open_to(&repo);
    repo.set(&format!(
        "setup = 'cat deps; curl -sf http://{address}'\nsandbox.allow_hosts = ['{address}', '{}']",
        gate.address
    ));

    let mut run = repo.spawn(&[]);
    let agent = gate.wait_for("agent");
    is_up.store(false, SeqCst);
    drop(agent);
    run.until(json!({ "event": "landing_paused" }));
    is_up.store(true, SeqCst);
    run.finish().expect(0).lacks("\"returned\"");
    assert_eq!(repo.read("deps"), "one\nmore\n");
}

#[test]
fn pushing_to_a_target_that_moves_faster_than_the_check_ends_with_advice() {
    let repo = pushing(1, SIMPLE);
    teammate_pushes(&repo, "echo 'test ! -e file-1 || curl -sf $GATE/check' >check.sh");
    let mut gate = Gate::open_to(&repo);
    // Only a push finds out that the target has moved.
    let mut run = repo.set("tracker.poll = '1h'").spawn(&[]);
    for round in 0..6 {
        let _check = gate.wait_for("check");
        teammate_pushes(&repo, &format!("echo {round} >busy"));
    }
    run.finish().expect(1).says("moves faster than the check").says("pull-request");
    assert_eq!(repo.sh("git show atoll/issue-1:file-1"), "1");
}

#[test]
fn work_that_was_forced_away_is_parked_and_nobody_is_told_to_push_it_back() {
    let repo = pushing(1, SIMPLE);
    repo.atoll(&[]).expect(0);
    repo.sh("cd ../teammate; git push -qf origin main");
    repo.atoll(&[]).expect(3).says("no longer on the branch").lacks("git push");
    assert_eq!(files_on_remote(&repo), "");
}

#[test]
fn held_work_that_the_user_took_and_reset_away_is_parked() {
    let repo = Repo::new(1, SIMPLE);
    repo.write("progress.txt", "My own edit\n");
    repo.atoll(&[]).expect(3).says("atoll/ready/main");
    repo.sh("git checkout -q .; git merge -q --ff-only atoll/ready/main; git reset -q --hard HEAD~");
    assert_eq!(repo.status(1)["state"], "parked");
    for _ in 0..2 {
        repo.atoll(&[]).expect(3).says("no longer on the branch");
    }
    assert!(!repo.has("file-1"));
}

#[test]
fn held_work_leaves_the_users_index_alone() {
    let mut repo = Repo::new(2, &format!("[ $n = 1 ] || gate two; {SIMPLE}"));
    let mut gate = Gate::open_to(&repo);
    repo.write("progress.txt", "My own edit\n");
    let trace = repo.home.path().join("trace");
    repo.env.push(("GIT_TRACE".into(), trace.display().to_string()));
    let mut run = repo.spawn(&[]);
    run.until(json!({ "event": "held", "issue": 1 }));
    std::fs::write(&trace, "").unwrap();
    drop(gate.wait_for("two"));
    run.finish().expect(3);
    let commands = std::fs::read_to_string(trace).unwrap();
    assert!(
        commands.contains("git status") && !commands.contains("read-tree") && !commands.contains("update-index"),
        "{commands}"
    );
}
