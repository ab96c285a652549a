//! One rank's trace. Only its header is held; each use reads the events again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::json::{self, Stop};
use crate::harness::error::{Error, Result};

const FORMAT: u64 = 1;
const MAX_WORLD_SIZE: u64 = 1 << 16;
/// The largest time in nanoseconds, about 36 years. It keeps sums of times from overflowing.
const MAX_TIME: f64 = (1u64 << 60) as f64;

#[derive(Debug)]
pub(crate) struct Trace {
    pub path: PathBuf,
    /// The file stays open, since a job that is still running may put another at the path.
    file: File,
    pub rank: usize,
    pub world_size: usize,
    /// The epochs that the recording covers; all, if the header does not say.
    pub epochs: RangeInclusive<u64>,
    /// The origin of the events' times, in nanoseconds since 1970.
    pub base: i64,
    /// The start of the first slice and the end of the last, in nanoseconds since 1970.
    pub span: Option<(i64, i64)>,
    pub header: Value,
}

/// The fields of a trace event that describe an operation.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event")]
struct Event {
    cat: Value,
    name: Value,
    ts: Value,
    dur: Value,
    args: Option<Args>,
}

/// An operation's arguments. They are `Value`s, since other events may use the same names for
/// values of any type.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase", expecting = "an event's args")]
pub(crate) struct Args {
    pub bytes: Value,
    pub epoch: Value,
    pub seq: Value,
    pub slot: Value,
    #[serde(rename = "Src Rank")]
    pub src_rank: Value,
    #[serde(rename = "Dst Rank")]
    pub dst_rank: Value,
    #[serde(rename = "Waited for")]
    pub waited_for: Value,
    #[serde(rename = "Wait ns")]
    wait_ns: Value,
    finished: Value,
}

/// An operation on a channel. Its times are nanoseconds since 1970.
pub(crate) struct Op {
    /// The index among the trace's events.
    pub position: usize,
    pub name: String,
    pub args: Args,
    pub began: i64,
    pub ready: i64,
    pub ended: i64,
    pub finished: bool,
}

pub(crate) fn nanoseconds(microseconds: &Value) -> Option<i64> {
    Some((microseconds.as_f64()? * 1000.0).clamp(-MAX_TIME, MAX_TIME).round() as i64)
}

impl Event {
    /// A slice's start and end, in nanoseconds since the trace's base.
    fn span(&self) -> Option<(i64, i64)> {
        let start = nanoseconds(&self.ts)?;
        Some((start, start + nanoseconds(&self.dur)?.max(0)))
    }

    fn into_op(self, position: usize, base: i64) -> Option<Op> {
        let (start, end) = self.span()?;
        let args = self.args.filter(|_| self.cat == "ebuf_op")?;
        let Value::String(name) = self.name else { return None };
        let (began, duration) = (base + start, end - start);
        Some(Op {
            position,
            name,
            began,
            ready: began + args.wait_ns.as_i64()?.clamp(0, duration),
            ended: began + duration,
            finished: args.finished == true,
            args,
        })
    }
}

