//! Bad input gets one clear error and changes nothing. Files as people save them read like clean ones.

use crate::support::{
    gate::Gate,
    repo::{IMAGE, Repo, SIMPLE},
};

#[test]
fn each_mistake_is_named_before_anything_starts() {
    let cases: [(&str, &[&str], i32, &str); 12] = [
        ("printf '[\\n{\"number\": 1,}]' >issues.json", &[], 2, "issues.json: trailing comma at line 2"),
        ("printf '[{\"number\": 1, \"title\": \"caf\\351\"}]' >issues.json", &[], 2, "save it as UTF-8"),
        ("rm issues.json", &[], 2, "there is no issues.json"),
        ("sed -i s/workers/wrokers/ atoll.toml", &[], 2, "unknown field `wrokers`"),
        ("echo 'oops' >>atoll.toml", &[], 2, "atoll.toml: TOML parse error at line"),
        ("sed -i /^verify/d atoll.toml", &[], 2, "atoll.toml has no `verify`"),
        ("rm -rf .git", &[], 2, "not in a git checkout"),
        ("rm -rf .git; git init -q", &[], 2, "no commits yet"),
        ("", &["--max-iteration", "3"], 2, "unexpected argument"),
        ("", &["--workers", "3", "run"], 2, "flags go after `run`"),
        ("", &["--issue", "9"], 2, "#9 is not an open issue"),
        ("", &["--image", "Not-An-Image"], 2, "the image Not-An-Image is not here"),
    ];
    for (blunder, args, status, message) in cases {
        let repo = Repo::new(1, SIMPLE);
        repo.sh(blunder);
        repo.atoll(args).expect(status).says(message);
        assert!(!repo.has(".git/atoll") && !repo.has("file-1"), "{message}");
    }
}

#[test]
fn with_no_docker_nothing_runs_on_the_host() {
    let mut repo = Repo::new(1, SIMPLE);
    repo.env.push(("DOCKER_HOST".into(), format!("unix://{}/none.sock", repo.home.path().display())));
    repo.atoll(&[]).expect(1).says("cannot reach Docker").says("start Docker");
    repo.atoll(&["doctor"]).expect(1).says("ok    settings").says("FAIL  engine");
    assert!(!repo.has(".git/atoll") && !repo.has("file-1"));
}

#[test]
fn files_from_windows_read_like_clean_ones() {
    let repo = Repo::new(2, SIMPLE);
    repo.write("prompt.md", "Be précis.\nPlease.\n");
    let clean = repo.atoll(&["--dry-run"]).expect(0).says("Be précis.").says("## Old entry").stdout;
    let files = ["atoll.toml", "issues.json", "prompt.md", "progress.txt"]
        .map(|file| (file, format!("\u{feff}{}", repo.read(file).replace('\n', "\r\n"))));
    let encodings: [fn(&str) -> Vec<u8>; 2] =
        [|text| text.into(), |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for encode in encodings {
        files.iter().for_each(|(file, text)| repo.write(file, encode(text)));
        assert_eq!(repo.atoll(&["--dry-run"]).expect(0).stdout, clean);
    }
    assert!(!repo.has(".git/atoll"));
    repo.commit("As PowerShell saves them");
    repo.atoll(&["--issue", "1"]).expect(0);
    assert_eq!(repo.sh("iconv -f UTF-16 progress.txt | sed -n '1p;$p' | tr '\\r' R"), "## Old entryR\n- note-1R");
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let mut repo = Repo::new(0, "");
    repo.atoll(&[]).expect(0).says("with 2 workers");
    repo.env.push(("ATOLL_WORKERS".into(), "3".into()));
    repo.atoll(&[]).expect(0).says("with 3 workers");
    repo.atoll(&["run", "--workers", "5"]).expect(0).says("with 5 workers");
}

#[test]
fn init_writes_settings_that_work_and_overwrites_nothing() {
    let repo = Repo::empty();
    repo.sh("touch go.mod; mkdir web; touch web/package.json; echo mine >prompt.md");
    repo.commit("Start");
    repo.atoll(&["init", "--image", IMAGE, "--agent", "codex"]).expect(2).says("Kept prompt.md").says("npm: not found");
    let settings = repo.read("atoll.toml");
    assert!(
        settings.contains("verify = \"(cd './web' && npm test) && go test ./...\"\n\n[agent]\nkind = \"codex\""),
        "{settings}"
    );
    repo.sh("rm prompt.md");
    repo.atoll(&["init"]).expect(0).says("Kept atoll.toml");
    assert!(repo.read("prompt.md").contains("go vet") && repo.read("atoll.toml") == settings);
    repo.atoll(&["doctor"]).expect(1).says("ok    sandbox").says("OPENAI_API_KEY is not set");
}

#[test]
fn an_init_that_fails_for_no_fault_of_the_settings_can_run_again() {
    let mut repo = Repo::empty();
    // This `cargo` needs a host, as a real one does.
    let gate = Gate::new();
    let cargo = format!("printf '#!/bin/sh\\ncurl -sf http://{}/\\n' >/bin/cargo; chmod +x /bin/cargo", gate.address);
    repo.write("../image/Dockerfile", format!("FROM {IMAGE}\nRUN {cargo}"));
    let image = repo.sh(&format!("docker build -q --label 'atoll.repo={}' ../image", repo.path.display()));
    repo.sh("touch Cargo.toml");
    repo.commit("Start");
    let init = ["init", "--image", &image, "--provider-type", "anthropic"];
    repo.env.push(("DOCKER_HOST".into(), format!("unix://{}/none", repo.home.path().display())));
    repo.atoll(&init).expect(1).says("cannot reach Docker").says("DOCKER_HOST").lacks("Next");
    repo.env.clear();
    repo.atoll(&init).expect(2).says(&format!("needs to reach {}", gate.address)).says("--yes").lacks("Next");
    assert!(!repo.has("atoll.toml"));
    // A host on the user's own network is not granted unseen.
    repo.atoll(&[&init[..], &["--yes"]].concat()).expect(2).says("add that to `allow_hosts`");
    assert!(repo.read("atoll.toml").contains("kind = \"claude\"") && gate.is_untouched());
}
