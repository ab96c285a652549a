//! Loads NCCL, MPI and cuBLAS at run time.

use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::harness::error::{Error, Result};

/// A shared library. It is never closed, since these libraries leave threads and exit handlers
/// behind.
pub(crate) struct Dylib {
    name: &'static str,
    library: &'static Library,
}

impl Dylib {
    /// Opens the first of `names` that is on the library path.
    pub fn open(names: &[&'static str]) -> Result<Self> {
        let open = |&name: &&'static str| {
            // SAFETY: the user asked for this library. Its symbols are global for its own plug-ins.
            let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }.ok()?;
            Some(Self { name, library: Box::leak(Box::new(library)) })
        };
        names.iter().find_map(open).ok_or_else(|| {
            Error::Usage(format!(
                "cannot open {}: add its folder to LD_LIBRARY_PATH",
                names.join(" or ")
            ))
        })
    }

    /// # Safety
    /// `T` is the function's type, or a pointer to the variable.
    pub unsafe fn get<T: Copy>(&self, symbol: &str) -> Result<T> {
        // SAFETY: the caller's contract.
        let found = unsafe { self.library.get::<T>(symbol) };
        found
            .map(|found| *found)
            .map_err(|_| Error::Usage(format!("{} has no {symbol}", self.name)))
    }

    /// Turns a status code into a result. All of these libraries return 0 for success.
    pub fn check(&self, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(Error::Failed(format!("{} gave error {status}", self.name))),
        }
    }
}
