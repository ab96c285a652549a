//! Councils on a simulated network.
//!
//! Links keep their order, as streams do, but may stand still for any time. One between hosts may
//! also be reset, which loses what is under way, and which its two ends may notice at different
//! times or never. A set-up is one word from each member to each, after which a rank installs the
//! view.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::base::RankSet;
use crate::membership::agreement::{Council, Proof, Stance, Verdict, View};

const TICK: Duration = Duration::from_millis(1);
const LIMIT: Duration = Duration::from_millis(12);

#[derive(Clone, Copy)]
enum Message {
    Heartbeat(Stance),
    Word(View),
    Failure(View),
    Goodbye,
    Closed,
}

/// What a rank makes of a peer on another host. All but the first are wrong.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    Sound,
    ClosedMeansDead,
    EndedProcessSaidNothingMore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    EpochState(View),
    Forming(View),
    /// Its caller has an error, and has yet to recover.
    Failed,
    Voting,
    Evicted,
    Dead,
}

pub(super) struct Node {
    council: Council,
    pub phase: Phase,
    told: Option<Stance>,
    mail: Vec<(usize, Message)>,
    /// A newcomer gives up unless its first attempt works.
    is_new: bool,
    stopped: bool,
}

pub(super) struct World {
    rng: TestRng,
    pub nodes: Vec<Node>,
    /// By source and target.
    links: BTreeMap<(usize, usize), VecDeque<Message>>,
    /// By source: the targets that it does not reach for now.
    pub cut: Vec<RankSet>,
    pub installed: BTreeMap<u64, RankSet>,
    /// Those that have offered to leave.
    consenting: RankSet,
    /// By rank.
    pub hosts: Vec<usize>,
    /// The hosts are namespaces of one kernel, so ranks see each other's processes.
    pub one_kernel: bool,
    pub rule: Rule,
    /// By source: the targets that it will never reach again.
    reset: Vec<RankSet>,
    /// The steps after which a target notices such a reset, with its source.
    notices: Vec<(usize, (usize, usize))>,
    /// Two sets of ranks have both gone on.
    pub has_split: bool,
}

