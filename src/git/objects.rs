//! Atoll's own object store. It borrows the user's objects, and is the only place that a sandbox's objects enter.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Read, Seek},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use git2::Oid;

use super::{
    Git, Repository,
    trees::{self, Change, Entry},
};
use crate::core::{
    checkpoint::{FILE_LIMIT, OBJECT_LIMIT, Saved},
    commit::Commit,
    config::Size,
    digest::fingerprint,
    issue::Key,
    record::Work,
};

#[derive(Clone, Debug)]
pub struct Identity {
    pub name: String,
    pub email: String,
}

/// The handle that tasks share. Its work runs off the async threads.
#[derive(Clone)]
pub struct Store {
    objects: Arc<Mutex<Objects>>,
    path: PathBuf,
}

pub struct Objects {
    pub(super) git: git2::Repository,
    pub(super) identity: Identity,
}

impl Store {
    pub fn open(repository: &Repository) -> Result<Self> {
        let path = repository.state_dir().join("store");
        if !path.exists() {
            // Made aside and moved, so that a crash leaves no half of one.
            fs::create_dir_all(repository.state_dir())?;
            let draft = tempfile::tempdir_in(repository.state_dir())?;
            git2::Repository::init_opts(
                draft.path(),
                git2::RepositoryInitOptions::new().bare(true).external_template(false),
            )?;
            fs::write(draft.path().join("objects/info/alternates"), "../../../objects\n")?;
            _ = fs::rename(draft.path(), &path);
        }
        match fs::read(repository.git_dir.join("shallow")) {
            Ok(cuts) => fs::write(path.join("shallow"), cuts)?,
            Err(_) => _ = fs::remove_file(path.join("shallow")),
        }
        // A bare repository has no other way to learn of `merge=union`.
        let attributes =
            Some(repository.root.join(".gitattributes")).filter(|file| file.is_file() && !file.is_symlink());
        fs::write(path.join("info/attributes"), attributes.map(fs::read).transpose()?.unwrap_or_default())?;
        Self::at(path, repository.identity())
    }

    /// Any git directory, such as a submodule's, to read from.
    pub fn at(path: PathBuf, identity: Identity) -> Result<Self> {
        Ok(Self { objects: Arc::new(Mutex::new(Objects::open(&path, identity)?)), path })
    }

    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let objects = self.objects.clone();
        tokio::task::spawn_blocking(move || work(&objects.lock().unwrap_or_else(PoisonError::into_inner))).await?
    }

    pub fn objects_dir(&self) -> PathBuf {
        self.path.join("objects")
    }

    pub fn git(&self, args: &[&str]) -> Git {
        Git::new(&self.path, args).env("GIT_DIR", &self.path)
    }

    /// An empty file if there are no objects. The `git` program reuses compressed data, which git2 does not.
    pub async fn pack(&self, objects: &[Oid]) -> Result<File> {
        let mut pack = tempfile::tempfile()?;
        if !objects.is_empty() {
            let list: String = objects.iter().map(|id| format!("{id}\n")).collect();
            self.git(&["pack-objects", "-q", "--stdout", "--window=0"])
                .input(list)?
                .stdout(pack.try_clone()?)
                .run()
                .await?;
            pack.rewind()?;
        }
        Ok(pack)
    }

    /// Takes in a pack from a sandbox. Git refuses broken objects, missing ones, and paths like `.git` and `..`.
    pub async fn receive(&self, mut pack: File) -> Result<()> {
        let mut header = [0; 12];
        pack.rewind()?;
        pack.read_exact(&mut header).context("the pack is cut short")?;
        pack.rewind()?;
        let [.., a, b, c, d] = header;
        ensure!(u32::from_be_bytes([a, b, c, d]) <= OBJECT_LIMIT, "the commits hold more than {OBJECT_LIMIT} objects");
        let unpack = self.git(&[
            "-c",
            "core.fsync=loose-object",
            "-c",
            "core.fsyncMethod=batch",
            "unpack-objects",
            "-q",
            "--strict",
        ]);
        let unpack = unpack
            .env("LC_ALL", "C")
            .env("GIT_ALLOC_LIMIT", (2 * FILE_LIMIT).to_string())
            .stdin(pack)
            .bounded(2 << 30)
            .run();
        tokio::time::timeout(std::time::Duration::from_mins(10), unpack)
            .await
            .context("the commits take too long to unpack")?
    }

    /// Gives the user's repository what it lacks of `commit`, where it has `known`.
    pub async fn export(&self, repository: &Repository, commit: Commit, known: Commit) -> Result<()> {
        let mut pack = tempfile::tempfile()?;
        let pack_objects = self.git(&["pack-objects", "-q", "--stdout", "--revs", "--local", "--window=0"]);
        pack_objects.input(format!("{commit}\n^{known}\n"))?.stdout(pack.try_clone()?).run().await?;
        pack.rewind()?;
        repository.add_objects(pack).await
    }

    /// Drops what no unlanded work needs. Unless `now`, only if there is much, and only what is a day old.
    pub async fn collect_garbage(&self, now: bool) -> Result<()> {
        let when: &[_] = if now { &["--prune=now"] } else { &["--auto", "--prune=1.day.ago"] };
        self.git(&[&["-c", "gc.autoDetach=false", "-c", "gc.writeCommitGraph=false", "gc", "-q"], when].concat())
            .run()
            .await
    }
}

