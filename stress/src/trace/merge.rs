//! `ebuf trace merge`: one timeline of all ranks and buffers, with an arrow for each message.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use super::pairs::{Pairs, Part};
use super::tracks::Tracks;
use super::{Traces, align, same_run};
use crate::harness::error::{Error, Result};
use crate::harness::files::replace_file;
use crate::harness::trace_file::nanoseconds;

/// An end of a message's arrow.
struct ArrowEnd {
    /// The index of a trace, and of the slice in it on which the arrow starts or ends.
    slice: (usize, usize),
    id: usize,
    time: i64,
    is_start: bool,
}

/// All that must be known before the first event is written.
struct Plan<'a> {
    all: &'a Traces,
    /// Each trace's clock, and what is added to its times.
    clocks: Vec<usize>,
    shifts: Vec<i64>,
    base: i64,
    /// Sorted by slice.
    arrow_ends: Vec<ArrowEnd>,
}

impl<'a> Plan<'a> {
    fn new(all: &'a Traces) -> Result<Self> {
        let (pairs, clocks) = (Pairs::read(all)?, align::clocks(all));
        let shifts = align::shifts(&pairs, &clocks);
        let bases =
            all.traces.iter().zip(&shifts).map(|(trace, shift)| trace.base.saturating_add(*shift));
        let base = bases.min().unwrap_or(0);
        let mut plan = Self { all, clocks, shifts, base, arrow_ends: Vec::new() };
        pairs.messages().for_each(|(send, recv)| plan.add_arrow(send, recv));
        plan.arrow_ends.sort_unstable_by_key(|end| end.slice);
        Ok(plan)
    }

    /// Converts a time of the trace at `index` to the merged timeline.
    fn aligned(&self, index: usize, time: i64) -> i64 {
        time.saturating_add(self.shifts[index]).saturating_sub(self.base)
    }

    fn num_arrows(&self) -> usize {
        self.arrow_ends.len() / 2
    }

    /// Each end must lie inside its slice, and the arrow must not point backwards.
    fn add_arrow(&mut self, send: &Part, recv: &Part) {
        let inside = |part: &Part, time: i64| {
            let last = part.began.max(part.ended - 1);
            time.clamp(self.aligned(part.trace, part.began), self.aligned(part.trace, last))
        };
        let leaves = self.aligned(send.trace, send.ready);
        let to = inside(recv, self.aligned(recv.trace, recv.ready).max(leaves));
        let (from, id) = (inside(send, leaves.min(to.saturating_sub(1))), self.num_arrows() + 1);
        if from < to {
            for (part, time, is_start) in [(send, from, true), (recv, to, false)] {
                let slice = (part.trace, part.position);
                self.arrow_ends.push(ArrowEnd { slice, id, time, is_start });
            }
        }
    }

    /// Describes each clock that was moved.
    fn moved(&self) -> String {
        let a_trace_of_each =
            BTreeMap::from_iter(self.clocks.iter().zip(0..self.clocks.len()).rev());
        let describe = |index: usize| {
            let (name, since) =
                (self.all.holder_name(self.all.holder(index)), self.all.since(index));
            format!("; {name}{since} moved by {:.3} us", self.shifts[index] as f64 / 1000.0)
        };
        a_trace_of_each
            .into_values()
            .filter(|&index| self.shifts[index] != 0)
            .map(describe)
            .collect()
    }

    fn header(&self, output: &Path) -> Value {
        let traces = &self.all.traces;
        let job_size = traces.iter().filter_map(|trace| Some(trace.job_rank(trace.rank)? + 1));
        let world_size = traces.iter().map(|trace| trace.world_size).chain(job_size).max();
        let ranks = traces.iter().zip(&self.shifts).map(|(trace, shift)| {
            json!({"rank": trace.rank, "shift_ns": shift, "deviceProperties": trace.header["deviceProperties"], "elasticBuffer": trace.extras()})
        });
        json!({
            "schemaVersion": 1,
            "distributedInfo": {"backend": "elastic-buffer", "world_size": world_size},
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": self.base,
            "traceName": output.to_string_lossy(),
            "elasticBuffer": {"format": 1, "merged": ranks.collect::<Vec<_>>()},
        })
    }

