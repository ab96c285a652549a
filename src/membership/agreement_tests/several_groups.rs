//! A simulated job whose ranks share buffers in groups. Each rank has the job's agreement and one
//! for each of its buffers, over one link to each peer. Links stall, are reset and are dialled again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::base::RankSet;
use crate::membership::agreement::{DeathProof, Decision, JobVote, RankState, View, ViewAgreement};

const TICK: Duration = Duration::from_millis(1);
const SILENCE_LIMIT: Duration = Duration::from_millis(12);
/// The job's ranks, and then each buffer's in its own order: a 3 x 2 grid, and a reversed whole.
const GROUPS: [&[usize]; 7] =
    [&[0, 1, 2, 3, 4, 5], &[0, 1, 2], &[5, 4, 3], &[0, 3], &[4, 1], &[2, 5], &[5, 4, 3, 2, 1, 0]];
const SCHEDULES: usize = 3000;
const JOB: usize = 0;
const NUM_RANKS: usize = GROUPS[JOB].len();

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant)] // nearly all are states
enum Message {
    Heartbeat,
    State(usize, RankState),
    Closed,
}

struct Node {
    /// By group.
    agreements: BTreeMap<usize, ViewAgreement>,
    vote: JobVote,
    sent: BTreeMap<usize, RankState>,
    /// By group and peer. A peer's entering a view stands for its final message of the set-up.
    states: BTreeMap<(usize, usize), RankState>,
    is_dead: bool,
}

struct Simulation {
    rng: TestRng,
    nodes: Vec<Node>,
    /// By source and target. A reset link is missing.
    links: BTreeMap<(usize, usize), VecDeque<Message>>,
    stalled: Vec<RankSet>,
    hosts: Vec<usize>,
    /// By group and epoch: the job's ranks in each view that some rank has installed.
    installed: BTreeMap<(usize, u64), RankSet>,
    /// If false, each buffer counts its own majority, which is wrong.
    follows_job: bool,
}

fn slot(group: usize, rank: usize) -> Option<usize> {
    GROUPS[group].iter().position(|&member| member == rank)
}

impl Simulation {
    fn new(seed: u64, follows_job: bool) -> Self {
        let node = |rank: usize| {
            let agreement = |group: usize| {
                let members = RankSet::all(GROUPS[group].len());
                let view = View { epoch: 0, members };
                let mut it = ViewAgreement::new(
                    slot(group, rank)?,
                    members.len(),
                    view,
                    members,
                    SILENCE_LIMIT,
                );
                members
                    .iter()
                    .for_each(|member| it.set_of_job(member, group != JOB && follows_job));
                Some((group, it))
            };
            let agreements = BTreeMap::from_iter((0..GROUPS.len()).filter_map(agreement));
            let vote = JobVote::new(&agreements[&JOB], [2 * TICK, 4 * TICK]);
            Node {
                agreements,
                vote,
                sent: BTreeMap::new(),
                states: BTreeMap::new(),
                is_dead: false,
            }
        };
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let pairs = (0..NUM_RANKS).flat_map(|a| (0..NUM_RANKS).map(move |b| (a, b)));
        Self {
            hosts: (0..NUM_RANKS).map(|_| rng.next_u32() as usize % 3).collect(),
            rng,
            nodes: (0..NUM_RANKS).map(node).collect(),
            links: pairs.filter(|(a, b)| a != b).map(|pair| (pair, VecDeque::new())).collect(),
            stalled: vec![RankSet::default(); NUM_RANKS],
            installed: BTreeMap::new(),
            follows_job,
        }
    }

    fn random_below(&mut self, count: usize) -> usize {
        self.rng.next_u32() as usize % count
    }

    fn living(&self) -> RankSet {
        RankSet::all(NUM_RANKS).filter(|rank| !self.nodes[rank].is_dead)
    }

    fn send(&mut self, from: usize, message: Message) {
        let ours = self.links.range_mut((from, 0)..(from + 1, 0));
        ours.for_each(|(_, link)| link.push_back(message));
    }

    /// Applies what `rank` has learnt of a peer's link to each agreement that has the peer.
    fn tell(&mut self, rank: usize, peer: usize, act: impl Fn(&mut ViewAgreement, usize)) {
        for (&group, agreement) in &mut self.nodes[rank].agreements {
            slot(group, peer).into_iter().for_each(|peer| act(agreement, peer));
        }
    }

