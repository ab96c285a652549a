//! Round trips of a small message between pairs of ranks.

use std::cell::RefCell;

use elastic_buffer::{DType, Group, Pipeline};
use serde::{Deserialize, Serialize};

use super::buffer::{Buffer, BufferConfig};
use super::device::{Span, TestDevice};
use super::error::Result;
use super::job::JobOptions;
use super::topology::Topology;

const BYTES: usize = 256;
/// A rank's round trips in one run, which are divided among its peers.
const TRIPS: usize = 256;
const BINS_PER_OCTAVE: f64 = 32.0;

/// A histogram of times in nanoseconds, accurate to about 2%, in bounded memory.
#[derive(Clone, Default)]
struct Histogram {
    bins: std::collections::BTreeMap<u32, u64>,
    worst: u64,
}

impl Histogram {
    fn add(&mut self, time: u64) {
        *self.bins.entry(((time as f64).log2() * BINS_PER_OCTAVE).ceil() as u32).or_default() += 1;
        self.worst = self.worst.max(time);
    }

    fn count(&self) -> u64 {
        self.bins.values().sum()
    }

    /// The time in microseconds that `fraction` of the times do not exceed.
    fn quantile(&self, fraction: f64) -> f64 {
        let (mut seen, wanted) = (0, fraction * self.count() as f64);
        let bin = self.bins.iter().find(|&(_, count)| {
            seen += count;
            seen as f64 >= wanted
        });
        let top = bin.map_or(0.0, |(&bin, _)| (f64::from(bin) / BINS_PER_OCTAVE).exp2());
        top.round().min(self.worst as f64) / 1000.0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PairTimes {
    pub ranks: [usize; 2],
    pub hosts: [String; 2],
    pub route: String,
    pub round_trips: u64,
    pub median_us: f64,
    pub p99_us: f64,
    pub worst_us: f64,
}

/// Times round trips, on a buffer of its own in which the pairs are pipeline peers. Call `run` any
/// number of times, and then `times`.
pub(crate) struct Pinger<'a> {
    device: &'a dyn TestDevice,
    peers: Vec<usize>,
    pub buffer: Buffer<'a>,
    message: Span,
    /// The times with each peer. Only the lower rank of a pair records them.
    times: RefCell<Vec<Histogram>>,
}

impl<'a> Pinger<'a> {
    /// This is collective, and each of `peers` must name this rank too. The buffer also holds
    /// `max_inflight` messages of `bytes`, for the caller's own use.
    pub fn new(
        device: &'a dyn TestDevice,
        group: &Group,
        job: &JobOptions,
        (bytes, max_inflight): (usize, usize),
        mut peers: Vec<usize>,
    ) -> Result<Self> {
        peers.retain(|&peer| peer != group.rank());
        let pipeline = Pipeline::new(bytes.max(BYTES), max_inflight).peers(peers.clone());
        let config =
            BufferConfig { pipeline: Some(pipeline), trace_bytes: Some(0), ..Default::default() };
        let buffer = Buffer::new(device, job, group, config)?;
        let times = vec![Histogram::default(); group.num_ranks()].into();
        Ok(Self { device, peers, buffer, message: device.alloc(BYTES)?, times })
    }

    /// Times every pair. Pairs that share no rank run at the same time.
    pub fn run(&self) -> Result<()> {
        let (device, buffer, rank, count) =
            (self.device, &self.buffer, self.buffer.rank(), self.buffer.num_ranks());
        let partners = (0..count).map(|turn| (turn + count - rank) % count);
        for peer in partners.filter(|peer| self.peers.contains(peer)) {
            let send = || buffer.pp_send(&self.message.tensor(DType::U8), peer);
            let receive = || buffer.pp_recv(&mut self.message.tensor(DType::U8), peer);
            // The first trip only synchronises the two ranks.
            for trip in 0..=(TRIPS / count).max(1) {
                if rank > peer {
                    receive().and_then(|()| send())?;
                    continue;
                }
                device.stamp(0)?;
                send().and_then(|()| receive())?;
                device.stamp(1)?;
                let stamps = device.stamps()?;
                if trip > 0 {
                    self.times.borrow_mut()[peer].add(stamps[1].saturating_sub(stamps[0]));
                }
            }
            buffer.synchronize()?;
        }
        Ok(())
    }

    /// The times of all runs so far, for the pairs in which this rank is the lower.
    pub fn times(&self, topology: &Topology) -> Vec<PairTimes> {
        let (rank, ranks) = (self.buffer.rank(), &topology.ranks);
        let summary = |(peer, times): (usize, &Histogram)| PairTimes {
            ranks: [rank, peer],
            hosts: [rank, peer].map(|rank| ranks[rank].host.clone()),
            route: ranks[rank].routes[peer].clone(),
            round_trips: times.count(),
            median_us: times.quantile(0.5),
            p99_us: times.quantile(0.99),
            worst_us: times.quantile(1.0),
        };
        self.times
            .borrow()
            .iter()
            .enumerate()
            .filter(|(_, times)| times.count() > 0)
            .map(summary)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_close_and_the_worst_is_exact() {
        let mut times = Histogram::default();
        (1..=1000).for_each(|time| times.add(1000 * time));
        assert!((500.0..511.0).contains(&times.quantile(0.5)));
        assert!((990.0..=1000.0).contains(&times.quantile(0.99)));
        assert_eq!(times.quantile(1.0), 1000.0);
    }
}