impl Objects {
    pub fn open(git_dir: &Path, identity: Identity) -> Result<Self> {
        // Unlike `open_bare`, this reads the list of shallow commits.
        let flags = git2::RepositoryOpenFlags::NO_SEARCH
            | git2::RepositoryOpenFlags::NO_DOTGIT
            | git2::RepositoryOpenFlags::BARE;
        let git = git2::Repository::open_ext(git_dir, flags, [""; 0])
            .with_context(|| format!("cannot open {}", git_dir.display()))?;
        Ok(Self { git, identity })
    }

    /// The commit that a ref or a hash names, if there is one.
    pub fn resolve(&self, name: &str) -> Option<Commit> {
        Some(Commit(self.git.revparse_single(name).ok()?.peel_to_commit().ok()?.id()))
    }

    /// None if HEAD is detached.
    pub fn current_branch(&self) -> Option<String> {
        let head = self.git.find_reference("HEAD").ok()?;
        let branch = head.symbolic_target_bytes()?.strip_prefix(b"refs/heads/")?;
        Some(String::from_utf8_lossy(branch).into_owned())
    }

    /// Newest first.
    pub fn stashes(&self) -> Result<Vec<Saved>> {
        if self.resolve(Saved::STASH).is_none() {
            return Ok(Vec::new());
        }
        let stash = |entry: git2::ReflogEntry| Saved {
            name: Saved::STASH.into(),
            commit: Commit(entry.id_new()),
            subject: String::from_utf8_lossy(entry.message_bytes().unwrap_or_default()).into_owned(),
        };
        Ok(self.git.reflog(Saved::STASH)?.iter().map(stash).collect())
    }

    pub fn tree_of(&self, commit: Commit) -> Result<Oid> {
        Ok(self.git.find_commit(commit.0)?.tree_id())
    }

    pub fn entry(&self, tree: Oid, path: &str) -> Result<Option<Entry>> {
        Ok(self.git.find_tree(tree)?.get_path(Path::new(path)).ok().as_ref().map(Entry::of))
    }

    /// Empty for a submodule, and for no entry.
    pub fn content(&self, entry: Option<Entry>) -> Result<Vec<u8>> {
        match entry.filter(|entry| ![trees::SUBMODULE, trees::FOLDER].contains(&entry.mode)) {
            Some(entry) => Ok(self.git.find_blob(entry.id)?.content().to_vec()),
            None => Ok(Vec::new()),
        }
    }

    pub fn read(&self, commit: Commit, path: &str) -> Result<Vec<u8>> {
        self.content(self.entry(self.tree_of(commit)?, path)?)
    }

    pub fn size(&self, entry: Entry) -> Result<u64> {
        Ok(if entry.mode == trees::SUBMODULE { 0 } else { self.git.odb()?.read_header(entry.id)?.0 as u64 })
    }

    /// With no `from`, every file of `to`.
    pub fn changes(&self, from: Option<Commit>, to: Commit) -> Result<Vec<Change>> {
        self.tree_changes(from.map(|from| self.tree_of(from)).transpose()?, self.tree_of(to)?)
    }

    pub fn tree_changes(&self, from: Option<Oid>, to: Oid) -> Result<Vec<Change>> {
        Ok(trees::compare(&self.git, from, to)?.changes)
    }

    pub fn is_ancestor(&self, ancestor: Commit, of: Commit) -> bool {
        ancestor == of || self.git.graph_descendant_of(of.0, ancestor.0).unwrap_or(false)
    }

