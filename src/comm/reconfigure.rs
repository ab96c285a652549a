//! A change that the ranks make on purpose. All that can refuse it comes before the epoch ends.

use std::sync::Arc;

use super::communicator::Seat;
use super::config::Terms;
use super::connect::peer_info::{check_mutual, versioned};
use super::init::status_page;
use super::join::Welcome;
use super::recover::{Past, is_about_members};
use crate::api::Epoch;
use crate::base::{Deadline, Error, ErrorKind, RankSet, Result, check_rank, lock};
use crate::bootstrap::wire::Connection;
use crate::bootstrap::{Directory, UniqueId, join, random};
use crate::device::SharedMemory;
use crate::membership::Membership;
use crate::memory::{Layout, Slots};
use crate::message::Running;

const CHANGE: &str = "change";

/// What a [`Change`](crate::Change) holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wish {
    pub slots: Option<(usize, usize)>,
    pub collectives_bytes: Option<usize>,
    pub max_tokens: Option<usize>,
    pub peers: Option<Vec<usize>>,
    pub newcomers: Vec<(usize, UniqueId)>,
    pub leavers: Vec<usize>,
}

impl Wish {
    /// The parts that all ranks must agree on.
    fn words(&self) -> String {
        let leavers = std::collections::BTreeSet::from_iter(&self.leavers);
        let parts = [
            self.slots.map(|(bytes, window)| format!("pipeline({bytes}, {window})")),
            self.collectives_bytes.map(|bytes| format!("collectives({bytes})")),
            self.max_tokens.map(|tokens| format!("moe_max_tokens({tokens})")),
            (!self.newcomers.is_empty()).then(|| join::describe(&self.newcomers)),
            (!leavers.is_empty()).then(|| format!("remove({leavers:?})")),
        ];
        format!("change({})", Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }

    /// The next epoch's terms, and its ranks.
    fn apply(&self, mut terms: Terms, layout: &Layout, rank: usize) -> Result<(Terms, RankSet)> {
        let (before, demand) = (layout.demand, &mut terms.charter.demand);
        let parts = [
            ("a pipeline", self.slots.is_some() || self.peers.is_some(), before.slots.window),
            ("collectives", self.collectives_bytes.is_some(), before.collectives_bytes),
            ("MoE", self.max_tokens.is_some(), before.slabs.batches),
        ];
        if let Some((part, ..)) =
            parts.into_iter().find(|&(_, changes, built)| changes && built == 0)
        {
            return Err(Error::invalid(format!(
                "the buffer was built without {part}, which a change cannot add"
            )));
        }
        if let Some((max_tensor_bytes, window)) = self.slots {
            demand.slots = Slots { max_tensor_bytes, window, ..before.slots };
            demand.slots.check()?;
            terms.division = (terms.division.0 + 1, demand.slots);
        }
        demand.collectives_bytes = self.collectives_bytes.unwrap_or(before.collectives_bytes);
        demand.slabs.max_tokens = self.max_tokens.unwrap_or(before.slabs.max_tokens);
        demand.check()?;
        let by_host = terms.habits.iter().any(|habits| habits.hosts.is_some())
            && before.has_cells_for_hosts();
        if self.collectives_bytes == Some(0) || (by_host && !demand.has_cells_for_hosts()) {
            let bytes = demand.collectives_bytes;
            return Err(Error::invalid(format!(
                "collectives of {bytes} bytes are too few for the job's calls"
            )));
        }
        if let Some(peers) = &self.peers {
            peers.iter().try_for_each(|&peer| check_rank(peer, before.num_ranks))?;
            terms.places[rank].ports.declare(peers)?;
        }
        Ok((terms, self.members(layout)?))
    }

    fn members(&self, layout: &Layout) -> Result<RankSet> {
        self.leavers.iter().try_for_each(|&leaver| layout.check_active(leaver))?;
        let stayers = layout.active.without(self.leavers.iter().copied().collect());
        if stayers.len() == 0 {
            return Err(Error::invalid(
                "a change cannot remove every rank: drop the buffer instead",
            ));
        }
        for (index, &(rank, id)) in self.newcomers.iter().enumerate() {
            check_rank(rank, layout.demand.num_ranks)?;
            let clash =
                self.newcomers[..index].iter().find(|other| other.0 == rank || other.1 == id);
            return Err(Error::invalid(match clash {
                _ if layout.active.contains(rank) => {
                    format!("rank {rank} is active, so its place is not free")
                }
                Some(&(other, _)) if other == rank => format!("rank {rank} is admitted twice"),
                Some((other, _)) => format!(
                    "ranks {other} and {rank} are admitted with one id: each newcomer needs its own"
                ),
                None => continue,
            }));
        }
        Ok(stayers.or(self.newcomers.iter().map(|&(rank, _)| rank).collect()))
    }
}

impl Seat {
    pub fn change(&self, wish: &Wish) -> Result<Epoch> {
        let (mut past, running, rank) = (lock(&self.past), self.running()?, self.rank());
        let (membership, layout, active) =
            (&running.membership, running.memory.layout(), running.memory.layout().active);
        let one_at_a_time = lock(&running.host_call);
        running.check_awake()?;
        let current = Terms { division: running.division(), ..past.terms.clone() };
        let applied =
            running.await_dictionaries(CHANGE).and_then(|()| wish.apply(current, layout, rank));
        let ours = applied.as_ref().map_err(Error::clone).map(|(terms, members)| {
            (
                wish.words(),
                terms.places[rank].ports.wanted.filter(|_| members.contains(rank)).and(*members),
            )
        });
        let all = membership.exchange(CHANGE, ours)?;
        all.check_alike(
            |(words, _)| words.clone(),
            |ours, peer, theirs| ErrorKind::CallMismatch { ours, peer, theirs },
        )?;
        check_mutual(&all, |(_, peers)| *peers)?;
        let (terms, members) = applied?;

        // Messages go along with their pair, unless that or the slots change.
        let would_be_lost =
            |from: usize, to: usize| wish.slots.is_some() || !all[from].1.contains(to);
        running.await_empty_lanes(CHANGE, would_be_lost)?;
        let at_rest = self.come_to_rest(&running).and_then(|()| running.hold_pipeline(CHANGE));
        let no_messages = membership.together(CHANGE, at_rest)?;
        running.await_empty_lanes(CHANGE, would_be_lost)?;
        let stays = members.contains(rank);
        let next = Layout { direct: layout.direct, ..terms.layout(rank, members) };
        let ballast = if stays { self.take_ballast(layout, &next) } else { Ok(Vec::new()) };
        let room = ballast.and_then(|ballast| Ok((ballast, status_page(layout, self.timeout())?)));
        let (ballast, (status, status_file)) = membership.together(CHANGE, room)?;
        drop(ballast);
        let newcomers =
            self.gather_newcomers(membership, &past.directory, wish, (&terms, members))?;

        let (number, control) = (membership.view().epoch + 1, self.control());
        control.adjourn(false);
        drop((one_at_a_time, no_messages));
        drop(running);
        if !stays {
            self.withdraw(&mut past)?;
            let (lost, joined) =
                (active.without(members).to_vec(), members.without(active).to_vec());
            return Ok(Epoch {
                number,
                active: members.to_vec(),
                lost,
                joined,
                queues: Vec::new(),
            });
        }
        let membership = control.advance(members, newcomers, status);
        let terms = self.wind_up(&mut past).map(|()| Some(terms));
        match self.attempt(&mut past, membership, status_file, terms) {
            Err(error) if !is_about_members(&error) => self.undo(&mut past, wish).and(Err(error)),
            outcome => outcome,
        }
    }

