//! Telling installed packages and build output from the files that a change means to add.

use std::collections::{BTreeSet, HashMap};

use crate::core::setup::folder_of;

/// Folders that only tools make.
const TOOL_FOLDERS: &str = "node_modules .pnpm-store .npm .yarn-cache bower_components site-packages __pypackages__ .venv \
    .tox .nox .eggs __pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis htmlcov .nyc_output .gradle .m2 .cache \
    .next .nuxt .svelte-bundle .turbo .parcel-cache .terraform CMakeFiles";
const TOOL_PATHS: [&str; 5] = [".yarn/cache/", ".yarn/unplugged/", "vendor/bundle/", ".cargo/registry/", "pkg/mod/"];
/// A tool leaves one of these at the top of a folder that it has made, whatever that is called.
const TOOL_MARKS: [&str; 6] =
    ["pyvenv.cfg", "CACHEDIR.TAG", ".rustc_info.json", "CMakeCache.txt", "project.assets.json", "lcov.info"];
/// These names also serve for source, so they count only beside the manifest of a tool that writes to them.
const OUTPUT_BESIDE: [(&str, &[&str]); 6] = [
    ("dist/", &["package.json", "pyproject.toml", "setup.py"]),
    ("build/lib/", &["pyproject.toml", "setup.py"]),
    ("build/static/", &["package.json"]),
    ("build/", &["build.gradle", "build.gradle.kts"]),
    ("coverage/", &["package.json"]),
    ("target/", &["Cargo.toml", "pom.xml"]),
];
const COMPILED: [&str; 9] = [".o", ".so", ".a", ".rlib", ".pyc", ".class", ".tsbuildinfo", ".gcda", ".profraw"];
/// Tests keep samples of all these in such folders.
const SAMPLE_FOLDERS: [&str; 5] = ["fixtures", "__fixtures__", "testdata", "test-data", "test_data"];
/// Nobody writes this many files into one new folder for one issue.
const CROWDED: usize = 1000;

pub struct AddedFile {
    pub path: String,
    /// The hash of its content.
    pub id: String,
    /// It is an executable, a library or a core dump.
    pub is_machine_code: bool,
}

pub struct DeletedFile {
    pub path: String,
    pub id: String,
}

/// The files that are really new. One with the content or the name of a deleted file has only moved.
pub fn without_moved(mut added: Vec<AddedFile>, deleted: &[DeletedFile]) -> Vec<AddedFile> {
    // Counting keeps one deleted `index.js` from excusing every new one.
    let mut unmatched = HashMap::<&str, usize>::new();
    for key in deleted.iter().flat_map(|file| [file.id.as_str(), name_of(&file.path)]) {
        *unmatched.entry(key).or_default() += 1;
    }
    let mut take = |key: &str| match unmatched.get_mut(key) {
        Some(count) if *count > 0 => {
            *count -= 1;
            true
        }
        _ => false,
    };
    added.retain(|file| !take(&file.id) && !take(name_of(&file.path)));
    added
}

/// The files, and the folders (ending in a slash), that tools made. `target_has` tells whether the target tracks a
/// file or a folder: what a project already keeps in git may grow.
pub fn find(added: &[AddedFile], target_has: impl Fn(&str) -> bool) -> Vec<String> {
    let is_sample = |file: &&AddedFile| file.path.split('/').any(|name| SAMPLE_FOLDERS.contains(&name));
    let added: Vec<_> = added.iter().filter(|file| !is_sample(file)).collect();

    let mut file_counts = HashMap::<&str, usize>::new();
    let mut marked = BTreeSet::new();
    for file in &added {
        for folder in folders_around(&file.path) {
            *file_counts.entry(folder).or_default() += 1;
        }
        if TOOL_MARKS.contains(&name_of(&file.path)) {
            marked.insert(folder_of(&file.path));
        }
    }
    let is_tool_made = |folder: &&str| {
        let is_suspect = marked.contains(folder) || file_counts[folder] >= CROWDED || is_known(folder, &target_has);
        is_suspect && !target_has(folder.trim_end_matches('/'))
    };
    let tool_made: BTreeSet<_> = file_counts.keys().copied().filter(is_tool_made).collect();

    let mut found = BTreeSet::new();
    for file in added {
        let is_compiled = file.is_machine_code || COMPILED.iter().any(|ending| file.path.ends_with(ending));
        if let Some(folder) = folders_around(&file.path).find(|folder| tool_made.contains(folder)) {
            found.insert(folder);
        } else if is_compiled || name_of(&file.path) == ".coverage" {
            found.insert(&file.path);
        }
    }
    found.into_iter().map(String::from).collect()
}

