//! Result codes, the last error's text, and the guard around every exported function.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use elastic_buffer::ErrorKind;
use elastic_buffer::cudarc::driver::DriverError;

use crate::log;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Code {
    Success,
    CudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

/// A code, and the text that `ncclGetLastError` gives for it.
#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    pub text: String,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub fn argument(text: impl Into<String>) -> Self {
        Self { code: Code::InvalidArgument, text: text.into() }
    }

    pub fn usage(text: impl Into<String>) -> Self {
        Self { code: Code::InvalidUsage, text: text.into() }
    }

    pub fn system(text: impl Into<String>) -> Self {
        Self { code: Code::SystemError, text: text.into() }
    }

    /// Makes this the last error, and logs it unless it was that already.
    pub fn report(&self, function: &str) -> Code {
        let text = format!("{function} of elastic-buffer: {}", self.text);
        if std::mem::replace(&mut *lock(&LAST), text.clone()) != text {
            log::start();
            tracing::error!("{text}");
        }
        self.code
    }
}

impl From<elastic_buffer::Error> for Error {
    fn from(error: elastic_buffer::Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            InvalidArgument { .. } | RankOutOfRange { .. } | WrongDevice { .. } => {
                Code::InvalidArgument
            }
            CallMismatch { .. }
            | ConfigMismatch { .. }
            | SizeMismatch { .. }
            | DuplicateRank { .. }
            | ConcurrentUse { .. }
            | Unsupported { .. }
            | Aborted
            | Closed
            | Forked => Code::InvalidUsage,
            PeerLost { .. }
            | PeerLeft { .. }
            | PeerUnreachable { .. }
            | LinkFailed { .. }
            | Timeout { .. }
            | Unresponsive { .. }
            | NeverStarted { .. } => Code::RemoteError,
            System { cause, .. } if cause.contains("CUDA_ERROR") => Code::CudaError,
            _ => Code::SystemError,
        };
        Self { code, text: error.to_string() }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self { code: Code::CudaError, text: format!("the NVIDIA driver gave {:?}", error.0) }
    }
}

/// The text of the process's last error.
static LAST: Mutex<String> = Mutex::new(String::new());

/// Takes a lock even after a panic, which has been reported and leaves no table half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns a panic into an error.
#[inline]
pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error { code: Code::InternalError, text: format!("it has panicked: {text}") })
    })
}

/// Runs the body of the exported `function`.
#[inline]
pub fn guard(function: &str, body: impl FnOnce() -> Result) -> Code {
    guard_code(function, || body().map(|()| Code::Success))
}

/// As [`guard`], for a function that may return `InProgress`.
#[inline]
pub fn guard_code(function: &str, body: impl FnOnce() -> Result<Code>) -> Code {
    let report = |error: Error| catch(|| Ok(error.report(function))).unwrap_or(error.code);
    catch(body).unwrap_or_else(report)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let texts = [
        c"no error",
        c"unhandled cuda error (ncclGetLastError has the cause)",
        c"unhandled system error (ncclGetLastError has the cause)",
        c"internal error of elastic-buffer (ncclGetLastError has the cause)",
        c"invalid argument (ncclGetLastError has the cause)",
        c"invalid usage (ncclGetLastError has the cause)",
        c"a remote process failed or is late (ncclGetLastError has the cause)",
        c"the operation is in progress",
    ];
    texts.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
}

/// The text stays valid until the calling thread asks again.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    thread_local!(static COPY: RefCell<CString> = RefCell::default());
    let copy = |copy: &RefCell<CString>| {
        copy.replace(CString::new(lock(&LAST).replace('\0', " ")).unwrap_or_default());
        copy.borrow().as_ptr()
    };
    COPY.try_with(copy).unwrap_or(c"".as_ptr())
}
