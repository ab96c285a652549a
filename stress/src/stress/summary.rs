//! Ends a stress run: writes the final report, and prints a summary of it.

use super::options::Stress;
use super::report::{FinalReport, Report, Spread, State, Usage};
use crate::harness::pings::PairTimes;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// Every check passed.
    Passed,
    /// The run failed, with this exit code.
    Failed(u8),
    /// A signal ended the run before anything went wrong.
    Interrupted,
    /// The job has gone on without this process.
    Removed,
}

impl Stress {
    /// Writes and prints the final report. A rank without one has left the job.
    pub(crate) fn summarize(&self, last: Option<FinalReport>) -> Outcome {
        let Some(FinalReport { mut report, prints }) = last else { return Outcome::Removed };
        if report.state == State::Running {
            report.state = State::Passed;
        }
        report.repeat.take_if(|_| report.ok);
        report.recover_ms = Spread::by_kind(&report.recoveries, |recovery| recovery.recover_ms);
        // The file comes first, since printing can block.
        if prints && let Err(error) = self.write_report(&report) {
            report.errors.push(error.to_string());
            if report.ok {
                (report.state, report.exit_code) = (State::Failed, error.exit_code());
            }
        }
        if prints {
            print(&report);
        }
        match report.state {
            State::Failed => Outcome::Failed(report.exit_code),
            State::Interrupted => Outcome::Interrupted,
            _ => Outcome::Passed,
        }
    }
}

fn print(report: &Report) {
    print_pairs(&report.pairs);
    print_recoveries(report);
    report.usage.iter().filter(|_| report.grid.is_some()).for_each(print_usage);
    match report.state {
        State::Failed => {
            print_errors(&report.errors);
            report.repeat.iter().for_each(|command| esay!("To repeat: {command}"));
        }
        State::Interrupted => say!("INTERRUPTED with no error after {}", report.totals()),
        _ => {
            let Report { world_size, backend, transports, .. } = report;
            let transports = Vec::from_iter(transports.iter().cloned()).join(" and ");
            let grid =
                report.grid.as_ref().map(|grid| format!(" in a {grid} grid")).unwrap_or_default();
            say!("PASSED: {world_size} ranks{grid}, {backend}, {transports}: {}", report.totals())
        }
    }
}

/// Prints the first errors. The report has them all.
fn print_errors(errors: &[String]) {
    const SHOWN: usize = 16;
    errors.iter().take(SHOWN).for_each(|error| esay!("FAILED: {error}"));
    if errors.len() > SHOWN {
        esay!("FAILED: and {} more errors, which --json writes", errors.len() - SHOWN);
    }
}

/// Prints the recovery times for each kind of fault.
fn print_recoveries(report: &Report) {
    let show = |Spread { median, p99, max, .. }: Spread| {
        format!("{median:.1} ms (p99 {p99:.1}, worst {max:.1})")
    };
    let next = if report.grid.is_some() { "the grid's next step" } else { "next all-reduce" };
    for (kind, detect) in Spread::by_kind(&report.recoveries, |recovery| recovery.detect_ms) {
        let (count, detect, recover) = (detect.count, show(detect), show(report.recover_ms[&kind]));
        say!("{count} ranks lost ({kind}): named in {detect}, {next} in {recover}");
    }
}

fn print_usage(usage: &[Usage; 2]) {
    let [first, last] = usage.map(|Usage { descriptors, threads, resident_bytes, .. }| {
        let megabytes = resident_bytes as f64 / 1e6;
        format!("{megabytes:.1} MB, {descriptors} descriptors and {threads} threads")
    });
    say!("the last rank began with {first}, and ended with {last}");
}

/// Prints the slowest pairs' round trips. The report has all pairs.
fn print_pairs(pairs: &[PairTimes]) {
    const SHOWN: usize = 6;
    let mut pairs = Vec::from_iter(pairs);
    pairs.sort_by(|a, b| b.p99_us.total_cmp(&a.p99_us));
    for PairTimes { ranks: [a, b], hosts: [here, there], route, p99_us, worst_us, .. } in
        pairs.iter().take(SHOWN)
    {
        say!(
            "round trip of rank {a} on {here} and rank {b} on {there} ({route}): p99 {p99_us:.0} us, worst {worst_us:.0} us"
        );
    }
    if pairs.len() > SHOWN {
        say!("{} more pairs have a lower p99", pairs.len() - SHOWN);
    }
}
