//! Whether what `setup` built for one commit is still what it would build for another.
//!
//! A sandbox watches which tracked files `setup` opens and which folders it lists. A change to any of them means a
//! build from nothing, except where [`steps`] knows the tools well enough to do less. The watch does not see a test
//! for a file, or an attempt to open one that is missing. So where a step is not known, a file that comes or goes
//! counts too.

mod steps;

use std::{collections::BTreeSet, sync::LazyLock};

use globset::{Glob, GlobSet};
use serde::{Deserialize, Serialize};

use super::{config::Config, protect};

/// Files that say what to install or how to build. Tools look for them by name, which a watch does not see.
const MANIFESTS: &str = "*.lock *.lockb *-lock.* *.lock.json npm-shrinkwrap.json package.json pnpm-workspace.yaml .npmrc \
    Cargo.toml rust-toolchain* .cargo/* build.rs go.mod go.sum go.work pyproject.toml setup.py setup.cfg Pipfile \
    MANIFEST.in *requirements*.txt requirements/* constraints*.txt environment.y*ml Gemfile *.gemspec pom.xml *.gradle \
    *.gradle.kts *.lockfile *.csproj *.fsproj *.props *.sln global.json nuget.config composer.json mix.exs pubspec.yaml \
    Package.* .tool-versions";

/// The known tools for these languages replace all that they built from a file when they read it again. Those for C
/// do not: they miss headers, and an optional extension that stops compiling leaves its old build in place.
const REBUILT_IN_PLACE: [&str; 13] =
    ["py", "pyi", "rs", "go", "js", "jsx", "ts", "tsx", "java", "kt", "cs", "md", "rst"];

/// An editable install runs these from the checkout, or only quotes them in its metadata.
const LIVE_WHEN_EDITABLE: [&str; 4] = ["py", "pyi", "md", "rst"];

/// A snapshot's label holds the inputs, so there is a limit on their number.
const INPUT_LIMIT: usize = 5000;

/// What `setup` was seen to depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inputs {
    /// The tracked files that it opened.
    pub files: BTreeSet<String>,
    /// The folders that it listed. Each ends in a slash, and the top one is empty.
    pub folders: BTreeSet<String>,
    /// It could not be watched, or it read too much to list, so every path counts as an input.
    pub everything: bool,
    /// The folders from which it copied Python files, as `pip install .` does.
    pub copied: BTreeSet<String>,
    /// It left more in the checkout than a Python package's metadata: a compiled extension, say.
    pub generated: bool,
}

/// How one path differs between the commit on which `setup` ran and another.
#[derive(Clone, Debug)]
pub struct Edit {
    pub path: String,
    pub kind: EditKind,
    /// It is a symbolic link or a submodule, whose readers open other paths.
    pub is_link: bool,
    /// A changed line mentions a version.
    pub changes_version: bool,
    /// It became executable, or stopped being so.
    pub changes_mode: bool,
}

/// `folder` is the innermost folder around the path that both commits have: the one whose listing differs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EditKind {
    Added { folder: String },
    Modified,
    Deleted { folder: String },
}

/// What must be done about `setup`, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Redo {
    Nothing,
    /// Run it again, over what it left.
    InPlace,
    /// Run it on the base image, since what it left could hide a failure.
    FromNothing,
}

impl Inputs {
    /// Adds what a later run read. A run that finds its work done reads less than the first one.
    pub fn merge(&mut self, later: Inputs) {
        self.files.extend(later.files);
        self.folders.extend(later.folders);
        self.copied.extend(later.copied);
        self.everything |= later.everything;
        self.generated |= later.generated;
        if self.everything || self.files.len() + self.folders.len() + self.copied.len() > INPUT_LIMIT {
            self.everything = true;
            self.files.clear();
            self.folders.clear();
        }
        if self.copied.len() > INPUT_LIMIT {
            self.copied = BTreeSet::from([String::new()]);
        }
    }

    fn is_empty(&self) -> bool {
        !self.everything && self.files.is_empty() && self.folders.is_empty()
    }