    /// Writes the merged trace, and returns the number of events.
    fn write(&self, output: &Path, file: &mut dyn Write) -> io::Result<usize> {
        let header = self.header(output).to_string();
        write!(file, r#"{},"traceEvents":["#, header.strip_suffix('}').unwrap_or(&header))?;
        let (mut count, mut line) = (0, Vec::new());
        self.each_event(|event| {
            line.clear();
            line.extend(if count == 0 { "\n" } else { ",\n" }.as_bytes());
            serde_json::to_writer(&mut line, event)?;
            count += 1;
            file.write_all(&line)
        })?;
        file.write_all(b"\n]}\n").map(|()| count)
    }

    /// Visits the events of the merged timeline.
    fn each_event(&self, mut visit: impl FnMut(&Value) -> io::Result<()>) -> io::Result<()> {
        let mut tracks = Tracks::new(self.all, self.num_arrows());
        tracks.process_names().try_for_each(|event| visit(&event))?;
        let mut arrow_ends = self.arrow_ends.iter().peekable();
        for (index, trace) in self.all.traces.iter().enumerate() {
            tracks.begin(index);
            trace.each_event(|position, event: Map<String, Value>| {
                let mut event = Value::Object(event);
                if let Some(ts) = nanoseconds(&event["ts"]) {
                    event["ts"] = (self.aligned(index, trace.base + ts) as f64 / 1000.0).into();
                }
                if tracks.place(&mut event) {
                    visit(&event)?;
                }
                let Some(end) = arrow_ends.next_if(|end| end.slice == (index, position)) else {
                    return Ok(());
                };
                visit(&json!({
                    "ph": if end.is_start { "s" } else { "f" }, "bp": "e", "cat": "message", "name": "message",
                    "id": end.id, "pid": event["pid"], "tid": event["tid"], "ts": end.time as f64 / 1000.0,
                }))
            })?;
        }
        Ok(())
    }
}

impl Traces {
    /// Writes the timeline, with gzip if the name ends in `.gz`. Returns a line that describes it.
    pub fn merge(&self, output: &Path) -> Result<String> {
        let traces = &self.traces[..];
        let same_file = |path: &Path| {
            output
                .canonicalize()
                .is_ok_and(|output| path.canonicalize().is_ok_and(|path| path == output))
        };
        if let Some(trace) = traces.iter().find(|trace| same_file(&trace.path)) {
            return Err(Error::Usage(format!(
                "{} is the trace of rank {}: give another output",
                output.display(),
                trace.rank
            )));
        }
        let plan = Plan::new(self)?;
        let num_events = replace_file(output, &|file| {
            if !output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
                return plan.write(output, file);
            }
            let mut packed = BufWriter::new(GzEncoder::new(file, flate2::Compression::default()));
            let num_events = plan.write(output, &mut packed)?;
            packed.into_inner()?.finish().map(|_| num_events)
        })?;
        let moved = plan.moved();
        if !moved.is_empty()
            && traces[0].id().is_none()
            && same_run::different_runs_warning(traces).is_none()
        {
            esay!("warning: these traces have no id, so a rank that moved may be of another run");
        }
        let ranks =
            BTreeSet::from_iter((0..traces.len()).map(|it| self.holder_name(self.holder(it))));
        let buffers = match self.buffers.len() {
            1 => String::new(),
            count => format!("{count} buffers, "),
        };
        Ok(format!(
            "{}: {} ranks, {buffers}{num_events} events, {} messages{moved}",
            output.display(),
            ranks.len(),
            plan.num_arrows()
        ))
    }
}
