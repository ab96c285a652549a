//! The council over seeded schedules of deaths, stops, cuts, resets and changes.

mod simulation;

use self::simulation::{Phase, Rule, World};
use crate::base::RankSet;

const SCHEDULES: u64 = 10_000;

#[test]
fn any_schedule_keeps_one_line_of_views_and_settles_once_it_heals() {
    let (mut evictions, mut joins) = (0, 0);
    for seed in 0..SCHEDULES {
        let mut world = World::new(seed, 2 + seed as usize % 5);
        for _ in 0..6 {
            world.mishap();
            let steps = [1, 3, 8, 30][world.below(4)];
            world.run(steps, false);
        }
        world.heal();
        world.run(60, true);
        let phases = Vec::from_iter(world.nodes.iter().map(|node| node.phase));
        let last = *world.installed.values().last().unwrap();
        assert!(!world.has_split, "seed {seed}: {:?}", world.installed);
        assert!(
            world.settled().is_some() || last.and(world.living()).len() == 0,
            "seed {seed}: {phases:?}"
        );
        evictions += usize::from(phases.contains(&Phase::Evicted));
        joins += usize::from(last.contains(world.nodes.len() - 1));
    }
    assert!(evictions > 500 && joins > 500, "the schedules are too tame: {evictions}, {joins}");
}

#[test]
fn deaths_need_no_majority_and_cost_no_living_rank_its_place() {
    for seed in 0..SCHEDULES / 10 {
        let mut world = World::new(seed, 6);
        for _ in 0..=seed % 5 {
            let (rank, steps) = (world.below(6), world.below(4));
            world.kill(rank);
            world.run(steps, false);
        }
        world.run(40, true);
        assert_eq!(world.settled().map(|view| view.members), Some(world.living()), "seed {seed}");
    }
}

#[test]
fn only_a_strict_majority_goes_on_through_a_cut() {
    for (num_initial, side) in
        (2..7).flat_map(|count| (1..(1 << count) - 1).map(move |side| (count, RankSet(side))))
    {
        let (mut world, other) =
            (World::new(side.0, num_initial), RankSet::all(num_initial).without(side));
        world.split(side);
        world.run(60, true);
        let majority = [side, other].into_iter().find(|side| 2 * side.len() > num_initial);
        assert_eq!(world.running(), majority.unwrap_or_default());
        world.heal();
        world.run(30, true);
        assert_eq!(world.settled().unwrap().members, majority.unwrap_or(RankSet::all(num_initial)));
    }
}

#[test]
fn one_cut_link_costs_one_of_its_ends() {
    for (a, b) in [(0, 1), (0, 4), (3, 2)] {
        let mut world = World::new(0, 5);
        (world.cut[a], world.cut[b]) = (RankSet::of(b), RankSet::of(a));
        world.run(60, true);
        assert_eq!(
            world.settled().unwrap().members,
            RankSet::all(5).without(RankSet::of(a.max(b)))
        );
    }
}

/// A seeded schedule on three hosts, run to its end.
fn schedule_with_resets(seed: u64, rule: Rule) -> World {
    let mut world = World::new(seed, 2 + seed as usize % 5);
    world.hosts = (0..world.nodes.len()).map(|_| world.below(3)).collect();
    (world.one_kernel, world.rule) = (seed.is_multiple_of(2), rule);
    for _ in 0..6 {
        world.mishap_between_hosts();
        let steps = [1, 3, 8, 30][world.below(4)];
        world.run(steps, false);
    }
    world.heal();
    world.run(40, true);
    world
}

#[test]
fn no_schedule_with_resets_splits_the_job() {
    let mut recoveries = 0;
    for seed in 0..SCHEDULES {
        let world = schedule_with_resets(seed, Rule::Sound);
        assert!(!world.has_split, "seed {seed}: {:?}", world.installed);
        recoveries += usize::from(world.installed.len() > 1);
    }
    assert!(recoveries > 3000, "the schedules are too harsh: {recoveries}");
}

#[test]
fn the_same_schedules_split_the_job_under_weaker_rules() {
    for rule in [Rule::ClosedMeansDead, Rule::EndedProcessSaidNothingMore] {
        assert!((0..SCHEDULES / 10).any(|seed| schedule_with_resets(seed, rule).has_split));
    }
}

#[test]
fn only_a_strict_majority_goes_on_through_resets() {
    for (num_initial, side) in
        (2..7).flat_map(|count| (1..(1 << count) - 1).map(move |side| (count, RankSet(side))))
    {
        let other = RankSet::all(num_initial).without(side);
        let majority = [side, other].into_iter().find(|side| 2 * side.len() > num_initial);
        let hosts = Vec::from_iter((0..num_initial).map(|rank| usize::from(side.contains(rank))));
        for delay in [Some(0), Some(5), None] {
            let mut world = World::on_hosts(side.0, &hosts);
            world.reset(side, delay);
            // This is less than the silence limit.
            world.run(8, true);
            if delay == Some(0) {
                assert_eq!(world.running(), majority.unwrap_or_default());
            }
            world.run(60, true);
            assert_eq!((world.running(), world.has_split), (majority.unwrap_or_default(), false));
        }
    }
}

#[test]
fn a_death_on_another_host_needs_a_majority_or_a_proof() {
    // The hosts, whether they share a kernel, the victims, and whether the rest go on.
    let cases: [(&[usize], bool, &[usize], bool); 8] = [
        (&[0, 1, 2], false, &[1], true),
        (&[0, 1], false, &[1], false),
        (&[0, 0, 1, 1], false, &[2, 3], false),
        // A witness is left on each victim's host.
        (&[0, 0, 1, 1], false, &[0, 3], true),
        (&[0, 1, 1, 1, 1], false, &[1, 2, 3], true),
        (&[0, 1], true, &[1], true),
        (&[0, 0, 1, 1], true, &[2, 3], true),
        // These two may have gone on before they died.
        (&[0, 1, 1], true, &[1, 2], false),
    ];
    for (hosts, one_kernel, victims, goes_on) in cases {
        let mut world = World::on_hosts(0, hosts);
        world.one_kernel = one_kernel;
        victims.iter().for_each(|&victim| world.kill(victim));
        // Both outcomes come before the silence limit, and stay.
        for steps in [8, 60] {
            world.run(steps, true);
            let expected = if goes_on { world.living() } else { RankSet::default() };
            assert_eq!(world.running(), expected, "{hosts:?} without {victims:?}");
        }
    }
}

#[test]
fn goodbyes_from_other_hosts_need_no_majority() {
    let mut world = World::on_hosts(0, &[0, 1, 2]);
    [0, 2].into_iter().for_each(|rank| world.leave(rank));
    world.run(8, true);
    assert_eq!(world.settled().unwrap().members, RankSet::of(1));
}

#[test]
fn a_rank_that_was_cut_off_never_outlives_the_job_that_went_on() {
    let mut world = World::on_hosts(0, &[0, 0, 1]);
    world.one_kernel = true;
    world.reset(RankSet::of(2), Some(0));
    world.run(8, true);
    world.admit(false);
    world.run(8, true);
    [0, 1].into_iter().for_each(|rank| world.kill(rank));
    world.run(60, true);
    assert!(!world.running().contains(2) && !world.has_split, "{:?}", world.installed);
    assert_eq!(world.installed.values().last(), Some(&RankSet::from_iter([0, 1, 3])));
}