    /// Whether `setup` would have seen the edit.
    pub fn include(&self, edit: &Edit) -> bool {
        let is_listed = match &edit.kind {
            EditKind::Added { folder } | EditKind::Deleted { folder } => self.folders.contains(folder),
            EditKind::Modified => false,
        };
        self.everything || is_listed || self.files.contains(&edit.path)
    }
}

/// The rules for one project's commands.
pub struct Rules {
    /// The files that `setup` names, and the scripts that it runs.
    named: GlobSet,
    /// Every word of `setup` that could be the name of a file or a folder.
    mentioned: BTreeSet<String>,
    is_repeated_by_verify: bool,
    has_only_known_steps: bool,
    progress_file: String,
}

impl Rules {
    /// None if the project has no `setup`.
    pub fn new(config: &Config, progress_file: &str) -> Option<Self> {
        let setup = config.setup.as_deref()?;
        let words = setup.split_whitespace().map(|word| globset::escape(word.trim_start_matches("./")));
        let is_in_name = |c: char| c.is_alphanumeric() || "._-+@".contains(c);
        Some(Self {
            mentioned: setup.split(|c| !is_in_name(c)).map(String::from).collect(),
            named: globs(words.chain(protect::scripts(setup))),
            is_repeated_by_verify: steps::is_repeated(setup, config.check().unwrap_or_default()),
            has_only_known_steps: steps::are_all_known(setup),
            progress_file: progress_file.to_owned(),
        })
    }

    pub fn redo(&self, inputs: &Inputs, edits: &[Edit]) -> Redo {
        edits.iter().map(|edit| self.redo_for(inputs, edit)).max().unwrap_or(Redo::Nothing)
    }

    /// Whether a run in place, which read `reread`, skipped one of the edits that it was run for. An installer that
    /// finds the package installed already does so.
    pub fn skipped_an_edit(&self, inputs: &Inputs, reread: &Inputs, edits: &[Edit]) -> bool {
        let was_due = |edit: &&Edit| inputs.include(edit) && self.redo_for(inputs, edit) == Redo::InPlace;
        edits.iter().filter(was_due).any(|edit| !reread.include(edit))
    }

    fn redo_for(&self, inputs: &Inputs, edit: &Edit) -> Redo {
        static KNOWN: LazyLock<GlobSet> =
            LazyLock::new(|| globs(MANIFESTS.split_whitespace().map(|name| format!("**/{name}"))));
        let is_manifest = KNOWN.is_match(&edit.path);
        let is_named = self.named.is_match(&edit.path);
        let is_looked_for = is_manifest && edit.kind != EditKind::Modified;
        let is_new_log = edit.path == self.progress_file && !inputs.files.contains(&edit.path);
        let is_input = inputs.include(edit) || is_named || is_looked_for || edit.is_link;
        if is_new_log {
            return Redo::Nothing;
        }
        // A project's own generator may leave in place what it wrote for an older commit.
        if !self.has_only_known_steps && (is_input || self.may_have_tested_for(inputs, edit)) {
            return Redo::FromNothing;
        }
        if !is_input {
            return Redo::Nothing;
        }
        if self.is_repeated_by_verify {
            return match edit.path.rsplit('/').next() {
                // Cargo keeps the files that an older build script wrote.
                Some("build.rs") => Redo::FromNothing,
                // These tools drop a dependency by themselves, but `verify` may be told not to fetch one.
                _ if is_manifest => Redo::InPlace,
                _ => Redo::Nothing,
            };
        }
        if is_manifest || is_named || edit.is_link {
            return Redo::FromNothing;
        }
        if self.is_live(inputs, edit) {
            return Redo::Nothing;
        }
        let is_deleted = matches!(edit.kind, EditKind::Deleted { .. });
        if !is_deleted && REBUILT_IN_PLACE.contains(&extension(&edit.path)) { Redo::InPlace } else { Redo::FromNothing }
    }

