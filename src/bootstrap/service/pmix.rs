//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it. The library counts its
//! initialisations, so this works alongside MPI.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::mpsc;
use std::time::Duration;

use libloading::Library;

use super::KEY;
use crate::base::{Error, ErrorContext, Result};

const ACTION: &str = "ask the launcher's PMIx service";
const LIBRARY: &str = "libpmix.so.2";
const PMIX_GLOBAL: u8 = 3;
const PMIX_BOOL: u16 = 1;
const PMIX_STRING: u16 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, holding a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
    rest: [u64; 2],
}

/// `pmix_info_t`, holding a flag that is true.
#[repr(C)]
struct Flag {
    key: [u8; 512],
    directives: u32,
    value: Value,
}

impl Flag {
    fn new(name: &str) -> Self {
        let mut key = [0; _];
        key[..name.len()].copy_from_slice(name.as_bytes());
        // The `bool` is the first byte of the union, on a little-endian host.
        let value = Value { kind: PMIX_BOOL, string: without_provenance_mut(1), rest: [0; _] };
        Self { key, directives: 0, value }
    }
}

type Info = *const Flag;

unsafe extern "C" {
    fn free(memory: *mut c_void);
}

pub(super) fn broadcast(data: Option<String>, timeout: Duration) -> Result<String> {
    // A fence has no deadline that every server heeds, so another thread waits in it.
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("ebuf-pmix".into())
        .spawn(move || sender.send(run(data)))
        .context(ACTION)?;
    let timed_out =
        |_| Error::system(ACTION, format!("some rank did not start within {timeout:?}"));
    receiver.recv_timeout(timeout).map_err(timed_out)?
}

fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::system(ACTION, format!("PMIx_{call} gave status {status}"))),
    }
}

fn run(data: Option<String>) -> Result<String> {
    crate::base::open_files::check("start PMIx")?;
    // SAFETY: the launcher that set PMIx's variables expects its library to be loaded.
    let library = unsafe { Library::new(LIBRARY) }.map_err(|_| {
        Error::unsupported(format!(
            "{LIBRARY} cannot be loaded: add its folder to LD_LIBRARY_PATH, or set MASTER_ADDR and MASTER_PORT"
        ))
    })?;
    // The library has threads and exit handlers, so it stays loaded.
    let library = std::mem::ManuallyDrop::new(library);
    macro_rules! call {
        ($name:literal, $($argument:expr => $type:ty),*) => {{
            let function = library.get::<unsafe extern "C" fn($($type),*) -> c_int>(concat!("PMIx_", $name));
            function.context(ACTION).and_then(|function| check($name, function($($argument),*)))
        }};
    }
    let key = CString::new(KEY).context(ACTION)?;
    let data = data.map(CString::new).transpose().context(ACTION)?;
    let mut process = Process { namespace: [0; _], rank: 0 };
    // Without both, a host's server gives what rank 0 of an earlier program in this step had put.
    let [collect, refresh] = ["pmix.collect", "pmix.get.refresh"].map(Flag::new);
    // SAFETY: these are the signatures and layouts of the PMIx standard, since its version 2. Put
    // copies its value, and Get gives one from `malloc`, as is its string.
    unsafe {
        call!("Init", &raw mut process => *mut Process, null() => Info, 0 => usize)?;
        let mut exchange = || {
            if let Some(data) = &data {
                let mut value =
                    Value { kind: PMIX_STRING, string: data.as_ptr().cast_mut(), rest: [0; _] };
                call!("Put", PMIX_GLOBAL => u8, key.as_ptr() => *const c_char, &raw mut value => *mut Value)?;
                call!("Commit",)?;
            }
            let fence = || call!("Fence", null() => *const Process, 0 => usize, &raw const collect => Info, 1 => usize);
            fence()?;
            let mut found: *mut Value = null_mut();
            process.rank = 0;
            call!("Get", &raw const process => *const Process, key.as_ptr() => *const c_char, &raw const refresh => Info, 1 => usize, &raw mut found => *mut *mut Value)?;
            let value =
                found.as_ref().filter(|value| value.kind == PMIX_STRING && !value.string.is_null());
            let string = value.ok_or_else(|| Error::system(ACTION, "it gave no string"))?.string;
            let text = CStr::from_ptr(string).to_string_lossy().into_owned();
            free(string.cast());
            free(found.cast());
            // Rank 0 must not finalise before the others have read its data.
            fence().map(|()| text)
        };
        let outcome = exchange();
        call!("Finalize", null() => Info, 0 => usize).and(outcome)
    }
}
