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
        // These hang on some of the machines that need a report.
        let output = Command::new("timeout")
            .args(["--signal=KILL", "10"])
            .args(tool.split(' '))
            .output()
            .ok()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Some((tool.to_owned(), json!({"status": output.status.to_string(), "output": text})))
    };
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let is_shown = |(name, _): &(String, String)| {
        PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !SECRETS.contains(&&**name)
    };
    // Other options may hold passwords.
    let options = std::fs::read_to_string("/proc/cmdline").unwrap_or_default();
    let is_about_pcie = |option: &&str| {
        ["iommu", "intel_iommu", "amd_iommu", "pci"].iter().any(|it| option.starts_with(it))
    };
    json!({
        "checks": doctor::examine().to_json(),
        "kernel_options": Vec::from_iter(options.split_whitespace().filter(is_about_pcie)),
        "tools": BTreeMap::from_iter(TOOLS.into_iter().filter_map(output_of)),
        "variables": BTreeMap::from_iter(variables.filter(is_shown)),
    })
}

impl Report {
    /// Runs this rank's part, and returns the exit code. Rank 0 writes the file after each stage,
    /// so one that fails leaves those before it.
    pub fn run(&self, group: &Group) -> u8 {
        let sync = HostSync::new(group);
        sync.all_ok(self.run_stages(&sync)).unwrap_or_else(|_| {
            let failures = sync.take_failures();
            if failures.prints {
                failures.errors.iter().for_each(|error| esay!("FAILED: {error}"));
            }
            failures.exit_code.max(1)
        })
    }

    fn run_stages(&self, sync: &HostSync<'_>) -> Result<u8> {
        let group = sync.group;
        let mut report = Map::from_iter([("ok".into(), false.into())]);
        let mut add = |key: &str, value: Value| {
            report.insert(key.into(), value);
            let saved = if group.rank() == 0 { write_json(&self.path, &report) } else { Ok(()) };
            sync.all_ok(saved)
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
