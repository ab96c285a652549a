//! A simulated large job: each rank's agreement and overlay, on hosts of eight.
//!
//! A link is made when an overlay wants it. It keeps its order, and stalls while a partition or a
//! stopped rank is in its way. A view's set-up ends once all its members have begun it.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::simulation::Phase;
use crate::base::{MAX_JOB_RANKS, RankSet};
use crate::membership::agreement::{DeathProof, Decision, View, ViewAgreement};
use crate::membership::overlay::{News, Overlay, neighbours};

const HOST: usize = 8;
const TICK: Duration = Duration::from_millis(1);
const SILENCE_TICKS: usize = 12;

#[derive(Clone)]
enum Message {
    News(Rc<News>),
    Failure(Rc<View>),
    Closed,
}

struct Node {
    agreement: ViewAgreement,
    overlay: Overlay,
    phase: Phase,
    linked: RankSet,
    undialled: RankSet,
    inbox: Vec<(usize, Message)>,
    num_sent: usize,
}

struct LargeJob {
    rng: TestRng,
    nodes: Vec<Node>,
    dead: RankSet,
    stopped: RankSet,
    /// The ranks that are cut off from the rest.
    side: RankSet,
    /// By view: the members that have begun its set-up.
    begun: HashMap<View, RankSet>,
    installed: Vec<View>,
}

fn host_of(rank: usize, num_ranks: usize) -> RankSet {
    RankSet::all(num_ranks).filter(|peer| peer / HOST == rank / HOST)
}

