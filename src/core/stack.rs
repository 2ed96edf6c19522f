//! Telling a project's languages from its files, and how each is usually set up and tested.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Javascript,
    Go,
    Rust,
    Dotnet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub language: Language,
    /// Empty, or ending in a slash.
    pub folder: String,
    pub setup: String,
    pub verify: String,
}

/// Manifests in these are not the project's own.
const NOT_OURS: [&str; 9] =
    ["docs", "doc", "examples", "example", "vendor", "third_party", "testdata", "fixtures", "node_modules"];

impl Language {
    fn of(file: &str) -> Option<Self> {
        match (file, file.rsplit('.').next()) {
            ("pyproject.toml" | "setup.py" | "requirements.txt", _) => Some(Self::Python),
            ("package.json", _) => Some(Self::Javascript),
            ("go.mod", _) => Some(Self::Go),
            ("Cargo.toml", _) => Some(Self::Rust),
            (_, Some("sln" | "slnx" | "csproj" | "fsproj")) => Some(Self::Dotnet),
            _ => None,
        }
    }

    pub fn image(self) -> &'static str {
        match self {
            Self::Python => "python:3",
            Self::Javascript => "node:lts",
            Self::Go => "golang:1",
            Self::Rust => "rust:1",
            Self::Dotnet => "mcr.microsoft.com/dotnet/sdk:10.0",
        }
    }
}

/// One stack for each outermost manifest. `read` gives a tracked file's text.
pub fn detect(tracked: &[&str], read: impl Fn(&str) -> String) -> Vec<Stack> {
    let mut manifests = Vec::new();
    for path in tracked {
        let (folder, file) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let is_shallow = folder.matches('/').count() <= 2;
        let is_foreign = folder.split('/').any(|name| NOT_OURS.contains(&name) || name.starts_with('.'));
        if let Some(language) = Language::of(file)
            && is_shallow
            && !is_foreign
        {
            manifests.push((language, folder));
        }
    }
    manifests.sort();
    // Drop a manifest that lies below another of the same language.
    manifests.dedup_by(|(language, folder), (outer_language, outer)| {
        language == outer_language && folder.starts_with(*outer)
    });
    let stack = |(language, folder): (Language, &str)| {
        let own: Vec<_> = tracked.iter().filter_map(|path| path.strip_prefix(folder)).collect();
        let (setup, verify) = commands(language, &own, |file| read(&format!("{folder}{file}")));
        Stack { language, folder: folder.into(), setup, verify: verify.into() }
    };
    manifests.into_iter().map(stack).collect()
}

fn commands(language: Language, files: &[&str], read: impl Fn(&str) -> String) -> (String, &'static str) {
    let has = |file| files.contains(&file);
    let (setup, verify) = match language {
        Language::Python => return (python_setup(files, read), "python -m pytest"),
        Language::Javascript if has("pnpm-lock.yaml") => {
            ("npm install -g --prefix ~/.local pnpm && pnpm install --frozen-lockfile", "pnpm test")
        }
        Language::Javascript if has("yarn.lock") => ("yarn install --frozen-lockfile", "yarn test"),
        Language::Javascript if has("package-lock.json") => ("npm ci", "npm test"),
        Language::Javascript => ("npm install", "npm test"),
        Language::Go => ("go mod download && go test -run '^$' ./...", "go test ./..."),
        Language::Rust => ("cargo test --workspace --no-run", "cargo test --workspace"),
        Language::Dotnet => ("dotnet build", "dotnet test --no-restore"),
    };
    (setup.into(), verify)
}

/// The environment goes in `~/.local`, which is first on a sandbox's PATH. The project is installed as
/// editable, so that a check runs the candidate's code.
fn python_setup(files: &[&str], read: impl Fn(&str) -> String) -> String {
    let manifest: toml::Table = read("pyproject.toml").parse().unwrap_or_default();
    let project = manifest.get("project");
    let for_tests = |table: Option<&toml::Value>| {
        ["test", "tests", "testing", "dev"]
            .into_iter()
            .find(|name| table.is_some_and(|table| table.get(name).is_some()))
    };
    let mut wanted = Vec::new();
    if project.is_some() || manifest.contains_key("build-system") || files.contains(&"setup.py") {
        let extra = for_tests(project.and_then(|project| project.get("optional-dependencies")));
        wanted.push(extra.map_or("-e .".into(), |extra| format!("-e '.[{extra}]'")));
    }
    let group = for_tests(manifest.get("dependency-groups"));
    if let Some(group) = group {
        wanted.push(format!("--group {group}"));
    }
    let lists = [
        "requirements.txt",
        "requirements-dev.txt",
        "requirements-test.txt",
        "dev-requirements.txt",
        "test-requirements.txt",
        "requirements/tests.txt",
        "tests/requirements.txt",
    ];
    wanted.extend(lists.iter().filter(|list| files.contains(list)).map(|list| format!("-r {list}")));
    let newer_pip = if group.is_some() { " && python -m pip install -q -U pip" } else { "" };
    format!("python3 -m venv ~/.local{newer_pip} && python -m pip install -q {} pytest", wanted.join(" "))
}

/// One shell command that runs each stack's own, in its folder.
pub fn joined(stacks: &[Stack], command: impl Fn(&Stack) -> &str) -> String {
    let in_folder = |stack: &Stack| match stack.folder.trim_end_matches('/') {
        "" => command(stack).to_owned(),
        folder => format!("(cd './{}' && {})", folder.replace('\'', r"'\''"), command(stack)),
    };
    stacks.iter().map(in_folder).collect::<Vec<_>>().join(" && ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outermost_manifest_is_a_stack() {
        let tracked = [
            "Cargo.toml",
            "cli/Cargo.toml",
            "web/package.json",
            "web/yarn.lock",
            "docs/requirements.txt",
            "api/go.mod",
            "App.sln",
            "a/A.csproj",
        ];
        assert_eq!(
            joined(&detect(&tracked, |_| String::new()), |stack| &stack.verify),
            "(cd './web' && yarn test) && (cd './api' && go test ./...) && cargo test --workspace && dotnet test --no-restore"
        );
    }

    #[test]
    fn python_is_installed_as_editable_with_its_test_extra() {
        let stacks = detect(&["pyproject.toml"], |_| "[project.optional-dependencies]\ntests = []".into());
        assert_eq!(stacks[0].setup, "python3 -m venv ~/.local && python -m pip install -q -e '.[tests]' pytest");
    }
}
