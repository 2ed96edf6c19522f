//! Paths that could make code run outside the sandbox, or weaken the check. A person approves changes to them.

use std::collections::BTreeSet;

use anyhow::Result;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde_json::Value;

use super::{config::Config, mistake::mistake};

const ALWAYS: &str = "atoll.toml .gitmodules .lfsconfig **/.envrc \
    .github/workflows .github/actions .gitea/workflows .forgejo/workflows .gitlab-ci.yml .gitlab/ci .circleci \
    .buildkite .woodpecker .woodpecker.y*ml .drone.yml .travis.yml azure-pipelines*.y*ml .azure-pipelines \
    bitbucket-pipelines.yml **/Jenkinsfile \
    .githooks .husky .huskyrc* .pre-commit-config.y*ml lefthook*.* .lefthook* .overcommit.yml .cargo-husky \
    .simple-git-hooks.* .lintstagedrc* \
    **/.vscode/tasks.json **/.vscode/settings.json *.code-workspace .devcontainer .devcontainer.json \
    .idea/startup.xml .idea/workspace.xml .idea/watcherTasks.xml .zed/tasks.json .dir-locals.el .exrc .nvim.lua \
    .claude/settings*.json .mcp.json";

/// Programs that take their script from a file with a fixed name.
const RUNNERS: [(&str, &str); 6] = [
    ("make", "{GNUmakefile,Makefile}"),
    ("just", "{justfile,.justfile}"),
    ("tox", "tox.ini"),
    ("nox", "noxfile.py"),
    ("task", "Taskfile.y*ml"),
    ("rake", "Rakefile"),
];
const INTERPRETERS: [&str; 11] =
    ["sh", "bash", "zsh", "dash", "source", ".", "python", "python3", "node", "ruby", "perl"];
const WRAPPERS: [&str; 7] = ["run", "exec", "env", "time", "nice", "xvfb-run", "tsx"];
const SCRIPT_ENDINGS: [&str; 4] = [".sh", ".bash", ".ps1", ".mk"];
/// `package.json` keys that set up git hooks, and scripts that a package manager runs unasked.
const HOOK_KEYS: [&str; 3] = ["husky", "simple-git-hooks", "lint-staged"];
const LIFECYCLE: [&str; 2] = ["install", "prepare"];

pub struct Protected {
    globs: GlobSet,
    patterns: Vec<String>,
    /// Every word of the user's commands: any may name a `package.json` script.
    words: BTreeSet<String>,
}

fn words(command: &str) -> impl Iterator<Item = &str> {
    command.split(|c: char| c.is_whitespace() || "\"'`()=<>".contains(c)).filter(|word| !word.is_empty())
}

/// The commands that Atoll runs for the user.
pub fn commands(config: &Config) -> Vec<String> {
    let shell = [config.check(), config.setup.as_deref(), config.prepare.as_deref()];
    shell.into_iter().flatten().map(str::to_owned).chain([config.agent.command.join(" ")]).collect()
}

/// Patterns for the scripts that a command runs.
pub fn scripts(command: &str) -> Vec<String> {
    let anywhere = if words(command).any(|word| ["cd", "-C", "pushd"].contains(&word)) { "**/" } else { "" };
    let mut found = Vec::new();
    for simple in command.split([';', '&', '|', '\n']) {
        let words: Vec<_> = words(simple).collect();
        for (place, &word) in words.iter().enumerate().filter(|(_, word)| !word.starts_with('-')) {
            let before = words[..place].iter().rev().find(|word| !word.starts_with('-') || ["-m", "-c"].contains(word));
            let is_wrapper = |word: &str| WRAPPERS.contains(&word) || word.starts_with(|c: char| c.is_ascii_digit());
            // A pattern names one file, so it does no harm if this is in fact a folder.
            let has_no_ending = word.rsplit_once('/').is_some_and(|(_, name)| !name.is_empty() && !name.contains('.'));
            let is_run = has_no_ending
                || match before {
                    Some(program) if !is_wrapper(program) => {
                        INTERPRETERS.contains(&program.rsplit('/').next().unwrap_or(program))
                    }
                    _ => word.contains(['/', '.']),
                };
            let path = word.trim_start_matches("/work/").trim_start_matches("./");
            let is_local = word.starts_with("./") && !path.ends_with(['/', '.']) && !path.is_empty();
            if is_run || is_local || SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending)) {
                found.push(format!("{anywhere}{}", globset::escape(path)));
            }
            let runner = RUNNERS.iter().find(|(program, _)| *program == word);
            found.extend(runner.map(|(_, file)| format!("{anywhere}{file}")));
        }
    }
    found
}