impl LargeJob {
    fn new(seed: u64, num_ranks: usize) -> Self {
        let (all, none) = (RankSet::all(num_ranks), RankSet::default());
        let view = View { epoch: 0, members: all };
        let node = |rank| {
            let limit = TICK * SILENCE_TICKS as u32;
            let mut agreement = ViewAgreement::new(rank, num_ranks, view, all, limit);
            let linked = neighbours((rank, num_ranks), all, none).or(host_of(rank, num_ranks));
            all.without(linked).iter().for_each(|it| agreement.health.mark_unopened(it, false));
            Node {
                overlay: Overlay::new((rank, num_ranks), 0, &agreement),
                agreement,
                phase: Phase::Running(view),
                linked: linked.without(RankSet::of(rank)),
                undialled: none,
                inbox: Vec::new(),
                num_sent: 0,
            }
        };
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            nodes: (0..num_ranks).map(node).collect(),
            dead: none,
            stopped: none,
            side: none,
            begun: HashMap::new(),
            installed: vec![view],
        }
    }

    fn random_below(&mut self, count: usize) -> usize {
        self.rng.next_u32() as usize % count
    }

    fn living(&self) -> RankSet {
        RankSet::all(self.nodes.len()).without(self.dead)
    }

    /// The ranks on the same side of the partition as `rank`.
    fn side_of(&self, rank: usize) -> RankSet {
        let rest = RankSet::all(self.nodes.len()).without(self.side);
        if self.side.contains(rank) { self.side } else { rest }
    }

    fn send(&mut self, from: usize, to: RankSet, message: &Message) {
        for peer in to.and(self.nodes[from].linked).without(self.dead).iter() {
            self.nodes[peer].inbox.push((from, message.clone()));
            self.nodes[from].num_sent += 1;
        }
    }

    /// Sends these entries to the neighbours among `to`, and the rank's own to the others.
    fn send_news(&mut self, from: usize, to: RankSet, entries: [RankSet; 2]) {
        let neighbours = self.nodes[from].overlay.neighbours;
        let own = entries.map(|ranks| ranks.and(RankSet::of(from)));
        for (to, entries) in [(to.and(neighbours), entries), (to.without(neighbours), own)] {
            if !to.is_empty() && entries.iter().any(|ranks| !ranks.is_empty()) {
                let news = Rc::new(self.nodes[from].overlay.news(entries));
                self.send(from, to, &Message::News(news));
            }
        }
    }

    fn kill(&mut self, ranks: RankSet) {
        for rank in ranks.without(self.dead).iter() {
            self.send(rank, self.living(), &Message::Closed);
            self.nodes[rank].phase = Phase::Dead;
            self.dead.set(rank, true);
        }
    }

    fn fail(&mut self, rank: usize) {
        let node = &mut self.nodes[rank];
        let (Phase::Running(view) | Phase::SettingUp(view)) = node.phase else { return };
        node.phase = Phase::Failed;
        self.send(rank, view.members, &Message::Failure(Rc::new(view)));
    }

    fn read_links(&mut self, rank: usize) {
        let (side, silent) = (self.side_of(rank), self.dead.or(self.stopped));
        let node = &mut self.nodes[rank];
        node.agreement.tick(TICK);
        let inbox = std::mem::take(&mut node.inbox).into_iter();
        let (arrived, stalled): (Vec<_>, _) = inbox.partition(|it| side.contains(it.0));
        node.inbox = stalled;
        let mut has_failed = false;
        for (peer, message) in arrived {
            let agreement = &mut node.agreement;
            match message {
                Message::News(news) => node.overlay.receive(peer, &news, agreement),
                Message::Failure(view) => has_failed |= *view == agreement.entered(),
                Message::Closed if peer / HOST == rank / HOST => {
                    agreement.mark_dead(peer, DeathProof::LocalClose);
                }
                Message::Closed => agreement.mark_disconnected(peer),
            }
        }
        let heard = node.linked.and(side).without(silent);
        heard.iter().for_each(|peer| node.agreement.health.hear_from(peer));
        has_failed.then(|| self.fail(rank));
    }

    fn open_links(&mut self, rank: usize) {
        let (all, answering) = (RankSet::all(self.nodes.len()), self.side_of(rank));
        let answering = answering.without(self.dead).without(self.stopped);
        let node = &mut self.nodes[rank];
        let new = node.overlay.update(&mut node.agreement, node.undialled);
        let wanted = node.overlay.neighbours.without(node.linked);
        node.undialled = node.undialled.or(wanted).without(wanted.and(answering));
        self.send_news(rank, new, [all; 2]);
        for peer in wanted.and(answering).iter() {
            for (from, to) in [(rank, peer), (peer, rank)] {
                let node = &mut self.nodes[from];
                node.linked.set(to, true);
                node.undialled.set(to, false);
                node.agreement.health.reset(to);
                self.send_news(from, RankSet::of(to), [all; 2]);
            }
        }
    }

    /// Installs a view, and checks that it follows the last one and has a quorum of it.
    fn install(&mut self, rank: usize, view: View) {
        self.nodes[rank].agreement.install(view);
        self.nodes[rank].phase = Phase::Running(view);
        if !self.installed.contains(&view) {
            let last = *self.installed.last().unwrap();
            let dropped = last.members.without(view.members);
            assert!(view.epoch > last.epoch && view.members.is_within(last.members));
            assert!(dropped.is_within(self.dead) || view.members.len() > dropped.len());
            self.installed.push(view);
        }
    }

    fn step(&mut self, rank: usize) {
        self.read_links(rank);
        self.open_links(rank);
        let side = self.side_of(rank);
        let node = &mut self.nodes[rank];
        match node.phase {
            Phase::SettingUp(view)
                if node.agreement.installed() == view
                    || self.begun[&view].and(side) == view.members =>
            {
                self.install(rank, view);
            }
            Phase::Running(_) | Phase::SettingUp(_) => {
                node.agreement.failure().into_iter().for_each(|_| self.fail(rank));
            }
            Phase::Failed => {
                node.agreement.set_voting(true);
                node.phase = Phase::Voting;
            }
            Phase::Voting => match node.agreement.poll() {
                Decision::WaitFor(_) => {}
                Decision::Entered(view) => {
                    node.agreement.prepare_install(view);
                    node.phase = Phase::SettingUp(view);
                    self.begun.entry(view).or_default().set(rank, true);
                }
                Decision::NoMajority(_) => node.phase = Phase::Failed,
                Decision::Evicted => node.phase = Phase::Evicted,
            },
            Phase::Evicted | Phase::Dead => {}
        }
        let node = &mut self.nodes[rank];
        node.overlay.set_state(node.agreement.own_state());
        let unsent = node.overlay.take_unsent();
        self.send_news(rank, self.living(), unsent);
    }

    /// One tick, in which one rank in five does not get to run.
    fn run_once(&mut self) {
        for rank in self.living().without(self.stopped).iter() {
            if self.random_below(5) > 0 {
                self.step(rank);
            }
        }
    }

    /// Runs until the members of the last view all run it, and none of `without` is among them.
    fn converge(&mut self, without: RankSet, seed: u64) -> RankSet {
        for _ in 0..40 * SILENCE_TICKS {
            self.run_once();
            let view = *self.installed.last().unwrap();
            let runs = |rank: usize| {
                let node = &self.nodes[rank];
                node.phase == Phase::Running(view) && node.agreement.failure().is_none()
            };
            if view.members.and(without).is_empty() && view.members.iter().all(runs) {
                return view.members;
            }
        }
        panic!("seed {seed}: no agreement without {without:?}, after {:?}", self.installed);
    }

    /// Kills a rank or a host, stops a rank, or cuts off up to a quarter of the hosts.
    fn random_fault(&mut self) {
        let count = self.nodes.len();
        let rank = self.random_below(count);
        match self.random_below(4) {
            0 => self.kill(RankSet::of(rank)),
            1 => self.kill(host_of(rank, count)),
            2 => self.stopped.set(rank, true),
            _ => {
                let (first, len) = (rank / HOST, 1 + self.random_below(count / HOST / 4));
                self.side =
                    RankSet::all(count).filter(|it| (first..first + len).contains(&(it / HOST)));
            }
        }
    }

    fn faulty(&self) -> RankSet {
        self.dead.or(self.stopped).or(self.side)
    }
}

