//! Hooks for this project's tests. Nothing here is a supported interface.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::buffer::ElasticBuffer;
use super::builder::Builder;
use super::job::Job;
use crate::base::Result;
use crate::coll::{Link, LinkKind};
use crate::device::Backend;
use crate::memory::Region;
use crate::protocol::abi;

impl<B: Backend> Builder<'_, B> {
    /// Starts every channel's counter at `count` instead of 0.
    pub fn first_count(mut self, count: u64) -> Self {
        self.first_count = count;
        self
    }

    /// How long work may run on a failed buffer, unreported, before it is stopped.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.local_config.trap_grace = grace;
        self
    }

    /// The length of the proxy's queue, rounded up to a power of two.
    pub fn queue_depth(mut self, depth: u16) -> Self {
        self.queue_depth = usize::from(depth).next_power_of_two();
        self
    }

    /// Acts as if this rank's GPU had no peer access.
    pub fn without_peer_access(mut self) -> Self {
        self.local_config.uses_peer_access = false;
        self
    }

    /// Plans for a typical link of this kind.
    pub fn link(mut self, kind: LinkKind) -> Self {
        self.local_config.link_speed = Link::typical(kind).speed;
        self
    }

    /// Acts as if this rank could not map these peers' memory, not even what is on the host.
    pub fn unmappable(mut self, peers: &[usize]) -> Self {
        self.local_config.unmappable = peers.iter().copied().collect();
        self
    }

    /// Acts as if these peers' memory could be mapped, but an IOMMU dropped this rank's writes.
    pub fn lost_writes(mut self, peers: &[usize]) -> Self {
        self.local_config.lost_writes = peers.iter().copied().collect();
        self
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// How many bytes of payload this rank has sent to a proxied peer.
    pub fn proxied_bytes(&self, peer: usize) -> u64 {
        self.epoch_state()
            .ok()
            .and_then(|epoch| Some(epoch.runtime.proxy.as_ref()?.sent_bytes(peer)))
            .unwrap_or(0)
    }

    /// Stops reading and writing these peers' control connections, for all buffers, until a later call leaves them
    /// out.
    pub fn cut_off(&self, peers: &[usize]) {
        self.comm.control().mute(peers.iter().copied().collect());
    }

    /// How many receives are parked now, and on how many queues the next one may park.
    pub fn parked_receives(&self) -> Result<(usize, usize)> {
        let runtime = &self.epoch_state()?.runtime;
        let all = || runtime.layout().receive_channels().map(|channel| runtime.progress(channel));
        let may_park = all().filter(|it| it.park_credit.load(Relaxed) > 0).count();
        Ok((all().filter(|it| it.parked_code() != 0).count(), may_park))
    }

    /// How many packets in this rank's memory have the flag of message number `sequence`, and how
    /// many words of the collectives' packets are not clear.
    pub fn count_packets(&self, sequence: u32) -> Result<(usize, usize)> {
        let memory = &self.epoch_state()?.runtime.memory;
        let read = |region, first| {
            let [start, end] = [first, memory.layout().region_bytes(region)]
                .map(|at| memory.at(self.rank(), region, at));
            memory.persistent.read::<u64>(start..end).map(Vec::into_iter)
        };
        let messages = read(Region::Control, memory.layout().message_packets_offset())?;
        let flagged =
            messages.filter(|word| word >> 32 == abi::packet_flag(sequence.into()) >> 32).count();
        Ok((flagged, read(Region::Packets, 0)?.filter(|&word| word != 0).count()))
    }
}

impl Job {
    /// Closes this rank's connections without a word, as its death would.
    pub fn crash(&self) {
        self.0.crash();
    }
}
