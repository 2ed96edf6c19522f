//! A secret goes where `atoll.toml` says only once the user has accepted that. A proxy stands in for every host.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::mpsc,
    time::Duration,
};

use serde_json::json;

use crate::support::repo::{IMAGE, Repo, SIMPLE};

const SECRET: &str = "dummy-secret";
const ANY_PORT: &str = "127.0.0.1:0";
const PROVIDER: &str = "provider = { type = 'openai', base_url = 'http://models.invalid/v1', api_key_env = 'KEY' }";
const REGISTRY: &str = "registries.acme = { url = 'http://packages.invalid', token_env = 'KEY' }";
const TRACKER: &str = "tracker = { kind = 'gitea', url = 'http://forge.invalid', repo = 'o/r' }";

/// The repository's HTTP proxy. It records each request's head before it answers, and passes nothing on.
struct Proxy(mpsc::Receiver<String>);

impl Proxy {
    fn start(repo: &mut Repo) -> Self {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy"] {
            repo.env.push((name.into(), address.clone()));
        }
        for name in ["KEY", "AZURE_OPENAI_API_KEY", "COPILOT_GITHUB_TOKEN", "GITEA_TOKEN"] {
            repo.env.push((name.into(), SECRET.into()));
        }
        let (sender, heads) = mpsc::channel();
        std::thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                let lines = BufReader::new(&connection).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                if sender.send(head.join("\n")).is_err() {
                    return;
                }
                _ = write!(connection, "HTTP/1.1 401 Unauthorized\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
            }
        });
        Self(heads)
    }

    #[track_caller]
    fn saw_nothing(&self) {
        assert_eq!(self.0.try_iter().collect::<Vec<_>>(), [""; 0]);
    }

    /// Waits for the secret to reach that host, and forgets all that has come so far.
    #[track_caller]
    fn saw_secret_at(&self, host: &str) {
        loop {
            let head = self.0.recv_timeout(Duration::from_mins(2)).expect("the secret was not sent");
            if head.contains(host) && head.contains(SECRET) {
                break;
            }
        }
        while self.0.try_recv().is_ok() {}
    }
}

fn project(settings: &str) -> (Repo, Proxy) {
    let mut repo = Repo::new(1, SIMPLE);
    repo.set(settings);
    let proxy = Proxy::start(&mut repo);
    (repo, proxy)
}

#[test]
fn no_command_sends_a_models_key_until_it_is_accepted() {
    let azure = "provider = { type = 'azure', base_url = 'http://models.invalid' }";
    let copilot = "provider = { type = 'copilot', base_url = 'http://models.invalid' }";
    for settings in [PROVIDER, azure, copilot] {
        let (repo, proxy) = project(settings);
        for command in [&[][..], &["--list-models"], &["serve", "--listen", ANY_PORT]] {
            repo.atoll(command).expect(2).says("to http://models.invalid").says("--trust").lacks(SECRET);
        }
        repo.atoll(&["doctor"]).expect(1).says("FAIL  secrets").says("--trust");
        repo.atoll(&["init"]).expect(0).says("Kept atoll.toml");
        repo.atoll(&["--dry-run"]).expect(0).lacks("--trust");
        repo.atoll(&["status"]).expect(0).lacks("--trust");
        repo.atoll(&["logs", "1"]).says("has no transcript");
        repo.atoll(&["--list-models"]).expect(2);
        proxy.saw_nothing();

        repo.atoll(&["--trust", "status"]).expect(0).says("to http://models.invalid");
        repo.atoll(&["--list-models"]);
        proxy.saw_secret_at("models.invalid");
    }
}

#[test]
fn a_registrys_token_waits_for_permission_and_that_opens_nothing_else() {
    let (repo, proxy) = project(&format!("{REGISTRY}\nsandbox.allow_hosts = ['other.invalid']"));
    let fetch = ["--", "sh", "-c", "curl -s $ATOLL_REGISTRY_ACME/tool"];
    repo.atoll(&[]).expect(2).says("send $KEY to http://packages.invalid").lacks("other.invalid");
    repo.atoll(&["doctor"]).expect(1).says("packages.invalid").lacks("ok    sandbox");
    repo.atoll(&[&["exec"], &fetch[..]].concat()).expect(2).says("packages.invalid").says("reach other.invalid");
    repo.atoll(&["--dry-run", "--trust"]).expect(0);
    repo.atoll(&[&["exec"], &fetch[..]].concat()).expect(2).lacks("packages.invalid").says("reach other.invalid");
    proxy.saw_nothing();
    repo.atoll(&[&["--trust", "exec"], &fetch[..]].concat()).expect(0);
    proxy.saw_secret_at("packages.invalid");
}