    pub fn merge_base(&self, one: Commit, other: Commit) -> Option<Commit> {
        self.git.merge_base(one.0, other.0).map(Commit).ok()
    }

    /// The commits up to `head` that a sandbox has made on top of those it `had`. It must have sent each: one
    /// that it merely names would be found among the user's, and its next sandbox would be given that.
    pub fn sent(&self, head: Commit, had: &HashSet<Commit>) -> Result<HashSet<Commit>> {
        let (mut made, mut pending) = (HashSet::new(), vec![head]);
        while let Some(commit) = pending.pop() {
            if !had.contains(&commit) && made.insert(commit) {
                let name = commit.to_string();
                let loose = self.git.path().join("objects").join(&name[..2]).join(&name[2..]);
                ensure!(loose.exists(), "it builds on commit {}, which it was never given", commit.short());
                pending.extend(self.git.find_commit(commit.0)?.parent_ids().map(Commit));
            }
        }
        Ok(made)
    }

    /// Checks the commit that a sandbox says is its work now, and finds the target's commit that it holds.
    pub fn accept(&self, head: Commit, before: &Work) -> Result<(Commit, Vec<Change>)> {
        // The agent may have aborted the merge of the target, or reset past it. Its change must then be
        // measured from an older base, or it would seem to undo what landed in between.
        let oldest = before.earlier_base.unwrap_or(before.base);
        let base = match [before.base, oldest].into_iter().find(|&base| self.is_ancestor(base, head)) {
            Some(base) => base,
            None => self.merge_base(head, oldest).context("the branch has lost its history")?,
        };
        let changes = self.changes(Some(base), head)?;
        for change in &changes {
            let name = change.name();
            ensure!(!name.contains(char::is_control), "the path {name:?} has a control character");
            let size = change.new.map(|new| self.size(new)).transpose()?.unwrap_or(0);
            ensure!(size <= FILE_LIMIT, "{name} is larger than {}", Size(FILE_LIMIT));
        }
        Ok((base, changes))
    }

    /// Keeps an issue's work from being collected, or lets it go.
    pub fn keep(&self, key: &Key, work: Option<&Work>) -> Result<()> {
        self.set_ref(&format!("refs/issues/{}", fingerprint([&key.0])), work.map(|work| work.head))
    }

    /// The same for what its agent saved beside the branch. One commit has them all as its parents.
    pub fn keep_saved(&self, key: &Key, saved: &[Saved]) -> Result<()> {
        let commits: Vec<_> = saved.iter().map(|one| one.commit).collect();
        let holder = commits.first().map(|&first| self.commit(self.tree_of(first)?, &commits, "Saved")).transpose()?;
        self.set_ref(&format!("refs/saved/{}", fingerprint([&key.0])), holder)
    }

    fn set_ref(&self, name: &str, commit: Option<Commit>) -> Result<()> {
        // Only the coordinator writes these refs, so a lock can only be that of one that was killed.
        let lock = self.git.path().join(format!("{name}.lock"));
        if lock.exists() {
            fs::remove_file(lock)?;
        }
        if let Some(commit) = commit {
            self.git.reference(name, commit.0, true, "checkpoint")?;
        } else if let Ok(mut kept) = self.git.find_reference(name) {
            kept.delete()?;
        }
        Ok(())
    }

    /// The subjects of the agent's own commits, oldest first.
    pub fn steps(&self, work: &Work) -> Result<Vec<String>> {
        let mut steps = Vec::new();
        let mut next = Some(self.git.find_commit(work.head.0)?);
        while let Some(commit) =
            next.filter(|commit| steps.len() < 30 && !self.is_ancestor(Commit(commit.id()), work.base))
        {
            if commit.parent_count() == 1 {
                steps.push(String::from_utf8_lossy(commit.summary_bytes().unwrap_or_default()).into_owned());
            }
            next = commit.parent(0).ok();
        }
        steps.reverse();
        Ok(steps)
    }

    pub fn commit(&self, tree: Oid, parents: &[Commit], message: &str) -> Result<Commit> {
        let signature = git2::Signature::now(&self.identity.name, &self.identity.email)?;
        let parents = parents.iter().map(|parent| self.git.find_commit(parent.0)).collect::<Result<Vec<_>, _>>()?;
        let parents: Vec<_> = parents.iter().collect();
        Ok(Commit(self.git.commit(None, &signature, &signature, message, &self.git.find_tree(tree)?, &parents)?))
    }
}