/// Whether a file is one that running the project's tools rewrites, going by its path alone.
pub fn is_written_by_tools(path: &str) -> bool {
    path.ends_with(".log") || folders_around(path).any(|folder| is_known(folder, |_| true))
}

fn is_known(folder: &str, target_has: impl Fn(&str) -> bool) -> bool {
    let name = name_of(folder.trim_end_matches('/'));
    let above = |end: &str| folder.strip_suffix(end).filter(|above| above.is_empty() || above.ends_with('/'));
    let is_beside_manifest = |&(end, manifests): &(&str, &[&str])| {
        above(end).is_some_and(|above| manifests.iter().any(|manifest| target_has(&format!("{above}{manifest}"))))
    };
    TOOL_FOLDERS.split_whitespace().any(|known| known == name)
        || name.ends_with(".egg-info")
        || name.ends_with(".dist-info")
        || TOOL_PATHS.iter().any(|end| above(end).is_some())
        || OUTPUT_BESIDE.iter().any(is_beside_manifest)
}

/// From the outermost to the innermost, each ending in a slash.
fn folders_around(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..=slash])
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(paths: &str) -> String {
        let file = |path: &str| AddedFile { path: path.into(), id: String::new(), is_machine_code: path == "a.out" };
        let target = ["web/package.json", "Cargo.toml", "src", ".yarn/cache", "data"];
        find(&paths.split(' ').map(file).collect::<Vec<_>>(), |path| target.contains(&path)).join(" ")
    }

    #[test]
    fn stores_and_build_output_are_named_by_their_folder() {
        assert_eq!(
            found("web/node_modules/a/i.js web/dist/i.js target/debug/a env/pyvenv.cfg env/bin/python a.out src/a.o"),
            "a.out env/ src/a.o target/ web/dist/ web/node_modules/"
        );
    }

    #[test]
    fn source_samples_and_what_the_project_already_tracks_are_not() {
        assert_eq!(found("src/target/mod.rs build/Dockerfile tests/fixtures/node_modules/a .yarn/cache/a.zip"), "");
    }

    #[test]
    fn a_file_with_the_content_or_the_name_of_a_deleted_one_has_only_moved() {
        let added = [("new/renamed", "1"), ("new/edited", "3"), ("new/other/edited", "4"), ("new/fresh", "5")];
        let added = added.map(|(path, id)| AddedFile { path: path.into(), id: id.into(), is_machine_code: false });
        let deleted = [("old/same", "1"), ("old/edited", "2")];
        let deleted = deleted.map(|(path, id)| DeletedFile { path: path.into(), id: id.into() });
        let new: Vec<_> = without_moved(added.into(), &deleted).into_iter().map(|file| file.path).collect();
        assert_eq!(new, ["new/other/edited", "new/fresh"]);
    }

    #[test]
    fn a_new_folder_with_a_thousand_files_is_a_store_whatever_its_name() {
        let many = |folder: &str| (0..CROWDED).map(|n| format!("{folder}/{n}")).collect::<Vec<_>>().join(" ");
        assert_eq!(found(&many("src/deps")), "src/deps/");
        assert_eq!(found(&many("data")), "");
    }
}
