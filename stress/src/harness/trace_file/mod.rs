//! Recording a rank's trace, and reading it.

mod json;
mod reader;

use std::path::Path;

use elastic_buffer::{Profiler, Recording};
pub(crate) use reader::{Op, Trace, nanoseconds};

use super::buffer::Buffer;
use super::error::{Error, Result};

/// Starts a recording for `folder/<stem>_rank<N>.json`.
pub(crate) fn record(
    profiler: &Profiler,
    buffer: &Buffer<'_>,
    folder: &Path,
    stem: &str,
) -> Result<Recording> {
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::Usage(format!("cannot make {}: {error}", folder.display())))?;
    // The groups of a grid, whose buffers have names, all number their ranks from 0.
    let job_rank =
        with_backend!(buffer, |buffer, _| buffer.name().and(buffer.job_rank(buffer.rank())));
    let path = folder.join(format!("{stem}_rank{}.json", job_rank.unwrap_or(buffer.rank())));
    with_backend!(buffer, |buffer, _| profiler.record(buffer, path))
        .map_err(|error| Error::Usage(error.kind().to_string()))
}
