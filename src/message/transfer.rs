//! Sends or receives one dictionary: its header, then its CPU tensors, then its device tensors. The
//! caller's thread or a worker runs this.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::array::{Array, Meta};
use super::channels::Path;
use super::codec::{self, Header};
use super::limits::Limits;
use super::stream::MessageStream;
use super::value::Dict;
use crate::base::{Algorithm, Error, ErrorKind, Result};
use crate::coll::{Along, Collectives};
use crate::device::{RawTensor, Read, Stream, TensorRef, TensorStorage};
use crate::runtime::{CallOptions, Runtime};

/// Slice `index` of a replicated tensor.
fn slice_of(whole: RawTensor, meta: &Meta, index: usize) -> RawTensor {
    let range = meta.slice_range(index);
    let address = whole.address + (range.start * meta.dtype.size()) as u64;
    RawTensor::plain(address, range.len(), meta.dtype)
}

/// A checked dictionary, ready to send. It holds its tensors' addresses, so they must outlive it.
pub(crate) struct Outgoing {
    header: Vec<u8>,
    host: Vec<RawTensor>,
    device: Vec<RawTensor>,
}

impl Outgoing {
    /// Checks and encodes `dict`. Also returns the borrows of its tensors on `stream`.
    pub fn new<'d, B>(
        runtime: &Runtime,
        dict: &'d Dict<B>,
        path: Path,
        limits: Limits,
        stream: Stream<'d>,
    ) -> Result<(Self, Vec<TensorRef<'d>>)> {
        let unsliced = matches!(path, Path::Broadcast { .. });
        let (header, arrays) = codec::encode(dict, limits, unsliced)?;
        let mut outgoing = Self { header, host: Vec::new(), device: Vec::new() };
        let borrows: Vec<_> = arrays.iter().map(|array| array.borrow_raw(stream.cudarc)).collect();
        for (array, borrow) in arrays.iter().zip(&borrows) {
            if array.is_on_host() {
                outgoing.host.push(borrow.raw);
            } else {
                let tensor = runtime.check_tensor(borrow, false)?;
                let ours = slice_of(tensor, array.meta(), array.meta().slice.0);
                outgoing.device.push(if unsliced { tensor } else { ours });
            }
        }
        Ok((outgoing, borrows))
    }

    pub fn send(&self, message_stream: &mut MessageStream<'_>) -> Result<()> {
        let rest = message_stream.send_first(&self.header)?;
        message_stream.send_host(rest)?;
        for tensor in &self.host {
            let start = std::ptr::with_exposed_provenance(tensor.address as usize);
            // SAFETY: a host array's bytes are initialised and never written, and it is alive.
            let bytes = unsafe { std::slice::from_raw_parts(start, tensor.bytes()) };
            message_stream.send_host(bytes)?;
        }
        self.device
            .iter()
            .try_for_each(|&tensor| message_stream.transfer_tensor(tensor))
            .map(|()| message_stream.end())
    }
}

/// A dictionary being received. Call `new`, `receive`, `gather` if it `has_slices`, and then
/// `into_dict`.
pub(crate) struct Incoming {
    pub header: Arc<[u8]>,
    limits: Limits,
    tensors: Vec<(Meta, TensorStorage)>,
}

impl Incoming {
    pub fn new(limits: Limits) -> Self {
        Self { header: Arc::default(), limits, tensors: Vec::new() }
    }