impl Trace {
    /// Opens a trace, and checks the whole file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::check(path).map_err(|reason| Error::Usage(format!("{}: {reason}", path.display())))
    }

    fn check(path: &Path) -> Result<Self, String> {
        if !path.metadata().map_err(|error| error.to_string())?.is_file() {
            return Err("it is not a plain file".into());
        }
        let file = File::open(path).map_err(|error| error.to_string())?;
        let mut span = None;
        let (header, outcome) = json::read(&file, &mut |event: Event| {
            if let Some((start, end)) = event.span() {
                let (first, last) = span.unwrap_or((start, end));
                span = Some((start.min(first), end.max(last)));
            }
            Ok(())
        });
        let header = Value::Object(header);
        match (&header["elasticBuffer"]["format"], outcome) {
            (_, Err(Stop::Damage(reason))) => return Err(reason),
            (Value::Null, _) => return Err("it is not a trace of elastic-buffer".into()),
            (format, _) if *format != FORMAT => {
                return Err(format!("its format is {format}, but this ebuf reads format {FORMAT}"));
            }
            (_, Err(Stop::Shape(reason))) => return Err(format!("it is malformed: {reason}")),
            _ => {}
        }
        let number = |value: &Value, key: &str, limit: u64| {
            value[key]
                .as_u64()
                .filter(|&number| number < limit)
                .ok_or(format!("its {key} is missing or out of range"))
        };
        let world_size = number(&header["distributedInfo"], "world_size", MAX_WORLD_SIZE)?;
        let base = number(&header, "baseTimeNanoseconds", 1 << 62)? as i64;
        let [first, last] = [0, 1].map(|end| header["elasticBuffer"]["epochs"][end].as_u64());
        let mut trace = Self {
            path: path.into(),
            file,
            rank: 0,
            world_size: world_size as usize,
            epochs: first.unwrap_or(0)..=last.unwrap_or(u64::MAX),
            base,
            span: span.map(|(first, last)| (base + first, base + last)),
            header,
        };
        if !trace.is_merged() {
            trace.rank = number(&trace.header["distributedInfo"], "rank", world_size)? as usize;
        }
        Ok(trace)
    }

    /// What the library adds to Kineto's header.
    pub fn extras(&self) -> &Value {
        &self.header["elasticBuffer"]
    }

    pub fn is_merged(&self) -> bool {
        self.extras().get("merged").is_some()
    }

    /// The id of the recorded buffer, which the format makes optional.
    pub(crate) fn id(&self) -> Option<&str> {
        self.extras()["id"].as_str()
    }

    /// The id of the job. It counts only beside an [`id`](Self::id), which tells the job's buffers
    /// apart.
    pub(crate) fn job(&self) -> Option<&str> {
        self.id().and(self.extras()["job"].as_str())
    }

    /// The buffer's name, which may be any text.
    pub(crate) fn name(&self) -> Option<&str> {
        self.extras()["name"].as_str()
    }

    /// The job's number for a rank slot's holder when the trace was written. A newcomer has none,
    /// and knows none.
    pub(crate) fn job_rank(&self, rank: usize) -> Option<usize> {
        let number = self.extras()["job_ranks"][rank].as_u64()?;
        (number < MAX_WORLD_SIZE).then_some(number as usize)
    }

    /// The host and the process that made the recording.
    pub(crate) fn process(&self) -> Option<&str> {
        self.extras()["process"].as_str()
    }

    /// Calls `visit` with each event's index and the event.
    pub(crate) fn each_event<E: DeserializeOwned>(
        &self,
        mut visit: impl FnMut(usize, E) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut count = 0;
        let (_, outcome) = json::read(&self.file, &mut |event| {
            count += 1;
            visit(count - 1, event)
        });
        outcome.map_err(|stop| match stop {
            Stop::Visit(error) => error,
            Stop::Shape(reason) | Stop::Damage(reason) => {
                io::Error::other(format!("{}: {reason}", self.path.display()))
            }
        })
    }

    /// Calls `visit` for each operation. Those of one channel come in the order of their starts.
    pub(crate) fn each_op(&self, mut visit: impl FnMut(Op)) -> Result<()> {
        self.each_event(|position, event: Event| {
            event.into_op(position, self.base).into_iter().for_each(&mut visit);
            Ok(())
        })
        .map_err(|error| Error::Usage(error.to_string()))
    }

    /// The arguments of the first operation of each name.
    pub fn first_args(&self) -> Result<BTreeMap<String, Value>> {
        let mut first = BTreeMap::new();
        self.each_event(|_, event: Map<String, Value>| {
            let mut event = Value::Object(event);
            if let Some(name) = event["name"].as_str().filter(|_| event["cat"] == "ebuf_op") {
                first.entry(name.into()).or_insert_with(|| event["args"].take());
            }
            Ok(())
        })
        .map_err(|error| Error::Usage(error.to_string()))?;
        Ok(first)
    }
}
