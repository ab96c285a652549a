//! Turns the kernels' records into the profiler's operations.

use serde_json::{Value, json};

use super::timeline::Op;
use crate::base::{DType, Operation};
use crate::memory::{ChannelRole, Direction};
use crate::protocol::abi::{MOE_RECORD_OF_COMBINE, Record, TransferMode};
use crate::protocol::{MoeOp, OpDescriptor, abi};

/// PyTorch's name for a type.
fn torch_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "Half",
        DType::BF16 => "BFloat16",
        DType::F32 => "Float",
        DType::F64 => "Double",
        DType::I32 => "Int",
        DType::I64 => "Long",
        DType::I8 => "Char",
        DType::I16 => "Short",
        DType::U8 => "Byte",
        DType::U16 => "UInt16",
        DType::U32 => "UInt32",
        DType::U64 => "UInt64",
        DType::F8E4M3 => "Float8_e4m3fn",
        DType::F8E5M2 => "Float8_e5m2",
        DType::Bool => "Bool",
    }
}

/// A collective's trace arguments. `len` is the elements of the whole tensor. Arguments that depend
/// on the sizes of uneven shards, or on a fetch's indices, are left out.
fn collective_args(
    descriptor: OpDescriptor,
    len: u64,
    rank: usize,
    num_ranks: usize,
) -> Option<Value> {
    let OpDescriptor { operation, dtype, op, root, method, uneven, .. } = descriptor;
    let (n, bytes) = (num_ranks as u64, len.checked_mul(dtype.size() as u64)?);
    let is_root = u64::from(rank == root);
    // Kineto's name, the elements in and out, and the bytes that the link factor multiplies.
    let (name, input, output, base_bytes) = match operation {
        Operation::AllReduce | Operation::AllReduceRmsNorm => ("allreduce", len, len, bytes),
        Operation::AllGather | Operation::AllGatherWait => {
            ("_allgather_base", len / n, len, bytes / n)
        }
        Operation::ReduceScatter => ("_reduce_scatter_base", len, len / n, bytes / n),
        Operation::AllToAll => ("all_to_allv", len, len, bytes / n),
        Operation::Broadcast => ("broadcast", len, len, is_root * bytes),
        Operation::Reduce => ("reduce", len, len, (1 - is_root) * bytes),
        Operation::Gather => ("gather", len / n, is_root * len, (1 - is_root) * bytes / n),
        Operation::Scatter => ("scatter", is_root * len, len / n, is_root * bytes / n),
        Operation::Fetch => ("fetch", 0, len, 0),
        _ => return Some(json!({"Collective name": "barrier", "Bytes": 0, "Link bytes": 0})),
    };
    let mut args = json!({
        "Collective name": name,
        "dtype": torch_name(dtype),
        "Bytes": bytes,
        "Algorithm": descriptor.algorithm().to_string(),
        "Through": method.medium(),
    });
    if !uneven && operation != Operation::Fetch {
        let has_one_target = matches!(operation, Operation::Reduce | Operation::Gather);
        let factor = method.link_factor(if has_one_target { 2 } else { num_ranks });
        args["Link bytes"] = ((base_bytes as f64 * factor).round() as u64).into();
        (args["In msg nelems"], args["Out msg nelems"]) = (input.into(), output.into());
    }
    if descriptor.reduces() {
        args["Reduction"] = op.to_string().into();
    }
    if descriptor.is_rooted() {
        args["Root"] = root.into();
    }
    Some(args)
}

/// Kineto's name for one end of a message, and its trace arguments.
fn message_args(
    record: &Record,
    direction: Direction,
    [rank, peer]: [usize; 2],
) -> (&'static str, Value) {
    let (Record { size, what, .. }, sends) = (*record, direction == Direction::Send);
    let (kind, from, to) = if sends { ("send", rank, peer) } else { ("recv", peer, rank) };
    let mode = TransferMode::from_bits_retain(what);
    let (passes_on, packets) =
        (mode.contains(TransferMode::PASS_ON), mode.contains(TransferMode::AS_PACKETS));
    let args = json!({
        "Collective name": kind,
        "dtype": torch_name(DType::U8),
        "In msg nelems": size,
        "Out msg nelems": size,
        "Bytes": size,
        "Link bytes": if sends && passes_on { size << u32::from(packets) } else { 0 },
        "Src Rank": from,
        "Dst Rank": to,
        "Through": if packets { "packets" } else { "slot" },
        "Waited for": peer,
    });
    (kind, args)
}

