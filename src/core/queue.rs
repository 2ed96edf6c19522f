//! The merge queue. Candidates form a train on top of the tip, are checked side by side, and land in order.
//!
//! Report what happened through the methods, then carry out whatever [`Queue::actions`] returns.

use std::collections::VecDeque;

use super::{commit::Commit, issue::Number};

/// With this many verifiers and as many issues queued, one red candidate would derail a long train. Issues
/// are then screened on the tip first, off the train, which leaves the train only the rare clashes.
const CROWD: usize = 32;
const FIRST_WINDOW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Put `issues` on top of `base`, and report to [`Queue::built`].
    Build { id: Id, base: Commit, tip: Commit, issues: Vec<Number> },
    /// Run the check, and report to [`Queue::checked`]. With no issues, it is the tip's own.
    Check { id: Id, base: Commit, commit: Commit, issues: Vec<Number> },
    /// The result of this check is no longer wanted.
    Cancel(Id),
    /// Move the branch, and report to [`Queue::landed`], or make a new queue if it had moved already.
    Land { from: Commit, to: Commit, issues: Vec<Number> },
    /// The issue failed check `id`, alone on a base that held. It has left the queue.
    Blame { id: Id, issue: Number },
    /// The issue passed alone on the tip, and people will merge it. It has left the queue.
    Propose { issue: Number, base: Commit, commit: Commit },
    /// The tip fails by itself. Nothing lands and nobody is blamed, unless [`Queue::trust_tip`] is called.
    TipIsRed(Id),
}

/// What a build did with its issues. One that is in neither list has left the queue.
#[derive(Clone, Debug, Default)]
pub struct Built {
    pub commit: Option<Commit>,
    pub taken: Vec<Number>,
    /// These conflict with a candidate ahead, and wait for its verdict.
    pub deferred: Vec<Number>,
}

#[derive(Clone, Debug)]
struct Entry {
    issue: Number,
    /// The largest batch that it may ride in.
    company: usize,
    deferred: bool,
    screened: bool,
}

#[derive(Clone, Debug)]
struct Candidate {
    id: Id,
    base: Commit,
    commit: Commit,
    entries: Vec<Entry>,
    /// None while its check runs.
    passed: Option<bool>,
}

impl Candidate {
    fn issues(&self) -> impl Iterator<Item = Number> {
        self.entries.iter().map(|entry| entry.issue)
    }
}

struct Build {
    id: Id,
    base: Commit,
    entries: Vec<Entry>,
    screening: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Checking(Id),
    Sound,
    /// It is red, but the user has asked for work on it all the same.
    Tolerated,
    Red,
}

pub struct Queue {
    tip: Commit,
    health: Health,
    /// The tip is to be checked again, as soon as no landing is moving it.
    is_tip_doubted: bool,
    /// How many issues have been blamed since a candidate last passed, and at what count the tip is checked again.
    blamed_in_a_row: usize,
    blames_before_doubt: usize,
    proposing: bool,
    waiting: VecDeque<Entry>,
    building: Option<Build>,
    train: VecDeque<Candidate>,
    /// Candidates off the train: those being screened, and red ones whose base has yet to hold.
    siding: Vec<Candidate>,
    /// How many candidates at the front of the train are being landed.
    landing: usize,
    /// The largest batch. It grows with each green candidate and halves with a red batch.
    window: usize,
    /// How many issues have been screened or blamed, and how many blamed.
    judged: usize,
    blamed: usize,
    verifiers: usize,
    /// Checks that could begin at once.
    ready: usize,
    last_id: u64,
    actions: Vec<Action>,
}

impl Queue {
    /// A queue that begins by checking `tip`. If `proposing`, nothing lands: green issues are proposed.
    pub fn new(tip: Commit, verifiers: usize, proposing: bool) -> Self {
        let mut queue = Self {
            tip,
            health: Health::Sound,
            is_tip_doubted: false,
            blamed_in_a_row: 0,
            blames_before_doubt: 1,
            proposing,
            waiting: VecDeque::new(),
            building: None,
            train: VecDeque::new(),
            siding: Vec::new(),
            landing: 0,
            window: FIRST_WINDOW,
            judged: 0,
            blamed: 0,
            verifiers,
            ready: verifiers,
            last_id: 0,
            actions: Vec::new(),
        };
        queue.restart(tip);
        queue
    }

    /// Someone else moved the branch. Every issue leaves the queue, to be submitted again.
    pub fn restart(&mut self, tip: Commit) {
        let running = self.train.drain(..).chain(self.siding.drain(..)).map(|candidate| candidate.id);
        self.actions.extend(running.map(Action::Cancel));
        if let Health::Checking(id) = self.health {
            self.actions.push(Action::Cancel(id));
        }
        self.waiting.clear();
        (self.tip, self.building, self.landing) = (tip, None, 0);
        self.check_tip();
    }

    /// The tip's last verdict may no longer hold, so it is checked again before anything more lands or is blamed.
    pub fn doubt_tip(&mut self) {
        self.is_tip_doubted = self.health != Health::Tolerated;
    }

