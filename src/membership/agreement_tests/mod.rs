//! Tests of the agreement, over seeded schedules of deaths, stops, partitions, resets and changes.

mod large;
mod several_groups;
mod simulation;

use self::simulation::{Phase, Rule, Simulation};
use crate::base::RankSet;

const SCHEDULES: u64 = 10_000;

#[test]
fn no_schedule_splits_the_job_and_each_converges_once_healed() {
    let (mut evictions, mut joins) = (0, 0);
    for seed in 0..SCHEDULES {
        let mut sim = Simulation::new(seed, 2 + seed as usize % 5);
        for _ in 0..6 {
            sim.random_event();
            let steps = [1, 3, 8, 30][sim.random_below(4)];
            sim.run(steps, false);
        }
        sim.heal();
        sim.run(60, true);
        let phases = Vec::from_iter(sim.nodes.iter().map(|node| node.phase));
        let last = *sim.installed.values().last().unwrap();
        assert!(!sim.split_brain, "seed {seed}: {:?}", sim.installed);
        assert!(
            sim.converged_view().is_some() || last.and(sim.living()).is_empty(),
            "seed {seed}: {phases:?}"
        );
        evictions += usize::from(phases.contains(&Phase::Evicted));
        joins += usize::from(last.contains(sim.nodes.len() - 1));
    }
    assert!(evictions > 500 && joins > 500, "the schedules are too tame: {evictions}, {joins}");
}

#[test]
fn proved_deaths_need_no_majority_and_evict_no_living_rank() {
    for seed in 0..SCHEDULES / 10 {
        let mut sim = Simulation::new(seed, 6);
        for _ in 0..=seed % 5 {
            let (rank, steps) = (sim.random_below(6), sim.random_below(4));
            sim.kill(rank);
            sim.run(steps, false);
        }
        sim.run(40, true);
        assert_eq!(
            sim.converged_view().map(|view| view.members),
            Some(sim.living()),
            "seed {seed}"
        );
    }
}

#[test]
fn only_a_strict_majority_survives_a_partition() {
    for (num_initial, side) in (2..7)
        .flat_map(|count| (1..(1 << count) - 1).map(move |side| (count, RankSet::of_mask(side))))
    {
        let (mut sim, other) = (
            Simulation::new(side.words()[0], num_initial),
            RankSet::all(num_initial).without(side),
        );
        sim.partition(side);
        sim.run(60, true);
        let majority = [side, other].into_iter().find(|side| 2 * side.len() > num_initial);
        assert_eq!(sim.running(), majority.unwrap_or_default());
        sim.heal();
        sim.run(30, true);
        assert_eq!(
            sim.converged_view().unwrap().members,
            majority.unwrap_or(RankSet::all(num_initial))
        );
    }
}

#[test]
fn one_cut_link_evicts_its_higher_rank() {
    for (a, b) in [(0, 1), (0, 4), (3, 2)] {
        let mut sim = Simulation::new(0, 5);
        (sim.cut[a], sim.cut[b]) = (RankSet::of(b), RankSet::of(a));
        sim.run(60, true);
        assert_eq!(
            sim.converged_view().unwrap().members,
            RankSet::all(5).without(RankSet::of(a.max(b)))
        );
    }
}

/// A seeded schedule on three hosts, run to its end.
fn schedule_with_resets(seed: u64, rule: Rule) -> Simulation {
    let mut sim = Simulation::new(seed, 2 + seed as usize % 5);
    sim.hosts = (0..sim.nodes.len()).map(|_| sim.random_below(3)).collect();
    (sim.one_kernel, sim.rule) = (seed.is_multiple_of(2), rule);
    for _ in 0..6 {
        sim.random_event_between_hosts();
        let steps = [1, 3, 8, 30][sim.random_below(4)];
        sim.run(steps, false);
    }
    sim.heal();
    sim.run(40, true);
    sim
}

