//! The council on a simulated network, over seeded schedules of deaths, stops, cuts and changes.
//!
//! Links keep their order and lose nothing, as streams do, but may stand still for any time. A
//! set-up is one word from each member to each, after which a rank installs the view.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::council::{Council, Stance, Verdict, View};
use crate::ranks::RankSet;

const TICK: Duration = Duration::from_millis(1);
const LIMIT: Duration = Duration::from_millis(12);
const SCHEDULES: u64 = 10_000;

#[derive(Clone, Copy)]
enum Message {
    Heartbeat(Stance),
    Word(View),
    Failure(View),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Running(View),
    Forming(View),
    /// Its caller has an error, and has yet to recover.
    Failed,
    Voting,
    Evicted,
    Dead,
}

struct Node {
    council: Council,
    phase: Phase,
    told: Option<Stance>,
    mail: Vec<(usize, Message)>,
    /// A newcomer gives up unless its first attempt works.
    is_new: bool,
    stopped: bool,
}

struct World {
    rng: TestRng,
    nodes: Vec<Node>,
    /// By source and target.
    links: BTreeMap<(usize, usize), VecDeque<Message>>,
    /// By source: the targets that it does not reach for now.
    cut: Vec<RankSet>,
    installed: BTreeMap<u64, RankSet>,
    /// Those that have offered to leave.
    consenting: RankSet,
}