/// How many records an operation makes. On a named slot the wait and the hand-over make one each.
pub(super) fn records_per_op(role: ChannelRole) -> u64 {
    if matches!(role, ChannelRole::Queue { queue: 1.., .. }) { 2 } else { 1 }
}

/// Decodes a record, or returns `None` if it was read half written. `time` turns the device's time
/// into the host's.
pub(super) fn describe(
    role: ChannelRole,
    channel: usize,
    record: &Record,
    (rank, num_ranks): (usize, usize),
    time: impl Fn(u64) -> u64,
) -> Option<Op> {
    let Record { number, call, began, ready, ended, size, detail, what, grid } = *record;
    let mut sequence = number.checked_sub(1)? / records_per_op(role);
    let is_set = |stamp: &u64| *stamp >= began;
    let ready = Some(ready).filter(is_set);
    let mut in_flight = None;
    let (name, kernel, mut args) = match role {
        ChannelRole::Unused => return None,
        ChannelRole::Collectives | ChannelRole::Fetches => {
            let descriptor = OpDescriptor::read(what.into())?;
            let kernel = descriptor.kernel().symbol();
            (
                descriptor.operation.name(),
                kernel,
                collective_args(descriptor, size, rank, num_ranks)?,
            )
        }
        ChannelRole::Moe { batch, .. } => {
            let op =
                if what & MOE_RECORD_OF_COMBINE == 0 { MoeOp::Dispatch } else { MoeOp::Combine };
            let row_bytes = u64::from(what & !MOE_RECORD_OF_COMBINE);
            let (name, rows) =
                (op.half_name(sequence % 2 == 1), u64::from(abi::moe_record_rows(size)));
            sequence /= 2;
            let args = json!({
                "Collective name": name,
                "Batch": batch,
                "Rows": rows,
                "Bytes": rows * row_bytes,
                "Link bytes": u64::from(abi::moe_record_link_rows(size)) * row_bytes,
            });
            (name, format!("ebuf_moe_{name}"), args)
        }
        ChannelRole::Queue { direction, peer, queue } => {
            let sends = direction == Direction::Send;
            let (kind, mut args) = message_args(record, direction, [rank, peer]);
            let name = match queue.checked_sub(1) {
                None if sends => {
                    in_flight = ready.map(|_| detail);
                    "pp_send"
                }
                None => "pp_recv",
                Some(slot) => {
                    args["Slot"] = slot.into();
                    direction.slot_call(
                        TransferMode::from_bits_retain(what).contains(TransferMode::PASS_ON),
                    )
                }
            };
            (name, format!("ebuf_pipeline_{kind}"), args)
        }
        ChannelRole::Window { direction, peer } => {
            let (kind, args) = message_args(record, direction, [rank, peer]);
            (kind, format!("ebuf_batch_{kind}"), args)
        }
    };
    args["Seq"] = sequence.into();
    args["Group size"] = num_ranks.into();
    if let (ChannelRole::Collectives | ChannelRole::Moe { .. }, Some(peer)) =
        (role, detail.checked_sub(1))
    {
        args["Waited for"] = peer.into();
    }
    let ended = Some(ended).filter(is_set);
    Some(Op {
        name,
        kernel,
        channel,
        token: abi::record_token(call),
        in_graph: abi::record_is_in_graph(call),
        began: time(began),
        ready: ready.map(&time),
        ended: ended.map(&time),
        grid: ended.map_or((0, 0), |_| (abi::record_blocks(grid), abi::record_threads(grid))),
        in_flight,
        args,
    })
}