#[test]
fn no_schedule_with_resets_splits_the_job() {
    let mut recoveries = 0;
    for seed in 0..SCHEDULES {
        let sim = schedule_with_resets(seed, Rule::Correct);
        assert!(!sim.split_brain, "seed {seed}: {:?}", sim.installed);
        recoveries += usize::from(sim.installed.len() > 1);
    }
    assert!(recoveries > 3000, "the schedules are too harsh: {recoveries}");
}

#[test]
fn the_same_schedules_split_the_job_under_weaker_rules() {
    for rule in [Rule::ClosedMeansDead, Rule::EndedProcessSaidNothingMore] {
        assert!((0..SCHEDULES / 10).any(|seed| schedule_with_resets(seed, rule).split_brain));
    }
}

#[test]
fn only_a_strict_majority_survives_resets() {
    for (num_initial, side) in (2..7)
        .flat_map(|count| (1..(1 << count) - 1).map(move |side| (count, RankSet::of_mask(side))))
    {
        let other = RankSet::all(num_initial).without(side);
        let majority = [side, other].into_iter().find(|side| 2 * side.len() > num_initial);
        let hosts = Vec::from_iter((0..num_initial).map(|rank| usize::from(side.contains(rank))));
        for delay in [Some(0), Some(5), None] {
            let mut sim = Simulation::on_hosts(side.words()[0], &hosts);
            sim.reset(side, delay);
            // Eight steps are less than the silence limit.
            sim.run(8, true);
            if delay == Some(0) {
                assert_eq!(sim.running(), majority.unwrap_or_default());
            }
            sim.run(60, true);
            assert_eq!((sim.running(), sim.split_brain), (majority.unwrap_or_default(), false));
        }
    }
}

#[test]
fn a_death_on_another_host_needs_a_majority_or_a_proof() {
    // Each rank's host, whether the hosts share an operating system, the ranks that are killed, and
    // whether the rest go on.
    let cases: [(&[usize], bool, &[usize], bool); 8] = [
        (&[0, 1, 2], false, &[1], true),
        (&[0, 1], false, &[1], false),
        (&[0, 0, 1, 1], false, &[2, 3], false),
        // Each host keeps a rank that sees the death there.
        (&[0, 0, 1, 1], false, &[0, 3], true),
        (&[0, 1, 1, 1, 1], false, &[1, 2, 3], true),
        (&[0, 1], true, &[1], true),
        (&[0, 0, 1, 1], true, &[2, 3], true),
        // These two may have gone on before they died.
        (&[0, 1, 1], true, &[1, 2], false),
    ];
    for (hosts, one_kernel, killed, goes_on) in cases {
        let mut sim = Simulation::on_hosts(0, hosts);
        sim.one_kernel = one_kernel;
        killed.iter().for_each(|&rank| sim.kill(rank));
        // Both outcomes come before the silence limit, and stay.
        for steps in [8, 60] {
            sim.run(steps, true);
            let expected = if goes_on { sim.living() } else { RankSet::default() };
            assert_eq!(sim.running(), expected, "{hosts:?} without {killed:?}");
        }
    }
}

#[test]
fn goodbyes_from_other_hosts_need_no_majority() {
    let mut sim = Simulation::on_hosts(0, &[0, 1, 2]);
    [0, 2].into_iter().for_each(|rank| sim.leave(rank));
    sim.run(8, true);
    assert_eq!(sim.converged_view().unwrap().members, RankSet::of(1));
}

#[test]
fn a_cut_off_rank_does_not_resume_when_the_majority_dies() {
    let mut sim = Simulation::on_hosts(0, &[0, 0, 1]);
    sim.one_kernel = true;
    sim.reset(RankSet::of(2), Some(0));
    sim.run(8, true);
    sim.admit(false);
    sim.run(8, true);
    [0, 1].into_iter().for_each(|rank| sim.kill(rank));
    sim.run(60, true);
    assert!(!sim.running().contains(2) && !sim.split_brain, "{:?}", sim.installed);
    assert_eq!(sim.installed.values().last(), Some(&RankSet::from_iter([0, 1, 3])));
}
