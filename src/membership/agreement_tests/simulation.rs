//! A simulated job: each rank's [`ViewAgreement`], and the network between them.
//!
//! Links keep their order, as streams do, but may stall for any time. A link between hosts may also
//! be reset. That loses the messages in flight, and its two ends may notice at different times or
//! never. A set-up is one `SetupDone` from each member to each, after which a rank installs the
//! view.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::base::RankSet;
use crate::membership::agreement::{DeathProof, Decision, RankState, View, ViewAgreement};

const TICK: Duration = Duration::from_millis(1);
const SILENCE_LIMIT: Duration = Duration::from_millis(12);

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant)] // nearly all are states
enum Message {
    Heartbeat(RankState),
    SetupDone(View),
    Failure(View),
    Goodbye,
    Closed,
}

/// What a rank accepts as proof of a death on another host. All but the first are wrong.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    Correct,
    ClosedMeansDead,
    EndedProcessSaidNothingMore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Running(View),
    SettingUp(View),
    /// The rank's caller has an error, and has yet to recover.
    Failed,
    Voting,
    Evicted,
    Dead,
}

pub(super) struct Node {
    agreement: ViewAgreement,
    pub phase: Phase,
    last_sent: Option<RankState>,
    inbox: Vec<(usize, Message)>,
    /// A newcomer gives up unless its first attempt works.
    is_new: bool,
    stopped: bool,
}

pub(super) struct Simulation {
    rng: TestRng,
    pub nodes: Vec<Node>,
    /// By source and target.
    links: BTreeMap<(usize, usize), VecDeque<Message>>,
    /// By source: the targets that it does not reach for now.
    pub cut: Vec<RankSet>,
    pub installed: BTreeMap<u64, RankSet>,
    offered_to_leave: RankSet,
    /// Each rank's host.
    pub hosts: Vec<usize>,
    /// The hosts are namespaces of one operating system, so ranks see each other's processes.
    pub one_kernel: bool,
    pub rule: Rule,
    /// By source: the targets that it will never reach again.
    reset: Vec<RankSet>,
    /// Resets yet to be noticed: the steps until then, and the link's source and target.
    pending_resets: Vec<(usize, (usize, usize))>,
    /// Two sets of ranks have both gone on.
    pub split_brain: bool,
}

