//! `ebuf trace summary`: how long each operation took, and for whom the ranks waited.

use std::collections::BTreeMap;
use std::fmt;

use super::Traces;
use super::percentile::{Histogram, Percentile};
use super::ranks::Holder;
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
type Waits<K> = BTreeMap<K, (usize, f64)>;

fn add_waits<K: Ord>(waits: &mut Waits<K>, peer: K, (count, milliseconds): (usize, f64)) {
    let sum = waits.entry(peer).or_default();
    *sum = (sum.0 + count, sum.1 + milliseconds);
}

/// The most lines on the ranks that were waited for, and on failures and other notes.
const MAX_WAIT_LINES: usize = 16;
const MAX_PROBLEM_LINES: usize = 24;

/// A rank of a buffer, with its job rank where that is known and to be shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(usize, Option<usize>);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)?;
        self.1.map_or(Ok(()), |job_rank| write!(f, " (job rank {job_rank})"))
    }
}

impl Traces {
    /// The text of the summary: a part for each buffer, and then the waits of all together.
    pub fn summary(&self) -> Result<String> {
        let (mut parts, mut all_waits) = (Vec::new(), Waits::new());
        for (number, buffer) in self.buffers.iter().enumerate() {
            let (text, waits) = self.buffer_summary(number)?;
            parts.push(match self.is_plain() {
                true => text,
                false => format!("== {}\n{text}", buffer.heading()),
            });
            for (Rank(rank, job_rank), sum) in waits {
                add_waits(&mut all_waits, Holder::new(number, rank, job_rank), sum);
            }
        }
        if self.buffers.len() > 1 {
            let lines = wait_lines(&all_waits, |&holder| self.holder_name(holder));
            parts.push(format!("== all buffers\n{}", lines.join("\n")));
        }
        Ok(parts.join("\n\n"))
    }

    fn buffer_summary(&self, buffer: usize) -> Result<(String, Waits<Rank>)> {
        let mut totals = BTreeMap::<String, Totals>::new();
        let (mut waits, mut problems, is_plain) = (Waits::new(), Vec::new(), self.is_plain());
        let rank_in = |trace: &Trace, rank| Rank(rank, trace.job_rank(rank).filter(|_| !is_plain));
        for index in self.buffers[buffer].traces.clone() {
            let trace = &self.traces[index];
            let ours = format!("{}{}", rank_in(trace, trace.rank), self.since(index));
            let error = trace.extras()["error"].as_str();
            problems.extend(error.map(|error| format!("{ours} failed: {}", sanitize(error))));
            let notes = trace.extras()["notes"].as_array().into_iter().flatten();
            let notes = notes.filter_map(|note| note.as_str());
            problems.extend(notes.map(|note| format!("{ours}: {}", sanitize(note))));
            trace.each_op(|op| {
                // A newcomer may have taken the peer's rank slot since, so its own trace knows best.
                let peer = op.args.waited_for.as_u64().map(|peer| {
                    let theirs = self.during(buffer, peer as usize, op.args.epoch.as_u64());
                    rank_in(&self.traces[theirs.unwrap_or(index)], peer as usize)
                });
                // An unfinished operation lasts to the trace's end, whenever its wait was over.
                if let Some(peer) = peer.filter(|peer| op.finished && peer.0 != trace.rank) {
                    add_waits(&mut waits, peer, (1, times(&op).1 as f64 / 1e6));
                }
                match op.finished {
                    true => totals.entry(op.name.clone()).or_default().add(&op),
                    false => problems.push(unfinished_line(&ours, &op, peer)),
                }
            })?;
            problems.extend(dropped_lines(&ours, trace));
        }
        if problems.len() > MAX_PROBLEM_LINES {
            let more = problems.split_off(MAX_PROBLEM_LINES).len();
            problems.push(format!("and {more} more such lines: summarise fewer files to see them"));
        }
        let operations = operation_lines(self.of(buffer), &totals)?.join("\n");
        let rest = [wait_lines(&waits, Rank::to_string), problems].concat().join("\n");
        Ok((format!("{operations}\n\n{rest}"), waits))
    }
}

fn operation_lines(traces: &[Trace], totals: &BTreeMap<String, Totals>) -> Result<Vec<String>> {
    let wanted = |Totals { wholes, waits, .. }: &Totals| {
        [wholes.percentile(50), wholes.percentile(99), waits.percentile(50)]
    };
    let mut percentiles: BTreeMap<_, _> =
        totals.iter().map(|(name, totals)| (name, wanted(totals))).collect();
    for trace in traces {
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
    let head = "operation     count   median us      p99 us  median wait us      GB/s  GB/s moving";
    let lines = totals.iter().map(|(name, totals)| totals.line(name, &percentiles[name]));
    Ok([head.into()].into_iter().chain(lines).collect())
}

fn wait_lines<K>(waits: &Waits<K>, name: impl Fn(&K) -> String) -> Vec<String> {
    let mut waits: Vec<_> = waits.iter().map(|(peer, &sum)| (name(peer), sum)).collect();
    waits.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let all: f64 = waits.iter().map(|(_, (_, total))| total).sum();
    let Some((slowest, _)) = waits.first().filter(|_| all > 0.0) else {
        return vec!["No rank waited for another.".into()];
    };
    let head = "waited for";
    let width = waits.iter().map(|(peer, _)| peer.chars().count()).fold(head.len(), usize::max);
    let mut lines = vec![format!("{head:width$}   operations    total ms   share")];
    lines.extend(waits.iter().take(MAX_WAIT_LINES).map(|(peer, (count, total))| {
        format!("{peer:width$} {count:12} {total:11.3} {:6.0}%", 100.0 * total / all)
    }));
    if waits.len() > MAX_WAIT_LINES {
        lines.push(format!("and {} more ranks, each for less", waits.len() - MAX_WAIT_LINES));
    }
    lines.push(format!("The others waited longest for {slowest}."));
    lines
}

fn unfinished_line(rank: &str, op: &Op, peer: Option<Rank>) -> String {
    let peer = peer.map(|peer| format!(", after waiting for {peer}"));
    let (name, number) = (sanitize(&op.name), &op.args.seq);
    format!("{rank} did not finish {name} number {number}{}", peer.unwrap_or_default())
}

fn dropped_lines(rank: &str, trace: &Trace) -> impl Iterator<Item = String> {
    let counts = trace.extras()["dropped"].as_object().into_iter().flatten();
    counts.filter(|(_, count)| **count != 0).map(move |(what, count)| {
        format!("{rank} dropped its oldest {count} {}", sanitize(what).replace('_', " "))
    })
}
