//! `ebuf trace`: reads the traces of a job's ranks, to `merge` them or print a `summary`.

mod align;
mod buffers;
mod merge;
mod pairs;
mod percentile;
mod ranks;
mod same_run;
mod summary;
mod tracks;

use std::path::Path;

use self::buffers::Buffer;
use crate::harness::error::{Error, Result};
use crate::harness::trace_file::Trace;

/// The traces that the ranks of one job wrote, of any of its buffers.
#[derive(Debug)]
pub struct Traces {
    /// Sorted by buffer, rank and epoch. A rank may have none, or one for each process that held it.
    traces: Vec<Trace>,
    buffers: Vec<Buffer>,
    /// The reason for each file that was left out, with its name.
    pub rejected: Vec<String>,
}

impl Traces {
    /// Reads a folder's `.json` and `.json.gz` files, or one file. It skips merged traces.
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |error| Error::Usage(format!("{}: {error}", path.display()));
        let mut files = vec![path.to_owned()];
        if path.is_dir() {
            files = path
                .read_dir()
                .and_then(|list| list.map(|entry| Ok(entry?.path())).collect())
                .map_err(unreadable)?;
            files.retain(|file| {
                let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
                !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".json.gz"))
            });
            files.sort();
        }
        let (mut traces, mut rejected) = (Vec::new(), Vec::new());
        for file in files {
            match Trace::open(&file) {
                Ok(trace) if trace.is_merged() => {}
                Ok(trace) => traces.push(trace),
                Err(error) => rejected.push(error.to_string()),
            }
        }
        if traces.is_empty() {
            rejected.push(format!("{} has no trace of a rank", path.display()));
            return Err(Error::Usage(rejected.join("\n")));
        }
        same_run::check_ids(&traces)?;
        let (traces, buffers) = buffers::sort(traces);
        for buffer in &buffers {
            same_run::check_buffer(&traces[buffer.traces.clone()])?;
        }
        Ok(Self { traces, buffers, rejected })
    }

    /// Warnings of ranks that have no file here, and of traces that may be from different runs.
    pub fn warnings(&self) -> Vec<String> {
        let missing = (0..self.buffers.len()).filter_map(|buffer| self.missing_ranks(buffer));
        missing.chain(same_run::different_runs_warning(&self.traces)).collect()
    }

    fn missing_ranks(&self, buffer: usize) -> Option<String> {
        let is_missing = |&rank: &usize| self.of_rank(buffer, rank).is_empty();
        let missing = Vec::from_iter((0..self.of(buffer)[0].world_size).filter(is_missing));
        let text = format!("there is no trace of ranks {missing:?}");
        (!missing.is_empty()).then(|| match self.is_plain() {
            true => text,
            false => format!("{text} of {}", self.buffers[buffer].heading()),
        })
    }
}