    fn read(&mut self, rank: usize, peer: usize, count: usize) {
        let Some(link) = self.links.get_mut(&(peer, rank)) else { return };
        for message in Vec::from_iter(link.drain(..count.min(link.len()))) {
            match message {
                Message::Heartbeat => self.tell(rank, peer, |it, peer| it.health.hear_from(peer)),
                Message::Closed if self.hosts[peer] == self.hosts[rank] => {
                    self.tell(rank, peer, |it, peer| it.mark_dead(peer, DeathProof::LocalClose));
                }
                Message::Closed => self.tell(rank, peer, ViewAgreement::mark_disconnected),
                Message::State(group, state) => {
                    let node = &mut self.nodes[rank];
                    if let Some((agreement, peer)) =
                        node.agreements.get_mut(&group).zip(slot(group, peer))
                    {
                        agreement.receive(peer, state);
                        node.states.insert((group, peer), state);
                    }
                }
            }
        }
    }

    /// A round of the watchdog. If `recovers`, the rank's caller then works on each failed buffer.
    fn step(&mut self, rank: usize, is_prompt: bool, recovers: bool) {
        self.nodes[rank].vote.tick(TICK);
        self.nodes[rank].agreements.values_mut().for_each(|agreement| agreement.tick(TICK));
        for peer in RankSet::all(NUM_RANKS).without(self.stalled[rank]).iter() {
            let count =
                if is_prompt { usize::MAX } else { [0, 1, 4, usize::MAX][self.random_below(4)] };
            self.read(rank, peer, count);
        }
        let Node { agreements, vote, states, .. } = &mut self.nodes[rank];
        let mut agreements = agreements.iter_mut();
        let (_, job) = agreements.next().unwrap();
        if recovers && job.failure().is_some() {
            vote.request(job);
        }
        vote.advance(job);
        for (&group, buffer) in agreements {
            for (peer, &job_rank) in GROUPS[group].iter().enumerate().filter(|_| self.follows_job) {
                if !vote.confirmed.members.contains(job_rank)
                    || (job_rank == rank && job.is_evicted())
                {
                    buffer.mark_evicted_by_job(peer);
                }
            }
            let (view, own) = (buffer.entered(), slot(group, rank));
            let has_entered = |peer| {
                Some(peer) == own
                    || states.get(&(group, peer)).is_some_and(|it| it.entered() == view)
            };
            if !view.members.is_empty() && view.members.iter().all(has_entered) {
                buffer.install(view);
            }
            // A peer that votes, or is ahead, has ended the epoch here too.
            let has_moved_on = |peer| {
                states
                    .get(&(group, peer))
                    .is_some_and(|it| it.is_voting() || it.entered().epoch > view.epoch)
            };
            let has_failed = buffer.failure().is_some()
                || view.members.is_empty()
                || (view == buffer.installed() && buffer.reachable().iter().any(has_moved_on));
            buffer.set_voting(recovers && has_failed);
            if recovers
                && has_failed
                && let Decision::Entered(view) = buffer.poll()
            {
                buffer.prepare_install(view);
            }
        }
        self.publish(rank);
    }

    fn publish(&mut self, rank: usize) {
        let states = self.nodes[rank]
            .agreements
            .iter()
            .map(|(&group, it)| (group, it.own_state(), it.installed()));
        for (group, state, View { epoch, members }) in Vec::from_iter(states) {
            let ranks = members.iter().map(|member| GROUPS[group][member]).collect();
            assert_eq!(
                *self.installed.entry((group, epoch)).or_insert(ranks),
                ranks,
                "two views of one epoch"
            );
            if self.nodes[rank].sent.insert(group, state) != Some(state) {
                self.send(rank, Message::State(group, state));
            }
        }
        self.send(rank, Message::Heartbeat);
    }

    fn run(&mut self, steps: usize, is_prompt: bool) {
        for rank in (0..steps).flat_map(|_| 0..NUM_RANKS) {
            if !self.nodes[rank].is_dead {
                let recovers = is_prompt || self.random_below(4) > 0;
                self.step(rank, is_prompt, recovers);
            }
        }
    }

