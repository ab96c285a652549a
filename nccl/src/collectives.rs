//! The collectives, `ncclSend` and `ncclRecv`.

use std::ffi::{c_int, c_void};

use elastic_buffer::{DType, RawTensor, ReduceOp};

use crate::comm::{Comm, Factor, Handle, Rank};
use crate::error::{Code, Error, Result, guard, lock};
use crate::launch::{Collective, Kind, Message};
use crate::types::Stream;
use crate::{group, types};

/// The arguments that all collectives have.
struct Arguments {
    send: *mut c_void,
    recv: *mut c_void,
    count: usize,
    dtype: c_int,
    comm: Handle,
    stream: Stream,
}

/// Reads the `op` and `root` of a collective that has them.
struct Reader<'a> {
    rank: &'a Rank,
    dtype: DType,
    factor: Option<(DType, Factor)>,
}

impl Reader<'_> {
    fn op(&mut self, op: c_int) -> Result<ReduceOp> {
        use ReduceOp::*;
        if let Some(&op) = [Sum, Prod, Max, Min, Avg].get(op as usize) {
            return Ok(op);
        }
        self.factor = lock(&self.rank.factors).get(&op).copied();
        match self.factor {
            Some((dtype, _)) if dtype == self.dtype => Ok(Sum),
            Some((dtype, _)) => {
                Err(Error::argument(format!("op was created for {dtype}, not for {}", self.dtype)))
            }
            None => Err(Error::argument(format!("{op} is no ncclRedOp_t of this communicator"))),
        }
    }

    fn root(&self, root: c_int) -> Result<usize> {
        types::rank(root, self.rank.group.num_ranks(), "root")
    }
}

impl Arguments {
    /// Launches or queues the collective whose kind `read` gives.
    ///
    /// # Safety
    /// The arguments meet NCCL's conditions for that collective.
    #[inline]
    unsafe fn issue(
        self,
        function: &str,
        read: impl FnOnce(&mut Reader<'_>) -> Result<Kind>,
    ) -> Code {
        let issue = || {
            let comm = Comm::find(self.comm)?;
            let rank = comm.ready()?;
            // SAFETY: the caller's contract.
            let collective =
                unsafe { self.translate(rank, read) }.inspect_err(|error| rank.refuse(error))?;
            if group::is_open() {
                group::queue_collective(&comm, collective)
            } else {
                collective.launch(rank)
            }
        };
        guard(function, || group::note(issue()))
    }

    /// # Safety
    /// As for `issue`.
    unsafe fn translate(
        &self,
        rank: &Rank,
        read: impl FnOnce(&mut Reader<'_>) -> Result<Kind>,
    ) -> Result<Collective> {
        let mut reader = Reader { rank, dtype: types::dtype(self.dtype)?, factor: None };
        let kind = read(&mut reader)?;
        // The buffer refuses a length that has saturated.
        let (part, whole) = (self.count, self.count.saturating_mul(rank.group.num_ranks()));
        let on_root = |root, len| if root == rank.group.rank() { len } else { 0 };
        let (send_len, recv_len) = match kind {
            Kind::AllReduce(_) => (part, part),
            Kind::ReduceScatter(_) => (whole, part),
            Kind::Reduce(_, root) => (part, on_root(root, part)),
            Kind::AllGather => (part, whole),
            Kind::AllToAll => (whole, whole),
            Kind::Broadcast(root) => (on_root(root, part), part),
            Kind::Gather(root) => (part, on_root(root, whole)),
            Kind::Scatter(root) => (on_root(root, whole), part),
        };
        // SAFETY: these are the lengths that NCCL demands, and its callers leave the memory alone
        // until the operation has run.
        let (input, output) = unsafe {
            (
                RawTensor::new(self.send, send_len, reader.dtype),
                RawTensor::new(self.recv, recv_len, reader.dtype),
            )
        };
        Ok(Collective { kind, input, output, factor: reader.factor, stream: self.stream })
    }
}

/// Exports collectives. Each names the arguments that it has between `datatype` and `comm`.
macro_rules! collectives {
    ($($function:ident($($extra:ident),*) = $read:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(
            send: *mut c_void,
            recv: *mut c_void,
            count: usize,
            dtype: c_int,
            $($extra: c_int,)*
            comm: Handle,
            stream: Stream,
        ) -> Code {
            let arguments = Arguments { send, recv, count, dtype, comm, stream };
            // SAFETY: the caller of an NCCL function meets its conditions.
            unsafe { arguments.issue(stringify!($function), $read) }
        }
    )*};
}

collectives! {
    ncclAllReduce(op) = |read| Ok(Kind::AllReduce(read.op(op)?));
    ncclReduceScatter(op) = |read| Ok(Kind::ReduceScatter(read.op(op)?));
    ncclReduce(op, root) = |read| Ok(Kind::Reduce(read.op(op)?, read.root(root)?));
    ncclAllGather() = |_| Ok(Kind::AllGather);
    ncclAlltoAll() = |_| Ok(Kind::AllToAll);
    ncclBroadcast(root) = |read| Ok(Kind::Broadcast(read.root(root)?));
    ncclGather(root) = |read| Ok(Kind::Gather(read.root(root)?));
    ncclScatter(root) = |read| Ok(Kind::Scatter(read.root(root)?));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    data: *mut c_void,
    count: usize,
    dtype: c_int,
    root: c_int,
    comm: Handle,
    stream: Stream,
) -> Code {
    let arguments = Arguments { send: data, recv: data, count, dtype, comm, stream };
    // SAFETY: the caller of an NCCL function meets its conditions.
    unsafe { arguments.issue("ncclBcast", |read| Ok(Kind::Broadcast(read.root(root)?))) }
}

/// Exports a send or a receive.
macro_rules! message {
    ($function:ident, is_send: $is_send:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(
            data: *mut c_void,
            count: usize,
            dtype: c_int,
            peer: c_int,
            comm: Handle,
            stream: Stream,
        ) -> Code {
            // SAFETY: NCCL's callers give that many elements, and leave them alone until the
            // operation has run.
            let tensor = |dtype| unsafe { RawTensor::new(data, count, dtype) };
            guard(stringify!($function), || {
                let tensor = types::dtype(dtype).map(tensor);
                group::note(issue_message($is_send, tensor, peer, comm, stream))
            })
        }
    };
}

message!(ncclSend, is_send: true);
message!(ncclRecv, is_send: false);

fn issue_message(
    is_send: bool,
    tensor: Result<RawTensor>,
    peer: c_int,
    comm: Handle,
    stream: Stream,
) -> Result {
    let comm = Comm::find(comm)?;
    let rank = comm.ready()?;
    let peer = types::rank(peer, rank.group.num_ranks(), "peer")?;
    let message = Message { is_send, tensor: tensor?, peer, stream };
    if group::is_open() { group::queue_message(&comm, message) } else { message.launch(rank) }
}
