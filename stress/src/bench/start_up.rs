//! What it costs to start a baseline on a GPU.

use std::time::Instant;

use cudarc::driver::result;
use elastic_buffer::DType;
use serde::Serialize;

use super::baseline::Baseline;
use crate::harness::buffer::Buffer;
use crate::harness::device::TestDevice;
use crate::harness::error::Result;
use crate::harness::host_sync::HostSync;

/// NCCL connects its ranks at their first operation, which is an all-reduce of this many bytes.
const FIRST_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct StartUp {
    /// From loading the library until every rank's first all-reduce has ended.
    pub ms: f64,
    /// The memory that this took of rank 0's GPU, for all the ranks on it together.
    pub device_bytes: usize,
}

/// Calls `connect` on all ranks, and on a GPU measures it.
pub(super) fn measure(
    (device, buffer): (&dyn TestDevice, &Buffer<'_>),
    sync: &HostSync<'_>,
    connect: impl FnOnce() -> Result<Box<dyn Baseline>>,
) -> Result<(Box<dyn Baseline>, Option<StartUp>)> {
    if device.raw_streams().is_none() {
        return Ok((connect()?, None));
    }
    let free_bytes = || -> Result<usize> {
        sync.barrier()?;
        sync.all_ok(result::mem_get_info().map(|(free, _)| free).map_err(Into::into))
    };
    let tensor = sync.all_ok(device.alloc(FIRST_BYTES))?;
    let (before, began) = (free_bytes()?, Instant::now());
    let baseline = connect()?;
    baseline.all_reduce(tensor, tensor, DType::F32)?;
    buffer.synchronize()?;
    sync.barrier()?;
    let ms = began.elapsed().as_secs_f64() * 1e3;
    Ok((baseline, Some(StartUp { ms, device_bytes: before.saturating_sub(free_bytes()?) })))
}
