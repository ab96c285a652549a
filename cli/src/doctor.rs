//! The options of `ebuf doctor`, which checks this machine, or in a job all ranks.

use std::path::PathBuf;

use elastic_buffer::Cuda;
use elastic_buffer_stress::{
    ClusterCheck, Error, Report, Result, check_machine, parse_size, remove_old_report,
};

use crate::options::JobArgs;
use crate::ranks::{RankArgs, widen_cuda_queues};

#[derive(clap::Args)]
pub struct Args {
    /// Write the findings here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Gather the topology, all checks and a short benchmark into one file. Without a launcher or
    /// -n it starts a rank for each GPU
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    report: Option<PathBuf>,
    /// In a job: fail if any pair, alone, is slower
    #[arg(long, value_name = "RATE", value_parser = rate)]
    min_gb_per_s: Option<f64>,
    /// In a job: the size of the messages
    #[arg(long, value_name = "SIZE", default_value = "2MiB", value_parser = message_bytes)]
    bytes: usize,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    job: JobArgs,
}

fn message_bytes(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes @ 1..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("give a size from 1 byte to 1GiB".into()),
    }
}

fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0);
    rate.ok_or_else(|| "give a number of GB/s, such as 12.5".into())
}

pub fn run(args: &Args) -> Result<u8> {
    remove_old_report(args.json.as_deref());
    let check = ClusterCheck {
        job: args.job.job(),
        bytes: args.bytes,
        min_gb_per_s: args.min_gb_per_s,
        json: args.json.clone(),
    };
    if let Some(path) = args.report.clone() {
        widen_cuda_queues();
        remove_old_report(Some(&path));
        let (report, count) = (Report { check, path }, Cuda::device_count().unwrap_or(0).max(2));
        return args.ranks.run(count, args.job.timeout, &|group| report.run(group));
    }
    if args.ranks.is_job() {
        return args.ranks.run(2, args.job.timeout, &|group| check.run(group));
    }
    if args.min_gb_per_s.is_some() || !args.job.require.is_empty() {
        return Err(Error::Usage(
            "--min-gb-per-s and --require are about a job: give -n, or use a launcher".into(),
        ));
    }
    widen_cuda_queues();
    check_machine(args.json.as_deref())
}
