//! Which new files the user's git would ignore or filter.

use super::*;
use crate::git::rules::RuleFiles;

fn rule_files(repo: &Fixture, commits: &[Commit], name: &str, paths: &[String]) -> RuleFiles {
    let trees: Vec<_> = commits.iter().map(|&commit| repo.objects.tree_of(commit).unwrap()).collect();
    RuleFiles::extract(&repo.objects, &trees, name, paths).unwrap()
}

#[tokio::test]
async fn ignore_rules_come_from_the_trees_and_the_clone_but_not_from_the_checkout() {
    let repo = Fixture::new().await;
    let old = repo.user("mkdir sub; echo '*.out' >.gitignore; echo inner >sub/.gitignore; commit");
    let new = repo.user("echo '!wanted.out' >.gitignore; commit");
    repo.sh("echo edited >.gitignore; echo private >.git/info/exclude");
    let paths = ["a.out", "wanted.out", "sub/inner", "inner", "edited", "private", ":odd.out"].map(String::from);
    let ignored = rule_files(&repo, &[old, new], ".gitignore", &paths).ignored(&repo.repository, &paths).await;
    assert_eq!(ignored.unwrap(), ["a.out", "sub/inner", "private", ":odd.out"]);
    assert_eq!(repo.repository.excludes().await.trim(), "private");
}

#[tokio::test]
async fn a_filter_is_found_by_path_and_asked_whether_it_keeps_the_content() {
    let repo = Fixture::new().await;
    let commit = repo.user("printf '*.key filter=upper\nplain.key -filter\n' >.gitattributes; commit");
    repo.sh("git config filter.upper.clean 'tr a-z A-Z'");
    let repository = Repository::discover(&repo.repository.root).await.unwrap();
    let paths = ["a.key", "plain.key", "other"].map(String::from);
    let rules = rule_files(&repo, &[commit], ".gitattributes", &paths);
    assert!(rules.mention_a_filter && repository.has_filter("upper") && !repository.has_filter("unknown"));
    assert_eq!(rules.filters(&repository, &paths).await.unwrap(), [("a.key".into(), "upper".into())]);
    assert!(repository.filter_keeps("upper", "a.key", b"FILTERED").await.unwrap());
    assert!(!repository.filter_keeps("upper", "a.key", b"plain").await.unwrap());
}
