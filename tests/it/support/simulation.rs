//! The real schedule and merge queue, in a world of made-up agents and checks and in simulated time.
//! Every step is held to the promises.

use std::collections::{BTreeMap, HashMap, HashSet};

use atoll::core::{
    commit::Commit,
    issue::Number,
    queue::{Action, Built, Id, Queue},
    schedule::{Item, Schedule, Stage},
};
use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct World {
    pub issues: u64,
    pub workers: usize,
    pub verifiers: usize,
    /// The mean of an agent's work, and the time of a check, in any unit.
    pub agent_time: u64,
    pub check_time: u64,
    /// The share of issues that need another, that fail alone at first, that fail with another, that conflict.
    pub dependent: f64,
    pub wrong: f64,
    pub clashing: f64,
    pub conflicting: f64,
    /// The share of steps at which a person commits, stops an issue or changes the number of verifiers.
    pub meddling: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub time: u64,
    /// The agents' first attempts spread evenly, or their longest chain with its checks, plus one check.
    pub bound: u64,
    pub checks: usize,
}

#[derive(Default)]
struct Issue {
    needs: Vec<Number>,
    work: u64,
    is_wrong: bool,
    clashes_with: Option<Number>,
    conflicts_with: Option<Number>,
}

enum Step {
    Worked(Number),
    Built(Id, Built, Vec<Number>),
    Checked(Id, Commit),
    Landed(Commit, Commit),
}

struct Simulation {
    world: World,
    random: Rng,
    issues: BTreeMap<Number, Issue>,
    schedule: Schedule,
    queue: Queue,
    steps: BTreeMap<(u64, u64), Step>,
    /// Each commit's parent, the issues that it adds, and whether it is red.
    commits: HashMap<Commit, (Commit, Vec<Number>, bool)>,
    branch: Commit,
    landed: HashSet<Number>,
    green: HashSet<Commit>,
    checking: HashSet<Id>,
    serial: u64,
    figures: Figures,
}

fn commit(serial: u64) -> Commit {
    format!("{serial:040x}").parse().unwrap()
}

pub fn simulate(world: World, seed: u64) -> Figures {
    let mut simulation = Simulation::new(world, Rng::with_seed(seed));
    loop {
        simulation.advance();
        let Some(((time, _), step)) = simulation.steps.pop_first() else { break };
        simulation.figures.time = time;
        simulation.take(step);
        if simulation.random.f64() < world.meddling {
            simulation.meddle();
        }
        assert!(simulation.serial < 2000 * world.issues, "the run does not end");
    }
    assert_eq!(simulation.landed.len() as u64, world.issues, "an issue was lost");
    simulation.figures
}

impl Simulation {
    fn new(world: World, mut random: Rng) -> Self {
        let (mut issues, mut chains) = (BTreeMap::<Number, Issue>::new(), HashMap::new());
        for number in (1..=world.issues).map(Number) {
            let mut earlier = |share| {
                (number.0 > 1 && random.f64() < share)
                    .then(|| Number(random.u64(number.0.saturating_sub(500).max(1)..number.0)))
            };
            let (needs, clashes_with, conflicts_with) =
                (earlier(world.dependent), earlier(world.clashing), earlier(world.conflicting));
            let work = random.u64(1..=2 * world.agent_time);
            chains.insert(number, work + world.check_time + needs.map_or(0, |need| chains[&need]));
            let is_wrong = random.f64() < world.wrong;
            issues.insert(
                number,
                Issue { needs: needs.into_iter().collect(), work, is_wrong, clashes_with, conflicts_with },
            );
        }
        let spread = issues.values().map(|issue| issue.work).sum::<u64>() / world.workers as u64 + world.check_time;
        let item = |(&number, issue): (&Number, &Issue)| Item {
            number,
            stage: Stage::Fresh,
            needs: issue.needs.clone(),
            priority: 0,
            files: Vec::new(),
        };
        Self {
            schedule: Schedule::new(issues.iter().map(item).collect()),
            queue: Queue::new(commit(0), world.verifiers, false),
            figures: Figures { bound: chains.into_values().fold(spread, u64::max), ..Figures::default() },
            commits: [(commit(0), (commit(0), Vec::new(), false))].into(),
            branch: commit(0),
            steps: BTreeMap::new(),
            landed: HashSet::new(),
            green: HashSet::new(),
            checking: HashSet::new(),
            serial: 0,
            world,
            random,
            issues,
        }
    }

    fn after(&mut self, delay: u64, step: Step) {
        self.serial += 1;
        self.steps.insert((self.figures.time + delay, self.serial), step);
    }

    fn new_commit(&mut self, parent: Commit, issues: Vec<Number>, is_red: bool) -> Commit {
        self.serial += 1;
        self.commits.insert(commit(self.serial), (parent, issues, is_red));
        commit(self.serial)
    }

    /// The issues in `commit` that are not on the branch.
    fn ahead(&self, mut commit: Commit) -> Vec<Number> {
        let mut issues = Vec::new();
        while let (parent, added, _) = &self.commits[&commit]
            && added.first().is_some_and(|first| !self.landed.contains(first))
        {
            issues.extend(added);
            commit = *parent;
        }
        issues
    }

