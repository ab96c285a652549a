//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` serve it. Its library counts its users, so
//! this works beside MPI.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc;
use std::time::Duration;

use libloading::Library;

use super::KEY;
use crate::base::{Error, ErrorContext, Result};

const ASKING: &str = "ask the launcher's PMIx service";
const LIBRARY: &str = "libpmix.so.2";
/// `PMIX_GLOBAL` and `PMIX_STRING`.
const EVERYWHERE: u8 = 3;
const STRING: u16 = 3;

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

type Info = *const c_void;

unsafe extern "C" {
    fn free(memory: *mut c_void);
}

pub(super) fn share(note: Option<String>, timeout: Duration) -> Result<String> {
    // A fence has no deadline that every server heeds, so another thread waits in it.
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("ebuf-pmix".into())
        .spawn(move || sender.send(converse(note)))
        .context(ASKING)?;
    let late = |_| Error::system(ASKING, format!("some rank did not start within {timeout:?}"));
    receiver.recv_timeout(timeout).map_err(late)?
}

fn check(call: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::system(ASKING, format!("PMIx_{call} gave status {status}"))),
    }
}

fn converse(note: Option<String>) -> Result<String> {
    crate::base::open_files::check("start PMIx")?;
    // SAFETY: the launcher that set PMIx's variables expects its library to be loaded.
    let library = unsafe { Library::new(LIBRARY) }.map_err(|_| {
        Error::unsupported(format!(
            "{LIBRARY} cannot be loaded: add its folder to LD_LIBRARY_PATH, or set MASTER_ADDR and MASTER_PORT"
        ))
    })?;
    // It has threads and handlers at exit, so it stays loaded.
    let library = std::mem::ManuallyDrop::new(library);
    macro_rules! call {
        ($name:literal, $($argument:expr => $type:ty),*) => {{
            let function = library.get::<unsafe extern "C" fn($($type),*) -> c_int>(concat!("PMIx_", $name));
            function.context(ASKING).and_then(|function| check($name, function($($argument),*)))
        }};
    }
    let key = CString::new(KEY).context(ASKING)?;
    let note = note.map(CString::new).transpose().context(ASKING)?;
    let mut process = Process { namespace: [0; _], rank: 0 };
    // SAFETY: these are the signatures and layouts of the PMIx standard, since its version 2. Put
    // copies its value, and Get gives one from `malloc`, as is its string.
    unsafe {
        call!("Init", &raw mut process => *mut Process, null() => Info, 0 => usize)?;
        let mut all_gather = || {
            if let Some(note) = &note {
                let mut value =
                    Value { kind: STRING, string: note.as_ptr().cast_mut(), rest: [0; _] };
                call!("Put", EVERYWHERE => u8, key.as_ptr() => *const c_char, &raw mut value => *mut Value)?;
                call!("Commit",)?;
            }
            let fence =
                || call!("Fence", null() => *const Process, 0 => usize, null() => Info, 0 => usize);
            fence()?;
            let mut found: *mut Value = null_mut();
            process.rank = 0;
            call!("Get", &raw const process => *const Process, key.as_ptr() => *const c_char, null() => Info, 0 => usize, &raw mut found => *mut *mut Value)?;
            let value =
                found.as_ref().filter(|value| value.kind == STRING && !value.string.is_null());
            let string = value.ok_or_else(|| Error::system(ASKING, "it gave no string"))?.string;
            let text = CStr::from_ptr(string).to_string_lossy().into_owned();
            free(string.cast());
            free(found.cast());
            // Rank 0's note must outlast the others' reading it.
            fence().map(|()| text)
        };
        let outcome = all_gather();
        call!("Finalize", null() => Info, 0 => usize).and(outcome)
    }
}
