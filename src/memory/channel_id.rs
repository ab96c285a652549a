//! The numbering of a rank's channels.
//!
//! A channel is a sequence of calls that run one after another. Channel 0 is the collectives'. Then
//! come a send and a receive channel for each queue of each port (see `P2pPeers`), one for fetches,
//! two for each rank slot's window, and one for each MoE slab.

use std::fmt;
use std::ops::{Index, IndexMut};

use super::HOST_PAGE;
use super::layout::Layout;
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::{MoeOp, abi};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChannelId(usize);

impl ChannelId {
    pub const COLLECTIVES: Self = Self(0);

    /// The position of the channel's state in device memory, and its number in traces.
    pub fn index(self) -> usize {
        self.0
    }
}

/// A value for each channel.
pub(crate) struct PerChannel<T>(Vec<T>);

impl<T> PerChannel<T> {
    pub fn new(layout: &Layout, value: impl FnMut(ChannelId) -> T) -> Self {
        Self(layout.channels().map(value).collect())
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<ChannelId> for PerChannel<T> {
    type Output = T;

    fn index(&self, channel: ChannelId) -> &T {
        &self.0[channel.0]
    }
}

impl<T> IndexMut<ChannelId> for PerChannel<T> {
    fn index_mut(&mut self, channel: ChannelId) -> &mut T {
        &mut self.0[channel.0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

impl Direction {
    /// The name of the first or the second call on a named slot.
    pub fn slot_call(self, second: bool) -> &'static str {
        [["pp_acquire", "pp_commit"], ["pp_wait", "pp_release"]][self as usize][usize::from(second)]
    }
}

/// The two channels of one queue with one peer. Queue 0 is the FIFO, and n + 1 is named slot n.
#[derive(Clone, Copy)]
pub(crate) struct QueueChannels {
    pub peer: usize,
    pub queue: usize,
    pub send: ChannelId,
    pub recv: ChannelId,
}

impl QueueChannels {
    pub fn of(self, direction: Direction) -> ChannelId {
        [self.send, self.recv][direction as usize]
    }
}

/// What a channel is for.
#[derive(Clone, Copy)]
pub(crate) enum ChannelRole {
    Collectives,
    /// The fetches that need no peer's part.
    Fetches,
    Queue {
        direction: Direction,
        peer: usize,
        queue: usize,
    },
    Window {
        direction: Direction,
        peer: usize,
    },
    /// `op` is `None` if dispatch and combine share the slab.
    Moe {
        op: Option<MoeOp>,
        batch: usize,
    },
    /// The channel belongs to a port that has never had a peer.
    Unused,
}

impl fmt::Display for ChannelRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Collectives => f.write_str("collectives"),
            Self::Fetches => f.write_str("fetches"),
            Self::Unused => f.write_str("unused"),
            Self::Window { direction, peer } => {
                write!(f, "window {} rank {peer}", ["to", "from"][direction as usize])
            }
            Self::Moe { op, batch } => {
                write!(f, "{} of batch {batch}", op.map_or("dispatch and combine", MoeOp::name))
            }
            Self::Queue { direction, peer, queue } => {
                queue.checked_sub(1).map_or(Ok(()), |slot| write!(f, "slot {slot} "))?;
                write!(f, "{} rank {peer}", ["to", "from"][direction as usize])
            }
        }
    }
}

impl Layout {
    pub fn channels(&self) -> impl Iterator<Item = ChannelId> + use<> {
        (0..self.num_channels()).map(ChannelId)
    }

    /// `None` unless the peer has a port.
    pub fn queue_channels(&self, peer: usize, queue: usize) -> Option<QueueChannels> {
        let send = 1 + 2 * (self.ports.of(peer)? * self.num_queues() + queue);
        Some(QueueChannels { peer, queue, send: ChannelId(send), recv: ChannelId(send + 1) })
    }

    /// `queue_channels` for a caller's rank, which must be an active pipeline peer.
    pub fn linked_queue(&self, peer: usize, queue: usize) -> Result<QueueChannels> {
        self.check_active(peer)?;
        let channels = self.queue_channels(peer, queue).filter(|_| self.linked.contains(peer));
        Ok(channels.ok_or(ErrorKind::UndeclaredPeer { peer })?)
    }

    /// Every queue with every active pipeline peer.
    pub fn linked_queues(&self) -> impl Iterator<Item = QueueChannels> {
        self.linked.iter().flat_map(move |peer| {
            (0..self.num_queues()).filter_map(move |queue| self.queue_channels(peer, queue))
        })
    }

    /// The receive channel of every queue of every port, which are the same in all epochs.
    pub fn receive_channels(&self) -> impl Iterator<Item = ChannelId> + use<> {
        (1..=self.ports.count * self.num_queues()).map(|queue| ChannelId(2 * queue))
    }

