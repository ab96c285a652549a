//! `ebuf doctor` in a job: each host's settings, and each pair's speed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use elastic_buffer::Group;

use serde::Serialize;

use super::local::plan_in_words;
use super::machine::{self, Machine};
use super::rates::{Streams, count_for, max_inflight_for};
use crate::harness::device::TestDevice;
use crate::harness::error::{Error, Result};
use crate::harness::files::write_json;
use crate::harness::host_sync::{HostSync, gather};
use crate::harness::job::JobOptions;
use crate::harness::pings::{PairTimes, Pinger};
use crate::harness::topology::Topology;

/// The time for the streams of all pairs together. `PAIR_TIME` is the most for one pair.
const WHOLE_TIME: Duration = Duration::from_secs(20);
const PAIR_TIME: Duration = Duration::from_millis(500);
/// The most ranks of which every pair is timed.
const MAX_RANKS_FOR_ALL_PAIRS: usize = 64;

/// Each rank is timed with those that are so many ranks after it. In a large job those are the
/// next one, which is usually on its host, and one that is half the job away.
fn steps(num_ranks: usize) -> Vec<usize> {
    match num_ranks {
        ..=MAX_RANKS_FOR_ALL_PAIRS => (1..num_ranks).collect(),
        _ => vec![1, num_ranks / 2],
    }
}

/// The ranks that `rank` is timed with, in either direction, in order.
fn peers_of(rank: usize, num_ranks: usize) -> Vec<usize> {
    let both_ways = |step| [rank + step, rank + num_ranks - step].map(|it| it % num_ranks);
    BTreeSet::from_iter(steps(num_ranks).into_iter().flat_map(both_ways)).into_iter().collect()
}

/// The options of `ebuf doctor` in a job.
#[derive(Clone, Debug)]
pub struct ClusterCheck {
    /// The back end and the routes.
    pub job: JobOptions,
    /// The size of a message.
    pub bytes: usize,
    /// The rate that each pair must reach alone.
    pub min_gb_per_s: Option<f64>,
    /// The file for the findings.
    pub json: Option<PathBuf>,
}

#[derive(Serialize)]
struct Pair {
    from: usize,
    to: usize,
    route: String,
    relays: Vec<usize>,
    link: Option<String>,
    alone_gb_per_s: f64,
    together_gb_per_s: f64,
    round_trip_us: f64,
}

#[derive(Default, Serialize)]
struct Findings {
    ok: bool,
    bytes: usize,
    ranks: Topology,
    /// Each rank's host.
    machines: Vec<Machine>,
    /// What calls are planned for.
    plan: Vec<(&'static str, String)>,
    pairs: Vec<Pair>,
    warnings: Vec<String>,
    problems: Vec<String>,
}

impl ClusterCheck {
    /// Runs this rank's part, and returns the exit code. Rank 0 prints and writes the findings.
    pub fn run(&self, group: &Group) -> u8 {
        self.findings(group).0
    }

    /// Like `run`, with the findings too.
    pub(crate) fn findings(&self, group: &Group) -> (u8, serde_json::Value) {
        let (sync, mut findings) =
            (HostSync::new(group), Findings { bytes: self.bytes, ..Default::default() });
        let save = |findings: &Findings| {
            self.json
                .iter()
                .filter(|_| group.rank() == 0)
                .try_for_each(|path| write_json(path, findings))
        };
        let device = sync.all_ok(save(&findings).and_then(|()| self.job.open(group)));
        let _ = sync.all_ok(device.and_then(|device| self.run_on(&*device, &sync, &mut findings)));
        let failures = sync.take_failures();
        findings.problems.extend(failures.errors);
        findings.ok = findings.problems.is_empty();
        findings.problems.extend(save(&findings).err().map(|error| error.to_string()));
        if failures.prints {
            findings.print();
        }
        (
            failures.exit_code.max(u8::from(!findings.problems.is_empty())),
            serde_json::json!(findings),
        )
    }

    fn run_on(
        &self,
        device: &dyn TestDevice,
        sync: &HostSync<'_>,
        findings: &mut Findings,
    ) -> Result<()> {
        let group = sync.group;
        if gather(group, &self.bytes)?.iter().any(|&bytes| bytes != self.bytes) {
            return Err(Error::Usage("the ranks differ in --bytes".into()));
        }
        findings.machines = gather(group, &Machine::here())?;
        let name = |rank: usize| format!("rank {rank}");
        let machines = findings.machines.iter().enumerate();
        findings.warnings =
            machine::differences(machines.clone().map(|(rank, machine)| (name(rank), machine)));
        findings.problems.extend(machines.filter_map(|(rank, machine)| {
            Some(format!("{}: {}", name(rank), machine.memlock_problem()?))
        }));

        let pinger = Pinger::new(
            device,
            group,
            &self.job,
            (self.bytes, max_inflight_for(self.bytes)),
            peers_of(group.rank(), group.num_ranks()),
        )?;
        findings.ranks = Topology::of(group, &pinger.buffer, &self.job)?;
        findings.plan = plan_in_words(&with_backend!(&pinger.buffer, |buffer, _| buffer.plan())?);
        let outcome = self.measure(&pinger, device, sync, &findings.ranks);
        findings.pairs = sync.all_ok(outcome.inspect_err(|_| pinger.buffer.abort()))?;
        for &Pair { from, to, alone_gb_per_s: rate, .. } in &findings.pairs {
            if let Some(least) = self.min_gb_per_s.filter(|&least| rate < least) {
                let [from, to] = [from, to].map(|rank| findings.ranks.name(rank));
                findings.problems.push(format!("{from} to {to} has {rate:.3} GB/s, below {least}"));
            }
        }
        Ok(())
    }

