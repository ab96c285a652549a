//! `ebuf doctor --report`: all that is needed to judge a machine or a cluster, in one file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use elastic_buffer::Group;
use serde_json::{Map, Value, json};

use crate::bench::{Bench, Benchmark};
use crate::doctor::{self, ClusterCheck};
use crate::harness::error::Result;
use crate::harness::files::write_json;
use crate::harness::host_sync::{HostSync, gather};
use crate::harness::print::print_error;

/// Commands that show a host's topology, where it has them.
const TOOLS: [&str; 5] =
    ["nvidia-smi", "nvidia-smi topo -m", "nvidia-smi topo -p2p r", "lscpu", "lspci -tv"];
const PREFIXES: [&str; 3] = ["EBUF_", "NCCL_", "CUDA_"];
/// The variables with those prefixes that would let a reader join the job.
const SECRETS: [&str; 2] = ["EBUF_TOKEN", "EBUF_SPARE_ID"];

/// The options of `ebuf doctor --report`.
#[derive(Clone, Debug)]
pub struct Report {
    /// The check of all pairs.
    pub check: ClusterCheck,
    /// The file to write.
    pub path: PathBuf,
}

/// What the first rank of each host says of it.
fn describe_host() -> Value {
    let output_of = |tool: &str| {
        let mut words = tool.split(' ');
        let output = Command::new(words.next()?).args(words).output().ok()?;
        Some((tool.to_owned(), String::from_utf8_lossy(&output.stdout).into_owned()))
    };
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let is_shown = |(name, _): &(String, String)| {
        PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !SECRETS.contains(&&**name)
    };
    json!({
        "checks": doctor::examine().to_json(),
        "kernel_command_line": std::fs::read_to_string("/proc/cmdline").ok(),
        "tools": BTreeMap::from_iter(TOOLS.into_iter().filter_map(output_of)),
        "variables": BTreeMap::from_iter(variables.filter(is_shown)),
    })
}

impl Report {
    /// Runs this rank's part, and returns the exit code. Rank 0 writes the file after each stage,
    /// so one that fails leaves those before it.
    pub fn run(&self, group: &Group) -> u8 {
        self.run_stages(group).unwrap_or_else(print_error)
    }

    fn run_stages(&self, group: &Group) -> Result<u8> {
        let mut report = Map::from_iter([("ok".into(), false.into())]);
        let mut add = |key: &str, value: Value| {
            report.insert(key.into(), value);
            let saved = if group.rank() == 0 { write_json(&self.path, &report) } else { Ok(()) };
            HostSync::new(group).all_ok(saved)
        };
        add("ebuf", env!("CARGO_PKG_VERSION").into())?;

        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let names = gather(group, &name)?;
        let is_first = names.iter().position(|other| *other == name) == Some(group.rank());
        let hosts = names.into_iter().zip(gather(group, &is_first.then(describe_host))?);
        let hosts = Map::from_iter(hosts.filter_map(|(name, host)| Some((name, host?))));
        let mut code = u8::from(hosts.values().any(|host| host["checks"]["ok"] != true));
        add("hosts", hosts.into())?;

        let (checked, findings) = self.check.findings(group);
        code = code.max(checked);
        add("job", findings)?;

        let brief = json!({"sizes": [2048, 262_144, 4_194_304], "num_replays": 3});
        let bench = Bench {
            benchmarks: vec![Benchmark::Pp, Benchmark::AllReduce, Benchmark::AllGather],
            job: self.check.job.clone(),
            profile: Bench::profile(None, &brief.as_object().cloned().unwrap_or_default())?,
            baseline: None,
            json: None,
            traces: None,
        };
        let (timed, table) = bench.table(group);
        code = code.max(timed);
        add("bench", table)?;
        add("ok", (code == 0).into()).map(|()| code)
    }
}