    fn advance(&mut self) {
        while let Some(number) = self.schedule.next_to_queue() {
            self.queue.submit(number);
        }
        for action in self.queue.actions() {
            self.carry_out(action);
        }
        assert!(self.checking.len() <= self.world.verifiers + 1, "too many checks run");
        while self.schedule.count(Stage::Working) < self.world.workers {
            let Some(number) = self.schedule.next_to_work(true) else { break };
            assert!(self.issues[&number].needs.iter().all(|need| self.landed.contains(need)), "{number} starts early");
            // An agent builds on what has landed before it begins.
            let issue = self.issues.get_mut(&number).unwrap();
            for other in [&mut issue.clashes_with, &mut issue.conflicts_with] {
                other.take_if(|other| self.landed.contains(other));
            }
            self.after(self.issues[&number].work, Step::Worked(number));
        }
    }

    fn carry_out(&mut self, action: Action) {
        let moment = self.random.u64(0..=self.world.check_time / 5000 + 2);
        match action {
            Action::Build { id, base, issues, .. } => {
                let (mut built, mut conflicted, mut is_red) = (Built::default(), Vec::new(), self.commits[&base].2);
                let needs_ahead = issues
                    .iter()
                    .any(|number| self.issues[number].clashes_with.or(self.issues[number].conflicts_with).is_some());
                let mut ahead = if needs_ahead { self.ahead(base) } else { Vec::new() };
                for number in issues {
                    let issue = &self.issues[&number];
                    match issue.conflicts_with {
                        Some(other) if ahead.contains(&other) => built.deferred.push(number),
                        Some(other) if self.landed.contains(&other) => conflicted.push(number),
                        _ => {
                            is_red |= issue.is_wrong
                                || issue
                                    .clashes_with
                                    .is_some_and(|other| ahead.contains(&other) || self.landed.contains(&other));
                            built.taken.push(number);
                            ahead.push(number);
                        }
                    }
                }
                built.commit = (!built.taken.is_empty()).then(|| self.new_commit(base, built.taken.clone(), is_red));
                self.after(moment, Step::Built(id, built, conflicted));
            }
            Action::Check { id, commit, .. } => {
                self.figures.checks += 1;
                self.checking.insert(id);
                let time = self.world.check_time * self.random.u64(80..=120) / 100;
                self.after(time, Step::Checked(id, commit));
            }
            Action::Cancel(id) => drop(self.checking.remove(&id)),
            Action::Land { from, to, .. } => self.after(moment, Step::Landed(from, to)),
            Action::Blame { issue, .. } => {
                let Issue { is_wrong, clashes_with, .. } = self.issues[&issue];
                assert!(
                    is_wrong || clashes_with.is_some_and(|other| self.landed.contains(&other)),
                    "{issue} is innocent"
                );
                self.repair(issue, |issue| (issue.is_wrong, issue.clashes_with) = (false, None));
            }
            Action::Propose { .. } | Action::TipIsRed(_) => panic!("{action:?}"),
        }
    }

    fn repair(&mut self, number: Number, fix: impl FnOnce(&mut Issue)) {
        let issue = self.issues.get_mut(&number).unwrap();
        issue.work = issue.work.div_ceil(2);
        fix(issue);
        self.schedule.set(number, Stage::Repair);
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Worked(number) => self.schedule.set(number, Stage::Claimed),
            Step::Built(id, built, conflicted) => {
                if self.queue.built(id, &built) {
                    conflicted.into_iter().for_each(|number| self.repair(number, |issue| issue.conflicts_with = None));
                }
            }
            // A cancelled check may report all the same.
            Step::Checked(id, commit) => {
                self.checking.remove(&id);
                let passed = !self.commits[&commit].2;
                self.green.extend(passed.then_some(commit));
                self.queue.checked(id, passed);
            }
            Step::Landed(from, _) if from != self.branch => {}
            Step::Landed(_, to) => {
                let mut step = to;
                while step != self.branch {
                    assert!(self.green.contains(&step), "an unchecked commit lands");
                    let (parent, issues, _) = self.commits[&step].clone();
                    for number in issues {
                        assert!(self.landed.insert(number), "{number} lands twice");
                        self.schedule.set(number, Stage::Landed);
                    }
                    step = parent;
                }
                self.branch = to;
                self.queue.landed();
                assert_eq!(self.queue.tip(), to);
            }
        }
    }

    fn meddle(&mut self) {
        let queued: Vec<_> =
            self.issues.keys().copied().filter(|&number| self.schedule.stage(number) == Some(Stage::Queued)).collect();
        match (self.random.u8(0..3), self.random.choice(queued.clone())) {
            (0, Some(_)) => {
                self.branch = self.new_commit(self.branch, Vec::new(), false);
                self.queue.restart(self.branch);
                queued.into_iter().for_each(|number| self.schedule.set(number, Stage::Claimed));
            }
            (1, Some(number)) if self.queue.withdraw(number) => self.schedule.set(number, Stage::Begun),
            _ => self.queue.set_verifiers(self.random.usize(1..=self.world.verifiers), self.random.usize(2..10)),
        }
    }
}
