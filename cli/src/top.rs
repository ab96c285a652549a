//! `ebuf top`: what the ranks of this user's running jobs are doing.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use elastic_buffer::RankList;
use elastic_buffer::inspect::{
    self, BufferSnapshot, CurrentCall, JobSnapshot, RankSnapshot, RankState,
};
use elastic_buffer_stress::{Error, Result, say};
use indicatif::HumanBytes;
use rustix::process::Pid;

use crate::{descendants, options};

/// Moves the cursor to the top, and clears the screen from there.
const CLEAR: &str = "\x1b[H\x1b[J";
const HEADINGS: [&str; 12] = [
    "RANK",
    "HOST",
    "PID",
    "BUFFER",
    "CALL",
    "WAITS FOR",
    "TIME",
    "LEADS TO",
    "CALLS",
    "BYTES",
    "WAITED",
    "RECOVERIES",
];
/// A larger job's rows are grouped, by these columns, and only so many groups are shown.
const MAX_LISTED_RANKS: usize = 64;
const GROUPED_BY: [usize; 3] = [3, 4, 7];
const MAX_GROUPS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Shows only the jobs of this process and its descendants: give a rank or a launcher
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Shows only the jobs whose ids begin with this
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Prints one snapshot and exits, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
    /// Gives each rank its own rows, even in a job of more than 64
    #[arg(long)]
    all: bool,
    /// Prints one snapshot as JSON
    #[arg(long)]
    json: bool,
    /// The time between snapshots on a terminal
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = options::duration)]
    interval: Duration,
}

pub fn run(args: &Args) -> Result<u8> {
    let is_live = !args.once && !args.json && std::io::stdout().is_terminal();
    loop {
        let jobs = snapshots(args)?;
        let text = match (args.json, &jobs[..]) {
            (true, _) => serde_json::to_string_pretty(&BTreeMap::from([("jobs", &jobs)]))
                .map_err(|error| Error::Failed(format!("cannot write JSON: {error}")))?,
            (_, []) if args.pid.is_some() || args.job.is_some() => {
                "no job of this user on this host matches".into()
            }
            (_, []) => "no job of this user has a rank on this host".into(),
            _ => Vec::from_iter(jobs.iter().map(|job| describe(job, args.all))).join("\n\n"),
        };
        say!("{}{text}", if is_live { CLEAR } else { "" });
        if !is_live {
            return Ok(0);
        }
        elastic_buffer_stress::print::check_stdout()?;
        std::thread::sleep(args.interval);
    }
}

fn snapshots(args: &Args) -> Result<Vec<JobSnapshot>> {
    let mut jobs = inspect::jobs()?;
    jobs.retain(|job| job.id().starts_with(args.job.as_deref().unwrap_or_default()));
    if let Some(pid) = args.pid.and_then(Pid::from_raw) {
        let family = descendants::of(pid).into_iter().chain([pid]);
        let family = Vec::from_iter(family.map(|pid| pid.as_raw_pid().cast_unsigned()));
        jobs.retain(|job| job.pids().iter().any(|pid| family.contains(pid)));
    }
    jobs.iter().filter_map(|job| job.snapshot().map_err(Error::from).transpose()).collect()
}

/// The table, the errors, and last the roots, which so stay on a screen that is too short.
fn describe(job: &JobSnapshot, shows_all: bool) -> String {
    let (mut rows, mut errors) = (Vec::new(), Vec::new());
    for rank in &job.ranks {
        let has_own_row = !rank.calls.is_empty() || rank.buffers.is_empty();
        for buffer in has_own_row.then_some(None).into_iter().chain(rank.buffers.iter().map(Some)) {
            rows.extend(rows_of(rank, buffer).into_iter().map(|row| (rank.rank, row)));
            errors.extend(buffer.and_then(|it| Some((rank.rank, printable(it.error.as_ref()?)))));
        }
    }
    let body = match shows_all || job.ranks.len() <= MAX_LISTED_RANKS {
        true => {
            let headings = HEADINGS.map(String::from).to_vec();
            let rows =
                Vec::from_iter([headings].into_iter().chain(rows.into_iter().map(|it| it.1)));
            let errors = errors.iter().map(|(rank, error)| format!("job rank {rank}: {error}"));
            [align(&rows), errors.collect()].concat()
        }
        false => condense(rows, errors),
    };
    [vec![format!("job {}", job.id)], body, roots(job)].concat().join("\n")
}