    /// The last step that can refuse a change. Gives a connection to each newcomer, unless this
    /// rank leaves.
    fn gather_newcomers(
        &self,
        membership: &Membership,
        directory: &Directory,
        wish: &Wish,
        (terms, members): (&Terms, RankSet),
    ) -> Result<Vec<(usize, Connection)>> {
        let stayers = members.and(membership.view().members);
        let (stays, control) = (stayers.contains(self.rank()), self.control());
        let newcomers = if stays { &wish.newcomers[..] } else { &[] };
        let welcome = versioned(Welcome::new(membership.view(), members, terms, &self.home));
        let connections = welcome.and_then(|welcome| {
            let deadline = Deadline::after(self.timeout());
            join::knock(newcomers, (directory, stayers), welcome, deadline, || membership.check())
        });
        let ready = connections.as_ref().map(drop).map_err(Error::clone);
        control.offer_to_leave((!stays).then_some(stayers));
        // Those who do not knock must outwait those who do.
        if let Err(error) =
            membership.exchange_within(CHANGE, ready, self.timeout().saturating_mul(2))
        {
            for (_, connection) in connections.iter().flatten() {
                membership.turn_away(connection, members, &error);
            }
            if membership.check().is_ok() {
                control.offer_to_leave(None);
            }
            return Err(error);
        }
        connections
    }

    /// After an error that all ranks have: goes back to the terms that they had. A rank that has
    /// gone meanwhile is the caller's to hear of, and to recover from.
    fn undo(&self, past: &mut Past, wish: &Wish) -> Result<()> {
        let before = past.reported;
        let Some(&peer) = self.convene(past)?.lost.first() else { return Ok(()) };
        past.reported = before;
        let loss = match wish.leavers.contains(&peer) {
            true => ErrorKind::PeerLeft { peer, call: "undoing a change".into() },
            false => ErrorKind::PeerLost { peer },
        };
        Err(self.running()?.membership.fail(loss.into()))
    }

    /// Waits for the queued calls, and for graphs.
    fn come_to_rest(&self, running: &Running) -> Result<()> {
        running.drain(CHANGE, self.timeout())?;
        if !self.home.device.quiesce(self.timeout())? {
            return Err(running.still_busy(CHANGE, self.timeout()));
        }
        running.check_batches(CHANGE)
    }

    /// As much memory as the next epoch needs beyond this one's, to show that it is there.
    fn take_ballast(&self, now: &Layout, next: &Layout) -> Result<Vec<Arc<dyn Send + Sync>>> {
        let (device, mut ballast) = (&self.home.device, Vec::<Arc<dyn Send + Sync>>::new());
        let bytes = next.device_bytes().saturating_sub(now.device_bytes());
        if bytes > 0 {
            device.check_room(bytes)?;
            let reservation = device.reserve(bytes, u128::from_ne_bytes(random()?), true)?;
            reservation.pages.create(0..bytes)?;
            ballast.push(reservation.pages);
        }
        let bytes = next.pinned_bytes().saturating_sub(now.pinned_bytes());
        if bytes > 0 {
            ballast.push(Arc::new(SharedMemory::create(bytes)?.0));
        }
        Ok(ballast)
    }
}