    fn check_tip(&mut self) {
        let id = self.next_id();
        self.is_tip_doubted = false;
        self.health = Health::Checking(id);
        self.actions.push(Action::Check { id, base: self.tip, commit: self.tip, issues: Vec::new() });
    }

    fn is_usable(&self) -> bool {
        matches!(self.health, Health::Sound | Health::Tolerated)
    }

    pub fn tip(&self) -> Commit {
        self.tip
    }

    pub fn is_landing(&self) -> bool {
        self.landing > 0
    }

    pub fn is_red(&self) -> bool {
        self.health == Health::Red
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.building.is_none() && self.train.is_empty() && self.siding.is_empty()
    }

    /// A batch is formed only when a sandbox is `ready` for it, so on a busy machine batches grow by themselves.
    pub fn set_verifiers(&mut self, verifiers: usize, ready: usize) {
        (self.verifiers, self.ready) = (verifiers, ready);
    }

    /// The landing failed, and the run is ending.
    pub fn give_up_landing(&mut self) {
        self.landing = 0;
    }

    pub fn trust_tip(&mut self) {
        self.health = Health::Tolerated;
    }

    pub fn submit(&mut self, issue: Number) {
        self.waiting.push_back(Entry { issue, company: usize::MAX, deferred: false, screened: false });
    }

    /// Takes an issue out, unless it is too late.
    pub fn withdraw(&mut self, issue: Number) -> bool {
        let holds = |candidate: &Candidate| candidate.issues().any(|own| own == issue);
        match self.train.iter().position(holds) {
            Some(place) if place < self.landing => return false,
            Some(place) => self.derail(place),
            None => self.abandon_build(),
        }
        for aside in self.siding.extract_if(.., |candidate| holds(candidate)).collect::<Vec<_>>() {
            self.recall(aside);
        }
        self.waiting.retain(|entry| entry.issue != issue);
        true
    }

    /// Returns false if the build was overtaken, in which case nothing that it found counts.
    pub fn built(&mut self, id: Id, built: &Built) -> bool {
        let Some(Build { base, mut entries, screening, .. }) = self.building.take_if(|build| build.id == id) else {
            return false;
        };
        // The candidate that an issue conflicted with may have landed while it was being built.
        let deferred = built.commit.is_some() || !self.train.is_empty();
        let later = entries.extract_if(.., |entry| built.deferred.contains(&entry.issue));
        self.requeue(later.map(|entry| Entry { deferred: deferred && !screening, ..entry }).collect());
        entries.retain(|entry| built.taken.contains(&entry.issue));
        if let Some(commit) = built.commit {
            let candidate = Candidate { id, base, commit, entries, passed: None };
            self.actions.push(Action::Check { id, base, commit, issues: candidate.issues().collect() });
            if screening { self.siding.push(candidate) } else { self.train.push_back(candidate) }
        }
        true
    }

    pub fn checked(&mut self, id: Id, passed: bool) {
        if passed && self.health != Health::Checking(id) {
            self.blamed_in_a_row = 0;
            self.blames_before_doubt = 1;
        }
        if self.health == Health::Checking(id) {
            self.health = if passed { Health::Sound } else { Health::Red };
            self.actions.extend((!passed).then_some(Action::TipIsRed(id)));
        } else if let Some(place) = self.siding.iter().position(|candidate| candidate.id == id) {
            self.siding[place].passed = Some(passed);
        } else if let Some(place) = self.train.iter().position(|candidate| candidate.id == id) {
            self.train[place].passed = Some(passed);
            if passed { self.window += self.train[place].entries.len() } else { self.fail(place) }
        }
    }

    pub fn landed(&mut self) {
        if let Some(last) = self.train.drain(..std::mem::take(&mut self.landing)).next_back() {
            self.tip = last.commit;
            if self.health == Health::Tolerated {
                self.health = Health::Sound;
            }
        }
        self.waiting.iter_mut().for_each(|entry| entry.deferred = false);
    }

    pub fn actions(&mut self) -> Vec<Action> {
        if self.is_usable() && !self.is_tip_doubted {
            self.clear_siding();
        }
        if self.is_usable() && !self.is_tip_doubted {
            self.land();
        } else if self.is_usable() && self.landing == 0 {
            self.check_tip();
        }
        if self.health != Health::Red && self.building.is_none() {
            self.build();
        }
        std::mem::take(&mut self.actions)
    }

    fn fail(&mut self, place: usize) {
        self.derail(place + 1);
        let Some(mut red) = self.train.pop_back() else { return };
        self.acquit(red.commit);
        let size = red.entries.len();
        if size == 1 {
            self.siding.push(red);
        } else {
            self.window = (self.window / 2).max(2);
            red.entries.iter_mut().for_each(|entry| entry.company = size.div_ceil(self.verifiers.max(2)));
            self.recall(red);
        }
    }

