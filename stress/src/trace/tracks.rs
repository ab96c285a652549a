//! Gives each trace's events their processes, tracks and flow ids in the merged timeline.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::Traces;
use super::ranks::Holder;

/// Above any process's number, since Perfetto shows a track with that number first.
const FIRST_TID: usize = 1_000_000;

/// Maps each trace's ids to numbers that no other trace uses.
#[derive(Default)]
struct Renumbering {
    used: usize,
    /// The current trace's ids, and their numbers.
    numbers: HashMap<String, usize>,
}

impl Renumbering {
    fn after(used: usize) -> Self {
        Self { used, ..Default::default() }
    }

    fn of(&mut self, id: String) -> usize {
        *self.numbers.entry(id).or_insert_with(|| {
            self.used += 1;
            self.used
        })
    }
}

/// Each rank of the job becomes one process, whose tracks are numbered and named by buffer. In
/// [plain](Traces::is_plain) traces each rank keeps its two processes, the host and the device.
///
/// Call [`begin`](Self::begin) for each trace in order, and then [`place`](Self::place) for its
/// events.
pub(super) struct Tracks<'a> {
    traces: &'a Traces,
    /// Sorted. Their processes are numbered from 1.
    holders: Vec<Holder>,
    pids: Renumbering,
    tids: Renumbering,
    flows: Renumbering,
    /// The current trace's process, unless it keeps its own.
    pid: Option<usize>,
    /// What goes before the current trace's names.
    prefix: String,
}

impl<'a> Tracks<'a> {
    /// The flow ids up to `num_arrows` are taken.
    pub fn new(traces: &'a Traces, num_arrows: usize) -> Self {
        let holders = BTreeSet::from_iter((0..traces.traces.len()).map(|it| traces.holder(it)));
        Self {
            traces,
            holders: holders.into_iter().filter(|_| !traces.is_plain()).collect(),
            pids: Renumbering::default(),
            tids: Renumbering::after(FIRST_TID),
            flows: Renumbering::after(num_arrows),
            pid: None,
            prefix: String::new(),
        }
    }

    /// The events that name the ranks' processes.
    pub fn process_names(&self) -> impl Iterator<Item = Value> {
        self.holders.iter().zip(1..).map(|(&holder, pid): (_, usize)| {
            let name = self.traces.holder_name(holder);
            json!({"ph": "M", "name": "process_name", "ts": 0, "pid": pid, "tid": 0, "args": {"name": name}})
        })
    }

    pub fn begin(&mut self, index: usize) {
        for numbering in [&mut self.pids, &mut self.tids, &mut self.flows] {
            numbering.numbers.clear();
        }
        let traces = self.traces;
        let rank = format!("rank {}{}: ", traces.traces[index].rank, traces.since(index));
        self.pid = self.holders.binary_search(&traces.holder(index)).ok().map(|at| at + 1);
        self.prefix = match self.pid {
            Some(_) => format!("{}, {rank}", traces.buffers[traces.buffer_of(index)].title),
            None => rank,
        };
    }

    /// Rewrites an event, which is an object. False if the merged timeline does without it.
    pub fn place(&mut self, event: &mut Value) -> bool {
        if let Some(id) = event.get_mut("id") {
            *id = self.flows.of(id.to_string()).into();
        }
        let names_process = event["ph"] == "M" && event["name"] == "process_name";
        let Some(pid) = self.pid else {
            if let Some(pid) = event.get_mut("pid") {
                *pid = self.pids.of(pid.to_string()).into();
            }
            if names_process {
                self.add_prefix(event, "/args/name");
            }
            return true;
        };
        if event["ph"] == "C" {
            self.add_prefix(event, "/name");
        } else {
            event["tid"] = self.tids.of(format!("{} {}", event["pid"], event["tid"])).into();
        }
        if event["ph"] == "M" && event["name"] == "thread_name" {
            self.add_prefix(event, "/args/name");
        }
        event["pid"] = pid.into();
        !names_process
    }

    fn add_prefix(&self, event: &mut Value, pointer: &str) {
        if let Some(Value::String(name)) = event.pointer_mut(pointer) {
            name.insert_str(0, &self.prefix);
        }
    }
}
