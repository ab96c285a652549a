//! Turns one rank's recording into trace events: those that PyTorch's Kineto would write, and a
//! track for each channel that shows each operation's wait.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::time::ClockId;
use serde_json::{Value, json};

use super::annotations::Span;
use super::chrome::{Document, Flow, Slice, Track};
use super::cupti::ForeignKernel;
use crate::base::{Label, RingBuffer, offset_from, read_clock};
use crate::runtime::Launch;

/// The trace format's version. Raise it when a change would mislead `ebuf trace`, which must go on
/// reading the old versions.
const FORMAT: u32 = 1;
/// The track of kernels whose stream is unknown: a kernel cannot tell where its graph is replayed.
const GRAPH_TID: u64 = 4_500_000;
const FIRST_CHANNEL_TID: u64 = GRAPH_TID + 1;

/// One operation on one channel, as the device recorded it.
pub(crate) struct Op {
    pub name: &'static str,
    pub kernel: String,
    pub channel: usize,
    pub token: u64,
    pub in_graph: bool,
    pub began: u64,
    pub ready: Option<u64>,
    pub ended: Option<u64>,
    /// Blocks, and threads in each.
    pub grid: (u32, u32),
    /// For a send on a FIFO: the messages that were in flight before it.
    pub in_flight: Option<u64>,
    /// The trace event's arguments, as a JSON object.
    pub args: Value,
}

/// Everything that one rank has recorded, on the host's clock.
#[derive(Default)]
pub(crate) struct Timeline {
    pub span: Range<u64>,
    /// The id is the same on all ranks of a buffer, and differs between buffers.
    pub buffer_id: [u8; 16],
    /// The id is the same for all buffers of a job, on their newcomers too.
    pub job_id: [u8; 16],
    pub label: Label,
    /// The host's name and the process's id, which tell a spare from the rank that it replaced.
    pub process: String,
    /// The epoch in which the recording began.
    pub first_epoch: u64,
    /// The start time and the number of each later epoch.
    pub later_epochs: Vec<(u64, u64)>,
    pub rank: usize,
    pub num_ranks: usize,
    pub backend: &'static str,
    /// An entry of `deviceProperties`.
    pub device: Value,
    pub ordinal: u64,
    pub channel_names: Vec<String>,
    pub ops: Vec<Op>,
    pub dropped_ops: u64,
    pub launches: RingBuffer<Launch>,
    pub annotations: RingBuffer<Span>,
    pub foreign: RingBuffer<ForeignKernel>,
    /// Why some events are missing.
    pub notes: Vec<String>,
    pub error: Option<String>,
    /// Whether to use the names that HolisticTraceAnalysis recognises.
    pub hta_names: bool,
}

/// What the kernel of an eager call needs to know of its launch.
struct Launched {
    correlation: u64,
    stream: Option<u64>,
    at: u64,
    /// The launch's index among the document's slices.
    slice: usize,
}

struct TraceBuilder<'a> {
    timeline: &'a Timeline,
    document: Document,
    correlations: u64,
}

