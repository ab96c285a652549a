//! Sorts a job's traces into its buffers, and names them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::harness::trace_file::Trace;

/// The library's limit in bytes, to which a longer name in a file is cut.
const MAX_NAME_CHARS: usize = 64;
/// How much of its id tells a buffer from another of the same name.
const SHORT_ID_CHARS: usize = 8;

/// One buffer of the job.
#[derive(Debug)]
pub(super) struct Buffer {
    /// The indices of its traces, which are sorted by rank and then by epoch.
    pub traces: Range<usize>,
    /// Its name, with the start of its id if that alone is ambiguous. It may be any text.
    pub title: String,
    /// By rank slot. `None` where no trace shows a rank of the job.
    pub job_ranks: Vec<Option<usize>>,
}

/// Puts the traces in the order of their buffers: by name, and then by job ranks.
pub(super) fn sort(traces: Vec<Trace>) -> (Vec<Trace>, Vec<Buffer>) {
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    for trace in traces {
        by_id.entry(trace.id().map(String::from)).or_default().push(trace);
    }
    let describe = |mut traces: Vec<Trace>| {
        traces.sort_by_key(|trace| (trace.rank, *trace.epochs.start()));
        let name =
            traces[0].name().map(|name| String::from_iter(name.chars().take(MAX_NAME_CHARS)));
        let job_rank = |rank| traces.iter().find_map(|trace| trace.job_rank(rank));
        (name, Vec::from_iter((0..traces[0].world_size).map(job_rank)), traces)
    };
    let mut found = Vec::from_iter(by_id.into_values().map(describe));
    found.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));

    let mut buffers = Vec::<Buffer>::new();
    for (name, job_ranks, traces) in &found {
        let shares_a_rank = |others: &[_]| {
            others == job_ranks || job_ranks.iter().any(|it| it.is_some() && others.contains(it))
        };
        let num_alike = found.iter().filter(|it| it.0 == *name && shares_a_rank(&it.1)).count();
        let id = String::from_iter(traces[0].id().unwrap_or("").chars().take(SHORT_ID_CHARS));
        let title = match name {
            Some(name) if num_alike == 1 => name.clone(),
            _ => format!("{} {id}", name.as_deref().unwrap_or("buffer")),
        };
        let start = buffers.last().map_or(0, |buffer| buffer.traces.end);
        let (traces, job_ranks) = (start..start + traces.len(), job_ranks.clone());
        buffers.push(Buffer { traces, title, job_ranks });
    }
    (found.into_iter().flat_map(|(_, _, traces)| traces).collect(), buffers)
}

impl Buffer {
    /// Such as `"tensor" on job ranks [2, 3]`.
    pub fn heading(&self) -> String {
        let number = |job_rank: &Option<usize>| job_rank.map_or("-".into(), |it| it.to_string());
        let job_ranks = Vec::from_iter(self.job_ranks.iter().map(number)).join(", ");
        format!("{:?} on job ranks [{job_ranks}]", self.title)
    }
}
