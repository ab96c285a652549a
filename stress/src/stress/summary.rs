//! Ends a stress run: writes the final report, and prints a summary of it.

use super::options::Stress;
use super::report::{FinalReport, Recovery, Report, State};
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
}

impl Stress {
    /// Writes and prints the final report. A rank without one has left the job, and passes.
    pub(crate) fn summarize(&self, last: Option<FinalReport>) -> Outcome {
        let Some(FinalReport { mut report, prints }) = last else { return Outcome::Passed };
        if report.state == State::Running {
            report.state = State::Passed;
        }
        report.repeat.take_if(|_| report.ok);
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
    print_recoveries(&report.recoveries);
    match report.state {
        State::Failed => {
            report.errors.iter().for_each(|error| esay!("FAILED: {error}"));
            report.repeat.iter().for_each(|command| esay!("To repeat: {command}"));
        }
        State::Interrupted => say!("INTERRUPTED with no error after {}", report.totals()),
        _ => {
            let Report { world_size, backend, transports, .. } = report;
            let transports = Vec::from_iter(transports.iter().cloned()).join(" and ");
            say!("PASSED: {world_size} ranks, {backend}, {transports}: {}", report.totals())
        }
    }
}

/// Prints the recovery times for each kind of fault.
fn print_recoveries(recoveries: &[Recovery]) {
    let name =
        |recovery: &Recovery| recovery.fault.map_or("outside".into(), |fault| fault.to_string());
    for kind in std::collections::BTreeSet::from_iter(recoveries.iter().map(name)) {
        let alike = Vec::from_iter(recoveries.iter().filter(|recovery| name(recovery) == kind));
        let times = |time: fn(&Recovery) -> f64| {
            let mut all = Vec::from_iter(alike.iter().map(|recovery| time(recovery)));
            all.sort_by(f64::total_cmp);
            format!("{:.1} ms (worst {:.1})", all[all.len() / 2], all[all.len() - 1])
        };
        let (detect, recover) =
            (times(|recovery| recovery.detect_ms), times(|recovery| recovery.recover_ms));
        say!(
            "{} ranks lost ({kind}): named in {detect}, next all-reduce in {recover}",
            alike.len()
        );
    }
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