impl Timeline {
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let document = Document { origin: self.span.start, ..Default::default() };
        let mut builder = TraceBuilder { timeline: self, document, correlations: 0 };
        builder.add_annotations();
        let launched = builder.add_host_calls();
        builder.add_kernels(&launched);
        builder.add_foreign_kernels();
        self.ops.iter().for_each(|op| builder.add_op(op));
        builder.document.write(&self.header(path), path)
    }

    fn header(&self, path: &Path) -> Value {
        let base = self.span.start.wrapping_sub(offset_from(|| read_clock(ClockId::Realtime)));
        json!({
            "schemaVersion": 1,
            "deviceProperties": [self.device],
            "distributedInfo": {"backend": "elastic-buffer", "rank": self.rank, "world_size": self.num_ranks},
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": base,
            "traceName": path.to_string_lossy(),
            "elasticBuffer": {
                "format": FORMAT,
                "id": hex::encode(self.buffer_id),
                "name": self.label.name,
                "job": hex::encode(self.job_id),
                "job_ranks": self.label.job_ranks,
                "process": self.process,
                "epochs": [self.first_epoch, self.epoch_at(u64::MAX)],
                "backend": self.backend,
                "error": self.error,
                "notes": self.notes,
                "dropped": {
                    "operations": self.dropped_ops,
                    "launches": self.launches.dropped,
                    "annotations": self.annotations.dropped,
                    "other_kernels": self.foreign.dropped,
                },
            },
        })
    }

    fn epoch_at(&self, time: u64) -> u64 {
        let begun = self.later_epochs.partition_point(|&(began, _)| began <= time);
        self.later_epochs[..begun].last().map_or(self.first_epoch, |&(_, number)| number)
    }

    /// An operation that has not ended lasts to the end of the trace.
    fn span_of(&self, op: &Op) -> Range<u64> {
        op.began..op.ended.unwrap_or(self.span.end).max(op.began)
    }
}