impl Simulation {
    /// The job gets one spare rank slot, after those of the initial ranks.
    pub fn new(seed: u64, num_initial: usize) -> Self {
        let view = View { epoch: 0, members: RankSet::all(num_initial) };
        let node = |rank| Node {
            agreement: ViewAgreement::new(rank, num_initial + 1, view, view.members, SILENCE_LIMIT),
            phase: if rank < num_initial { Phase::Running(view) } else { Phase::Dead },
            last_sent: None,
            inbox: Vec::new(),
            is_new: false,
            stopped: false,
        };
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            nodes: (0..=num_initial).map(node).collect(),
            links: BTreeMap::new(),
            cut: vec![RankSet::default(); num_initial + 1],
            installed: BTreeMap::from([(0, view.members)]),
            offered_to_leave: RankSet::default(),
            hosts: vec![0; num_initial + 1],
            one_kernel: false,
            rule: Rule::Correct,
            reset: vec![RankSet::default(); num_initial + 1],
            pending_resets: Vec::new(),
            split_brain: false,
        }
    }

    /// `hosts` has each initial rank's host. The spare rank slot gets a host of its own.
    pub fn on_hosts(seed: u64, hosts: &[usize]) -> Self {
        Self { hosts: [hosts, &[usize::MAX]].concat(), ..Self::new(seed, hosts.len()) }
    }

    /// Resets the connections between hosts that join `side` to the rest. The side notices at once,
    /// and the rest after `delay` steps, if ever.
    pub fn reset(&mut self, side: RankSet, delay: Option<usize>) {
        let all = self.ranks(|node| node.phase != Phase::Dead || node.last_sent.is_some());
        for (a, b) in
            side.and(all).iter().flat_map(|a| all.without(side).iter().map(move |b| (a, b)))
        {
            if self.hosts[a] != self.hosts[b] && !self.reset[a].contains(b) {
                for ((from, to), delay) in [((b, a), Some(0)), ((a, b), delay)] {
                    self.reset[from] = self.reset[from].or(RankSet::of(to));
                    self.links.remove(&(from, to));
                    self.pending_resets.extend(delay.map(|delay| (delay, (from, to))));
                }
            }
        }
    }

    fn pass_time(&mut self) {
        for (steps, link) in std::mem::take(&mut self.pending_resets) {
            match steps.checked_sub(1) {
                Some(steps) => self.pending_resets.push((steps, link)),
                None => self.links.entry(link).or_default().push_back(Message::Closed),
            }
        }
    }

    pub fn random_below(&mut self, count: usize) -> usize {
        self.rng.next_u32() as usize % count
    }

    fn ranks(&self, chosen: impl Fn(&Node) -> bool) -> RankSet {
        RankSet::all(self.nodes.len()).filter(|rank| chosen(&self.nodes[rank]))
    }

    pub fn living(&self) -> RankSet {
        self.ranks(|node| node.phase != Phase::Dead)
    }

    fn send(&mut self, from: usize, to: RankSet, message: Message) {
        for peer in to.without(RankSet::of(from)).without(self.reset[from]).iter() {
            self.links.entry((from, peer)).or_default().push_back(message);
        }
    }

    fn publish(&mut self, rank: usize, due: bool) {
        let node = &mut self.nodes[rank];
        let (rank_state, voters) = (node.agreement.own_state(), node.agreement.voters());
        // A changed state also goes to the ranks that it evicts.
        if node.last_sent.replace(rank_state) != Some(rank_state) {
            self.send(rank, self.living(), Message::Heartbeat(rank_state));
        } else if due {
            self.send(rank, voters, Message::Heartbeat(rank_state));
        }
    }

    pub fn kill(&mut self, rank: usize) {
        if std::mem::replace(&mut self.nodes[rank].phase, Phase::Dead) != Phase::Dead {
            self.send(rank, self.living(), Message::Closed);
        }
    }

    pub fn leave(&mut self, rank: usize) {
        if self.nodes[rank].phase != Phase::Dead {
            self.publish(rank, false);
            self.send(rank, self.living(), Message::Goodbye);
            self.kill(rank);
        }
    }

    fn fail(&mut self, rank: usize) {
        let node = &mut self.nodes[rank];
        let (Phase::Running(view) | Phase::SettingUp(view)) = node.phase else { return };
        let gives_up = node.is_new;
        node.phase = Phase::Failed;
        self.publish(rank, false);
        self.send(rank, view.members, Message::Failure(view));
        if gives_up {
            self.leave(rank);
        }
    }

    fn begin_setup(&mut self, rank: usize, view: View) {
        self.nodes[rank].phase = Phase::SettingUp(view);
        self.nodes[rank].agreement.prepare_install(view);
        self.publish(rank, false);
        self.send(rank, view.members, Message::SetupDone(view));
    }

    /// Installs the view on `rank`, and checks that the installed views form a single sequence.
    fn install(&mut self, rank: usize, view: View) {
        let node = &mut self.nodes[rank];
        node.agreement.install(view);
        (node.phase, node.is_new) = (Phase::Running(view), false);
        self.split_brain |=
            *self.installed.entry(view.epoch).or_insert(view.members) != view.members;
        let living = self.ranks(|node| node.phase != Phase::Dead && !node.agreement.is_evicted());
        let views = Vec::from_iter(self.installed.values().copied());
        for pair in views.windows(2) {
            let (before, after) = (pair[0], pair[1]);
            let dropped = before.without(after).and(living).without(self.offered_to_leave);
            let stayed = before.and(after).len();
            self.split_brain |= stayed == 0 || (!dropped.is_empty() && 2 * stayed <= before.len());
        }
    }

    /// One round of the watchdog thread.
    fn run_watchdog(&mut self, rank: usize, prompt: bool) {
        self.nodes[rank].agreement.tick(TICK);
        for peer in
            RankSet::all(self.nodes.len()).filter(|peer| !self.cut[peer].contains(rank)).iter()
        {
            let count =
                if prompt || self.random_below(3) > 0 { usize::MAX } else { self.random_below(2) };
            let is_proof =
                self.hosts[peer] == self.hosts[rank] || self.rule == Rule::ClosedMeansDead;
            let (link, node) = (self.links.entry((peer, rank)).or_default(), &mut self.nodes[rank]);
            for message in link.drain(..count.min(link.len())) {
                match message {
                    Message::Heartbeat(rank_state) => node.agreement.receive(peer, rank_state),
                    Message::Goodbye => node.agreement.mark_dead(peer, DeathProof::Goodbye),
                    Message::Closed if is_proof => {
                        node.agreement.mark_dead(peer, DeathProof::LocalClose)
                    }
                    Message::Closed => node.agreement.mark_disconnected(peer),
                    other => node.inbox.push((peer, other)),
                }
            }
        }
        let ended = self.ranks(|node| node.phase == Phase::Dead && self.one_kernel);
        let proof = match self.rule {
            Rule::EndedProcessSaidNothingMore => DeathProof::LocalClose,
            _ => DeathProof::ProcessEnded,
        };
        let agreement = &mut self.nodes[rank].agreement;
        for peer in agreement.living().without(agreement.reachable()).and(ended).iter() {
            agreement.mark_dead(peer, proof);
        }
    }

    /// Reads a rank's messages, and acts on them. With `prompt` nothing is delayed: all messages
    /// arrive, and a failed rank recovers at once.
    fn step(&mut self, rank: usize, prompt: bool) {
        if self.nodes[rank].stopped || self.nodes[rank].phase == Phase::Dead {
            return;
        }
        self.run_watchdog(rank, prompt);
        let recovers = prompt || self.random_below(4) == 0;
        let node = &mut self.nodes[rank];
        match node.phase {
            Phase::Running(view) | Phase::SettingUp(view) => {
                let is_done = |peer| {
                    let mut from_peer = node.inbox.iter().filter(|entry| entry.0 == peer);
                    from_peer.any(|entry| matches!(entry.1, Message::SetupDone(of) if of == view))
                };
                let is_complete = view.members.without(RankSet::of(rank)).iter().all(is_done);
                let has_failure = node
                    .inbox
                    .iter()
                    .any(|entry| matches!(entry.1, Message::Failure(of) if of == view));
                // A rank that has left ends the epoch only when a caller waits for it.
                let misses_one = recovers && !node.agreement.left().and(view.members).is_empty();
                if node.phase == Phase::SettingUp(view)
                    && (is_complete || node.agreement.installed() == view)
                {
                    self.install(rank, view);
                } else if has_failure || misses_one || node.agreement.failure().is_some() {
                    self.fail(rank);
                }
            }
            Phase::Failed if recovers => {
                node.agreement.set_voting(true);
                node.phase = Phase::Voting;
            }
            Phase::Voting => match node.agreement.poll() {
                Decision::WaitFor(_) => {}
                Decision::Entered(view) => self.begin_setup(rank, view),
                Decision::NoMajority(_) => node.phase = Phase::Failed,
                Decision::Evicted => node.phase = Phase::Evicted,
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
        let is_healthy = |node: &Node| node.phase == Phase::Running(view) && !node.stopped;
        (self.ranks(is_healthy) == view.members).then_some(view)
    }

    /// A planned change that removes `leavers`. Any rank may miss the last message of its
    /// all-gather.
    fn remove(&mut self, leavers: RankSet) {
        let Some(view) = self.healthy_view().filter(|view| !view.members.is_within(leavers)) else {
            return;
        };
        let remaining = view.members.without(leavers);
        if self.random_below(2) == 0 {
            self.partition(remaining);
        }
        for rank in view.members.iter() {
            let (misses, agreement) = (self.random_below(3) == 0, &mut self.nodes[rank].agreement);
            let next = agreement.next_view(remaining);
            agreement.offer_to_leave(leavers.contains(rank).then_some(remaining));
            if misses {
                self.fail(rank);
            } else if leavers.contains(rank) {
                self.leave(rank);
            } else {
                agreement.enter(next);
                self.begin_setup(rank, next);
            }
        }
        self.offered_to_leave = self.offered_to_leave.or(leavers.and(view.members));
    }

    /// A planned change that admits the spare rank. If `may_miss`, any rank may miss the last
    /// message of its all-gather.
    pub fn admit(&mut self, may_miss: bool) {
        let spare = self.nodes.len() - 1;
        let Some(view) = self.healthy_view().filter(|_| self.nodes[spare].last_sent.is_none())
        else {
            return;
        };
        self.nodes[spare].agreement =
            ViewAgreement::new(spare, spare + 1, view, view.members, SILENCE_LIMIT);
        self.nodes[spare].is_new = true;
        self.links.retain(|&(_, to), _| to != spare);
        let members = view.members.or(RankSet::of(spare));
        let next = self.nodes[spare].agreement.next_view(members);
        for rank in [spare].into_iter().chain(view.members.iter()) {
            if may_miss && rank != spare && self.random_below(8) == 0 {
                self.fail(rank);
                self.send(rank, RankSet::of(spare), Message::Closed);
            } else {
                self.nodes[rank].agreement.enter(next);
                self.begin_setup(rank, next);
            }
        }
    }

    pub fn run(&mut self, steps: usize, prompt: bool) {
        for _ in 0..steps {
            self.pass_time();
            for rank in 0..self.nodes.len() {
                if prompt || self.random_below(5) > 0 {
                    self.step(rank, prompt);
                }
            }
        }
    }

    pub fn random_event(&mut self) {
        let count = self.nodes.len();
        let (rank, some) =
            (self.random_below(count), RankSet::of_mask(self.random_below(1 << count) as u64));
        match self.random_below(10) {
            0 | 1 => self.kill(rank),
            2 => self.nodes[rank].stopped ^= true,
            3 => self.cut[rank] = some,
            4 => self.partition(some),
            5 => self.heal(),
            6 if !self.nodes[rank].stopped => self.fail(rank),
            7 => self.remove(some),
            _ => self.admit(true),
        }
    }

    /// A `random_event`, a reset, or the end of a whole host or of the latest view's ranks.
    pub fn random_event_between_hosts(&mut self) {
        let count = self.nodes.len();
        let (host, some) =
            (self.random_below(count), RankSet::of_mask(self.random_below(1 << count) as u64));
        let host = RankSet::all(count).filter(|rank| self.hosts[rank] == self.hosts[host]);
        let delay = [None, Some(0), Some(3), Some(20)][self.random_below(4)];
        match self.random_below(10) {
            0 | 1 => self.reset(host, delay),
            2 => self.reset(some, delay),
            3 => host.iter().for_each(|rank| self.kill(rank)),
            4 => {
                let latest = *self.installed.values().last().unwrap();
                latest.and(some).iter().for_each(|rank| self.leave(rank));
                latest.without(RankSet::of(count - 1)).iter().for_each(|rank| self.kill(rank));
            }
            _ => self.random_event(),
        }
    }

    pub fn running(&self) -> RankSet {
        self.ranks(|node| matches!(node.phase, Phase::Running(_)))
    }

    pub fn partition(&mut self, side: RankSet) {
        let other = RankSet::of_mask(!side.words()[0]);
        (0..)
            .zip(&mut self.cut)
            .for_each(|(rank, cut)| *cut = if side.contains(rank) { other } else { side });
    }

    pub fn heal(&mut self) {
        self.cut.fill(RankSet::default());
        self.nodes.iter_mut().for_each(|node| node.stopped = false);
    }

    /// The latest installed view, if all its members run it and all other living ranks are evicted.
    pub fn converged_view(&self) -> Option<View> {
        let (&epoch, &members) = self.installed.last_key_value()?;
        let view = View { epoch, members };
        let others = self.living().without(members);
        let has_converged = self.ranks(|node| node.phase == Phase::Running(view)) == members
            && others == self.ranks(|node| node.phase == Phase::Evicted);
        (has_converged && !self.split_brain).then_some(view)
    }
}