#[test]
fn faults_during_votes_never_split_a_large_job_and_it_converges() {
    let mut num_healthy_evicted = 0;
    for seed in 0..150 {
        let mut job = LargeJob::new(seed, [72, 96, 144][seed as usize % 3]);
        let mut faulty = RankSet::default();
        for _ in 0..3 {
            job.random_fault();
            faulty = faulty.or(job.faulty());
            let ticks = [0, 2, 6, SILENCE_TICKS + 4][job.random_below(4)];
            (0..ticks).for_each(|_| job.run_once());
        }
        if seed % 2 == 0 {
            (job.stopped, job.side) = Default::default();
        }
        let members = job.converge(job.faulty(), seed);
        num_healthy_evicted += job.living().without(faulty).without(members).len();
    }
    assert_eq!(num_healthy_evicted, 0);
}

#[test]
fn the_largest_job_outlives_seeded_faults_with_few_links_and_messages() {
    let (seed, num_ranks) = (1, MAX_JOB_RANKS);
    let mut job = LargeJob::new(seed, num_ranks);
    let victim = RankSet::of(job.random_below(num_ranks));
    job.kill(victim);
    assert_eq!(job.converge(victim, seed), job.living());
    let most = |job: &LargeJob, of: fn(&Node) -> usize| job.nodes.iter().map(of).max().unwrap();
    let num_sent = most(&job, |node| node.num_sent);
    assert!(num_sent < num_ranks / 4, "{num_sent} messages from one rank");

    for _ in 0..4 {
        job.random_fault();
        job.run_once();
    }
    let healthy = job.living().without(job.faulty());
    assert_eq!(job.converge(job.faulty(), seed), healthy);
    let num_links = most(&job, |node| node.linked.len());
    assert!(num_links < 32, "{num_links} links");
}
