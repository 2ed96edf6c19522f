//! Seeded property tests of the schedule and the merge queue: only checked commits land, each issue lands
//! once and after what it needs, nobody innocent is blamed, and the run ends.

use fastrand::Rng;

use crate::support::simulation::{World, simulate};

fn world(random: &mut Rng, issues: u64, most: usize) -> World {
    World {
        issues,
        workers: random.usize(most / 8..=most).max(1),
        verifiers: random.usize(most / 8..=most).max(1),
        agent_time: random.u64(1..200),
        check_time: random.u64(1..200),
        dependent: random.f64() * 0.5,
        wrong: random.f64() * 0.4,
        clashing: random.f64() * 0.4,
        conflicting: random.f64() * 0.4,
        meddling: random.f64() * 0.04,
    }
}

#[test]
fn the_promises_hold_in_thousands_of_interleavings() {
    for (seeds, issues, most) in [(0..2000, 12, 6), (2000..2040, 120, 100)] {
        for seed in seeds {
            let world = world(&mut Rng::with_seed(seed), issues, most);
            assert!(std::panic::catch_unwind(|| simulate(world, seed)).is_ok(), "seed {seed}: {world:?}");
        }
    }
}

const CALM: World = World {
    issues: 200,
    workers: 8,
    verifiers: 8,
    agent_time: 1000,
    check_time: 500,
    dependent: 0.0,
    wrong: 0.0,
    clashing: 0.0,
    conflicting: 0.0,
    meddling: 0.0,
};

#[test]
fn workers_never_wait_for_checks() {
    let figures = simulate(CALM, 1);
    assert!(figures.time < figures.bound * 11 / 10, "{figures:?}");
}

#[test]
fn one_slow_verifier_keeps_up_by_batching() {
    let figures = simulate(World { verifiers: 1, ..CALM }, 1);
    assert!(figures.checks < 70 && figures.time < figures.bound * 12 / 10, "{figures:?}");
}
