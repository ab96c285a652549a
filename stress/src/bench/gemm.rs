//! A large cuBLAS matrix product, which stands for a model's compute.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::dylib::Dylib;
use crate::harness::device::Span;
use crate::harness::error::Result;

const SIDE: c_int = 8192;
const BF16: c_int = 14;
const COMPUTE_F32: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;

type Handle = *mut c_void;
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, *mut u8, c_int, c_int, *mut u8, c_int, c_int,
    *const f32, *mut u8, c_int, c_int, c_int, c_int,
) -> c_int;

pub(super) struct Gemm {
    library: Dylib,
    handle: Handle,
    gemm: GemmEx,
}

impl Gemm {
    pub fn open(stream: *mut c_void) -> Result<Self> {
        let library = Dylib::open(&["libcublas.so.13", "libcublas.so.12"])?;
        let mut handle = null_mut();
        // SAFETY: the signatures are those of cublas_api.h, and the stream outlives the handle.
        unsafe {
            library.check(library
                .get::<unsafe extern "C" fn(*mut Handle) -> c_int>("cublasCreate_v2")?(
                &mut handle,
            ))?;
            library.check(library.get::<unsafe extern "C" fn(Handle, *mut c_void) -> c_int>(
                "cublasSetStream_v2",
            )?(handle, stream))?;
            Ok(Self { gemm: library.get("cublasGemmEx")?, library, handle })
        }
    }

    /// Multiplies square bf16 matrices, the first transposed as in a linear layer.
    pub fn multiply(&self, a: Span, b: Span, product: Span) -> Result<()> {
        let [a, b, c] =
            [a, b, product].map(|span| span.part(0, 2 * (SIDE as usize).pow(2)).pointer());
        #[rustfmt::skip]
        // SAFETY: each span holds a whole matrix.
        let status = unsafe {
            (self.gemm)(
                self.handle, 1, 0, SIDE, SIDE, SIDE,
                &1.0, a, BF16, SIDE, b, BF16, SIDE,
                &0.0, c, BF16, SIDE, COMPUTE_F32, DEFAULT_ALGORITHM,
            )
        };
        self.library.check(status)
    }
}

impl Drop for Gemm {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the signature is that of cublas_api.h.
        let _ = unsafe {
            self.library
                .get::<unsafe extern "C" fn(Handle) -> c_int>("cublasDestroy_v2")
                .map(|destroy| destroy(self.handle))
        };
    }
}
