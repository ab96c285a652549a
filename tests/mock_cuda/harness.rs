//! Runs a test's ranks as processes on the mock driver.

use std::ffi::{CStr, c_char, c_int};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use cudarc::driver::CudaContext;
use elastic_buffer::*;

const RANK: &str = "MOCK_RANK";
const ID: &str = "MOCK_ID";

/// Compiles a mock into a folder of its own, and returns that.
pub fn build_mock(source: &str, library: &str) -> String {
    let (folder, root) =
        (format!("{}/{library}.d", env!("CARGO_TARGET_TMPDIR")), env!("CARGO_MANIFEST_DIR"));
    std::fs::create_dir_all(&folder).unwrap();
    let status = Command::new("c++")
        .args("-std=c++17 -Wall -Werror -shared -fPIC".split(' '))
        .args([format!("-Wl,-soname,{library}.so.1"), format!("-o{folder}/{library}.so.1")])
        .args([format!("-I{root}/cuda/include"), format!("{root}/tests/mocks/{source}")])
        .status();
    assert!(status.unwrap().success());
    // cudarc tries this name first, under which a real driver may be installed.
    let _ = std::os::unix::fs::symlink(format!("{library}.so.1"), format!("{folder}/{library}.so"));
    folder
}

pub static DRIVER: LazyLock<String> = LazyLock::new(|| build_mock("cuda/driver.cc", "libcuda"));

extern "C" fn run_kernel(name: *const c_char, args: *const u8) {
    // SAFETY: the mock passes on a launch of the library's.
    unsafe { Host::run_kernel(CStr::from_ptr(name).to_str().unwrap(), args) }
}

/// # Safety
/// `T` is the function's type.
unsafe fn function<T: Copy>(name: &str) -> T {
    // SAFETY: the caller's contract, and cudarc keeps the mock loaded.
    unsafe { *libloading::Library::new("libcuda.so.1").unwrap().get(name.as_bytes()).unwrap() }
}

/// The bytes of a GPU's memory that this process has mapped.
pub fn mapped_bytes(gpu: c_int) -> usize {
    // SAFETY: this is its type.
    unsafe { function::<extern "C" fn(c_int) -> usize>("mockMappedBytes")(gpu) }
}

pub struct Rank {
    pub group: Group,
    pub cuda: Cuda,
}

impl Rank {
    pub fn join(rank: usize, num_ranks: usize, id: &UniqueId) -> Self {
        let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
        let context = CudaContext::new(rank % Cuda::device_count().unwrap()).unwrap();
        // SAFETY: no context is in use, and this is the function's type.
        unsafe {
            // The library must make its context current by itself.
            cudarc::driver::result::ctx::set_current(std::ptr::null_mut()).unwrap();
            function::<extern "C" fn(extern "C" fn(_, _))>("mockSetKernels")(run_kernel);
        }
        let group = Rendezvous::unique_id(rank, num_ranks, id).join().unwrap();
        Self { group, cuda: Cuda::on_mock_driver(context) }
    }
}

/// The command that runs the calling test again on the mock driver, through a `wrapper`.
pub fn this_test(wrapper: &[&str], machine: &str, num_gpus: usize) -> Command {
    let mut command = Command::new("timeout");
    command.arg("100").args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env("LD_LIBRARY_PATH", &*DRIVER).env_remove("CUDA_VISIBLE_DEVICES");
    command.env("MOCK_MACHINE", machine).env("MOCK_GPUS", num_gpus.to_string());
    command
}

/// Runs `body` on a rank for each GPU of a machine that `mocks/cuda/machine.h` describes. With the word
/// `bound`, each rank sees only its own. It returns the ranks' logs in the test's process, and
/// `None` in a rank's.
pub fn job(machine: &str, num_gpus: usize, body: impl Fn(&Rank)) -> Option<String> {
    if let Ok(rank) = std::env::var(RANK) {
        let id = UniqueId::from_hex(&std::env::var(ID).unwrap()).unwrap();
        body(&Rank::join(rank.parse().unwrap(), num_gpus, &id));
        return None;
    }
    let id = UniqueId::new().unwrap();
    let start = |rank: usize| {
        let mut command = this_test(&[], machine, num_gpus);
        if machine.contains("bound") {
            command.env("CUDA_VISIBLE_DEVICES", rank.to_string()).env("SLURM_STEP_ID", "0");
        }
        command.env(RANK, rank.to_string()).env(ID, id.to_hex());
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks = Vec::from_iter((0..num_gpus).map(start));
    let outputs = Vec::from_iter(ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()));
    let logs = String::from_iter(outputs.iter().map(|it| String::from_utf8_lossy(&it.stderr)));
    let statuses = Vec::from_iter(outputs.iter().map(|it| it.status));
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}\n{logs}");
    Some(logs)
}
