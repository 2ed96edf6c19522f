//! When what `setup` installed no longer fits the code.

use std::sync::LazyLock;

use globset::{Glob, GlobSet};

const MANIFESTS: &str = "*.lock *.lockb *-lock.* *.lock.json npm-shrinkwrap.json package.json pnpm-workspace.yaml .npmrc \
    Cargo.toml rust-toolchain* go.mod go.sum go.work pyproject.toml setup.py setup.cfg Pipfile *requirements*.txt \
    requirements/* constraints*.txt environment.y*ml Gemfile *.gemspec pom.xml *.gradle *.gradle.kts *.lockfile \
    *.csproj *.fsproj *.props *.sln global.json nuget.config composer.json mix.exs pubspec.yaml Package.* .tool-versions";

fn globs(patterns: impl Iterator<Item = String>) -> GlobSet {
    GlobSet::new(patterns.filter_map(|pattern| Glob::new(&pattern).ok())).unwrap_or_default()
}

/// Whether `setup` must run again after `changed` paths changed. `copied` are the files that it made copies of.
pub fn is_stale<'a>(setup: &str, copied: &[String], mut changed: impl Iterator<Item = &'a str>) -> bool {
    static KNOWN: LazyLock<GlobSet> =
        LazyLock::new(|| globs(MANIFESTS.split_whitespace().map(|name| format!("**/{name}"))));
    let scripts = globs(super::protect::scripts(setup).into_iter());
    let named: Vec<_> = setup.split_whitespace().map(|word| word.trim_start_matches("./")).collect();
    changed.any(|path| {
        KNOWN.is_match(path)
            || scripts.is_match(path)
            || named.contains(&path)
            || copied.iter().any(|place| path == place || place.ends_with('/') && path.starts_with(place))
    })
}

/// A new file beside a copied one would have been copied too, so a folder stands for its files.
pub fn places(copied: &[String]) -> Vec<String> {
    let mut places: Vec<_> =
        copied.iter().map(|file| file.rfind('/').map_or(&file[..], |end| &file[..=end]).to_owned()).collect();
    places.sort();
    places.dedup_by(|later, earlier| later == earlier || earlier.ends_with('/') && later.starts_with(&*earlier));
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lockfiles_scripts_and_copied_code_call_for_setup() {
        let copied = places(&["app/a.py".into(), "app/sub/b.py".into(), "single.py".into()]);
        assert_eq!(copied, ["app/", "single.py"]);
        let stale = |path| is_stale("sh tools/get.sh deps.list", &copied, [path].into_iter());
        assert!(
            ["web/yarn.lock", "Cargo.toml", "tools/get.sh", "deps.list", "app/new.py", "single.py"]
                .into_iter()
                .all(stale)
        );
        assert!(!["README.md", "tests/a.py"].into_iter().any(stale));
    }
}
