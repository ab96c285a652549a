//! The options of `ebuf stress`, and the start of its ranks and newcomers.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use elastic_buffer::UniqueId;
use elastic_buffer_stress::print::print_error;
use elastic_buffer_stress::{
    Error, Inject, Named, Outcome, Profile, Result, Stress, Suite, parse, remove_old_report,
};

use crate::launch::{NEWCOMER, OnFailure, catch_signals};
use crate::options::{self, JobArgs};
use crate::ranks::{RankArgs, raise_file_limit};
use crate::workload::{HEADING, Workload};

/// The variable that holds an id for each rank, in hexadecimal, at which its newcomers wait to
/// join.
const NEWCOMER_IDS: &str = "EBUF_NEWCOMER_IDS";

#[derive(clap::Args)]
pub struct Args {
    /// pp, barrier, all-reduce, collectives, messages, moe or chaos [default: all but chaos]
    #[arg(value_name = "SUITE", value_parser = parse::<Suite>)]
    suites: Vec<Suite>,
    /// Write a report here, and again after each round
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write each rank's latest operations to DIR/stress_rank<N>.json
    #[arg(long, value_name = "DIR")]
    #[allow(rustdoc::invalid_html_tags)]
    dump_profile_traces: Option<PathBuf>,
    /// Cause a fault on purpose: corrupt (flip a bit of received data), kill:RANK or stall:RANK
    #[arg(long, value_name = "FAULT")]
    inject: Option<Inject>,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    job: JobArgs,
    /// quick, standard, deepep-pp, all-reduce-matrix, deepseek-v3-decode, deepseek-v3-prefill,
    /// qwen3-moe, mixtral, or a JSON file [default: standard on a GPU, else quick]
    #[arg(long, value_name = "NAME|FILE", help_heading = HEADING)]
    profile: Option<String>,
    /// Run rounds with fresh seeds for this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = options::duration, help_heading = HEADING)]
    duration: Option<Duration>,
    #[command(flatten)]
    workload: Workload,
}

impl Args {
    fn repeat_options(&self, num_ranks: usize) -> String {
        let mut words = vec!["-n".to_string(), num_ranks.to_string()];
        words.extend(self.ranks.threads.then(|| "--threads".into()));
        words.extend(self.job.words());
        words.extend(self.profile.iter().map(|profile| format!("--profile={profile}")));
        words.extend(self.inject.map(|inject| format!("--inject={inject}")));
        // Only a NUL cannot be quoted, and no argument holds one.
        shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
    }
}

pub fn run(args: &Args) -> Result<u8> {
    let overrides = args.workload.overrides();
    // Bad input is reported once, before any rank starts. Both default profiles have the same
    // number of ranks.
    let num_ranks =
        Profile::load(args.profile.as_deref().unwrap_or("quick"), &overrides)?.num_ranks;
    let chosen = |suite: &Suite| {
        args.suites.contains(suite) || (args.suites.is_empty() && *suite != Suite::Chaos)
    };
    let is_chaos = chosen(&Suite::Chaos);
    if args.ranks.threads && (is_chaos || matches!(args.inject, Some(Inject::Kill(_)))) {
        return Err(Error::Usage(
            "chaos and --inject kill need ranks that are processes, not --threads".into(),
        ));
    }
    let (job, newcomer_ids) = (args.job.job(), read_newcomer_ids()?);
    let stress = |num_ranks| {
        Ok::<_, Error>(Stress {
            suites: Suite::ALL.iter().copied().filter(chosen).collect(),
            job: job.clone(),
            profile: args.profile.clone(),
            overrides: overrides.clone(),
            duration: args.duration,
            inject: args.inject,
            newcomer_ids: newcomer_ids.clone(),
            json: args.json.clone(),
            traces: args.dump_profile_traces.clone(),
            repeat_options: args.repeat_options(num_ranks),
            signal: catch_signals()?,
        })
    };
    let newcomer = std::env::var(NEWCOMER).ok().and_then(|rank| rank.parse::<usize>().ok());
    if let Some(rank) = newcomer.filter(|&rank| rank < newcomer_ids.len()) {
        raise_file_limit();
        let stress = stress(newcomer_ids.len())?;
        return Ok(exit_code(stress.run_newcomer(rank)?, &stress));
    }
    remove_old_report(args.json.as_deref());
    // Only the process that starts the ranks can start them again.
    let replaced = args.ranks.num_to_start(num_ranks).filter(|_| is_chaos && args.inject.is_none());
    let on_failure = if is_chaos {
        OnFailure::ForgiveKills { replace: replaced.is_some() }
    } else {
        OnFailure::EndTheJob
    };
    let ids = (0..replaced.unwrap_or(0)).map(|_| Ok(hex::encode(UniqueId::new()?.to_bytes())));
    let variables = [(NEWCOMER_IDS, ids.collect::<Result<Vec<_>>>()?.join(" "))];
    args.ranks.run_with(num_ranks, args.job.timeout, (on_failure, &variables), &|group| {
        stress(group.num_ranks())
            .map_or_else(print_error, |stress| exit_code(stress.run(group), &stress))
    })
}

fn read_newcomer_ids() -> Result<Vec<UniqueId>> {
    let read = |id| Ok(UniqueId::from_bytes(&hex::decode(id).unwrap_or_default())?);
    std::env::var(NEWCOMER_IDS).unwrap_or_default().split_whitespace().map(read).collect()
}

fn exit_code(outcome: Outcome, stress: &Stress) -> u8 {
    match outcome {
        Outcome::Passed => 0,
        Outcome::Failed(code) => code,
        // It may be another rank that got the signal.
        Outcome::Interrupted => match stress.signal.load(Relaxed) {
            0 => 128 + signal_hook::consts::SIGTERM as u8,
            number => 128 + number as u8,
        },
    }
}