    /// Receives the header and the CPU tensors, and queues the receives of the device tensors.
    /// Those are allocated on `stream`, and freed on `alloc_stream`. `on_header` is called before
    /// any tensor is received.
    pub fn receive(
        &mut self,
        runtime: &Runtime,
        message_stream: &mut MessageStream<'_>,
        (stream, alloc_stream): (Stream<'_>, Option<&Arc<CudaStream>>),
        on_header: impl FnOnce(&Arc<[u8]>),
    ) -> Result<()> {
        let mut bytes = message_stream
            .recv_first(codec::PREAMBLE_BYTES)
            .map_err(|error| message_stream.cancel(error))?;
        let rest = || {
            let (have, total) = (bytes.len(), codec::header_bytes(&bytes, self.limits)?);
            bytes.resize(total, 0);
            message_stream.recv_host(&mut bytes[have.min(total)..])?;
            self.header = bytes.into();
            let metas = Header::check(&self.header, self.limits)?.tensors()?;
            on_header(&self.header);

            for meta in metas {
                let bytes = meta.len() * meta.dtype.size();
                let storage = match meta.on_host {
                    true => TensorStorage::on_host(bytes),
                    false => runtime.memory.device.allocate(bytes, stream, alloc_stream),
                };
                self.tensors.push((meta, storage?));
            }
            for (meta, storage) in self.tensors.iter_mut().filter(|(meta, _)| meta.on_host) {
                let start = std::ptr::with_exposed_provenance_mut(
                    storage.borrow_raw_mut(None).raw.address as usize,
                );
                // SAFETY: the storage is new and ours, with that many initialised bytes.
                message_stream.recv_host(unsafe {
                    std::slice::from_raw_parts_mut(start, meta.len() * meta.dtype.size())
                })?;
            }
            let mut on_device = self.tensors.iter_mut().filter(|(meta, _)| !meta.on_host);
            on_device.try_for_each(|(meta, storage)| {
                message_stream.transfer_tensor(slice_of(
                    storage.borrow_raw_mut(stream.cudarc).raw,
                    meta,
                    meta.slice.0,
                ))
            })
        };
        rest().map(|()| message_stream.end()).map_err(|error| message_stream.fail_epoch(error))
    }

    pub fn has_slices(&self) -> bool {
        self.tensors.iter().any(|(meta, _)| meta.slice.1 > 1)
    }

    /// Completes each replicated tensor, by gathering the other ranks' slices over `group`.
    /// `runtime` is that of the buffer that received the dictionary.
    pub fn gather(
        &mut self,
        runtime: &Runtime,
        group: Option<&Collectives>,
        allow_absent: bool,
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let options = CallOptions { algorithm: Algorithm::Auto, allow_absent, ..*options };
        for (meta, storage) in self.tensors.iter_mut().filter(|(meta, _)| meta.slice.1 > 1) {
            let rank_and_count =
                group.map(|group| (group.runtime.rank(), group.runtime.num_ranks()));
            let Some(group) = group.filter(|_| rank_and_count == Some(meta.slice)) else {
                let ours = rank_and_count.map_or(
                    "it is not received with Source::gather_over".into(),
                    |(rank, count)| {
                        format!("this is rank {rank} of {count} in the gathering buffer")
                    },
                );
                let reason = format!(
                    "it has slice {} of {} of a tensor, but {ours}",
                    meta.slice.0, meta.slice.1
                );
                let error = Error::from(ErrorKind::BadMessage { reason });
                // The rest of the group waits for this rank's slice.
                group.inspect(|group| _ = group.runtime.membership.fail(error.clone()));
                return Err(runtime.membership.fail(error));
            };
            // From here on, an error's ranks are the group's.
            let of_group = |error| group.runtime.membership.control.report(error);
            // Every rank of the group finds the same absent ranks, so all return or none does.
            let active = group.runtime.memory.layout().active;
            let absent = Vec::from_iter((0..meta.slice.1).filter(|&rank| !active.contains(rank)));
            if let Some(&peer) = absent.first().filter(|_| !allow_absent) {
                return Err(of_group(ErrorKind::Inactive { peer }.into()));
            }
            let mut whole = storage.borrow_raw_mut(options.stream.cudarc);
            whole.raw = RawTensor::plain(whole.raw.address, meta.len(), meta.dtype);
            for rank in absent {
                let slice = slice_of(whole.raw, meta, rank);
                let mut zeros = TensorStorage::on_host(slice.bytes())?;
                let from = zeros.borrow_raw_mut(None).raw.address;
                // SAFETY: both have that many bytes, and the storage is borrowed on this stream.
                unsafe {
                    group.runtime.memory.device.copy(
                        slice.address,
                        from,
                        slice.bytes(),
                        options.stream,
                    )
                }?;
            }
            let ours = TensorRef::new(slice_of(whole.raw, meta, meta.slice.0), whole.origin);
            let sizes: Vec<_> =
                (0..meta.slice.1).map(|index| meta.slice_range(index).len()).collect();
            group
                .all_gather(&ours, &whole, Along::flat().uneven(&sizes), &options)
                .map_err(of_group)?;
        }
        Ok(())
    }

    pub fn into_dict<B>(self) -> Result<Dict<B>> {
        let arrays = self.tensors.into_iter().map(|(meta, storage)| Array::received(meta, storage));
        Header::check(&self.header, self.limits)?.build(arrays)
    }
}