    /// Whether a step that is not known could depend on the edit without opening the file or listing its folder.
    fn may_have_tested_for(&self, inputs: &Inputs, edit: &Edit) -> bool {
        match &edit.kind {
            EditKind::Deleted { .. } => true,
            EditKind::Modified => edit.changes_mode,
            // Any script or source that it read may have sent it looking for the new file.
            EditKind::Added { .. } if !inputs.is_empty() => true,
            EditKind::Added { folder } => {
                let new_part = edit.path.strip_prefix(folder).unwrap_or(&edit.path);
                new_part.split('/').any(|name| self.mentioned.contains(name))
            }
        }
    }

    /// Whether a Python project that is installed as editable takes the edit up without being installed again.
    fn is_live(&self, inputs: &Inputs, edit: &Edit) -> bool {
        let is_copied = inputs.copied.iter().any(|folder| edit.path.starts_with(folder));
        if is_copied {
            return false;
        }
        let is_source = LIVE_WHEN_EDITABLE.contains(&extension(&edit.path));
        match edit.kind {
            // Installers read a package's version from its source.
            EditKind::Modified => is_source && !inputs.generated && !edit.changes_version,
            // An editable install maps the packages that it finds, so a new one needs a new map.
            _ if edit.path.ends_with("/__init__.py") || inputs.files.contains(&edit.path) => false,
            // The installer only walked past the file, unless it looks for more to compile.
            _ => is_source || !inputs.generated,
        }
    }
}

fn extension(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(_, extension)| extension)
}

fn globs(patterns: impl Iterator<Item = String>) -> GlobSet {
    GlobSet::new(patterns.filter_map(|pattern| Glob::new(&pattern).ok())).unwrap_or_default()
}

/// The folder that holds `path`, ending in a slash, or empty for the top one.
pub fn folder_of(path: &str) -> &str {
    path.rfind('/').map_or("", |slash| &path[..=slash])
}

#[cfg(test)]
mod tests {
    use Redo::{FromNothing, InPlace, Nothing};

    use super::*;

    fn rules(setup: &str, verify: &str) -> Rules {
        Rules::new(&Config::parse(&format!("setup = {setup:?}\nverify = {verify:?}")).unwrap(), "progress.txt").unwrap()
    }

    /// A word that ends in a slash is a folder, and "/" is the top one.
    fn inputs(paths: &str) -> Inputs {
        let (folders, files): (Vec<_>, Vec<_>) = paths.split(' ').partition(|path| path.ends_with('/'));
        Inputs {
            files: files.into_iter().map(String::from).collect(),
            folders: folders.into_iter().map(|folder| folder.trim_start_matches('/').to_owned()).collect(),
            ..Inputs::default()
        }
    }

    /// "+path" is added, "-path" is deleted, and a bare path is modified.
    fn edit(text: &str) -> Edit {
        let path = text.trim_start_matches(['+', '-']);
        let folder = folder_of(path).to_owned();
        let kind = match &text[..1] {
            "+" => EditKind::Added { folder },
            "-" => EditKind::Deleted { folder },
            _ => EditKind::Modified,
        };
        Edit { path: path.into(), kind, is_link: false, changes_version: false, changes_mode: false }
    }

    #[track_caller]
    fn assert_redo(rules: &Rules, inputs: &Inputs, expected: Redo, edits: &str) {
        for text in edits.split(' ') {
            assert_eq!(rules.redo(inputs, &[edit(text)]), expected, "{text}");
        }
    }

    #[test]
    fn what_an_unknown_setup_read_is_built_from_nothing() {
        let rules = rules("make fast && sh tools/get.sh deps.list", "./fast");
        let inputs = inputs("Makefile fast.c fast.h web/app.ts plugins/");
        assert_redo(&rules, &inputs, FromNothing, "fast.c fast.h deps.list tools/get.sh +plugins/new -plugins/old");
        assert_redo(&rules, &inputs, FromNothing, "web/app.ts -web/app.ts +web/yarn.lock +plugins/new.py");
        assert_redo(&rules, &inputs, Nothing, "README.md plugins/old docs/requirements.txt +progress.txt");
    }

