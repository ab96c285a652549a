//! `ebuf trace`: reads the traces of a job's ranks, to `merge` them or print a `summary`.

mod align;

mod merge;
mod pairs;
mod percentile;
mod same_run;
mod summary;

use std::path::Path;

use crate::harness::error::{Error, Result};
use crate::harness::trace_file::Trace;

/// The traces that the ranks of one job wrote.
#[derive(Debug)]
pub struct Traces {
    /// Sorted by rank. Some ranks may be missing.
    traces: Vec<Trace>,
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
        traces.sort_by_key(|trace| trace.rank);
        same_run::check(&traces)?;
        Ok(Self { traces, rejected })
    }

    /// A warning, if the traces have no id and may be from different runs.
    pub fn different_runs_warning(&self) -> Option<String> {
        same_run::different_runs_warning(&self.traces)
    }

    /// The ranks that have no file here.
    pub fn missing(&self) -> Vec<usize> {
        let is_missing = |&rank: &usize| self.traces.iter().all(|trace| trace.rank != rank);
        (0..self.traces[0].world_size).filter(is_missing).collect()
    }
}