impl TraceBuilder<'_> {
    fn add(
        &mut self,
        track: Track,
        category: &'static str,
        name: &str,
        span: Range<u64>,
        args: Value,
    ) -> &mut Slice {
        let index = self.document.slices.len();
        self.document.slices.push(Slice {
            track,
            category,
            name: name.into(),
            span,
            args,
            flow: None,
        });
        &mut self.document.slices[index]
    }

    fn track(&mut self, pid: u64, process: &str, tid: u64, name: impl FnOnce() -> String) -> Track {
        let track = Track { pid, tid };
        let Timeline { label, rank, .. } = self.timeline;
        self.document.process_names.entry(pid).or_insert_with(|| label.prefix(*rank) + process);
        self.document.track_names.entry(track).or_insert_with(name);
        track
    }

    fn thread_track(&mut self, thread: u64) -> Track {
        // In a container a process may have the number of a GPU.
        let pid = u64::from(std::process::id());
        let pid = if pid == self.timeline.ordinal { FIRST_CHANNEL_TID } else { pid };
        self.track(pid, "host", thread, || format!("thread {thread}"))
    }

    fn device_track(&mut self, tid: u64, name: impl FnOnce() -> String) -> Track {
        let timeline = self.timeline;
        self.track(
            timeline.ordinal,
            timeline.device["name"].as_str().unwrap_or_default(),
            tid,
            name,
        )
    }

    fn next_correlation(&mut self) -> u64 {
        self.correlations += 1;
        self.correlations
    }

    fn add_annotations(&mut self) {
        let timeline = self.timeline;
        for Span { label, thread, began, ended } in &timeline.annotations.items {
            let track = self.thread_track(*thread);
            let fields = label.fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
            self.add(
                track,
                "user_annotation",
                &label.name,
                *began..ended.unwrap_or(timeline.span.end),
                fields,
            );
        }
    }

    fn add_host_calls(&mut self) -> HashMap<u64, Launched> {
        let timeline = self.timeline;
        let mut calls = BTreeMap::<u64, Launch>::new();
        for launch in &timeline.launches.items {
            calls.entry(launch.token).or_insert_with(|| launch.clone()).span.end = launch.span.end;
        }
        let launcher = match timeline.backend {
            _ if timeline.hta_names => "cudaLaunchKernel",
            "cuda" => "cuLaunchKernelEx",
            _ => "run kernel",
        };
        let add = |Launch { name, token, call_began, span, thread, stream }| {
            let (track, correlation) = (self.thread_track(thread), self.next_correlation());
            let args = json!({"External id": correlation, "Captured": stream.is_none()});
            self.add(track, "cpu_op", &format!("ebuf::{name}"), call_began..span.end, args);
            let launched =
                Launched { correlation, stream, at: span.start, slice: self.document.slices.len() };
            let args = json!({"External id": correlation, "correlation": correlation});
            self.add(track, "cuda_runtime", launcher, span, args);
            (token, launched)
        };
        calls.into_values().map(add).collect()
    }

    /// Adds one kernel slice for each call, however many launches it took. A `send_recv` call has
    /// two operations.
    fn add_kernels(&mut self, launched: &HashMap<u64, Launched>) {
        let timeline = self.timeline;
        let mut ops: Vec<_> = timeline.ops.iter().collect();
        ops.sort_by_key(|op| (op.token, op.began));
        let same_call = |a: &&Op, b: &&Op| {
            a.token == b.token && a.channel != b.channel && b.began <= timeline.span_of(a).end
        };
        for call in ops.chunk_by(same_call) {
            let (first, ends) = (call[0], call.iter().map(|op| timeline.span_of(op).end));
            let span = first.began..ends.max().unwrap_or(first.began);
            let launch = launched.get(&first.token).filter(|_| !first.in_graph);
            let correlation =
                launch.map_or_else(|| self.next_correlation(), |launch| launch.correlation);
            let stream = launch.and_then(|launch| launch.stream);
            let track = match stream {
                Some(stream) => self.device_track(stream, || format!("stream {stream}")),
                None => self.device_track(GRAPH_TID, || "graph replays".into()),
            };
            let (blocks, threads) = first.grid;
            let mut args = json!({
                "device": timeline.ordinal,
                "stream": track.tid,
                "correlation": correlation,
                "grid": [blocks, 1, 1],
                "block": [threads, 1, 1],
            });
            let name = match call {
                [_] => {
                    for (key, value) in first.args.as_object().into_iter().flatten() {
                        args[key] = value.clone();
                    }
                    &first.kernel
                }
                _ => "ebuf_pipeline_send_recv",
            };
            let prefix = if timeline.hta_names { "ncclKernel_" } else { "" };
            // Perfetto loses an arrow that ends before it starts.
            let span = span.start.max(launch.map_or(0, |launch| launch.at))..span.end;
            self.add(track, "kernel", &format!("{prefix}{name}"), span, args).flow =
                launch.map(|_| Flow::To(correlation));
            if let Some(launch) = launch {
                self.document.slices[launch.slice].flow = Some(Flow::From(correlation));
            }
        }
    }

    fn add_foreign_kernels(&mut self) {
        let timeline = self.timeline;
        for ForeignKernel { name, span, stream, grid, block } in &timeline.foreign.items {
            if span.end < timeline.span.start {
                continue;
            }
            let track = self.device_track(u64::from(*stream), || format!("stream {stream}"));
            let (device, correlation) = (timeline.ordinal, self.next_correlation());
            let args = json!({"device": device, "stream": stream, "correlation": correlation, "grid": grid, "block": block});
            self.add(track, "kernel", name, span.clone(), args);
        }
    }

    fn add_op(&mut self, op: &Op) {
        let timeline = self.timeline;
        let channel = &timeline.channel_names[op.channel];
        let track = self.device_track(FIRST_CHANNEL_TID + op.channel as u64, || channel.clone());
        let Range { start, end } = timeline.span_of(op);
        let ready = op.ready.unwrap_or(end).clamp(start, end);
        let mut args = op.args.clone();
        args["Wait ns"] = (ready - start).into();
        args["Epoch"] = timeline.epoch_at(start).into();
        args["In graph"] = op.in_graph.into();
        args["Finished"] = op.ended.is_some().into();
        self.add(track, "ebuf_op", op.name, start..end, args);
        self.add(track, "ebuf_phase", "wait", start..ready, json!({}));
        if op.ready.is_some() {
            self.add(track, "ebuf_phase", "move", ready..end, json!({}));
        }
        if let Some(found) = op.in_flight {
            let sample = |time, value| (track.pid, format!("window: {channel}"), time, value);
            self.document.counters.push(sample(ready, found));
            self.document.counters.extend(op.ended.map(|ended| sample(ended, found + 1)));
        }
    }
}
