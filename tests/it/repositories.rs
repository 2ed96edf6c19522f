//! Repositories as people really have them.

use crate::support::repo::{Repo, SIMPLE};

/// Lands the one issue, and sees the checkout left clean.
#[track_caller]
fn lands(repo: &Repo, args: &[&str]) {
    repo.atoll(args).expect(0).says("1 landed");
    assert_eq!(repo.sh("git status --porcelain"), "");
}

/// Goes on in a clone or worktree beside the repository, with the same settings and backlog.
fn move_to(repo: &mut Repo, make: &str) {
    repo.sh(&format!("{make} ../other 2>&1; cp atoll.toml issues.json ../other; cd ../other; printf 'atoll.toml\nissues.json\n' >$(git rev-parse --git-path info/exclude)"));
    repo.path.set_file_name("other");
}

#[test]
fn from_a_subfolder_of_a_linked_worktree_on_a_branch_of_any_name() {
    let mut repo = Repo::new(1, SIMPLE);
    move_to(&mut repo, "git worktree add -b 'släpp/β'");
    repo.sh("mkdir sub");
    lands(&repo, &["--working-dir", "sub"]);
    assert_eq!(repo.sh("cat file-1; git rev-list --count main"), "1\n1");
}

#[test]
fn a_target_that_does_not_exist_is_made() {
    let repo = Repo::new(1, SIMPLE);
    lands(&repo, &["--target", "night"]);
    assert_eq!((repo.sh("git show night:file-1").as_str(), repo.has("file-1")), ("1", false));
    assert_eq!(repo.status(1)["state"], "landed");
}

#[test]
fn submodules_come_along() {
    let repo = Repo::new(1, "git -C lib status; cp lib/deep/code copied; finish");
    repo.sh("git config --global protocol.file.allow always; git config --global user.name U; git config --global user.email u@example.test
        for name in deep lib; do git init -q ../$name; done
        (cd ../deep; echo nested >code; git add .; git commit -qm A; cd ../lib; git submodule -q add ../deep; git commit -qm B)
        git submodule -q add ../lib; git submodule -q update --init --recursive; echo 'test -e lib/deep/code' >check.sh");
    repo.commit("Submodule");
    lands(&repo, &[]);
    assert_eq!(repo.read("copied"), "nested\n");
}

#[test]
fn large_files_come_and_go_whole() {
    let repo = Repo::new(1, "rev old.bin >new.bin; finish");
    repo.sh(
        "git lfs install --local; git lfs track '*.bin'; echo large >old.bin; echo '! grep -r sha256 *.bin' >check.sh",
    );
    repo.commit("LFS");
    lands(&repo, &[]);
    assert_eq!(repo.sh("cat new.bin; git show main:new.bin | tail -1; git lfs fsck"), "egral\nsize 6\nGit LFS fsck OK");
}

#[test]
fn shallow_and_partial_clones() {
    for how in ["--depth=1", "--filter=blob:none --sparse"] {
        let mut repo = Repo::new(1, &format!("git log --stat; cat far/away; {SIMPLE}"));
        repo.sh("git config uploadpack.allowFilter true; mkdir far; for n in 1 2; do echo $n >far/away; git add -A; git commit -qm $n; done");
        move_to(&mut repo, &format!("git clone {how} file://$PWD"));
        lands(&repo, &[]);
        assert_eq!(repo.read("file-1"), "1\n");
    }
}

#[test]
fn line_ends_links_modes_and_odd_paths_are_kept() {
    let agent = r#"printf 'two\r\n' >>dos.bat; ln -s 'ü b/名 前' link; mkdir 'ü b'; echo x >'ü b/名 前'; chmod +x tool; rm was-file; mkdir was-file
        touch was-file/now ./-dash; note learned; finish"#;
    let repo = Repo::new(1, agent);
    repo.sh(r"printf '*.bat text eol=crlf\nprogress.txt text eol=crlf\n' >.gitattributes; printf 'one\r\n' >dos.bat; touch tool was-file");
    repo.commit("Shapes");
    lands(&repo, &[]);
    assert_eq!(
        repo.sh("git show main:dos.bat; cat dos.bat link; test -x tool -a -e was-file/now -a -e ./-dash"),
        "one\ntwo\none\r\ntwo\r\nx"
    );
    assert_eq!(repo.sh("git show main:progress.txt | tail -1"), "- learned");
}

#[test]
fn commits_are_signed_if_the_user_signs() {
    let repo = Repo::new(1, SIMPLE);
    repo.sh(r#"ssh-keygen -qt ed25519 -N '' -f ../key; echo "user@example.test $(cat ../key.pub)" >../signers
        git config gpg.format ssh; git config user.signingKey "$HOME/key"; git config gpg.ssh.allowedSignersFile "$HOME/signers"
        git config commit.gpgsign true"#);
    lands(&repo, &[]);
    assert_eq!(repo.sh("git log -1 --format='%G? %an'"), "G User");
}

#[test]
fn with_no_user_name_and_no_log() {
    let repo = Repo::new(1, SIMPLE);
    repo.sh("git rm -q progress.txt; git commit -qm 'No log'; git config --remove-section user; git config user.useConfigOnly true");
    lands(&repo, &[]);
    assert_eq!(repo.sh("git log -1 --format=%an; git show main:progress.txt | tail -1"), "Atoll\n- note-1");
}

#[test]
fn an_ignored_log_is_appended_to_in_place() {
    let repo = Repo::new(1, &format!("case $prompt in *'Old entry'*) {SIMPLE} ;; esac"));
    repo.sh("git rm -q --cached progress.txt; echo progress.txt >.gitignore");
    repo.commit("Ignore the log");
    lands(&repo, &[]);
    repo.atoll(&[]).expect(0);
    assert_eq!(repo.sh("git ls-files progress.txt; grep -v -e '#1' -e '^$' progress.txt"), "## Old entry\n- note-1");
}

#[test]
fn reftable_works_and_sha_256_is_refused_at_the_start() {
    let repo = Repo::new(1, SIMPLE);
    repo.sh("rm -rf .git; git init -q --object-format=sha256");
    repo.atoll(&[]).expect(2).says("SHA-256");
    // Git before 2.45 has only the usual format, and ignores the variable.
    repo.sh("rm -rf .git; GIT_DEFAULT_REF_FORMAT=reftable git init -qb main; git add -A; git -c user.name=U -c user.email=u@example.test commit -qm Start");
    lands(&repo, &[]);
}
