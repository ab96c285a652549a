//! `ebuf doctor` outside a job: what works on this machine, found by trying it.

use std::path::Path;
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute;
use elastic_buffer::{
    Backend, Cuda, ElasticBuffer, ErrorKind, Host, Pipeline, Plan, Rendezvous, Route, Transport,
    UniqueId,
};
use rustix::process::Resource;
use serde_json::{Value, json};

use super::machine::Machine;
use crate::harness::error::{Error, Result};
use crate::harness::files::write_json;
use crate::harness::job::gpu_is_present;

/// The file descriptors that 64 ranks need as threads of one process.
const ENOUGH_FILES: u64 = 8192;
const WORKSPACE_PER_RANK: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Findings {
    notes: Vec<Value>,
    /// What should work and does not.
    problems: Vec<String>,
}

impl Findings {
    pub fn to_json(&self) -> Value {
        json!({"ok": self.problems.is_empty(), "findings": self.notes, "problems": self.problems})
    }

    fn note(&mut self, topic: &str, text: impl std::fmt::Display) {
        say!("{topic:<14} {text}");
        self.notes.push(json!({"topic": topic, "text": text.to_string()}));
    }

    fn record(&mut self, topic: &str, outcome: Result<String>) {
        match outcome {
            Ok(text) => self.note(topic, text),
            Err(error) => {
                self.problems.push(format!("{topic}: {error}"));
                self.note(topic, format!("PROBLEM: {error}"));
            }
        }
    }
}

/// Prints what works on this machine, writes it to `report_path`, and returns the exit code.
pub fn check_machine(report_path: Option<&Path>) -> Result<u8> {
    let findings = examine();
    report_path.iter().try_for_each(|path| write_json(path, &findings.to_json()))?;
    Ok(u8::from(!findings.problems.is_empty()))
}

pub(crate) fn examine() -> Findings {
    let mut findings = Findings::default();
    findings.note("ebuf", env!("CARGO_PKG_VERSION"));
    for (topic, transport) in [
        ("host", Transport::Auto),
        ("host, proxied", Transport::Proxy),
        ("host, TCP", Transport::Tcp),
    ] {
        findings.record(
            topic,
            connect(vec![Host::new(); 2], transport)
                .map(|(routes, _)| format!("works ({})", routes[0][1])),
        );
    }
    match Cuda::new(0) {
        Ok(_) => examine_gpus(&mut findings),
        Err(error) if gpu_is_present() => findings.record("cuda", Err(error.into())),
        Err(error) => findings
            .note("cuda", format!("not available, because {error}; --backend auto uses the host")),
    }
    examine_nics(&mut findings);

    let on_path = |name: &&str| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|dir| dir.join(name).is_file())
    };
    let launchers: Vec<_> = ["ebuf run"]
        .into_iter()
        .chain(["mpirun", "srun", "torchrun"].into_iter().filter(on_path))
        .collect();
    findings.note("launchers", launchers.join(", "));
    match rustix::process::getrlimit(Resource::Nofile).current {
        Some(limit) if limit < ENOUGH_FILES => findings.note(
            "open files",
            format!("{limit}: N ranks as threads need about N x (N + 16); `ulimit -n {ENOUGH_FILES}` allows 64"),
        ),
        _ => findings.note("open files", "enough"),
    }
    findings
}

fn examine_nics(findings: &mut Findings) {
    let machine = Machine::here();
    machine.ports.iter().for_each(|port| findings.note("NIC", port));
    machine
        .memlock_problem()
        .into_iter()
        .for_each(|problem| findings.record("memlock", Err(Error::Failed(problem))));
    match connect(vec![Host::new(); 2], Transport::Verbs) {
        Ok((routes, _)) => findings.note("RDMA", format!("works ({})", routes[0][1])),
        Err(Error::Buffer(error)) => match error.kind() {
            ErrorKind::NoRoute { reason, .. } => {
                let reason = reason.trim_start_matches("on rank 0, ");
                findings.note(
                    "RDMA",
                    format!("not available, because {reason}; other hosts are reached over TCP"),
                );
            }
            _ => findings.record("RDMA", Err(error.into())),
        },
        Err(error) => findings.record("RDMA", Err(error)),
    }
}

