//! The bindings of the kernels that are compiled for the CPU.

pub(super) use bridge::{find_kernel, run_coop};

#[cxx::bridge(namespace = "ebuf")]
mod bridge {
    // SAFETY: cxx checks these against `cpp/host_kernels.h`, and `find_kernel` only reads its name.
    unsafe extern "C++" {
        include!("host_kernels.h");

        fn find_kernel(name: &str) -> usize;

        /// # Safety
        /// `kernel` is from `find_kernel`, and `args` is as `Device::launch` demands.
        unsafe fn run_coop(kernel: usize, args: *const u8, index: u32, count: u32);
    }
}
