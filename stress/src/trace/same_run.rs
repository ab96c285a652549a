//! Refuses traces that are not of one run.

use std::collections::BTreeMap;

use crate::harness::error::{Error, Result};
use crate::harness::trace_file::Trace;

/// Fails unless the traces are of one job. Those that name no job must be of one buffer.
pub(super) fn check_ids(traces: &[Trace]) -> Result<()> {
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    for trace in traces {
        by_id.entry(trace.job().or(trace.id())).or_default().push(trace.path.display().to_string());
    }
    if by_id.len() == 1 {
        return Ok(());
    }
    let runs: Vec<_> = by_id.values().map(|paths| format!("  {}", paths.join(", "))).collect();
    let all_name_jobs = traces.iter().all(|trace| trace.job().is_some());
    Err(Error::Usage(format!(
        "these traces are from different runs{}, one a line; give each its own folder:\n{}",
        if all_name_jobs { "" } else { " or buffers" },
        runs.join("\n")
    )))
}

/// Fails if the traces, which are sorted by rank and then by epoch, cannot be of one buffer.
pub(super) fn check_buffer(traces: &[Trace]) -> Result<()> {
    for (a, b) in traces.iter().zip(&traces[1..]) {
        let clash = match () {
            () if a.world_size != b.world_size => "are from jobs of different sizes".into(),
            () if a.rank == b.rank && a.epochs.end() >= b.epochs.start() => {
                format!("are both of rank {}", a.rank)
            }
            () if a.extras()["backend"] != b.extras()["backend"] => {
                "are from different runs: their back ends differ".into()
            }
            () => continue,
        };
        return Err(Error::Usage(format!("{} and {} {clash}", a.path.display(), b.path.display())));
    }
    Ok(())
}

/// Traces without an id that do not overlap in time are from different runs, or from hosts whose
/// clocks differ. Returns a warning that names two of them.
pub(super) fn different_runs_warning(traces: &[Trace]) -> Option<String> {
    let spans = || {
        let unnamed = traces.iter().filter(|trace| trace.id().is_none());
        unnamed.filter_map(|trace| Some((trace.path.display(), trace.span?)))
    };
    let (earlier, (_, end)) = spans().min_by_key(|&(_, (_, end))| end)?;
    let (later, (start, _)) = spans().max_by_key(|&(_, (start, _))| start)?;
    (end < start).then(|| {
        format!(
            "{earlier} ends {:.3} s before {later} begins, and they have no id: \
             they may be from different runs",
            start.abs_diff(end) as f64 / 1e9
        )
    })
}
