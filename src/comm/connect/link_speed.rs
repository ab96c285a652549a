//! Measuring the link to the mapped peers, and agreeing on what calls are planned for.
//!
//! A kernel reads each peer's control region, and writes zeros to it. That region is new and zeroed,
//! and no kernel uses it yet.

use std::mem::offset_of;
use std::time::Duration;

use bytemuck::bytes_of;

use super::SETUP;
use super::network::Network;
use crate::base::{Deadline, Result};
use crate::coll::{Link, LinkKind, LinkSpeed};
use crate::device::Grid;
use crate::memory::{EpochMemory, Region};
use crate::protocol::{Kernel, abi};

/// No further peer is measured after this time.
const TIME_LIMIT: Duration = Duration::from_millis(80);
/// The best try counts, since the first warms the TLB and another process may disturb any.
const TRIES: usize = 3;
const TRANSFER_BYTES: usize = 8 << 20;
const NUM_LOADS: usize = 64;
const ALL_COOPS: Grid = Grid::new(512, 32);
const ONE_COOP: Grid = Grid::new(1, 1);

/// The link of a first epoch in which all ranks have mapped each other. This is collective.
pub(super) fn agree_on_link(memory: &EpochMemory, network: &Network<'_>) -> Result<Link> {
    let (infos, on_host) = (network.peer_infos, memory.layout().on_host);
    if let Some(given) = infos.values().filter_map(|it| it.link_speed).reduce(LinkSpeed::worse) {
        return Ok(Link::measured(given, on_host));
    }
    let gpu = &infos[memory.rank].device.uuid;
    if !on_host && infos.values().all(|it| it.device.uuid == *gpu) {
        return Ok(Link::typical(if gpu.is_some() {
            LinkKind::OneGpu
        } else {
            LinkKind::HostMemory
        }));
    }
    // Each rank starts with the one after it, so that all links are busy, and none twice.
    let mut peers = infos.ranks().to_vec();
    peers.sort_by_key(|&peer| peer <= memory.rank);
    peers.retain(|&peer| peer != memory.rank && (on_host || infos[peer].device.uuid != *gpu));
    let deadline = Deadline::after(TIME_LIMIT);
    let in_time = |&(index, _): &(usize, usize)| index == 0 || deadline.remaining().is_some();
    let speeds = peers.into_iter().enumerate().take_while(in_time);
    let ours: Result<Vec<_>> = speeds.map(|(_, peer)| measure(memory, peer)).collect();
    let all = network.membership.all_gather(SETUP, ours)?;
    let worst = all.values().flatten().copied().reduce(LinkSpeed::worse);
    Ok(worst.map_or(Link::typical(LinkKind::Pinned), |speed| Link::measured(speed, on_host)))
}

fn measure(memory: &EpochMemory, peer: usize) -> Result<LinkSpeed> {
    let best_ns = |what, count, grid| {
        let mut tries = (0..TRIES).map(|_| probe_ns(memory, peer, (what, count), grid));
        tries.try_fold(u64::MAX, |best, ns| ns.map(|ns| ns.clamp(1, best)))
    };
    let narrow = |value: u64| value.clamp(1, u32::MAX.into()) as u32;
    let mb_per_s = |what| {
        best_ns(what, TRANSFER_BYTES / abi::PIECE_BYTES, ALL_COOPS)
            .map(|ns| narrow(TRANSFER_BYTES as u64 * 1000 / ns))
    };
    Ok(LinkSpeed {
        latency_ns: narrow(best_ns(abi::PROBE_LATENCY, NUM_LOADS, ONE_COOP)? / NUM_LOADS as u64),
        write_mb_per_s: mb_per_s(abi::PROBE_WRITES)?,
        read_mb_per_s: mb_per_s(abi::PROBE_READS)?,
    })
}

/// Runs `probe_link`, and gives the time of its slowest block.
fn probe_ns(
    memory: &EpochMemory,
    peer: usize,
    (what, count): (u64, usize),
    grid: Grid,
) -> Result<u64> {
    let (persistent, device) = (&memory.persistent, &memory.device);
    // These addresses are written anew before any kernel reads them.
    let (times, times_bytes) =
        (persistent.at(offset_of!(abi::StateRegion, bounds)), grid.coops * size_of::<u64>());
    const _: () = assert!(ALL_COOPS.coops * 8 <= size_of::<abi::StoredBounds>());
    persistent.write(times, &vec![0; times_bytes])?;
    let args = abi::ProbeArgs {
        address: memory.at(peer, Region::Control, 0),
        times,
        num_pieces: (memory.layout().region_bytes(Region::Control) / abi::PIECE_BYTES) as u32,
        count: count as u32,
        what,
    };
    // SAFETY: these are its arguments, and `read` waits for its end.
    unsafe { device.launch(Kernel::ProbeLink, bytes_of(&args), grid, device.own_stream()) }?;
    let times: Vec<u64> = persistent.read(times..times + times_bytes as u64)?;
    Ok(times.into_iter().fold(0, u64::max))
}
