//! What a sandbox lacks of some commits: recent ones with their files, and older ones without, for `git describe`.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::{Result, ensure};
use git2::{FileMode, ObjectType, Oid};

use super::{Objects, Repository, trees};
use crate::{
    core::{commit::Commit, digest::fingerprint, record::Unmerged},
    link::SentHistory,
};

/// The only file in the stand-in for an older commit. Whoever checks one out learns why the rest are missing.
const NOTICE_NAME: &str = "OLD-FILES-ARE-NOT-IN-THIS-SANDBOX";
const NOTICE: &str = "Only recent commits come with their files. This one is here for `git log` and `git describe`.\n";
/// How many commits come from beyond the newest tags. They cover merges from further back and other series of tags,
/// and they leave most histories whole, so that no tool warns of a shallow clone.
const MARGIN: usize = 1000;

/// The tags in the target's history, and how much of that history they need.
#[derive(Default)]
pub struct Tags {
    by_commit: HashMap<Commit, Vec<(String, Oid)>>,
    /// The first commits that are too old to send.
    beyond: HashSet<Commit>,
    /// How many commits are sent at most.
    pub depth: usize,
    /// Changes when a tag does.
    pub fingerprint: String,
}

impl Tags {
    pub async fn behind(repository: &Repository, tip: Commit) -> Result<Self> {
        let format = "--format=%(refname) %(objectname) %(*objectname)";
        let listed = repository.git(["for-each-ref", format, &format!("--merged={tip}"), "refs/tags"]).text().await?;
        let mut tags = Self { fingerprint: fingerprint([&listed]), ..Self::default() };
        for line in listed.lines() {
            let [name, id, peeled] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let commit = if peeled.is_empty() { id } else { peeled };
            tags.by_commit.entry(commit.parse()?).or_default().push((name.to_owned(), Oid::from_str(id)?));
        }
        if !tags.by_commit.is_empty() {
            tags.cut(&repository.git(["rev-list", "--date-order", "--parents", &tip.to_string(), "--"]).text().await?)?;
        }
        Ok(tags)
    }

    /// `graph` has a line for each commit, with its parents, newest first.
    fn cut(&mut self, graph: &str) -> Result<()> {
        let commits = graph.lines().map(|line| line.split(' ').map(str::parse).collect::<Result<Vec<Commit>>>());
        let commits = commits.collect::<Result<Vec<_>>>()?;
        let newest = |is_wanted: &dyn Fn(Commit, &(String, Oid)) -> bool| {
            let has_one =
                |commit| self.by_commit.get(&commit).is_some_and(|all| all.iter().any(|t| is_wanted(commit, t)));
            commits.iter().position(|line| has_one(line[0])).unwrap_or(0)
        };
        // `git describe` looks for an annotated tag, or with `--tags` for any, and setuptools-scm for one with a digit.
        let annotated = newest(&|commit, (_, id)| *id != commit.0);
        let numbered = newest(&|_, (name, _)| name.contains(|c: char| c.is_ascii_digit()));
        let any = newest(&|_, _| true);
        self.depth = commits.len().min(annotated.max(numbered).max(any) + MARGIN);
        let kept: HashSet<_> = commits[..self.depth].iter().map(|line| line[0]).collect();
        let parents = commits[..self.depth].iter().flat_map(|line| &line[1..]);
        self.beyond = parents.filter(|parent| !kept.contains(parent)).copied().collect();
        Ok(())
    }
}

/// What is to be sent.
pub struct Wanted<'a> {
    /// The commit to check out comes first.
    pub tips: &'a [Commit],
    pub unmerged: &'a [Unmerged],
    /// How many commits behind each tip come with their files.
    pub depth: usize,
    pub tags: &'a Tags,
}

#[derive(Default)]
pub struct Parcel {
    pub objects: Vec<Oid>,
    pub history: SentHistory,
}

