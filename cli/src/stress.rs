//! The options of `ebuf stress`, and the start of its ranks, newcomers and spares.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use elastic_buffer::{Group, Spare, UniqueId};
use elastic_buffer_stress::print::print_error;
use elastic_buffer_stress::{
    Error, GridShape, Inject, Named, Outcome, Profile, Result, Stress, Suite, parse,
    remove_old_report,
};

use crate::launch::{NEWCOMER, OnFailure, catch_signals};
use crate::options::{self, JobArgs};
use crate::ranks::{RankArgs, raise_file_limit};
use crate::spares::SPARE_ID;
use crate::workload::{HEADING, Workload};

/// The variable that holds an id for each rank, in hexadecimal, at which its newcomers wait to
/// join.
const NEWCOMER_IDS: &str = "EBUF_NEWCOMER_IDS";
/// The variable that tells the ranks of a grid that killed ones are replaced.
const HAS_SPARES: &str = "EBUF_STRESS_HAS_SPARES";

#[derive(clap::Args)]
pub struct Args {
    /// pp, barrier, all-reduce, collectives, messages, moe or chaos [default: all but chaos]
    #[arg(value_name = "SUITE", value_parser = parse::<Suite>)]
    suites: Vec<Suite>,
    /// Arrange the ranks as P pipeline stages of T tensor-parallel ranks, with a buffer for each axis
    #[arg(long, value_name = "TxP")]
    grid: Option<GridShape>,
    /// Write a report here, and again after each round
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write each rank's latest operations to DIR/stress_rank<N>.json, or on a grid to
    /// DIR/stress_<AXIS>_rank<N>.json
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
        words.extend(self.grid.map(|grid| format!("--grid={grid}")));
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
    let num_ranks = args.grid.map_or(num_ranks, GridShape::num_ranks);
    if let Some((grid, count)) = args.grid.zip(args.ranks.num_named()) {
        grid.check(count)?;
    }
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
            grid: args.grid,
            has_spares: std::env::var(HAS_SPARES).is_ok_and(|value| value == "true"),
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
    let stand_by = |spare, local_rank| {
        let stress = stress(num_ranks)?;
        Ok(exit_code(stress.run_spare(spare, local_rank)?, &stress))
    };
    if let Some(spare) = Spare::from_env()? {
        raise_file_limit();
        let local_rank = spare.local_rank();
        return stand_by(spare, local_rank);
    }
    remove_old_report(args.json.as_deref());
    // Only the process that starts the ranks can start them again.
    let replaces = |_: &usize| is_chaos && args.inject.is_none() && args.grid.is_none();
    let replaced = args.ranks.num_to_start(num_ranks).filter(replaces);
    let has_spares = is_chaos && args.grid.is_some();
    let on_failure = match is_chaos {
        true if has_spares => OnFailure::ReplaceKillsWithSpares { count: Stress::NUM_SPARES },
        true => OnFailure::ForgiveKills { replace: replaced.is_some() },
        false => OnFailure::EndTheJob,
    };
    let ids = (0..replaced.unwrap_or(0)).map(|_| Ok(hex::encode(UniqueId::new()?.to_bytes())));
    let ids = ids.collect::<Result<Vec<_>>>()?.join(" ");
    let variables = [(NEWCOMER_IDS, ids), (HAS_SPARES, has_spares.to_string())];
    // The local rank of this process, if it loses its place in a grid.
    let removed = OnceLock::new();
    let run_rank = |group: &Group| {
        stress(group.num_ranks()).map_or_else(print_error, |stress| {
            let outcome = stress.run(group);
            if outcome == Outcome::Removed && stress.has_spares {
                let _ = removed.set(group.local_rank());
            }
            exit_code(outcome, &stress)
        })
    };
    let code =
        args.ranks.run_with(num_ranks, args.job.timeout, (on_failure, &variables), &run_rank)?;
    let Some(&local_rank) = removed.get() else { return Ok(code) };
    let id = UniqueId::from_hex(&std::env::var(SPARE_ID).unwrap_or_default())?;
    stand_by(Spare::new(&id), local_rank)
}

fn read_newcomer_ids() -> Result<Vec<UniqueId>> {
    let read = |id| Ok(UniqueId::from_bytes(&hex::decode(id).unwrap_or_default())?);
    std::env::var(NEWCOMER_IDS).unwrap_or_default().split_whitespace().map(read).collect()
}

fn exit_code(outcome: Outcome, stress: &Stress) -> u8 {
    match outcome {
        Outcome::Passed | Outcome::Removed => 0,
        Outcome::Failed(code) => code,
        // It may be another rank that got the signal.
        Outcome::Interrupted => match stress.signal.load(Relaxed) {
            0 => 128 + signal_hook::consts::SIGTERM as u8,
            number => 128 + number as u8,
        },
    }
}
