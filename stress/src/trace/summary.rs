//! `ebuf trace summary`: how long each operation took, and for whom the ranks waited.

use std::collections::BTreeMap;

use super::Traces;
use super::percentile::{Histogram, Percentile};
use crate::harness::error::Result;
use crate::harness::trace_file::{Op, Trace};

/// Replaces the control characters in a file's text, so that it cannot control the terminal.
fn sanitize(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// An operation's whole time and its wait, in nanoseconds.
fn times(op: &Op) -> (u64, u64) {
    (op.ended.abs_diff(op.began), op.ready.abs_diff(op.began))
}

/// The totals of the finished operations of one name.
#[derive(Default)]
struct Totals {
    wholes: Histogram,
    waits: Histogram,
    whole_ns: f64,
    wait_ns: f64,
    bytes: f64,
}

impl Totals {
    fn add(&mut self, op: &Op) {
        let (whole, wait) = times(op);
        self.wholes.add(whole);
        self.waits.add(wait);
        self.whole_ns += whole as f64;
        self.wait_ns += wait as f64;
        // The calls on a named slot move nothing themselves.
        self.bytes += op.args.bytes.as_f64().filter(|_| op.args.slot.is_null()).unwrap_or(0.0);
    }

    fn line(&self, name: &str, percentiles: &[Percentile; 3]) -> String {
        let [median, p99, wait] = percentiles.each_ref().map(|found| found.value() as f64 / 1000.0);
        let rate = |time: f64| match self.bytes > 0.0 && time > 0.0 {
            true => format!("{:.2}", self.bytes / time),
            false => "-".into(),
        };
        format!(
            "{:10} {:8} {median:11.2} {p99:11.2} {wait:15.2} {:>9} {:>12}",
            sanitize(name),
            self.wholes.count(),
            rate(self.whole_ns),
            rate(self.whole_ns - self.wait_ns),
        )
    }
}

/// For each rank that was waited for: the number of operations, and the total milliseconds.
type Waits = BTreeMap<u64, (usize, f64)>;

impl Traces {
    /// The text of the summary.
    pub fn summary(&self) -> Result<String> {
        let mut totals = BTreeMap::<String, Totals>::new();
        let (mut waits, mut problems) = (Waits::new(), Vec::new());
        for trace in &self.traces {
            let (rank, error) = (trace.rank, trace.extras()["error"].as_str());
            problems.extend(error.map(|error| format!("rank {rank} failed: {}", sanitize(error))));
            trace.each_op(|op| {
                if let Some(peer) = op.args.waited_for.as_u64().filter(|&peer| peer != rank as u64)
                {
                    let (count, total) = waits.entry(peer).or_default();
                    (*count, *total) = (*count + 1, *total + times(&op).1 as f64 / 1e6);
                }
                match op.finished {
                    true => totals.entry(op.name.clone()).or_default().add(&op),
                    false => problems.push(unfinished_line(rank, &op)),
                }
            })?;
            problems.extend(dropped_lines(trace));
        }
        Ok([self.operation_lines(&totals)?, wait_lines(waits), problems].concat().join("\n"))
    }

    fn operation_lines(&self, totals: &BTreeMap<String, Totals>) -> Result<Vec<String>> {
        let wanted = |Totals { wholes, waits, .. }: &Totals| {
            [wholes.percentile(50), wholes.percentile(99), waits.percentile(50)]
        };
        let mut percentiles: BTreeMap<_, _> =
            totals.iter().map(|(name, totals)| (name, wanted(totals))).collect();
        for trace in &self.traces {
            trace.each_op(|op| {
                if let Some([median, p99, wait]) = percentiles.get_mut(&op.name)
                    && op.finished
                {
                    let (whole, waited) = times(&op);
                    median.add(whole);
                    p99.add(whole);
                    wait.add(waited);
                }
            })?;
        }
        let head =
            "operation     count   median us      p99 us  median wait us      GB/s  GB/s moving";
        let lines = totals.iter().map(|(name, totals)| totals.line(name, &percentiles[name]));
        Ok([head.into()].into_iter().chain(lines).collect())
    }
}

fn wait_lines(waits: Waits) -> Vec<String> {
    let mut waits: Vec<_> = waits.into_iter().collect();
    waits.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let all: f64 = waits.iter().map(|(_, (_, total))| total).sum();
    let Some((slowest, _)) = waits.first().filter(|_| all > 0.0) else {
        return vec!["\nNo rank waited for another.".into()];
    };
    let mut lines = vec!["\nwaited for   operations    total ms   share".into()];
    lines.extend(waits.iter().map(|(peer, (count, total))| {
        format!("rank {peer:<5} {count:12} {total:11.3} {:6.0}%", 100.0 * total / all)
    }));
    lines.push(format!("The others waited longest for rank {slowest}."));
    lines
}

fn unfinished_line(rank: usize, op: &Op) -> String {
    let peer = op.args.waited_for.as_u64().map(|peer| format!(", after waiting for rank {peer}"));
    let (name, number) = (sanitize(&op.name), &op.args.seq);
    format!("rank {rank} did not finish {name} number {number}{}", peer.unwrap_or_default())
}

fn dropped_lines(trace: &Trace) -> impl Iterator<Item = String> {
    let counts = trace.extras()["dropped"].as_object().into_iter().flatten();
    counts.filter(|(_, count)| **count != 0).map(|(what, count)| {
        format!(
            "rank {} dropped its oldest {count} {}",
            trace.rank,
            sanitize(what).replace('_', " ")
        )
    })
}