impl Objects {
    /// `had` are the commits that the sandbox has with their files.
    pub fn parcel(&self, wanted: &Wanted, had: &HashSet<Commit>) -> Result<Parcel> {
        let mut known = had.clone();
        let mut complete = Vec::new();
        for &tip in wanted.tips {
            // Reopening a merge takes both of its parents.
            let depth = if wanted.unmerged.is_empty() { wanted.depth } else { wanted.depth.max(3) };
            complete.extend(self.walk_back(vec![tip], depth, &mut known, &HashSet::new()));
            ensure!(known.contains(&tip), "commit {} is missing", tip.short());
        }
        let mut parcel = Parcel::default();
        for commit in &complete {
            let parent = commit.parent_ids().map(Commit).find(|parent| known.contains(parent));
            let like = parent.or(had.iter().next().copied()).and_then(|like| self.tree_of(like).ok());
            let difference = trees::compare(&self.git, like, commit.tree_id())?;
            let entries = difference.changes.iter().filter_map(|change| change.new);
            parcel.objects.extend(entries.filter(|entry| entry.mode != trees::SUBMODULE).map(|file| file.id));
            parcel.objects.extend(difference.new_trees);
            parcel.history.complete.push(Commit(commit.id()));
        }
        let sides = wanted.unmerged.iter().filter(|side| side.mode != trees::SUBMODULE as u32);
        parcel.objects.extend(sides.filter_map(|side| Oid::from_str(&side.blob).ok()));

        let parents = complete.iter().flat_map(|commit| commit.parent_ids().map(Commit)).collect();
        let depth = if wanted.tags.by_commit.is_empty() { 0 } else { usize::MAX };
        let bare = self.walk_back(parents, depth, &mut known, &wanted.tags.beyond);
        self.add_stand_ins(&mut parcel, &bare)?;
        for commit in complete.iter().chain(&bare) {
            parcel.objects.push(commit.id());
            if lacks_a_parent(commit, &known) {
                parcel.history.shallow.push(Commit(commit.id()));
            }
            self.add_tags(&mut parcel, wanted.tags, Commit(commit.id()));
        }
        let mut seen = HashSet::new();
        parcel.objects.retain(|&id| seen.insert(id));
        Ok(parcel)
    }

    /// Up to `limit` commits from `tips` back, nearest first. It stops at those in `known`, and adds the new ones.
    fn walk_back(
        &self,
        tips: Vec<Commit>,
        limit: usize,
        known: &mut HashSet<Commit>,
        beyond: &HashSet<Commit>,
    ) -> Vec<git2::Commit<'_>> {
        let mut commits = Vec::new();
        let mut pending = VecDeque::from(tips);
        while commits.len() < limit
            && let Some(next) = pending.pop_front()
        {
            if known.contains(&next) || beyond.contains(&next) {
                continue;
            }
            // A shallow clone lacks the parents of its oldest commits.
            if let Ok(commit) = self.git.find_commit(next.0) {
                known.insert(next);
                pending.extend(commit.parent_ids().map(Commit));
                commits.push(commit);
            }
        }
        commits
    }

    /// Adds a copy of each commit that has the notice in place of its files.
    fn add_stand_ins(&self, parcel: &mut Parcel, commits: &[git2::Commit]) -> Result<()> {
        if commits.is_empty() {
            return Ok(());
        }
        let notice = self.git.blob(NOTICE.as_bytes())?;
        let mut tree = self.git.treebuilder(None)?;
        tree.insert(NOTICE_NAME, notice, FileMode::Blob.into())?;
        let tree = tree.write()?;
        parcel.objects.extend([notice, tree]);

        let odb = self.git.odb()?;
        let first_line = format!("tree {tree}");
        for commit in commits {
            let mut copy = odb.read(commit.id())?.data().to_vec();
            copy.splice(..first_line.len(), first_line.bytes());
            let stand_in = odb.write(ObjectType::Commit, &copy)?;
            parcel.objects.push(stand_in);
            parcel.history.stand_ins.push((Commit(commit.id()), Commit(stand_in)));
        }
        Ok(())
    }

    fn add_tags(&self, parcel: &mut Parcel, tags: &Tags, commit: Commit) {
        for (name, id) in tags.by_commit.get(&commit).into_iter().flatten() {
            parcel.history.tags.push((name.clone(), id.to_string()));
            // An annotated tag is an object of its own, and may name another tag.
            let mut next = *id;
            while let Ok(tag) = self.git.find_tag(next) {
                parcel.objects.push(next);
                next = tag.target_id();
            }
        }
    }
}

fn lacks_a_parent(commit: &git2::Commit, known: &HashSet<Commit>) -> bool {
    // git2 hides the parents of a commit that is shallow in the store, so count them in the header.
    let named = commit.raw_header_bytes().split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"parent "));
    named.count() > commit.parent_ids().filter(|&parent| known.contains(&Commit(parent))).count()
}
