//! Atoll's own log: what it holds, where it goes, and that no secret gets into it.

use std::os::unix::fs::PermissionsExt;

use crate::support::{
    model::{Answer, KEY, Model},
    repo::{Repo, SIMPLE},
};

const LOG: &str = ".git/atoll/atoll.log";
const ASK: &str = r#"curl -sS "$OPENAI_BASE_URL/chat/completions" -d '{"stream": true, "messages": []}' | grep Hello"#;

fn project(model: &Model) -> Repo {
    let mut repo = Repo::new(1, &format!("{ASK}\n{SIMPLE}"));
    model.serve(&mut repo, "openai");
    repo
}

#[test]
fn a_run_keeps_a_private_log_and_prints_none_of_it() {
    let model = Model::start(|_| Answer::Say("Hello"));
    let repo = project(&model);
    repo.atoll(&[]).expect(0).lacks("atoll::");
    let log = repo.read(LOG);
    for expected in [env!("CARGO_PKG_VERSION"), "atoll::git::program", "rev-parse", "/chat/completions", "status=200"] {
        assert!(log.contains(expected), "no {expected} in:\n{log}");
    }
    assert!(!log.contains(KEY));
    assert_eq!(repo.path.join(LOG).metadata().unwrap().permissions().mode() & 0o077, 0);

    repo.atoll(&["status"]).expect(0);
    repo.atoll(&["--dry-run"]).expect(0);
    assert_eq!(repo.read(LOG), log);
}

#[test]
fn a_key_that_the_provider_quotes_is_in_neither_log_and_no_library_is_heard() {
    let model = Model::start(|_| Answer::Say("Hello"));
    let mut repo = project(&model);
    repo.env = vec![("MODEL_KEY".into(), "dummy-wrong-key".into()), ("ATOLL_LOG".into(), "trace,hyper=trace".into())];
    let printed = repo.atoll(&[]).expect(1).lacks("dummy-wrong-key").stderr;
    for log in [printed, repo.read(LOG)] {
        assert!(log.contains("status=401") && log.contains("Incorrect API key provided"), "{log}");
        assert!(!log.contains("dummy-wrong-key"), "{log}");
        let mut events = log.lines().filter(|line| line.contains(" DEBUG ") || line.contains(" TRACE "));
        assert!(events.all(|line| line.contains(" atoll::")), "{log}");
    }
}

#[test]
fn a_key_or_a_password_that_turns_up_in_another_event_is_redacted() {
    let model = Model::start(|_| Answer::Say("Hello"));
    let repo = project(&model);
    // The error of a check that is red from the start quotes its output, which Atoll does not know to be secret.
    repo.write("broken", format!("{KEY} https://me:dummy-password@a.test/"));
    repo.commit("Break the check");
    repo.atoll(&[]).expect(1);
    let log = repo.read(LOG);
    assert!(log.contains("[redacted] https://[redacted]@a.test/"), "{log}");
    assert!(!log.contains(KEY) && !log.contains("dummy-password"), "{log}");
}

#[test]
fn a_command_that_only_looks_prints_the_log_if_asked_and_makes_no_folder() {
    let mut repo = Repo::new(1, SIMPLE);
    repo.env = vec![("ATOLL_LOG".into(), "atoll::git=debug".into())];
    let ended = repo.atoll(&["status", "--json"]).expect(0).lacks("atoll::cli");
    assert!(ended.stderr.contains("atoll::git::program") && !ended.stdout.contains("atoll::"), "{ended:?}");
    assert!(!repo.has(".git/atoll"));
    for wrong in ["verbose", "atoll=loud"] {
        repo.env = vec![("ATOLL_LOG".into(), wrong.into())];
        repo.atoll(&["status"]).expect(2).says("ATOLL_LOG");
    }
}

#[test]
fn a_log_that_cannot_be_written_does_not_disturb_a_run() {
    let repo = Repo::new(1, SIMPLE);
    std::fs::create_dir_all(repo.path.join(LOG)).unwrap();
    repo.atoll(&[]).expect(0).lacks("atoll.log");
    assert!(repo.has("file-1"));
}