    /// The FIFO with each active pipeline peer.
    pub fn linked_fifos(&self) -> impl Iterator<Item = QueueChannels> {
        self.linked_queues().filter(|channels| channels.queue == 0)
    }

    /// `None` if there is no heap, and so no table to fetch from.
    pub fn fetch_channel(&self) -> Option<ChannelId> {
        (self.sizes.heap_end() > 0).then(|| ChannelId(self.first_window_channel().0 - 1))
    }

    /// The window channels follow this one, in the order of `abi::window_channel`.
    pub fn first_window_channel(&self) -> ChannelId {
        ChannelId(self.slab_channel(0).0 - self.num_window_channels())
    }

    fn window_channels(&self, peer: usize) -> QueueChannels {
        let first = self.first_window_channel().0;
        let [send, recv] = [false, true]
            .map(|receives| ChannelId(first + abi::window_channel(peer as u32, receives) as usize));
        QueueChannels { peer, queue: 0, send, recv }
    }

    /// The window channel for a caller's rank, which must be active.
    pub fn window_channel(&self, peer: usize, direction: Direction) -> Result<ChannelId> {
        if self.sizes.windows_bytes == 0 {
            return Err(Error::invalid(
                "there is no room for send and recv: build the buffer with messages(bytes)",
            ));
        }
        self.check_active(peer).map(|()| self.window_channels(peer).of(direction))
    }

    /// The two window channels with each active rank, if there are windows.
    pub fn windows(&self) -> impl Iterator<Item = QueueChannels> {
        let peers = self.active.iter().filter(|_| self.sizes.windows_bytes > 0);
        peers.map(|peer| self.window_channels(peer))
    }

    /// Whether the rank can exchange messages with some rank, by a pipeline or a window.
    pub fn has_messages(&self) -> bool {
        self.linked_queues().chain(self.windows()).next().is_some()
    }

    pub fn slab_channel(&self, slab_index: usize) -> ChannelId {
        ChannelId(self.num_channels() - self.sizes.slabs.count() + slab_index)
    }

    /// The channel of each slab, in order.
    pub fn slab_channels(&self) -> impl Iterator<Item = ChannelId> {
        (0..self.sizes.slabs.count()).map(|slab_index| self.slab_channel(slab_index))
    }

    /// `slab_channel` for a caller's batch, which must exist.
    pub fn moe_channel(&self, op: MoeOp, batch: usize) -> Result<ChannelId> {
        match self.sizes.slabs.batches {
            0 => Err(Error::invalid("there is no room for MoE: build the buffer with moe(..)")),
            batches if batch >= batches => Err(Error::invalid(format!(
                "there is no batch {batch}: the MoE was built with batches({batches})"
            ))),
            _ => Ok(self.slab_channel(self.sizes.slabs.index(op, batch))),
        }
    }

    pub fn role(&self, channel: ChannelId) -> ChannelRole {
        let slabs = self.sizes.slabs;
        if let Some(slab_index) = channel.0.checked_sub(self.slab_channel(0).0) {
            let op = (!slabs.shared).then_some([MoeOp::Dispatch, MoeOp::Combine][slab_index % 2]);
            return ChannelRole::Moe { op, batch: slab_index / slabs.per_batch() };
        }
        if let Some(number) = channel.0.checked_sub(self.first_window_channel().0) {
            let direction = [Direction::Send, Direction::Recv][number % 2];
            return ChannelRole::Window { direction, peer: number / 2 };
        }
        if self.fetch_channel() == Some(channel) {
            return ChannelRole::Fetches;
        }
        let Some((port, queue, direction)) = self.port_of(channel) else {
            return ChannelRole::Collectives;
        };
        let peer = self.ports.peers.get(port);
        peer.map_or(ChannelRole::Unused, |&peer| ChannelRole::Queue { direction, peer, queue })
    }

    /// Where in the status page the collectives' channel, or a FIFO's, stages dictionaries.
    pub fn staging_offset(&self, channel: ChannelId) -> usize {
        self.port_of(channel).map_or(HOST_PAGE, |(port, _, direction)| {
            self.fifo_staging_offset(2 * port + direction as usize)
        })
    }

    /// The port, the queue and the direction of a channel before the fetches'. `None` for channel 0.
    fn port_of(&self, channel: ChannelId) -> Option<(usize, usize, Direction)> {
        let (index, queues) = (channel.0.checked_sub(1)?, self.num_queues());
        Some((
            index / 2 / queues,
            index / 2 % queues,
            [Direction::Send, Direction::Recv][index % 2],
        ))
    }
}