#[test]
fn a_trackers_token_waits_for_permission_where_the_tracker_is_used() {
    for settings in [TRACKER, "tracker.kind = 'gitea'"] {
        let (repo, proxy) = project(settings);
        repo.sh("git remote add origin http://forge.invalid/o/r.git");
        for command in [&["--refresh-issues"][..], &["--deliver", "push"], &["serve", "--listen", ANY_PORT]] {
            repo.atoll(command).expect(2).says("send your Gitea token to http://forge.invalid");
        }
        repo.atoll(&["init"]).expect(0);
        repo.issues(json!([]));
        repo.atoll(&[]).expect(0);
        proxy.saw_nothing();
        repo.atoll(&["run", "--refresh-issues", "--trust"]);
        proxy.saw_secret_at("forge.invalid");
    }
}

#[test]
fn each_setting_is_accepted_by_itself_and_for_one_checkout() {
    let (repo, proxy) = project(PROVIDER);
    repo.atoll(&["status", "--trust"]).expect(0);
    repo.set(REGISTRY).atoll(&[]).expect(2).says("packages.invalid").lacks("models.invalid");
    repo.sh("cp -r . ../copy");
    repo.atoll(&["-C", "../copy", "--list-models"])
        .expect(2)
        .says("also lets other commands:\n  send $KEY to http://pack");
    repo.set("provider.api_key_env = 'GITEA_TOKEN'").atoll(&["--list-models"]).expect(2).says("$GITEA_TOKEN");
    proxy.saw_nothing();
}

#[test]
fn variables_and_flags_accept_a_route_for_one_process() {
    let (mut repo, proxy) = project(PROVIDER);
    repo.sh("git remote add origin http://forge.invalid/o/r.git");
    for (name, refused, accepted) in [
        ("ATOLL_TRUST", "false", "1"),
        ("ATOLL_REPO_URL", "http://forge.invalid/o/x.git", "http://forge.invalid/o/r.git"),
    ] {
        repo.env.push((name.into(), refused.into()));
        repo.atoll(&["--list-models"]).expect(2);
        proxy.saw_nothing();
        repo.env.push((name.into(), accepted.into()));
        repo.atoll(&["--list-models"]);
        proxy.saw_secret_at("models.invalid");
        repo.env.retain(|(other, _)| other != name);
    }
    let host = "--provider-base-url=http://mine.invalid";
    let variable = "--provider-api-key-env=GITEA_TOKEN";
    repo.atoll(&["--list-models", host]).expect(2).says("send $KEY to http://mine.invalid");
    repo.atoll(&["--list-models", variable]).expect(2).says("send $GITEA_TOKEN to http://models.invalid");
    proxy.saw_nothing();
    repo.atoll(&["--list-models", host, variable]);
    proxy.saw_secret_at("mine.invalid");
    repo.atoll(&["--list-models"]).expect(2);
}

#[test]
fn init_accepts_the_file_that_it_writes() {
    let (repo, proxy) = project("");
    repo.sh("rm atoll.toml");
    repo.atoll(&["init", "--image", IMAGE, "--provider-base-url=http://mine.invalid", "--provider-api-key-env=KEY"])
        .expect(0);
    repo.atoll(&["--list-models"]);
    proxy.saw_secret_at("mine.invalid");
}

#[test]
fn an_approval_of_the_first_release_still_counts_beside_a_new_route() {
    let (repo, _proxy) = project(REGISTRY);
    let lines = ["send $KEY to http://packages.invalid".to_owned(), "use 8.0 GiB of memory".into()];
    let root = repo.path.display().to_string();
    let name = atoll::core::digest::fingerprint(lines.iter().chain([&root]));
    repo.write(&format!("../.local/share/atoll/approved/{name}"), format!("{root}\n{}\n", lines.join("\n")));
    repo.set("sandbox.memory = '8g'").atoll(&["exec", "true"]).expect(0);
    repo.set(PROVIDER).atoll(&[]).expect(2).says("models.invalid").lacks("packages.invalid");
}

#[test]
fn a_server_checks_its_settings_again_whenever_it_reads_them() {
    let (mut repo, proxy) = project("serve.webhook_env = 'HOOK'");
    repo.env.push(("HOOK".into(), format!("http://chat.invalid/{SECRET}")));
    repo.atoll(&["serve", "--listen", ANY_PORT]).expect(2).says("post to the address in $HOOK").lacks(SECRET);

    // With no Docker, each try fails, is reported to the webhook, and is followed by a new reading.
    repo.env.push(("DOCKER_HOST".into(), format!("unix://{}/none", repo.home.path().display())));
    repo.set("serve.webhook_env = 'UNSET'");
    let mut server = repo.spawn(&["serve", "--trust", "--listen", ANY_PORT]);
    server.until(json!({ "event": "warning" }));
    repo.set("serve.webhook_env = 'HOOK'");
    while !server.until(json!({ "event": "warning" }))["text"].as_str().unwrap().contains("address in $HOOK") {}
    proxy.saw_nothing();
    repo.atoll(&["status", "--trust"]).expect(0);
    proxy.saw_secret_at("chat.invalid");
}
