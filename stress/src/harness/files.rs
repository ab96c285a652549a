//! Writing reports and merged traces.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;

use super::error::{Error, Result};

/// Replaces a file in one step, so that a reader never sees half of it. What is not a plain file,
/// such as a link or `/dev/stdout`, is written through.
pub(crate) fn replace_file<T>(
    path: &Path,
    fill: &dyn Fn(&mut BufWriter<File>) -> io::Result<T>,
) -> Result<T> {
    let write = |path: &Path| {
        let mut file = BufWriter::new(File::create(path)?);
        fill(&mut file).and_then(|filled| file.flush().map(|()| filled))
    };
    let outcome = if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        write(path)
    } else {
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".{}.tmp", std::process::id()));
        write(draft.as_ref())
            .and_then(|filled| std::fs::rename(&draft, path).map(|()| filled))
            .inspect_err(|_| drop(std::fs::remove_file(&draft)))
    };
    outcome.map_err(|error| Error::Usage(format!("cannot write {}: {error}", path.display())))
}

/// Writes `value` as JSON, replacing the file in one step.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    replace_file(path, &|file| {
        serde_json::to_writer_pretty(&mut *file, value)?;
        file.write_all(b"\n")
    })
}

/// Removes an earlier run's report, so that it cannot pass for that of a run that fails before
/// writing its own. Call it before joining the other ranks, after which one of them writes.
pub fn remove_old_report(path: Option<&Path>) {
    if let Some(path) = path.filter(|path| path.symlink_metadata().is_ok_and(|old| old.is_file())) {
        let _ = std::fs::remove_file(path);
    }
}