    /// Sends the train from `place` on back to wait, and with it all that stood on it.
    fn derail(&mut self, place: usize) {
        self.abandon_build();
        for candidate in self.train.split_off(place).into_iter().rev() {
            self.acquit(candidate.commit);
            self.recall(candidate);
        }
        self.waiting.iter_mut().for_each(|entry| entry.deferred = false);
    }

    /// A failure on top of a commit that will not land proves nothing.
    fn acquit(&mut self, base: Commit) {
        for red in self.siding.extract_if(.., |red| red.base == base).collect::<Vec<_>>() {
            self.recall(red);
        }
    }

    fn recall(&mut self, candidate: Candidate) {
        self.actions.push(Action::Cancel(candidate.id));
        self.requeue(candidate.entries);
    }

    fn abandon_build(&mut self) {
        if let Some(build) = self.building.take() {
            self.requeue(build.entries);
        }
    }

    fn requeue(&mut self, entries: Vec<Entry>) {
        entries.into_iter().rev().for_each(|entry| self.waiting.push_front(entry));
    }

    fn clear_siding(&mut self) {
        let held = |base| !self.train.iter().any(|ahead| ahead.commit == base);
        let is_to_blame = |side: &&Candidate| side.passed == Some(false) && side.entries.len() == 1 && held(side.base);
        let blames = self.siding.iter().filter(is_to_blame).count();
        // Failure after failure may be the tip's own: a date has passed, say, or a service has gone.
        if blames > 0 && self.blamed_in_a_row + blames > self.blames_before_doubt && self.health == Health::Sound {
            self.blames_before_doubt = 2 * (self.blamed_in_a_row + blames);
            self.is_tip_doubted = true;
            return;
        }
        self.blamed_in_a_row += blames;
        let settled: Vec<_> = self.siding.extract_if(.., |side| side.passed.is_some() && held(side.base)).collect();
        for Candidate { id, base, commit, entries, passed } in settled {
            let size = entries.len();
            for entry in entries {
                match passed {
                    Some(true) if self.proposing => {
                        self.actions.push(Action::Propose { issue: entry.issue, base, commit })
                    }
                    Some(true) => self.waiting.push_back(Entry { screened: true, company: usize::MAX, ..entry }),
                    _ if size > 1 => self.waiting.push_front(Entry { company: 1, ..entry }),
                    _ => self.actions.push(Action::Blame { id, issue: entry.issue }),
                }
            }
            match passed {
                Some(true) => self.judged += size,
                _ if size > 1 => self.actions.push(Action::Cancel(id)),
                _ => (self.judged, self.blamed) = (self.judged + 1, self.blamed + 1),
            }
        }
    }

    fn land(&mut self) {
        let green = self.train.iter().take_while(|candidate| candidate.passed == Some(true)).count();
        if self.landing == 0 && green > 0 {
            self.landing = green;
            let issues = self.train.iter().take(green).flat_map(Candidate::issues).collect();
            self.actions.push(Action::Land { from: self.tip, to: self.train[green - 1].commit, issues });
        }
    }

    fn build(&mut self) {
        let running = self.train.iter().chain(&self.siding).filter(|candidate| candidate.passed.is_none()).count();
        let is_starting = self.actions.iter().any(|action| matches!(action, Action::Check { .. }));
        let free = self.verifiers.saturating_sub(running + usize::from(!self.is_usable()));
        let free = free.min(self.ready.saturating_sub(is_starting.into()));
        let is_crowded = self.verifiers.min(self.waiting.len() + self.train.len() + self.siding.len()) >= CROWD;
        let for_train = if self.proposing { 0 } else { free };
        let mut entries = self.take_batch(for_train, self.window, |entry| entry.screened || !is_crowded);
        let screening = entries.is_empty() && (is_crowded || self.proposing);
        if screening {
            // Where one issue in n is red, groups of √n take the fewest checks.
            let group = if self.proposing { 1 } else { ((self.judged + 10) / (self.blamed + 1)).isqrt() };
            entries = self.take_batch(free, group, |entry| !entry.screened);
        }
        if !entries.is_empty() {
            let base = self.train.back().filter(|_| !screening).map_or(self.tip, |last| last.commit);
            let (id, issues) = (self.next_id(), entries.iter().map(|entry| entry.issue).collect());
            self.actions.push(Action::Build { id, base, tip: self.tip, issues });
            self.building = Some(Build { id, base, entries, screening });
        }
    }

    /// One free verifier's share of what waits: a single issue while verifiers keep up, a batch when not.
    fn take_batch(&mut self, free: usize, most: usize, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let is_wanted = |entry: &Entry| !entry.deferred && is_wanted(entry);
        let mut size = if free == 0 {
            0
        } else {
            self.waiting.iter().filter(|entry| is_wanted(entry)).count().div_ceil(free).min(most)
        };
        let mut batch = Vec::new();
        while batch.len() < size
            && let Some(place) = self.waiting.iter().position(is_wanted)
        {
            size = size.min(self.waiting[place].company);
            batch.extend(if batch.len() < size { self.waiting.remove(place) } else { None });
        }
        batch
    }

    fn next_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }
}