    fn measure(
        &self,
        pinger: &Pinger<'_>,
        device: &dyn TestDevice,
        sync: &HostSync<'_>,
        topology: &Topology,
    ) -> Result<Vec<Pair>> {
        let (rank, count) = (pinger.buffer.rank(), topology.ranks.len());
        let streams = sync.all_ok(Streams::new(device, &pinger.buffer, topology, self.bytes))?;
        pinger.run()?;
        let medians = |times: Vec<PairTimes>| times.iter().map(|times| times.median_us).collect();
        // The lower rank of a pair has its time.
        let trips = sync.all_gather(Ok(medians(pinger.times(topology))))?;
        let round_trip_us = |low: usize, high: usize| {
            let between = peers_of(low, count).into_iter().filter(|it| (low..high).contains(it));
            trips[low][between.count()]
        };
        let time = PAIR_TIME.min(WHOLE_TIME / (count * (steps(count).len() + 1)) as u32);
        let rates =
            |to, from, messages| sync.all_gather(Ok(vec![streams.run(to, from, messages)?]));

        let mut pairs = Vec::new();
        for step in steps(count) {
            let first = pairs.len();
            for (from, to) in (0..count).map(|from| (from, (from + step) % count)) {
                let alone = |messages| {
                    Ok::<_, Error>(
                        rates(
                            (rank == from).then_some(to),
                            (rank == to).then_some(from),
                            messages,
                        )?[from][0],
                    )
                };
                let source = &topology.ranks[from];
                pairs.push(Pair {
                    from,
                    to,
                    route: source.routes[to].clone(),
                    relays: source.relays[to].clone(),
                    link: source.links[to].clone(),
                    alone_gb_per_s: alone(count_for(
                        time,
                        alone(max_inflight_for(self.bytes))?,
                        self.bytes,
                    ))?,
                    together_gb_per_s: 0.0,
                    round_trip_us: round_trip_us(from.min(to), from.max(to)),
                });
            }
            // All ranks send and receive at once, each with the ranks that are `step` away.
            let slowest =
                pairs[first..].iter().map(|pair| pair.alone_gb_per_s).fold(f64::MAX, f64::min);
            let all = rates(
                Some((rank + step) % count),
                Some((rank + count - step) % count),
                count_for(time, slowest, self.bytes),
            )?;
            pairs[first..]
                .iter_mut()
                .zip(all)
                .for_each(|(pair, rate)| pair.together_gb_per_s = rate[0]);
        }
        pairs.sort_by_key(|pair| (pair.from, pair.to));
        Ok(pairs)
    }
}

impl Findings {
    fn print(&self) {
        for (rank, machine) in self.ranks.ranks.iter().zip(&self.machines) {
            let versions: Vec<_> = machine
                .versions
                .iter()
                .map(|(what, version)| format!("{what} {version}"))
                .collect();
            let memlock = machine
                .memlock_bytes
                .map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
            let gpudirect = if rank.gpudirect { " with GPUDirect" } else { "" };
            say!(
                "{}: {}{gpudirect}, memlock {memlock}, {}",
                self.ranks.name(rank.rank),
                rank.device,
                versions.join(", ")
            );
        }
        self.plan.iter().for_each(|(topic, text)| say!("{topic}: {text}"));
        if !self.pairs.is_empty() {
            say!("from   to route   alone GB/s  together  round trip us  link");
        }
        for Pair {
            from,
            to,
            route,
            relays,
            link,
            alone_gb_per_s,
            together_gb_per_s,
            round_trip_us,
        } in &self.pairs
        {
            let through = if relays.is_empty() {
                String::new()
            } else {
                format!(", through ranks {relays:?}")
            };
            let link = link.as_deref().unwrap_or("-");
            say!(
                "{from:4} {to:4} {route:7} {alone_gb_per_s:10.3} {together_gb_per_s:9.3} {round_trip_us:14.1}  {link}{through}"
            );
        }
        self.warnings.iter().for_each(|warning| esay!("WARNING: {warning}"));
        self.problems.iter().for_each(|problem| esay!("PROBLEM: {problem}"));
    }
}
