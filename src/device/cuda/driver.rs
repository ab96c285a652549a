//! Finding the driver, reading its errors, and borrowing the thread's current context.

use std::ffi::c_int;

use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::base::{Error, Result, open_files};

/// Checks for a driver that can load our kernels. cudarc would panic without one.
pub(super) fn probe() -> Result<()> {
    open_files::check("load the NVIDIA driver")?;
    // SAFETY: the driver's initialisers are harmless, and cudarc is about to run them anyway.
    let library = unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|_| {
        Error::unsupported("there is no NVIDIA driver: libcuda.so.1 cannot be loaded")
    })?;
    let mut version: c_int = 0;
    // SAFETY: this is the function's signature in every version of the driver.
    unsafe {
        let get = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion");
        get.map_err(|error| Error::system("ask the NVIDIA driver's version", error))?(&mut version);
    }
    let (major, minor) = (version / 1000, version % 1000 / 10);
    let needed = env!("EBUF_NVCC_MAJOR").parse().unwrap_or(0).max(12);
    if major < needed {
        return Err(Error::unsupported(format!(
            "the NVIDIA driver offers CUDA {major}.{minor}, but this build needs {needed}: \
             update the driver, or build with an older nvcc (12 at least)"
        )));
    }
    // Stays loaded, so that cudarc finds the same instance.
    std::mem::forget(library);
    Ok(())
}

/// The driver's version, such as 12030 for CUDA 12.3. `probe` must have succeeded.
pub(super) fn version() -> Result<c_int> {
    let mut version = 0;
    // SAFETY: writes only `version`.
    unsafe { sys::cuDriverGetVersion(&mut version) }.checked("ask the NVIDIA driver's version")?;
    Ok(version)
}

pub(super) trait Checked<T> {
    /// Turns a driver error into one that names the `action` that failed.
    fn checked(self, action: &str) -> Result<T>;
}

impl<T> Checked<T> for Result<T, DriverError> {
    fn checked(self, action: &str) -> Result<T> {
        self.map_err(|error| {
            let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
            // The driver has no code for a shortage of descriptors.
            let shortage = open_files::check(&format!("{action} ({:?})", error.0)).err();
            shortage.unwrap_or_else(|| Error::system(action, format!("{text} ({:?})", error.0)))
        })
    }
}

impl Checked<()> for sys::CUresult {
    fn checked(self, action: &str) -> Result<()> {
        self.result().checked(action)
    }
}

/// Makes a context current until dropped, and then restores the caller's.
pub(super) struct ContextGuard {
    pushed: bool,
    /// The thread's previous capture mode, if it has been replaced.
    capture_mode: Option<sys::CUstreamCaptureMode>,
}

impl ContextGuard {
    pub fn enter(context: &CudaContext) -> Result<Self> {
        let pushed =
            result::ctx::get_current().checked("get the CUDA context")? != Some(context.cu_ctx());
        if pushed {
            // SAFETY: `context` keeps the handle valid.
            unsafe { sys::cuCtxPushCurrent_v2(context.cu_ctx()) }
                .checked("set the CUDA context")?;
        }
        Ok(Self { pushed, capture_mode: None })
    }

    /// Like `enter`, for calls that are unrelated to any graph being captured. By default the
    /// driver would refuse them, and invalidate that capture.
    pub fn enter_relaxed(context: &CudaContext) -> Result<Self> {
        let mut guard = Self::enter(context)?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: writes only `mode`.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }
            .checked("set the capture mode")?;
        guard.capture_mode = Some(mode);
        Ok(guard)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: writes only `mode`.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
        if self.pushed {
            // SAFETY: pops what `enter` pushed, into a valid temporary.
            unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        }
    }
}
