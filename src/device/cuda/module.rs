//! The embedded kernel images, and the modules and functions loaded from them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, DriverError, result, sys};
use rustix_futex_sync::Mutex;

use super::driver;
use super::driver::{Checked, ContextGuard};
use crate::base::{Error, ErrorContext, Result};
use crate::protocol::Kernel;

pub(super) const WARP_SIZE: usize = 32;

#[repr(C, align(16))]
pub(super) struct Image<T: ?Sized = [u8]>(pub T);

/// The fatbins of the library's kernels and of the kernel that traps. Both are empty in a build
/// without nvcc.
pub(super) static KERNELS: &Image =
    &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));
pub(super) static TRAP: &Image = &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/trap.fatbin")));

pub(super) struct Function {
    pub handle: sys::CUfunction,
    pub max_warps: usize,
    pub scratch_bytes: u32,
    /// The kernel itself waits for the stream's previous one, so it can use programmatic dependent
    /// launch.
    pub starts_early: bool,
}

impl Function {
    /// Gives each block this much dynamic shared memory.
    pub fn with_scratch(self, bytes: usize) -> Result<Self> {
        if bytes > 0 {
            self.allow_shared_memory(bytes)?;
        }
        Ok(Self { scratch_bytes: bytes as u32, ..self })
    }

    fn allow_shared_memory(&self, bytes: usize) -> Result<()> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        unsafe { sys::cuFuncSetAttribute(self.handle, limit, bytes as i32) }
            .checked("load a kernel")
    }
}

/// A loaded module. The context must be current when its methods are called.
///
/// Dropping it waits for all work in the context. Unlike a synchronisation of the context, that
/// invalidates no graph capture; and unlike freeing memory, it holds up no launch.
pub(super) struct Module {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}

impl Module {
    pub fn load(context: &Arc<CudaContext>, image: &Image) -> Result<Self, DriverError> {
        // SAFETY: the image is a fatbin, and aligned as one.
        let handle = unsafe { result::module::load_data(image.0.as_ptr().cast()) }?;
        Ok(Self { context: context.clone(), handle })
    }

    /// Finds a kernel and forces it to load, since under lazy loading a first launch could wait for
    /// a spinning kernel.
    pub fn function(&self, name: &str) -> Result<Function> {
        use sys::CUfunction_attribute as Attribute;
        let name = CString::new(name).context("name a kernel")?;
        // SAFETY: the module is loaded.
        let handle =
            unsafe { result::module::get_function(self.handle, name) }.checked("find a kernel")?;
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: writes only `value`.
            unsafe { sys::cuFuncGetAttribute(&mut value, attribute, handle) }
                .checked("load a kernel")
                .map(|()| value)
        };
        Ok(Function {
            handle,
            scratch_bytes: 0,
            max_warps: get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as usize
                / WARP_SIZE,
            // Graphs can capture such launches since CUDA 12.3.
            starts_early: get(Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION)? >= 90
                && driver::version()? >= 12030,
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.context);
        // SAFETY: it is ours, and the driver waits for any kernel that was launched.
        unsafe { sys::cuModuleUnload(self.handle) };
    }
}

/// The library's kernels, loaded in one context.
pub(super) struct Kernels {
    /// In the order of [`Kernel::all`].
    pub functions: Vec<Function>,
    /// The most dynamic shared memory that they may be launched with.
    table_bytes: Mutex<usize>,
    _module: Module,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: the driver's handles may be used from several threads at once.
unsafe impl Sync for Kernels {}

/// One context's kernels, for as long as some buffer uses them.
type SharedKernels = Arc<Mutex<Weak<Kernels>>>;

/// By context's id, which the driver never uses twice.
static LOADED: Mutex<BTreeMap<u64, SharedKernels>> = Mutex::new(BTreeMap::new());

impl Kernels {
    /// The context must be current. `gpu` is its GPU's name, for errors.
    pub fn get_or_load(context: &Arc<CudaContext>, gpu: &str) -> Result<Arc<Self>> {
        let mut id = 0;
        // SAFETY: the context is alive, and only `id` is written.
        unsafe { sys::cuCtxGetId(context.cu_ctx(), &mut id) }.checked("identify the context")?;
        // Loading may wait for the GPU, so each context has a lock of its own.
        let shared = LOADED.lock().entry(id).or_default().clone();
        let mut shared = shared.lock();
        if let Some(kernels) = shared.upgrade() {
            return Ok(kernels);
        }
        let module = match Module::load(context, KERNELS) {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
                return Err(Error::unsupported(format!(
                    "this build has no kernels for the {gpu}: it needs compute capability 8.0 or \
                     later, and EBUF_CUDA_ARCH unset or matching"
                )));
            }
            other => other.checked("load the kernels")?,
        };
        let load = |kernel: Kernel| {
            module.function(&kernel.symbol())?.with_scratch(kernel.scratch_bytes())
        };
        let functions = Kernel::all().map(load).collect::<Result<_>>()?;
        let kernels = Arc::new(Kernels { functions, table_bytes: Mutex::new(0), _module: module });
        *shared = Arc::downgrade(&kernels);
        Ok(kernels)
    }

    /// See [`Device::allow_table`](crate::device::Device::allow_table). The context must be current.
    pub fn allow_table(&self, bytes: usize) -> Result<()> {
        let mut allowed = self.table_bytes.lock();
        if bytes > *allowed {
            // A large buffer launches no kernel that has scratch memory.
            let mut functions = self.functions.iter().filter(|it| it.scratch_bytes == 0);
            functions.try_for_each(|it| it.allow_shared_memory(bytes)).map_err(|error| {
                Error::unsupported(format!(
                    "this GPU's blocks lack the {bytes} bytes of shared memory that so many ranks need: {error}"
                ))
            })?;
            *allowed = bytes;
        }
        Ok(())
    }
}
