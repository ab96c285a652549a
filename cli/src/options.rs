//! The options that choose a job's back end and routes, and parsers that the commands share.

use std::time::Duration;

use clap::ValueEnum;
use elastic_buffer::{Host, Reduction, Transport};
use elastic_buffer_stress::{BackendChoice, JobOptions, Requirement, parse};

#[derive(Clone, Copy, ValueEnum)]
enum BackendArg {
    /// CUDA if a GPU is usable, and else the host
    Auto,
    Cuda,
    Host,
}

#[derive(Clone, Copy, ValueEnum)]
enum TransportArg {
    /// Map the peers of a host, and use RDMA or else TCP between hosts
    Auto,
    /// The same, but through shared host memory within a host
    Proxy,
    /// TCP to every peer
    Tcp,
    /// RDMA to every peer
    Verbs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ReductionArg {
    /// Sum within each host first
    Fast,
    /// The same bits on any hosts
    RankOrder,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Place")]
pub struct JobArgs {
    /// Where the buffer lives
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    backend: BackendArg,
    /// How ranks reach each other
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    transport: TransportArg,
    /// The order of sums
    #[arg(long, value_enum, ignore_case = true, default_value = "fast")]
    reduction: ReductionArg,
    /// Have the ranks play this many hosts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    hosts: Option<u16>,
    /// Fail without any of gpu-per-rank, p2p, rdma and gpudirect
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse::<Requirement>)]
    pub require: Vec<Requirement>,
    /// The SM budget of each rank [default: 32, or its share of a shared GPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    num_sms: Option<u16>,
    /// The longest that one wait may last
    #[arg(long, value_name = "SECONDS", default_value = "100", value_parser = duration)]
    pub timeout: Duration,
}

impl JobArgs {
    pub fn job(&self) -> JobOptions {
        JobOptions {
            backend: match self.backend {
                BackendArg::Auto => BackendChoice::Auto,
                BackendArg::Cuda => BackendChoice::Cuda,
                BackendArg::Host => BackendChoice::Host,
            },
            transport: match self.transport {
                TransportArg::Auto => Transport::Auto,
                TransportArg::Proxy => Transport::Proxy,
                TransportArg::Tcp => Transport::Tcp,
                TransportArg::Verbs => Transport::Verbs,
            },
            reduction: match self.reduction {
                ReductionArg::Fast => Reduction::Fast,
                ReductionArg::RankOrder => Reduction::RankOrder,
            },
            num_hosts: self.hosts.map(usize::from),
            require: self.require.clone(),
            num_sms: self.num_sms.map(usize::from),
            timeout: self.timeout,
            host: Host::new(),
        }
    }

    /// The command-line words that repeat these options.
    pub fn words(&self) -> Vec<String> {
        fn name(value: impl ValueEnum) -> String {
            value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
        }
        let mut words = vec![
            "--backend".into(),
            name(self.backend),
            "--transport".into(),
            name(self.transport),
        ];
        words.extend(["--timeout".into(), self.timeout.as_secs_f64().to_string()]);
        words.extend(self.hosts.map(|hosts| format!("--hosts={hosts}")));
        words.extend(
            (self.reduction != ReductionArg::Fast)
                .then(|| format!("--reduction={}", name(self.reduction))),
        );
        words.extend(self.require.iter().map(|wanted| format!("--require={wanted}")));
        words.extend(
            self.num_sms.iter().flat_map(|num_sms| ["--num-sms".into(), num_sms.to_string()]),
        );
        words
    }
}

/// The ranks of one of our own programs, each of which builds a buffer on all of them.
pub fn num_ranks(text: &str) -> Result<usize, String> {
    ranks_up_to(text, elastic_buffer::MAX_BUFFER_RANKS, "this command")
}

pub fn num_job_ranks(text: &str) -> Result<usize, String> {
    ranks_up_to(text, elastic_buffer::MAX_JOB_RANKS, "a job")
}

fn ranks_up_to(text: &str, most: usize, whose: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("{whose} has 1 to {most} ranks"))
}

/// Seconds, or a time with units, such as `8h` or `1m 30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| "give a time above zero, such as 0.5, 90s or 8h".into())
}