impl Protected {
    /// `files` and `folders` are further paths in the repository, such as the prompt file and the hooks.
    pub fn new(config: &Config, files: &[String], folders: &[String]) -> Result<Self> {
        let commands = commands(config);
        let mut trees: Vec<String> = ALWAYS.split_whitespace().map(String::from).collect();
        trees.extend(folders.iter().map(|folder| globset::escape(folder)));
        trees.extend(config.protect.iter().map(|glob| glob.trim_start_matches("./").trim_matches('/').to_owned()));
        // As in .gitignore, the user's "*.sql" means any folder.
        trees.extend(config.protect.iter().filter(|glob| !glob.contains('/')).map(|glob| format!("**/{glob}")));
        let mut patterns: Vec<_> = trees.iter().flat_map(|tree| [tree.clone(), format!("{tree}/**")]).collect();
        patterns.extend(files.iter().map(|file| globset::escape(file)));
        patterns.extend(commands.iter().flat_map(|command| scripts(command)));
        let mut globs = GlobSetBuilder::new();
        for pattern in &patterns {
            // The user's file system may ignore case.
            let glob = GlobBuilder::new(pattern).case_insensitive(true).literal_separator(true).build();
            globs.add(glob.map_err(|error| mistake(error, "mend `protect` in atoll.toml"))?);
        }
        let words = commands.iter().flat_map(|command| command.split([';', '&', '|'])).flat_map(words);
        Ok(Self { globs: globs.build()?, patterns, words: words.map(String::from).collect() })
    }

    /// A link is also protected where it would stand in for a folder above a protected path.
    pub fn covers(&self, path: &str, is_link: bool) -> bool {
        let is_above = || {
            let name = path.rsplit('/').next().unwrap_or(path);
            let starts = [format!("{path}/").to_lowercase(), format!("**/{name}/").to_lowercase()];
            self.patterns.iter().any(|pattern| starts.iter().any(|start| pattern.to_lowercase().starts_with(start)))
        };
        self.globs.is_match(path) || is_link && is_above()
    }

    /// Whether a change to a `package.json` touches a script that runs for the user, or a file that one names.
    pub fn covers_package(&self, before: &[u8], after: &[u8]) -> bool {
        let [before, after] = [before, after].map(package);
        let names: BTreeSet<_> = self.package_scripts(&before).union(&self.package_scripts(&after)).cloned().collect();
        HOOK_KEYS.iter().any(|key| before[key] != after[key])
            || names.iter().any(|name| before["scripts"][name] != after["scripts"][name])
    }

    /// The scripts that the user's commands name, those that they name in turn, and their pre and post scripts.
    fn package_scripts(&self, package: &Value) -> BTreeSet<String> {
        let mut named = BTreeSet::new();
        let mut pending: Vec<String> = self.words.iter().cloned().chain(LIFECYCLE.map(String::from)).collect();
        while let Some(word) = pending.pop() {
            for name in [format!("pre{word}"), format!("post{word}"), word] {
                if let Some(script) = package["scripts"][&name].as_str().filter(|_| !named.contains(&name)) {
                    pending.extend(script.split([';', '&', '|']).flat_map(words).map(String::from));
                    named.insert(name);
                }
            }
        }
        named
    }
}

fn package(json: &[u8]) -> Value {
    serde_json::from_str(&encoding_rs::UTF_8.decode(json).0).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protected(toml: &str) -> Protected {
        Protected::new(&Config::parse(toml).unwrap(), &["prompt.md".into()], &[]).unwrap()
    }

    #[test]
    fn scripts_that_commands_run_are_protected_and_their_data_is_not() {
        let rules = protected(
            "verify = 'python -m pytest tests && bash -e ci/run; go test ./... && make lint'\n\
             setup = 'pip install -r requirements.txt && CI=1 ./tools/gen'\nprotect = ['*.sql', 'db/']",
        );
        let held = "Prompt.MD ci/run Makefile tools/gen .github/workflows/a.yml .husky/pre-commit a/b.sql db/x/y";
        held.split(' ').for_each(|path| assert!(rules.covers(path, false), "{path}"));
        let free = "requirements.txt tests/test_a.py pytest src/prompt.md .github/CODEOWNERS ci/other";
        free.split(' ').for_each(|path| assert!(!rules.covers(path, false), "{path}"));
    }

    #[test]
    fn a_script_is_found_behind_wrappers() {
        for command in ["CI=1 ci/run", "timeout 600 ci/run", "bash -o pipefail ci/run", "uv run ci/run.py"] {
            assert_eq!(scripts(command).last().map(|script| &script[..6]), Some("ci/run"), "{command}");
        }
    }

    #[test]
    fn a_link_cannot_stand_in_for_a_protected_folder() {
        let rules = protected("verify = 'sh ci/run'");
        assert!([".github", "ci", "web/.vscode"].iter().all(|path| rules.covers(path, true)));
        assert!(!rules.covers("docs", true));
    }

    #[test]
    fn only_the_package_scripts_that_run_are_protected() {
        let rules = protected("verify = 'npm test'");
        let before = r#"{"scripts": {"test": "npm run unit", "unit": "jest", "docs": "a"}}"#;
        let changes =
            |from: &str, to: &str| rules.covers_package(before.as_bytes(), before.replace(from, to).as_bytes());
        assert!(
            changes("jest", "true") && changes("\"docs\"", "\"pretest\"") && changes("\"docs\"", "\"postinstall\"")
        );
        assert!(!changes("\"a\"", "\"b\""));
    }
}
