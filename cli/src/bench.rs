//! The options of `ebuf bench`, and the start of its ranks.

use std::path::PathBuf;

use elastic_buffer_stress::{
    BaselineChoice, Bench, Benchmark, Named, Result, parse, remove_old_report,
};

use crate::options::JobArgs;
use crate::ranks::RankArgs;
use crate::workload::{HEADING, Workload};

#[derive(clap::Args)]
pub struct Args {
    /// pp, barrier, all-reduce, all-gather, reduce-scatter, sessions, fetch, rms-norm, messages,
    /// moe or overhead [default: all]
    #[arg(value_name = "BENCHMARK", value_parser = parse::<Benchmark>)]
    benchmarks: Vec<Benchmark>,
    /// Time nccl or mpi too, in the same run
    #[arg(long, value_name = "LIBRARY", value_parser = parse::<BaselineChoice>)]
    peer: Option<BaselineChoice>,
    /// Write the rows here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a folder of traces here for each case
    #[arg(long, value_name = "DIR")]
    dump_profile_traces: Option<PathBuf>,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    job: JobArgs,
    /// A built-in profile or a JSON file [default: bench]
    #[arg(long, value_name = "NAME|FILE", help_heading = HEADING)]
    profile: Option<String>,
    #[command(flatten)]
    workload: Workload,
}

pub fn run(args: &Args) -> Result<u8> {
    let chosen =
        |benchmark: &Benchmark| args.benchmarks.is_empty() || args.benchmarks.contains(benchmark);
    let bench = Bench {
        benchmarks: Benchmark::ALL.iter().copied().filter(chosen).collect(),
        job: args.job.job(),
        profile: Bench::profile(args.profile.as_deref(), &args.workload.overrides())?,
        baseline: args.peer,
        json: args.json.clone(),
        traces: args.dump_profile_traces.clone(),
    };
    remove_old_report(args.json.as_deref());
    args.ranks.run(bench.profile.num_ranks, args.job.timeout, &|group| bench.run(group))
}