impl World {
    /// The last place is spare.
    fn new(seed: u64, founders: usize) -> Self {
        let view = View { epoch: 0, members: RankSet::all(founders) };
        let node = |rank| Node {
            council: Council::new(rank, founders + 1, view, view.members, LIMIT),
            phase: if rank < founders { Phase::Running(view) } else { Phase::Dead },
            told: None,
            mail: Vec::new(),
            is_new: false,
            stopped: false,
        };
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            nodes: (0..=founders).map(node).collect(),
            links: BTreeMap::new(),
            cut: vec![RankSet::default(); founders + 1],
            installed: BTreeMap::from([(0, view.members)]),
            consenting: RankSet::default(),
        }
    }

    fn below(&mut self, count: usize) -> usize {
        self.rng.next_u32() as usize % count
    }

    fn ranks(&self, chosen: impl Fn(&Node) -> bool) -> RankSet {
        RankSet::all(self.nodes.len()).filter(|rank| chosen(&self.nodes[rank]))
    }

    fn living(&self) -> RankSet {
        self.ranks(|node| node.phase != Phase::Dead)
    }

    fn send(&mut self, from: usize, to: RankSet, message: Message) {
        for peer in to.without(RankSet::of(from)).iter() {
            self.links.entry((from, peer)).or_default().push_back(message);
        }
    }

    fn publish(&mut self, rank: usize, due: bool) {
        let node = &mut self.nodes[rank];
        let (stance, roster) = (node.council.stance(), node.council.roster());
        // News also goes to those that it evicts.
        if node.told.replace(stance) != Some(stance) {
            self.send(rank, self.living(), Message::Heartbeat(stance));
        } else if due {
            self.send(rank, roster, Message::Heartbeat(stance));
        }
    }

    fn kill(&mut self, rank: usize) {
        if std::mem::replace(&mut self.nodes[rank].phase, Phase::Dead) != Phase::Dead {
            self.send(rank, self.living(), Message::Closed);
        }
    }

    fn fail(&mut self, rank: usize) {
        let node = &mut self.nodes[rank];
        let (Phase::Running(view) | Phase::Forming(view)) = node.phase else { return };
        let gives_up = node.is_new;
        node.phase = Phase::Failed;
        self.publish(rank, false);
        self.send(rank, view.members, Message::Failure(view));
        if gives_up {
            self.kill(rank);
        }
    }

    fn form(&mut self, rank: usize, view: View) {
        self.nodes[rank].phase = Phase::Forming(view);
        self.publish(rank, false);
        self.send(rank, view.members, Message::Word(view));
    }

    /// Checks what must hold of every view that is installed.
    fn install(&mut self, rank: usize, view: View) {
        let node = &mut self.nodes[rank];
        node.council.install(view);
        (node.phase, node.is_new) = (Phase::Running(view), false);
        assert_eq!(*self.installed.entry(view.epoch).or_insert(view.members), view.members);
        let living = self.ranks(|node| node.phase != Phase::Dead && !node.council.is_evicted());
        let views = Vec::from_iter(self.installed.values().copied());
        for pair in views.windows(2) {
            let (before, after) = (pair[0], pair[1]);
            let dropped = before.without(after).and(living).without(self.consenting);
            assert!(dropped.len() == 0 || 2 * before.and(after).len() > before.len(), "{views:?}");
        }
    }

    /// Takes what has come, and acts on it. A hasty caller recovers at once.
    fn step(&mut self, rank: usize, hasty: bool) {
        if self.nodes[rank].stopped || self.nodes[rank].phase == Phase::Dead {
            return;
        }
        self.nodes[rank].council.tick(TICK);
        for peer in
            RankSet::all(self.nodes.len()).filter(|peer| !self.cut[peer].contains(rank)).iter()
        {
            let count = if hasty || self.below(3) > 0 { usize::MAX } else { self.below(2) };
            let (link, node) = (self.links.entry((peer, rank)).or_default(), &mut self.nodes[rank]);
            for message in link.drain(..count.min(link.len())) {
                match message {
                    Message::Heartbeat(stance) => node.council.hear(peer, stance),
                    Message::Closed => node.council.bury(peer, false),
                    other => node.mail.push((peer, other)),
                }
            }
        }
        let recovers = hasty || self.below(4) == 0;
        let node = &mut self.nodes[rank];
        match node.phase {
            Phase::Running(view) | Phase::Forming(view) => {
                let has_word = |peer| {
                    node.mail.iter().any(|mail| matches!(*mail, (from, Message::Word(of)) if (from, of) == (peer, view)))
                };
                let is_complete = view.members.without(RankSet::of(rank)).iter().all(has_word);
                let is_told = node
                    .mail
                    .iter()
                    .any(|mail| matches!(mail.1, Message::Failure(of) if of == view));
                if node.phase == Phase::Forming(view)
                    && (is_complete || node.council.installed() == view)
                {
                    self.install(rank, view);
                } else if is_told || node.council.trouble().is_some() {
                    self.fail(rank);
                }
            }
            Phase::Failed if recovers => {
                node.council.set_voting(true);
                node.phase = Phase::Voting;
            }
            Phase::Voting => match node.council.deliberate() {
                Verdict::Await(_) => {}
                Verdict::Entered(view) => self.form(rank, view),
                Verdict::NoMajority(_) => node.phase = Phase::Failed,
                Verdict::Evicted => node.phase = Phase::Evicted,
            },
            _ => {}
        }
        if self.nodes[rank].phase != Phase::Dead {
            self.publish(rank, true);
        }
    }

    /// The view that all ranks run, if there is one.
    fn healthy_view(&self) -> Option<View> {
        let Phase::Running(view) = self.nodes[self.living().first()?].phase else { return None };
        let is_well = |node: &Node| node.phase == Phase::Running(view) && !node.stopped;
        (self.ranks(is_well) == view.members).then_some(view)
    }

    /// The ranks agree that some leave. Any may miss the last word of that.
    fn remove(&mut self, leavers: RankSet) {
        let Some(view) = self.healthy_view().filter(|view| !view.members.is_within(leavers)) else {
            return;
        };
        let stayers = view.members.without(leavers);
        if self.below(2) == 0 {
            self.split(stayers);
        }
        for rank in view.members.iter() {
            let (misses, council) = (self.below(3) == 0, &mut self.nodes[rank].council);
            let next = council.next(stayers);
            council.offer_to_leave(leavers.contains(rank).then_some(stayers));
            if misses {
                self.fail(rank);
            } else if leavers.contains(rank) {
                self.kill(rank);
            } else {
                council.enter(next);
                self.form(rank, next);
            }
        }
        self.consenting = self.consenting.or(leavers.and(view.members));
    }

    /// The ranks agree to take in the spare, likewise.
    fn admit(&mut self) {
        let spare = self.nodes.len() - 1;
        let Some(view) = self.healthy_view().filter(|_| self.nodes[spare].told.is_none()) else {
            return;
        };
        self.nodes[spare].council = Council::new(spare, spare + 1, view, view.members, LIMIT);
        self.nodes[spare].is_new = true;
        self.links.retain(|&(_, to), _| to != spare);
        let members = view.members.or(RankSet::of(spare));
        let next = self.nodes[spare].council.next(members);
        for rank in [spare].into_iter().chain(view.members.iter()) {
            if rank != spare && self.below(8) == 0 {
                self.fail(rank);
                self.send(rank, RankSet::of(spare), Message::Closed);
            } else {
                self.nodes[rank].council.enter(next);
                self.form(rank, next);
            }
        }
    }

    fn run(&mut self, steps: usize, hasty: bool) {
        for _ in 0..steps {
            for rank in 0..self.nodes.len() {
                if hasty || self.below(5) > 0 {
                    self.step(rank, hasty);
                }
            }
        }
    }

    fn mishap(&mut self) {
        let count = self.nodes.len();
        let (rank, some) = (self.below(count), RankSet(self.below(1 << count) as u64));
        match self.below(10) {
            0 | 1 => self.kill(rank),
            2 => self.nodes[rank].stopped ^= true,
            3 => self.cut[rank] = some,
            4 => self.split(some),
            5 => self.heal(),
            6 if !self.nodes[rank].stopped => self.fail(rank),
            7 => self.remove(some),
            _ => self.admit(),
        }
    }

    fn split(&mut self, side: RankSet) {
        let other = RankSet(!side.0);
        (0..)
            .zip(&mut self.cut)
            .for_each(|(rank, cut)| *cut = if side.contains(rank) { other } else { side });
    }

    fn heal(&mut self) {
        self.cut.fill(RankSet::default());
        self.nodes.iter_mut().for_each(|node| node.stopped = false);
    }

    /// The one view that runs, and all of whose members run it.
    fn settled(&self) -> Option<View> {
        let (&epoch, &members) = self.installed.last_key_value()?;
        let view = View { epoch, members };
        let others = self.living().without(members);
        let is_settled = self.ranks(|node| node.phase == Phase::Running(view)) == members
            && others == self.ranks(|node| node.phase == Phase::Evicted);
        is_settled.then_some(view)
    }
}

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
    for (founders, side) in
        (2..7).flat_map(|count| (1..(1 << count) - 1).map(move |side| (count, RankSet(side))))
    {
        let (mut world, other) =
            (World::new(side.0, founders), RankSet::all(founders).without(side));
        world.split(side);
        world.run(60, true);
        let majority = [side, other].into_iter().find(|side| 2 * side.len() > founders);
        let running = world.ranks(|node| matches!(node.phase, Phase::Running(_)));
        assert_eq!(running, majority.unwrap_or_default());
        world.heal();
        world.run(30, true);
        assert_eq!(world.settled().unwrap().members, majority.unwrap_or(RankSet::all(founders)));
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
