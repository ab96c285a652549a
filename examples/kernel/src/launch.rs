//! Runs a kernel on either back end.

use std::ffi::c_void;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use elastic_buffer::{Backend, Cuda, Host};

use crate::common::Outcome;

/// A kernel's parameters.
pub type Arguments = (*const c_void, *mut f32, u64, *mut f32, *mut u64);

/// What the build script has made of one kernel's source.
pub struct Kernel {
    pub name: &'static str,
    pub on_host: unsafe extern "C" fn(*const c_void, *mut f32, u64, *mut f32, *mut u64),
    pub image: &'static [u8],
}

// SAFETY: this is its signature in `ring_sum.cu`.
unsafe extern "C" {
    fn ring_sum(_: *const c_void, _: *mut f32, _: u64, _: *mut f32, _: *mut u64);
}

pub const RING_SUM: Kernel = Kernel {
    name: "ring_sum",
    on_host: ring_sum,
    image: include_bytes!(concat!(env!("OUT_DIR"), "/ring_sum.fatbin")),
};

pub trait Launch: Backend + Clone {
    /// Runs the kernel to its end.
    ///
    /// # Safety
    /// The arguments meet the conditions in its source, and nothing else is using the tensors.
    unsafe fn launch(&self, kernel: &Kernel, arguments: Arguments) -> Outcome;
}

impl Launch for Host {
    unsafe fn launch(&self, kernel: &Kernel, arguments: Arguments) -> Outcome {
        let (context, values, len, inbox, hops) = arguments;
        // SAFETY: the caller's contract.
        unsafe { (kernel.on_host)(context, values, len, inbox, hops) };
        Ok(())
    }
}

impl Launch for Cuda {
    unsafe fn launch(&self, kernel: &Kernel, arguments: Arguments) -> Outcome {
        let (context, values, len, inbox, hops) = arguments;
        let module = self.context().load_module(Ptx::from_binary(kernel.image.to_vec()))?;
        let (function, stream) = (module.load_function(kernel.name)?, self.context().new_stream()?);
        let words = [context as u64, values as u64, len, inbox as u64, hops as u64];
        let mut launch = stream.launch_builder(&function);
        words.iter().for_each(|word| _ = launch.arg(word));
        let warp = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller's contract, and every parameter has 64 bits.
        unsafe { launch.launch(warp) }?;
        Ok(stream.synchronize()?)
    }
}