/// One line for all the ranks whose rows have the same buffer, call and root, or the same error.
fn condense(rows: Vec<(usize, Vec<String>)>, errors: Vec<(usize, String)>) -> Vec<String> {
    let key = |row: &[String]| GROUPED_BY.map(|column| row[column].clone());
    let (rows, other_rows) = group(rows.into_iter().map(|(rank, row)| (rank, key(&row))));
    let (errors, other_errors) = group(errors);
    let headings = (key(&HEADINGS.map(String::from)), "RANKS".to_owned());
    let rows = [headings].into_iter().chain(rows).map(|(key, ranks)| [&key[..], &[ranks]].concat());
    let mut lines = align(&Vec::from_iter(rows));
    lines.extend(errors.iter().map(|(error, ranks)| format!("job ranks {ranks}: {error}")));
    let others = other_rows + other_errors;
    lines.extend((others > 0).then(|| format!("and {others} more lines, which --all shows")));
    lines
}

/// The first `MAX_GROUPS` keys, each with a list of its ranks, and the number of other keys.
fn group<K: Ord>(items: impl IntoIterator<Item = (usize, K)>) -> (Vec<(K, String)>, usize) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|(rank, key)| groups.entry(key).or_default().push(rank));
    let others = groups.len().saturating_sub(MAX_GROUPS);
    let show = |(key, mut ranks): (K, Vec<usize>)| {
        ranks.dedup();
        (key, format!("{:#}", RankList(&ranks)))
    };
    (groups.into_iter().take(MAX_GROUPS).map(show).collect(), others)
}

/// A row for each call in a buffer or, without one, on the job.
fn rows_of(rank: &RankSnapshot, buffer: Option<&BufferSnapshot>) -> Vec<Vec<String>> {
    let name = buffer.map(|it| it.name.as_deref().map_or("(no name)".into(), printable));
    let who = [rank.rank.to_string(), printable(&rank.host), cell(rank.pid), cell(name)];
    let mut calls =
        Vec::from_iter(buffer.map_or(&rank.calls, |it| &it.calls).iter().map(call_cells));
    if calls.is_empty() {
        let state = match rank.state {
            _ if buffer.is_some_and(|it| it.error.is_some()) => Some("failed"),
            RankState::Running => None,
            state => Some(state_name(state)),
        };
        calls.push([state.map(|state| format!("({state})")), None, None, None].map(cell));
    }
    let mut totals = buffer.map(|BufferSnapshot { counters, .. }| {
        let traffic = counters.traffic().map(|pair| pair.1);
        [
            traffic.iter().map(|it| it.calls).sum::<u64>().to_string(),
            HumanBytes(traffic.iter().map(|it| it.bytes).sum()).to_string(),
            seconds(counters.wait_seconds.iter().sum()),
            counters.recoveries.to_string(),
        ]
    });
    let row =
        |call| who.iter().cloned().chain(call).chain(totals.take().into_iter().flatten()).collect();
    calls.into_iter().map(row).collect()
}

fn call_cells(call: &CurrentCall) -> [String; 4] {
    let number = call.sequence.map(|sequence| format!(" #{sequence}")).unwrap_or_default();
    let wait = call.wait.as_ref();
    let peer = wait.map(|wait| match wait.job_rank {
        Some(rank) => rank.to_string(),
        None => format!("{} of the buffer", wait.peer),
    });
    let (time, root) = (wait.map(|it| seconds(it.seconds)), wait.and_then(|it| it.root));
    [printable(&call.name) + &number, cell(peer), cell(time), cell(root)]
}

/// A sentence for each rank to which waits lead.
fn roots(job: &JobSnapshot) -> Vec<String> {
    let mut waiting = BTreeMap::<_, Vec<_>>::new();
    for rank in &job.ranks {
        for root in rank.waits().filter_map(|wait| Some((wait.root?, wait.is_circular))) {
            waiting.entry(root).or_default().push(rank.rank);
        }
    }
    let sentence = |((root, is_circular), mut ranks): ((usize, bool), Vec<usize>)| {
        ranks.dedup();
        let end = match job.ranks.iter().find(|rank| rank.rank == root).map(|rank| rank.state) {
            _ if is_circular => format!("go in a circle through rank {root}"),
            Some(RankState::Running) | None => {
                format!("lead to rank {root}, which waits for no other")
            }
            Some(RankState::Left) => format!("lead to rank {root}, which has left"),
            Some(state) => format!("lead to rank {root}, which is {}", state_name(state)),
        };
        format!("the waits of ranks {:#} {end}", RankList(&ranks))
    };
    waiting.into_iter().map(sentence).collect()
}

fn state_name(state: RankState) -> &'static str {
    match state {
        RankState::Running => "running",
        RankState::Lost => "lost",
        RankState::Left => "left",
        _ => "silent",
    }
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn seconds(seconds: f64) -> String {
    format!("{seconds:.2} s")
}

/// Escapes what a terminal would act on, or would not show.
fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

fn align(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..HEADINGS.len()).map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