    fn kill(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.nodes[rank].is_dead, true) {
            self.send(rank, Message::Closed);
        }
    }

    /// Resets the links between hosts that join `side` to the rest, which loses what is in flight.
    fn reset(&mut self, side: RankSet) {
        for (a, b) in Vec::from_iter(self.links.keys().copied()) {
            if side.contains(a) != side.contains(b) && self.hosts[a] != self.hosts[b] {
                self.links.remove(&(a, b));
                self.tell(b, a, ViewAgreement::mark_disconnected);
            }
        }
    }

    /// Ends all stalls, and makes the reset links again among the living.
    fn heal(&mut self) {
        self.stalled.fill(RankSet::default());
        for from in self.living().iter() {
            for to in self.living().without(RankSet::of(from)).iter() {
                let states = self.nodes[from]
                    .sent
                    .iter()
                    .map(|(&group, &state)| Message::State(group, state));
                self.links.entry((from, to)).or_insert_with(|| states.collect());
            }
        }
    }

    fn random_event(&mut self) {
        let (rank, side) = (
            self.random_below(NUM_RANKS),
            RankSet::of_mask(self.random_below(1 << NUM_RANKS) as u64),
        );
        let host = RankSet::all(NUM_RANKS).filter(|other| self.hosts[other] == self.hosts[rank]);
        match self.random_below(7) {
            0 => self.kill(rank),
            1 => self.stalled[rank] = side,
            2 => (0..NUM_RANKS).for_each(|it| {
                self.stalled[it] =
                    if side.contains(it) { RankSet::of_mask(!side.words()[0]) } else { side }
            }),
            3 => self.reset(side),
            4 => self.reset(host),
            _ => self.heal(),
        }
    }

    /// The job's ranks in a group's last installed view.
    fn latest(&self, group: usize) -> RankSet {
        *self.installed.range((group, 0)..(group + 1, 0)).next_back().unwrap().1
    }

    /// Whether some buffer has dropped a living rank that the job has kept.
    fn has_disagreed(&self) -> bool {
        let kept = self.latest(JOB).and(self.living());
        (0..GROUPS.len()).any(|group| {
            let members = RankSet::from_iter(GROUPS[group].iter().copied());
            !members.and(kept).is_within(self.latest(group))
        })
    }

    fn after_schedule(seed: u64, follows_job: bool) -> Self {
        let mut sim = Self::new(seed, follows_job);
        for _ in 0..5 {
            sim.random_event();
            let steps = [1, 4, 16, 40][sim.random_below(4)];
            sim.run(steps, false);
        }
        sim.heal();
        sim.run(50, true);
        sim
    }
}

#[test]
fn every_buffer_drops_the_ranks_that_the_job_drops_and_no_other() {
    let (mut evictions, mut whole, mut stuck) = (0, 0, 0);
    for seed in 0..SCHEDULES as u64 {
        let sim = Simulation::after_schedule(seed, true);
        assert!(!sim.has_disagreed(), "seed {seed}: {:?}", sim.installed);
        let job = sim.latest(JOB);
        if job.is_within(sim.living()) {
            for group in (0..GROUPS.len())
                .filter(|&group| GROUPS[group].iter().any(|&rank| job.contains(rank)))
            {
                assert!(
                    sim.latest(group).is_within(job),
                    "seed {seed}, group {group}: {:?}",
                    sim.installed
                );
            }
            for rank in sim.living().without(job).iter() {
                assert!(
                    sim.nodes[rank].agreements.values().all(ViewAgreement::is_evicted),
                    "seed {seed}"
                );
            }
        } else {
            let is_told = |rank: usize| sim.nodes[rank].vote.no_majority.is_some();
            assert!(
                job.and(sim.living()).iter().any(is_told) || job.and(sim.living()).is_empty(),
                "seed {seed}: {:?}",
                sim.installed
            );
            stuck += 1;
        }
        evictions += usize::from(!sim.living().is_within(job));
        whole += usize::from(job.len() == NUM_RANKS);
    }
    assert!(
        evictions > SCHEDULES / 10 && whole > SCHEDULES / 10 && stuck < SCHEDULES / 4,
        "{evictions}, {whole}, {stuck}"
    );
}

#[test]
fn the_same_schedules_make_buffers_disagree_that_vote_alone() {
    assert!((0..100).any(|seed| Simulation::after_schedule(seed, false).has_disagreed()));
}

#[test]
fn halves_that_are_reset_go_on_together_once_dialled_again() {
    let mut sim = Simulation::new(0, true);
    sim.hosts = vec![0, 0, 0, 1, 1, 1];
    sim.reset(RankSet::all(3));
    sim.run(40, true);
    sim.heal();
    sim.run(40, true);
    assert!((0..GROUPS.len()).all(|group| sim.latest(group).len() == GROUPS[group].len()));
    let mut agreements = sim.nodes.iter().flat_map(|node| node.agreements.values());
    assert!(agreements.all(|agreement| agreement.failure().is_none()));
}
