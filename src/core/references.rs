//! What an issue's text refers to: other issues that it needs, files, and a checklist.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;

use super::issue::{Issue, Number};

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// The text outside code blocks and HTML comments, where templates keep their examples.
fn prose(body: &str) -> std::borrow::Cow<'_, str> {
    static ASIDE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)```.*?```|<!--.*?-->|~~[^\n]*?~~"));
    ASIDE.replace_all(body, " ")
}

/// The issues that must land first: those that the tracker, the body or a comment names, and children.
pub fn needs(issue: &Issue) -> BTreeSet<Number> {
    const REFERENCE: &str =
        r"(?:\[[^\]\n]*\]\()?(?:[\w.-]+/[\w.-]+#|https?://[^\s)]+/issues/|(?:issues? ?)?#|GH-|AB#|issues? )[0-9]+\)?";
    static CLAUSE: LazyLock<Regex> = LazyLock::new(|| {
        let verb = r"depends?[ _-](?:up)?on|dependent on|dependenc(?:y|ies)|blocked[ _-](?:by|on)|blockers?|requires|prerequisites?|wait(?:s|ing) (?:on|for)";
        let bullet = r"[^\n]*\n\s*(?:[-*+]|[0-9]+\.) (?:\[[ x]\] )?[*_`]*";
        let gap = r"(?: \([^)\n]*\))?(?:[ \t,;&+*_`]|and)*";
        let start = r"[\s:*_`]*(?:[-+] |[0-9]+\. )?(?:\[[ x]\] )?";
        let not = r"(?<not>(?:not|n['’]t|no longer|no) )?";
        pattern(&format!(r"(?i){not}(?-u:\b)(?:{verb}){start}(?<list>{REFERENCE}(?:(?:{gap}|{bullet}){REFERENCE})*)"))
    });
    static ONE: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?i)(?:(?<repo>[\w.-]+/[\w.-]+)(?:#|/issues/)|#|GH-|issues? )(?<number>[0-9]+)"));
    let is_ours = |repo: &str| {
        issue.url.as_ref().is_none_or(|url| url.to_lowercase().contains(&format!("/{}/", repo.to_lowercase())))
    };
    let mut found: BTreeSet<_> = issue.blocked_by.iter().chain(&issue.sub_issues).copied().collect();
    for text in std::iter::once(&issue.body).chain(issue.comments.iter().map(|comment| &comment.body)) {
        for clause in CLAUSE.captures_iter(&prose(text)).filter(|clause| clause.name("not").is_none()) {
            let ours =
                ONE.captures_iter(&clause["list"]).filter(|one| one.name("repo").is_none_or(|r| is_ours(r.as_str())));
            found.extend(ours.filter_map(|one| one["number"].parse::<Number>().ok()));
        }
    }
    found.remove(&issue.number);
    found
}

/// Words that look like the path of a file.
pub fn files(issue: &Issue) -> BTreeSet<String> {
    let is_file = |word: &&str| {
        let Some((stem, extension)) = word.rsplit_once('.') else { return false };
        let plain = extension.starts_with(char::is_alphabetic) && extension.chars().all(char::is_alphanumeric);
        plain && !stem.is_empty() && !["e.g", "i.e"].contains(word) && extension.len() <= 6 && !word.starts_with("//")
    };
    [&issue.title, &issue.body]
        .into_iter()
        .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && !"./_-".contains(c)))
        .map(|word| word.trim_end_matches('.').trim_start_matches("./"))
        .filter(is_file)
        .map(str::to_owned)
        .collect()
}

/// The items of the body's checklist, and whether each is ticked.
pub fn checklist(issue: &Issue) -> Vec<(String, bool)> {
    static ITEM: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^\s*(?:[-*+]|[0-9]+[.)]) +\[([ xX])\] +(.+)$"));
    ITEM.captures_iter(&prose(&issue.body)).map(|item| (item[2].trim().to_owned(), &item[1] != " ")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issue(body: &str) -> Issue {
        let url = Some("https://forge.test/us/app/issues/9".into());
        Issue { number: Number(9), body: body.into(), url, ..Issue::default() }
    }

    #[test]
    fn the_usual_spellings_of_dependencies_read_alike() {
        for body in [
            "Depends on #1 and #2.",
            "blocked by: #1, #2",
            "**Depends on:** #1 & #2, unlike #3",
            "Depends-On: #1\nBlocked-by: GH-2",
            "## Dependencies\n\n- [ ] #1 the parser\n- #2\n\nSee #3",
            "Requires us/app#1 (the parser), https://forge.test/us/app/issues/2 and them/lib#3",
            "Depends on issues #1 and #2",
            "Blocked by [#1](https://forge.test/us/app/issues/1), `#2`",
        ] {
            assert_eq!(needs(&issue(body)), [Number(1), Number(2)].into(), "{body}");
        }
    }

    #[test]
    fn mentions_are_not_dependencies() {
        for body in [
            "See #1",
            "Does not depend on #1",
            "It doesn't depend on #1",
            "No longer blocked by #1",
            "Unblocked by #1",
            "<!-- Depends on #1 -->",
            "~~Depends on #1~~",
            "```\nDepends on #1\n```",
            "Depends on #9",
        ] {
            assert_eq!(needs(&issue(body)), BTreeSet::new(), "{body}");
        }
    }

    #[test]
    fn files_and_checklists_are_found() {
        let issue =
            issue("Edit `src/a.rs` and b.py, e.g. as https://x.test/c.html says for 1.2.\n- [x] One\n* [ ] Two");
        assert_eq!(files(&issue), ["b.py".to_owned(), "src/a.rs".to_owned()].into());
        assert_eq!(checklist(&issue), [("One".into(), true), ("Two".into(), false)]);
    }
}
