//! Reading what has landed from a branch's trailers.

use super::*;
use crate::git::history::{Reading, read};

fn land(repo: &Fixture, message: &str) -> Commit {
    repo.user(&format!("git commit -q --allow-empty -m '{message}'"))
}

fn landed(reading: &Reading) -> Vec<(&str, Commit)> {
    let mut landed: Vec<_> = reading.landed.iter().map(|(key, landing)| (key.0.as_str(), landing.commit)).collect();
    landed.sort();
    landed
}

#[tokio::test]
async fn a_trailer_counts_on_any_line_of_its_own_and_the_latest_wins() {
    let repo = Fixture::new().await;
    let squashed = land(&repo, "Two\n\nAtoll-Issue: a\nAtoll-Issue: b\n\nText from the tracker");
    land(&repo, "Quote\n\n> Atoll-Issue: c");
    let again = land(&repo, "Again\n\nAtoll-Issue: b");
    let reading = read(&repo.repository, again, Reading::default()).await.unwrap();
    assert_eq!(landed(&reading), [("a", squashed), ("b", again)]);
}

#[tokio::test]
async fn an_earlier_reading_is_extended_unless_the_branch_was_rewritten() {
    let repo = Fixture::new().await;
    let first = land(&repo, "One\n\nAtoll-Issue: a");
    let earlier = read(&repo.repository, first, Reading::default()).await.unwrap();
    let second = land(&repo, "Two\n\nAtoll-Issue: b");
    let later = read(&repo.repository, second, earlier).await.unwrap();
    assert_eq!(landed(&later), [("a", first), ("b", second)]);
    assert_eq!(landed(&read(&repo.repository, first, later).await.unwrap()), [("a", first)]);
}