    #[test]
    fn an_unknown_setup_may_have_tested_for_any_file_that_comes_or_goes() {
        let rules = rules("make", "./app");
        let inputs = inputs("Makefile second/v.h packages/");
        assert_redo(&rules, &inputs, FromNothing, "+first/v.h +first/stdio.h +packages/b/init.sql -conf/dev.ini");
        assert_eq!(rules.redo(&inputs, &[Edit { changes_mode: true, ..edit("bin/hook") }]), FromNothing);
    }

    #[test]
    fn a_setup_that_reads_no_tracked_file_looks_only_for_what_it_mentions() {
        let rules = rules("cd conf; if [ -f 'local.ini' ]; then touch ~/local; fi", "make test");
        assert_redo(&rules, &Inputs::default(), Nothing, "src/app.c +src/new.c +conf/other.ini");
        assert_redo(&rules, &Inputs::default(), FromNothing, "+conf/local.ini -conf/local.ini");
    }

    #[test]
    fn plain_source_costs_nothing_after_npm() {
        let inputs = inputs("package.json package-lock.json");
        assert_redo(&rules("npm ci 2>&1", "npm test"), &inputs, Nothing, "src/a.js +src/new.js -src/old.js");
    }

    #[test]
    fn plain_source_costs_nothing_where_verify_repeats_the_build() {
        let rules = rules("cargo test --workspace --no-run", "cargo test --workspace");
        let inputs = inputs("Cargo.toml build.rs src/lib.rs src/data.json tests/");
        assert_redo(&rules, &inputs, Nothing, "src/lib.rs -src/lib.rs src/data.json +tests/new.rs");
        assert_redo(&rules, &inputs, InPlace, "Cargo.toml");
        assert_redo(&rules, &inputs, FromNothing, "build.rs");
    }

    #[test]
    fn plain_source_costs_nothing_in_an_editable_install() {
        let rules = rules("python3 -m venv ~/.local && python -m pip install -q -e . pytest", "python -m pytest");
        let inputs = inputs("pyproject.toml README.md app/__init__.py / app/ tests/");
        let plain = "app/__init__.py app/other.py +app/new.py -tests/old.py +tests/data.json README.md +progress.txt";
        assert_redo(&rules, &inputs, Nothing, plain);
        assert_redo(&rules, &inputs, FromNothing, "pyproject.toml -README.md");
        assert_eq!(rules.redo(&inputs, &[Edit { changes_version: true, ..edit("app/__init__.py") }]), InPlace);
    }

    #[test]
    fn a_python_project_is_built_again_for_what_was_compiled_or_copied() {
        let rules = rules("pip install -e . ./plugin", "pytest");
        let mut inputs = inputs("app/_fast.c app/_ffi.py plugin/p/a.py app/ plugin/p/");
        inputs.generated = true;
        inputs.copied.insert("plugin/p/".into());
        assert_redo(&rules, &inputs, FromNothing, "app/_fast.c +app/_more.c -plugin/p/a.py");
        assert_redo(&rules, &inputs, InPlace, "app/_ffi.py plugin/p/a.py +plugin/p/b.py");
        assert_redo(&rules, &inputs, Nothing, "app/plain.py +app/new.py");
    }

    #[test]
    fn a_run_in_place_must_read_the_edit() {
        let rules = rules("npm install", "npm test");
        let (first, edits) = (inputs("app.ts"), [edit("app.ts"), edit("other")]);
        assert!(rules.skipped_an_edit(&first, &Inputs::default(), &edits));
        assert!(!rules.skipped_an_edit(&first, &first, &edits));
    }

    #[test]
    fn too_many_inputs_count_as_everything() {
        let mut all = Inputs::default();
        all.merge(Inputs { files: (0..=INPUT_LIMIT).map(|n| n.to_string()).collect(), ..Inputs::default() });
        assert!(all.files.is_empty() && all.include(&edit("any")));
    }
}
