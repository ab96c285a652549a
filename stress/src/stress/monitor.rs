//! A thread for each rank that shows progress, and reacts to a signal at once.

use std::io::IsTerminal;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::session::Reporter;

const TICK: Duration = Duration::from_millis(50);
const LINE_PERIOD: Duration = Duration::from_secs(60);
const BAR_STEPS: u64 = 1000;

/// Runs until the sender of `done` is dropped, or a signal makes it call `abort`.
pub(crate) fn monitor(
    reporter: &Reporter<'_>,
    num_rounds: u64,
    done: Receiver<()>,
    abort: impl FnOnce(),
) {
    let prints = reporter.group.rank() == 0;
    let bar = (prints && std::io::stderr().is_terminal()).then(|| {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {wide_msg}");
        ProgressBar::new(BAR_STEPS)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
    });
    let mut last_line = Instant::now();
    while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        if reporter.stress.is_interrupted() {
            // The report is saved first, since a launcher soon follows with SIGKILL.
            if prints {
                let _ = reporter.save();
            }
            abort();
            break;
        }
        let report = reporter.report();
        let part = match reporter.stress.duration {
            Some(limit) => report.seconds / limit.as_secs_f64(),
            None => report.rounds as f64 / num_rounds as f64,
        };
        if let Some(bar) = &bar {
            bar.set_position((part * BAR_STEPS as f64) as u64);
            bar.set_message(report.totals());
        } else if prints && last_line.elapsed() >= LINE_PERIOD {
            last_line = Instant::now();
            esay!("{:.0}%: {}", 100.0 * part.min(1.0), report.totals());
        }
    }
    bar.inspect(|bar| bar.finish_and_clear());
}