fn examine_gpus(findings: &mut Findings) {
    let count = Cuda::device_count().unwrap_or(0);
    for ordinal in 0..count {
        findings.record(&format!("GPU {ordinal}"), describe(ordinal));
    }
    // One GPU is tried against itself.
    let gpus = (0..count.max(2)).map(Cuda::new).collect::<Result<Vec<_>, _>>();
    match gpus.map_err(Error::from).and_then(|gpus| connect(gpus, Transport::Auto)) {
        Ok((routes, plan)) => {
            for (ordinal, row) in routes.iter().enumerate().take(count) {
                let names: Vec<_> = row.iter().take(count).map(Route::to_string).collect();
                findings.note(&format!("routes from {ordinal}"), names.join(" "));
            }
            if routes.iter().flatten().any(|&route| route != Route::Mapped) {
                findings.note("", "some GPUs lack peer access, which is slow: see `nvidia-smi topo -p2p r`, ACS and the IOMMU");
            }
            plan_in_words(&plan).into_iter().for_each(|(topic, text)| findings.note(topic, text));
        }
        Err(error) => findings.record("cuda", Err(error)),
    }
    findings.note(
        "sharing a GPU",
        "processes are time-sliced, at milliseconds an operation: use MPS or --threads",
    );
}

fn describe(ordinal: usize) -> Result<String> {
    let cuda = Cuda::new(ordinal)?;
    let context = cuda.context();
    let (major, minor) = context.compute_capability()?;
    let sms = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let (free, total) = cudarc::driver::result::mem_get_info()?;
    Ok(format!(
        "{}, sm_{major}{minor}, {sms} SMs, {} of {} MiB free",
        context.name()?,
        free >> 20,
        total >> 20
    ))
}

/// The link and the methods of a plan, as topics and their texts.
pub(crate) fn plan_in_words(plan: &Plan) -> Vec<(&'static str, String)> {
    let speed = plan.speed.map_or(String::new(), |speed| {
        let [us, write, read] = [speed.latency_ns, speed.write_mb_per_s, speed.read_mb_per_s]
            .map(|value| f64::from(value) / 1e3);
        format!(": a load takes {us:.2} us; stores reach {write:.1} GB/s, and loads {read:.1}")
    });
    let method =
        |(bytes, method): &(usize, String)| ("all-reduce", format!("from {bytes} bytes: {method}"));
    let link = ("link", format!("{}{speed}", plan.link));
    [link].into_iter().chain(plan.all_reduce.iter().map(method)).collect()
}

/// Builds a buffer over the devices, which tests each link. Returns each rank's routes, and the plan.
fn connect<B: Backend>(devices: Vec<B>, transport: Transport) -> Result<(Vec<Vec<Route>>, Plan)> {
    let (id, count) = (UniqueId::new()?, devices.len());
    let run = |rank: usize, device: B| -> Result<(Vec<Route>, Plan)> {
        let group =
            Rendezvous::unique_id(rank, count, &id).timeout(Duration::from_secs(60)).join()?;
        let buffer = ElasticBuffer::builder(&group)
            .pipeline(Pipeline::new(4096, 1))
            .collectives(count * WORKSPACE_PER_RANK)
            .transport(transport)
            .build(device)?;
        Ok((buffer.ranks().values().map(|peer| peer.route).collect(), buffer.plan()?))
    };
    let (routes, mut plans): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
        let threads: Vec<_> = devices
            .into_iter()
            .enumerate()
            .map(|(rank, device)| scope.spawn(move || run(rank, device)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect::<Result<_>>()
    })?;
    Ok((routes, plans.swap_remove(0)))
}
