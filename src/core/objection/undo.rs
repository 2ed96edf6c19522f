//! Telling whether a change takes back what landed while it was being made.

use std::{collections::HashMap, ops::Range, time::Duration};

use similar::{DiffOp, TextDiff};

/// One file in three commits. None means that the commit lacks it.
pub struct Versions<'a> {
    /// On the target before the other work landed.
    pub before: Option<&'a [u8]>,
    /// On the target now.
    pub landed: Option<&'a [u8]>,
    /// As the change would leave it.
    pub proposed: Option<&'a [u8]>,
}

/// Whether the change puts some part of the file back exactly as it was before the other work landed. A part that
/// conflicted never counts, since the change has its own edit there.
pub fn undoes(versions: &Versions) -> bool {
    let &Versions { before, landed, proposed } = versions;
    if before == landed || proposed == landed {
        return false;
    }
    if proposed == before {
        return true;
    }
    let (Some(before), Some(landed), Some(proposed)) = (as_text(before), as_text(landed), as_text(proposed)) else {
        return false;
    };
    let own_edits = hunks(before, proposed);
    let before_lines: Vec<_> = before.lines().collect();
    let landed_lines: Vec<_> = landed.lines().collect();
    let (in_landed, in_proposed) = (line_counts(landed), line_counts(proposed));
    let gained = |line: &&str| {
        let count = |counts: &HashMap<&str, isize>| counts.get(line.trim()).copied().unwrap_or(0);
        count(&in_proposed) - count(&in_landed)
    };
    hunks(before, landed).iter().any(|hunk| {
        let conflicted = own_edits.iter().any(|own| touch(&own.old_range(), &hunk.old_range()));
        // A diff can place the same lines in more than one way, and lines may have moved. So count them too.
        let drops_added_line = words_in(&landed_lines, hunk.new_range()).any(|line| gained(&line) < 0);
        let restores_removed_line = words_in(&before_lines, hunk.old_range()).any(|line| gained(&line) > 0);
        !conflicted && (drops_added_line || restores_removed_line)
    })
}

fn as_text(content: Option<&[u8]>) -> Option<&str> {
    str::from_utf8(content?).ok()
}

fn hunks(old: &str, new: &str) -> Vec<DiffOp> {
    let (old, new): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
    let diff = TextDiff::configure().timeout(Duration::from_secs(2)).diff_slices(&old, &new);
    diff.ops().iter().filter(|op| !matches!(op, DiffOp::Equal { .. })).copied().collect()
}

/// Git also counts edits to neighbouring lines as a conflict.
fn touch(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start <= other.end && other.start <= one.end
}

fn line_counts(text: &str) -> HashMap<&str, isize> {
    let mut counts = HashMap::new();
    for line in text.lines() {
        *counts.entry(line.trim()).or_default() += 1;
    }
    counts
}

/// The lines in `range` that hold more than spaces and brackets.
fn words_in<'a>(lines: &[&'a str], range: Range<usize>) -> impl Iterator<Item = &'a str> {
    lines[range].iter().copied().filter(|line| line.contains(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a line, and "-" is no file.
    fn undone(before: &str, landed: &str, proposed: &str) -> bool {
        let [before, landed, proposed] =
            [before, landed, proposed].map(|words| (words != "-").then(|| words.replace(' ', "\n").into_bytes()));
        undoes(&Versions { before: before.as_deref(), landed: landed.as_deref(), proposed: proposed.as_deref() })
    }

    #[test]
    fn putting_a_file_or_a_part_of_it_back_is_an_undo() {
        assert!(undone("-", "new", "-"));
        assert!(undone("old", "-", "old"));
        assert!(undone("a b", "a B", "a b"));
        // The conflict was over the first line, and the agent took its own side of the whole file.
        assert!(undone("a b c d", "theirs b c d added", "ours b c d"));
        assert!(undone("a b c d e", "theirs b c e", "ours b c d e"));
    }

    #[test]
    fn resolving_a_conflict_or_building_on_landed_work_is_none() {
        assert!(!undone("a b c d", "theirs b c d added", "ours b c d added"));
        assert!(!undone("a b c", "a b c old_name()", "a b c new_name()"));
        assert!(!undone("a b c d", "a b c d added", "added a b c d"));
        assert!(!undone("-", "theirs", "ours"));
        assert!(!undone("a", "b", "-"));
    }
}
