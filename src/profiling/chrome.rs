//! Writes events in the Chrome trace format, in a way that Perfetto loads without loss.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use serde_json::{Value, json};

use crate::base::thread_id;

/// The first id of the extra tracks, which is above any Linux thread id.
const FIRST_SPARE_TID: u64 = 5_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Track {
    pub pid: u64,
    pub tid: u64,
}

/// An end of a flow event, which is the arrow from a launch to its kernel.
#[derive(Clone, Copy)]
pub(crate) enum Flow {
    From(u64),
    To(u64),
}

pub(crate) struct Slice {
    pub track: Track,
    pub category: &'static str,
    pub name: String,
    pub span: Range<u64>,
    pub args: Value,
    pub flow: Option<Flow>,
}

#[derive(Default)]
pub(crate) struct Document {
    /// The time that counts as 0.
    pub origin: u64,
    pub slices: Vec<Slice>,
    /// The counters' samples: the process, the name, the time, and the value from then on.
    pub counters: Vec<(u64, String, u64, u64)>,
    pub process_names: BTreeMap<u64, String>,
    pub track_names: BTreeMap<Track, String>,
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1000.0
}

impl Document {
    /// Perfetto drops a slice that partly overlaps another on its track, so each such slice moves
    /// to an extra track.
    fn spread_over_tracks(&mut self) {
        // A stable sort, so that of two equal spans the one added first is the parent.
        self.slices.sort_by_key(|slice| (slice.track, slice.span.start, Reverse(slice.span.end)));
        let mut spare = FIRST_SPARE_TID..;
        for slices in self.slices.chunk_by_mut(|a, b| a.track == b.track) {
            let original = slices[0].track;
            // The original track and its extra ones, each with the ends of its open slices.
            let mut tracks = vec![(original, Vec::new())];
            for slice in slices {
                let Range { start, end } = slice.span;
                let fits = tracks.iter_mut().position(|(_, ends)| {
                    ends.retain(|&open| open > start);
                    ends.last().is_none_or(|&open| open >= end)
                });
                let index = fits.unwrap_or_else(|| {
                    let track = Track { tid: spare.next().unwrap_or_default(), ..original };
                    let name = self.track_names.get(&original).map_or("", String::as_str);
                    self.track_names.insert(track, format!("{name} ({})", tracks.len() + 1));
                    tracks.push((track, Vec::new()));
                    tracks.len() - 1
                });
                slice.track = tracks[index].0;
                tracks[index].1.push(end);
            }
        }
    }

    fn into_events(mut self) -> impl Iterator<Item = Value> {
        let origin = self.origin;
        for Slice { span, .. } in &mut self.slices {
            span.start = span.start.saturating_sub(origin);
            span.end = span.end.saturating_sub(origin).max(span.start);
        }
        self.spread_over_tracks();
        let naming = |kind: &str, pid: u64, tid: u64, name: String| json!({"ph": "M", "name": kind, "ts": 0, "pid": pid, "tid": tid, "args": {"name": name}});
        let processes = self
            .process_names
            .into_iter()
            .map(move |(pid, name)| naming("process_name", pid, 0, name));
        let tracks = self
            .track_names
            .into_iter()
            .map(move |(track, name)| naming("thread_name", track.pid, track.tid, name));
        let slices = self.slices.into_iter().flat_map(|slice| {
            let Slice { track: Track { pid, tid }, category, name, span, args, flow } = slice;
            let (ts, dur) = (microseconds(span.start), microseconds(span.end - span.start));
            let flow = flow.map(|flow| match flow {
                Flow::From(id) => json!({"ph": "s", "cat": "ac2g", "name": "ac2g", "id": id, "pid": pid, "tid": tid, "ts": ts}),
                Flow::To(id) => json!({"ph": "f", "bp": "e", "cat": "ac2g", "name": "ac2g", "id": id, "pid": pid, "tid": tid, "ts": ts}),
            });
            let slice = json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args});
            [slice].into_iter().chain(flow)
        });
        let counters = self.counters.into_iter().map(move |(pid, name, time, value)| {
            let ts = microseconds(time.saturating_sub(origin));
            json!({"ph": "C", "name": name, "pid": pid, "tid": 0, "ts": ts, "args": {"messages": value}})
        });
        processes.chain(tracks).chain(slices).chain(counters)
    }

    /// `header` is an object with the top level's other keys.
    fn write_to(self, header: &Value, file: impl Write) -> io::Result<()> {
        let mut file = BufWriter::new(file);
        // Pretty-printed, since HolisticTraceAnalysis finds the rank by matching text with spaces.
        let head = serde_json::to_string_pretty(header)?;
        write!(file, "{},\n  \"traceEvents\": [", head.strip_suffix("\n}").unwrap_or(&head))?;
        for (index, event) in self.into_events().enumerate() {
            file.write_all(if index == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut file, &event)?;
        }
        file.write_all(b"\n]}\n")?;
        file.flush()
    }

    pub fn write(self, header: &Value, path: &Path) -> io::Result<()> {
        replace_file(path, |file| self.write_to(header, file))
    }
}

/// Writes under another name and renames, so that a reader never sees half a file. What is not a
/// plain file, such as a link or a pipe, is written through.
fn replace_file(path: &Path, write: impl FnOnce(File) -> io::Result<()>) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return write(File::create(path)?);
    }
    let mut temporary = path.as_os_str().to_owned();
    temporary.push(format!(".{}.tmp", thread_id()));
    File::create(&temporary)
        .and_then(write)
        .and_then(|()| std::fs::rename(&temporary, path))
        .inspect_err(|_| drop(std::fs::remove_file(&temporary)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(spans: &[Range<u64>]) -> Vec<Value> {
        let slice = |span: &Range<u64>| Slice {
            track: Track { pid: 1, tid: 1 },
            category: "test",
            name: "a\"b\\c\u{1}".into(),
            span: span.clone(),
            args: json!({}),
            flow: None,
        };
        let document = Document { slices: spans.iter().map(slice).collect(), ..Default::default() };
        let mut text = Vec::new();
        document.write_to(&json!({"schemaVersion": 1}), &mut text).unwrap();
        let whole: Value = serde_json::from_slice(&text).unwrap();
        whole["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == "X")
            .cloned()
            .collect()
    }

    #[test]
    fn only_a_partial_overlap_takes_another_track() {
        let events =
            events(&[0..10_000, 5_000..15_000, 2_000..2_000, 2_100..10_000, 10_000..11_000]);
        let placed: Vec<_> =
            events.iter().map(|event| (event["ts"].as_f64().unwrap(), event["tid"] == 1)).collect();
        assert_eq!(placed, [(0.0, true), (2.0, true), (2.1, true), (5.0, false), (10.0, true)]);
        assert_eq!((&events[1]["dur"], &events[1]["name"]), (&json!(0.0), &json!("a\"b\\c\u{1}")));
    }
}
