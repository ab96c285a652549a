//! Memory from `cudaMalloc`, which another process maps through CUDA's IPC handles.
//!
//! The context must be current for every function here.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::driver::{Checked, ContextGuard};
use crate::base::{ErrorContext, Result};
use crate::device::Pinned;
use crate::device::export::{AddressSpace, CallerMemory, Export};

fn space_of(context: &CudaContext) -> AddressSpace {
    AddressSpace::of(context.cu_ctx().addr())
}

/// The allocation that holds `address`, if it is this context's and can be exported.
pub(super) fn allocation_at(context: &CudaContext, address: u64) -> Option<CallerMemory> {
    use sys::CUpointer_attribute::*;
    let mut found = CallerMemory { address: 0, bytes: 0, id: 0 };
    let (mut is_exportable, mut owner): (c_uint, sys::CUcontext) = (0, std::ptr::null_mut());
    let mut attributes = [
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_CONTEXT,
    ];
    let mut values: [*mut c_void; 5] = [
        (&raw mut found.address).cast(),
        (&raw mut found.bytes).cast(),
        (&raw mut found.id).cast(),
        (&raw mut is_exportable).cast(),
        (&raw mut owner).cast(),
    ];
    // SAFETY: each value has the size of its attribute. An unknown address leaves zeros.
    unsafe {
        sys::cuPointerGetAttributes(5, attributes.as_mut_ptr(), values.as_mut_ptr(), address)
    }
    .result()
    .ok()?;
    (is_exportable != 0 && owner == context.cu_ctx()).then_some(found)
}

pub(super) fn export(context: &CudaContext, allocation: CallerMemory) -> Result<Export> {
    let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
    // SAFETY: writes only `handle`.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, allocation.address) }
        .checked("export the caller's memory")?;
    let handle = handle.reserved.iter().flat_map(|byte| byte.to_ne_bytes()).collect();
    Ok(Export { allocation, space: space_of(context), handle })
}

/// An open IPC handle. It keeps the memory alive, even after its owner has died.
struct Mapping(Arc<CudaContext>, sys::CUdeviceptr);

impl Drop for Mapping {
    fn drop(&mut self) {
        let _guard = ContextGuard::enter_relaxed(&self.0);
        // SAFETY: we opened it, and whoever drops it has waited for its users.
        unsafe { sys::cuIpcCloseMemHandle(self.1) };
    }
}

pub(super) fn import(context: &Arc<CudaContext>, export: &Export) -> Result<Pinned> {
    const ACTION: &str = "map a peer's registered memory";
    if let Some(same) = export.within(space_of(context)) {
        return Ok(same);
    }
    let bytes: [u8; _] = export.handle[..].try_into().context(ACTION)?;
    let handle = sys::CUipcMemHandle { reserved: bytes.map(|byte| byte as _) };
    let (mut address, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    // SAFETY: writes only `address`.
    unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags as c_uint) }.checked(ACTION)?;
    Ok(Pinned { address, owner: Arc::new(Mapping(context.clone(), address)) })
}
