//! Looks through the user's checkout and git settings for the files that run on their machine.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::Project;
use crate::core::{
    agent_files, config,
    protect::{self, FromCheckout, HostCommand, Protected},
    text,
};

/// Deep enough for `.claude/skills/NAME/SKILL.md`, and for commands that are grouped in folders.
const SETTINGS_DEPTH: usize = 4;
const SETTINGS_LIMIT: u64 = 1 << 20;

impl Project {
    pub fn protected(&self) -> Result<Protected> {
        let root = self.repository.root.canonicalize()?;
        let mut found = FromCheckout { root: root.to_string_lossy().replace('\\', "/"), ..FromCheckout::default() };
        found.commands = filter_commands(&root)?;
        find_agent_files(&root, &mut found)?;

        let mut files = vec![self.prompt_file.clone(), self.scope.issues_file.clone(), config::FILE.into()];
        files.extend(self.config.sandbox.dockerfile.iter().map(PathBuf::from));
        for command in protect::commands(&self.config) {
            files.extend(protect::scripts(&command).into_iter().map(PathBuf::from));
        }
        for command in &found.commands {
            files.extend(command.scripts(&found.root).into_iter().map(PathBuf::from));
        }
        let hooks = match self.repository.setting("core.hookspath") {
            Some(hooks) => root.join(hooks),
            None => self.repository.git_dir.join("hooks"),
        };
        files.extend(std::fs::read_dir(&hooks).into_iter().flatten().flatten().map(|hook| hook.path()));
        found.folders.extend(inside(&root, &hooks));
        for file in files {
            found.files.extend(inside(&root, &root.join(&file)));
            found.files.extend(real_path(&root, &root.join(&file)));
        }
        Protected::new(&self.config, &found)
    }
}

/// The path as git names it, if it lies in the checkout.
fn inside(root: &Path, path: &Path) -> Option<String> {
    protect::normal(&path.strip_prefix(root).ok()?.to_str()?.replace('\\', "/"))
}

/// Where a path leads once links are followed. Changing a link's target changes the file, so it is protected too.
fn real_path(root: &Path, path: &Path) -> Option<String> {
    inside(root, &path.canonicalize().ok()?)
}

/// The entries that a git command prints with `-z`. It blocks, so it is only for quick reads before a run starts.
fn git_list(root: &Path, args: &[&str]) -> Result<Vec<String>> {
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false"]).args(args).arg("-z").current_dir(root).stdin(Stdio::null());
    for inherited in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(inherited);
    }
    let output = git.output().context("cannot run git")?;
    ensure!(output.status.success(), "git {} failed: {}", args[0], String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).split_terminator('\0').map(String::from).collect())
}

/// Git runs the user's filters on the host when work lands in their checkout.
fn filter_commands(root: &Path) -> Result<Vec<HostCommand>> {
    let mut commands = Vec::new();
    for entry in git_list(root, &["config", "--list"])? {
        if let Some((key, line)) = entry.split_once('\n')
            && key.starts_with("filter.")
            && [".clean", ".smudge", ".process"].iter().any(|ending| key.ends_with(ending))
        {
            commands.push(HostCommand { line: line.into(), folders: Vec::new() });
        }
    }
    Ok(commands)
}

/// Adds what the settings of the user's coding agents name: commands, the parts of plugins, and links' targets.
fn find_agent_files(root: &Path, found: &mut FromCheckout) -> Result<()> {
    let rules = Protected::of_agent_files()?;
    // Ignored files are listed too, since local settings usually are. An untracked folder is a single entry.
    let listed = git_list(root, &["ls-files", "--cached", "--others", "--directory"])?;
    let mut pending = Vec::new();
    for entry in &listed {
        if let Some(folder) = agent_files::configured_folder(entry) {
            let paths = walk(root, entry, |path| rules.covers(path, true));
            pending.extend(paths.into_iter().map(|path| (path, folder.to_owned())));
        }
    }
    let mut seen = BTreeSet::new();
    while let Some((path, folder)) = pending.pop() {
        if !seen.insert(path.clone()) {
            continue;
        }
        let place = root.join(&path);
        if let Some(target) = real_path(root, &place).filter(|target| *target != path) {
            found.folders.push(target);
        }
        if !agent_files::is_readable(&path) {
            continue;
        }
        let Some(content) = read_settings(&place) else { continue };
        let named = agent_files::read(&path, &folder, &content);
        found.commands.extend(named.commands);
        for (part, plugin) in named.plugin_parts {
            let Some(part) = protect::normal(&part) else { continue };
            let plugin = protect::normal(&plugin).map(|plugin| plugin + "/").unwrap_or_default();
            pending.extend(walk(root, &part, |_| true).into_iter().map(|path| (path, plugin.clone())));
            found.folders.push(part);
        }
    }
    Ok(())
}

/// `start` and the paths below it, through links too. It does not enter a folder that is not wanted.
fn walk(root: &Path, start: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let entries = WalkDir::new(root.join(start)).follow_links(true).max_depth(SETTINGS_DEPTH).into_iter();
    let wanted = entries.filter_entry(|entry| inside(root, entry.path()).is_some_and(|path| is_wanted(&path)));
    wanted.flatten().filter_map(|entry| inside(root, entry.path())).collect()
}

fn read_settings(path: &Path) -> Option<String> {
    let file = path.metadata().ok()?;
    if !file.is_file() || file.len() > SETTINGS_LIMIT {
        return None;
    }
    text::decode(&std::fs::read(path).ok()?).ok()
}
