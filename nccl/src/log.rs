//! The library's log, by `NCCL_DEBUG` and `NCCL_DEBUG_FILE`.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Once};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::types::{VERSION, variable};

/// Starts the log, the first time. This library has a `tracing` of its own, apart from that of any
/// Rust program that loads it.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let wanted = variable("NCCL_DEBUG").map(|level| level.to_uppercase());
        let level = match wanted.as_deref() {
            Some("NONE") => return,
            Some("WARN") => LevelFilter::WARN,
            Some("INFO" | "ABORT") => LevelFilter::INFO,
            Some("TRACE") => LevelFilter::TRACE,
            _ => LevelFilter::ERROR,
        };
        let (writer, problem) = match variable("NCCL_DEBUG_FILE").map(|pattern| create(&pattern)) {
            Some(Ok(file)) => (BoxMakeWriter::new(Arc::new(file)), None),
            other => (BoxMakeWriter::new(std::io::stderr), other.and_then(Result::err)),
        };
        if wanted.is_some() {
            let (major, minor, patch) = (VERSION / 10_000, VERSION / 100 % 100, VERSION % 100);
            let ours = env!("CARGO_PKG_VERSION");
            let line = format!("NCCL version {major}.{minor}.{patch}+elastic-buffer-{ours}\n");
            let _ = writer.make_writer().write_all(line.as_bytes());
        }
        let _ = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(writer)
            .log_internal_errors(false)
            .with_target(false)
            .without_time()
            .try_init();
        if let Some(problem) = problem {
            tracing::error!("NCCL_DEBUG_FILE cannot be written: {problem}");
        }
    });
}

/// In the file's name, `%h` stands for the host's name and `%p` for the process's id.
fn create(pattern: &str) -> std::io::Result<File> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    File::create(pattern.replace("%h", host.trim()).replace("%p", &std::process::id().to_string()))
}
