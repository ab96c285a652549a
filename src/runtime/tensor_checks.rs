//! Checks of tensors and streams, and copies to and from the CPU. They need only the device, and so
//! work between epochs too.

use crate::base::{Error, Process, Result};
use crate::device::{Device, RawTensor, Stream, TensorRef};
use crate::memory::{MAX_BYTES, PersistentMemory};

/// Checks a tensor's process, size and alignment, and that the device can use its memory.
pub(crate) fn check(
    device: &dyn Device,
    tensor: &TensorRef<'_>,
    capturing: bool,
) -> Result<RawTensor> {
    tensor.process.map_or(Ok(()), Process::check)?;
    let RawTensor { address, len, dtype, .. } = tensor.raw;
    if len == 0 {
        return Ok(tensor.raw);
    }
    if tensor.raw.bytes() > MAX_BYTES {
        return Err(Error::invalid(format!(
            "{len} {dtype} elements exceed the limit of {MAX_BYTES} bytes"
        )));
    }
    if address == 0 || !address.is_multiple_of(dtype.size() as u64) {
        return Err(Error::invalid(format!("{address:#x} is not the address of a {dtype} tensor")));
    }
    device.check_tensor(tensor, capturing).map(|()| tensor.raw)
}

pub(crate) fn refuse_capture(device: &dyn Device, stream: Stream<'_>, what: &str) -> Result<()> {
    if device.is_capturing(stream)? {
        return Err(Error::invalid(format!("{what} cannot be captured in a graph")));
    }
    Ok(())
}

pub(crate) fn await_stream(device: &dyn Device, stream: Stream<'_>) -> Result<()> {
    refuse_capture(device, stream, "a wait on the host")?;
    device.synchronize(stream)
}

/// Copies between a tensor and a slice in CPU memory, and waits for the copy.
pub(crate) fn copy_with_host(
    persistent: &PersistentMemory,
    tensor: &TensorRef<'_>,
    host: RawTensor,
    to_host: bool,
    stream: Stream<'_>,
) -> Result<()> {
    let _paging = persistent.paging.read();
    refuse_capture(&*persistent.device, stream, "a copy to or from the host")?;
    let tensor = check(&*persistent.device, tensor, false)?;
    tensor.check_like(&host)?;
    let (to, from) = if to_host { (host, tensor) } else { (tensor, host) };
    if to.len == 0 {
        return Ok(());
    }
    // SAFETY: both are borrowed, the target exclusively, and they have the same size.
    unsafe { persistent.device.copy(to.address, from.address, to.bytes(), stream) }
}