impl World {
    /// The last place is spare.
    pub fn new(seed: u64, num_initial: usize) -> Self {
        let view = View { epoch: 0, members: RankSet::all(num_initial) };
        let node = |rank| Node {
            council: Council::new(rank, num_initial + 1, view, view.members, LIMIT),
            phase: if rank < num_initial { Phase::EpochState(view) } else { Phase::Dead },
            told: None,
            mail: Vec::new(),
            is_new: false,
            stopped: false,
        };
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            nodes: (0..=num_initial).map(node).collect(),
            links: BTreeMap::new(),
            cut: vec![RankSet::default(); num_initial + 1],
            installed: BTreeMap::from([(0, view.members)]),
            consenting: RankSet::default(),
            hosts: vec![0; num_initial + 1],
            one_kernel: false,
            rule: Rule::Sound,
            reset: vec![RankSet::default(); num_initial + 1],
            notices: Vec::new(),
            has_split: false,
        }
    }

    /// With each founder's host. The spare has one of its own.
    pub fn on_hosts(seed: u64, hosts: &[usize]) -> Self {
        Self { hosts: [hosts, &[usize::MAX]].concat(), ..Self::new(seed, hosts.len()) }
    }

    /// Resets the connections between hosts that join `side` to the rest. The side notices at once,
    /// and the rest after `delay` steps, if ever.
    pub fn reset(&mut self, side: RankSet, delay: Option<usize>) {
        let all = self.ranks(|node| node.phase != Phase::Dead || node.told.is_some());
        for (a, b) in
            side.and(all).iter().flat_map(|a| all.without(side).iter().map(move |b| (a, b)))
        {
            if self.hosts[a] != self.hosts[b] && !self.reset[a].contains(b) {
                for ((from, to), delay) in [((b, a), Some(0)), ((a, b), delay)] {
                    self.reset[from] = self.reset[from].or(RankSet::of(to));
                    self.links.remove(&(from, to));
                    self.notices.extend(delay.map(|delay| (delay, (from, to))));
                }
            }
        }
    }

    fn pass_time(&mut self) {
        for (steps, link) in std::mem::take(&mut self.notices) {
            match steps.checked_sub(1) {
                Some(steps) => self.notices.push((steps, link)),
                None => self.links.entry(link).or_default().push_back(Message::Closed),
            }
        }
    }

    pub fn below(&mut self, count: usize) -> usize {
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
        let (stance, roster) = (node.council.stance(), node.council.roster());
        // News also goes to those that it evicts.
        if node.told.replace(stance) != Some(stance) {
            self.send(rank, self.living(), Message::Heartbeat(stance));
        } else if due {
            self.send(rank, roster, Message::Heartbeat(stance));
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
        let (Phase::EpochState(view) | Phase::Forming(view)) = node.phase else { return };
        let gives_up = node.is_new;
        node.phase = Phase::Failed;
        self.publish(rank, false);
        self.send(rank, view.members, Message::Failure(view));
        if gives_up {
            self.leave(rank);
        }
    }

    fn form(&mut self, rank: usize, view: View) {
        self.nodes[rank].phase = Phase::Forming(view);
        self.nodes[rank].council.consent(view);
        self.publish(rank, false);
        self.send(rank, view.members, Message::Word(view));
    }

    /// Checks what must hold of every view that is installed.
    fn install(&mut self, rank: usize, view: View) {
        let node = &mut self.nodes[rank];
        node.council.install(view);
        (node.phase, node.is_new) = (Phase::EpochState(view), false);
        self.has_split |= *self.installed.entry(view.epoch).or_insert(view.members) != view.members;
        let living = self.ranks(|node| node.phase != Phase::Dead && !node.council.is_evicted());
        let views = Vec::from_iter(self.installed.values().copied());
        for pair in views.windows(2) {
            let (before, after) = (pair[0], pair[1]);
            let dropped = before.without(after).and(living).without(self.consenting);
            let stayed = before.and(after).len();
            self.has_split |= stayed == 0 || (dropped.len() > 0 && 2 * stayed <= before.len());
        }
    }

    /// What the watcher thread does.
    fn listen(&mut self, rank: usize, hasty: bool) {
        self.nodes[rank].council.tick(TICK);
        for peer in
            RankSet::all(self.nodes.len()).filter(|peer| !self.cut[peer].contains(rank)).iter()
        {
            let count = if hasty || self.below(3) > 0 { usize::MAX } else { self.below(2) };
            let is_proof =
                self.hosts[peer] == self.hosts[rank] || self.rule == Rule::ClosedMeansDead;
            let (link, node) = (self.links.entry((peer, rank)).or_default(), &mut self.nodes[rank]);
            for message in link.drain(..count.min(link.len())) {
                match message {
                    Message::Heartbeat(stance) => node.council.hear(peer, stance),
                    Message::Goodbye => node.council.bury(peer, Proof::Goodbye),
                    Message::Closed if is_proof => node.council.bury(peer, Proof::LocalClose),
                    Message::Closed => node.council.disconnect(peer),
                    other => node.mail.push((peer, other)),
                }
            }
        }
        let ended = self.ranks(|node| node.phase == Phase::Dead && self.one_kernel);
        let proof = match self.rule {
            Rule::EndedProcessSaidNothingMore => Proof::LocalClose,
            _ => Proof::ProcessEnded,
        };
        let council = &mut self.nodes[rank].council;
        for peer in council.living().without(council.hears()).and(ended).iter() {
            council.bury(peer, proof);
        }
    }

    /// Takes what has come, and acts on it. A hasty caller recovers at once.
    fn step(&mut self, rank: usize, hasty: bool) {
        if self.nodes[rank].stopped || self.nodes[rank].phase == Phase::Dead {
            return;
        }
        self.listen(rank, hasty);
        let recovers = hasty || self.below(4) == 0;
        let node = &mut self.nodes[rank];
        match node.phase {
            Phase::EpochState(view) | Phase::Forming(view) => {
                let has_word = |peer| {
                    node.mail.iter().any(|mail| matches!(*mail, (from, Message::Word(of)) if (from, of) == (peer, view)))
                };
                let is_complete = view.members.without(RankSet::of(rank)).iter().all(has_word);
                let is_told = node
                    .mail
                    .iter()
                    .any(|mail| matches!(mail.1, Message::Failure(of) if of == view));
                // A rank that has left ends the epoch only when a caller waits for it.
                let misses_one = recovers && node.council.left().and(view.members).len() > 0;
                if node.phase == Phase::Forming(view)
                    && (is_complete || node.council.installed() == view)
                {
                    self.install(rank, view);
                } else if is_told || misses_one || node.council.trouble().is_some() {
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
        let Phase::EpochState(view) = self.nodes[self.living().first()?].phase else { return None };
        let is_well = |node: &Node| node.phase == Phase::EpochState(view) && !node.stopped;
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
                self.leave(rank);
            } else {
                council.enter(next);
                self.form(rank, next);
            }
        }
        self.consenting = self.consenting.or(leavers.and(view.members));
    }

    /// The ranks agree to take in the spare. If `may_miss`, any may miss the last word of that.
    pub fn admit(&mut self, may_miss: bool) {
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
            if may_miss && rank != spare && self.below(8) == 0 {
                self.fail(rank);
                self.send(rank, RankSet::of(spare), Message::Closed);
            } else {
                self.nodes[rank].council.enter(next);
                self.form(rank, next);
            }
        }
    }

    pub fn run(&mut self, steps: usize, hasty: bool) {
        for _ in 0..steps {
            self.pass_time();
            for rank in 0..self.nodes.len() {
                if hasty || self.below(5) > 0 {
                    self.step(rank, hasty);
                }
            }
        }
    }

    pub fn mishap(&mut self) {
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
            _ => self.admit(true),
        }
    }

    /// The same, or a reset, or the end of a whole host or of the ranks that have gone on.
    pub fn mishap_between_hosts(&mut self) {
        let count = self.nodes.len();
        let (host, some) = (self.below(count), RankSet(self.below(1 << count) as u64));
        let host = RankSet::all(count).filter(|rank| self.hosts[rank] == self.hosts[host]);
        let delay = [None, Some(0), Some(3), Some(20)][self.below(4)];
        match self.below(10) {
            0 | 1 => self.reset(host, delay),
            2 => self.reset(some, delay),
            3 => host.iter().for_each(|rank| self.kill(rank)),
            4 => {
                let latest = *self.installed.values().last().unwrap();
                latest.and(some).iter().for_each(|rank| self.leave(rank));
                latest.without(RankSet::of(count - 1)).iter().for_each(|rank| self.kill(rank));
            }
            _ => self.mishap(),
        }
    }

    pub fn running(&self) -> RankSet {
        self.ranks(|node| matches!(node.phase, Phase::EpochState(_)))
    }

    pub fn split(&mut self, side: RankSet) {
        let other = RankSet(!side.0);
        (0..)
            .zip(&mut self.cut)
            .for_each(|(rank, cut)| *cut = if side.contains(rank) { other } else { side });
    }

    pub fn heal(&mut self) {
        self.cut.fill(RankSet::default());
        self.nodes.iter_mut().for_each(|node| node.stopped = false);
    }

    /// The one view that runs, and all of whose members run it.
    pub fn settled(&self) -> Option<View> {
        let (&epoch, &members) = self.installed.last_key_value()?;
        let view = View { epoch, members };
        let others = self.living().without(members);
        let is_settled = self.ranks(|node| node.phase == Phase::EpochState(view)) == members
            && others == self.ranks(|node| node.phase == Phase::Evicted);
        (is_settled && !self.has_split).then_some(view)
    }
}
