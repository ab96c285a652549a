//! Turns a kernel's record of a fault into an error.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::abi;
use super::abi::Fault;
use super::descriptor::operation_of;
use super::header::Header;
use super::moe_header::MoeHeader;
use crate::base::{ErrorKind, Operation, Wait};

/// Reads `Status::waiting`, which is 0 unless a kernel has written it.
pub(crate) fn read_long_wait(word: u64) -> Option<Wait> {
    Some(Wait {
        operation: operation_of(abi::long_wait_operation(word))?,
        sequence: abi::long_wait_sequence(word),
        peer: abi::long_wait_peer(word) as usize,
    })
}

/// The error for a fault. The caller has acquired `kind`, which the kernel released after the other
/// fields.
pub(crate) fn read_fault(fault: &Fault) -> ErrorKind {
    let get = |word: &AtomicU64| word.load(Relaxed);
    let (peer, sequence) = (get(&fault.peer) as usize, get(&fault.sequence));
    let (ours, theirs) = (fault.ours.each_ref().map(get), fault.theirs.each_ref().map(get));
    let operation = operation_of(get(&fault.operation) as u8).unwrap_or(Operation::Recv);
    let invalid = |reason| ErrorKind::InvalidArgument { reason };
    match get(&fault.kind) as u32 {
        // The barrier that tests an epoch's links has the sequence number before 0.
        abi::FAULT_TIMEOUT if sequence == u64::MAX && operation != Operation::WaitUntil => {
            ErrorKind::System {
                action: format!("prove the link to rank {peer}"),
                cause: "its write never arrived".into(),
            }
        }
        abi::FAULT_TIMEOUT => {
            ErrorKind::Timeout { operation, sequence, peer, root: peer, standings: Vec::new() }
        }
        abi::FAULT_PEER_LEFT => {
            ErrorKind::PeerLeft { peer, call: format!("{operation} number {sequence}") }
        }
        abi::FAULT_MISMATCH if matches!(operation, Operation::Dispatch | Operation::Combine) => {
            ErrorKind::CallMismatch {
                ours: format!("{} as number {sequence}", MoeHeader(ours)),
                peer,
                theirs: MoeHeader(theirs).to_string(),
            }
        }
        abi::FAULT_MISMATCH => ErrorKind::CallMismatch {
            ours: format!("{} as collective number {sequence}", Header(ours)),
            peer,
            theirs: Header(theirs).to_string(),
        },
        abi::FAULT_SPLIT_SIZES => ErrorKind::CallMismatch {
            ours: format!(
                "{operation}(sending that rank {} bytes, and expecting {} of it) as collective number {sequence}",
                ours[0], ours[1]
            ),
            peer,
            theirs: format!(
                "{operation}(sending this rank {} bytes, and expecting {} of it)",
                theirs[0], theirs[1]
            ),
        },
        abi::FAULT_MESSAGE_SIZE => ErrorKind::CallMismatch {
            ours: format!("recv({} bytes) as message number {sequence} from that rank", ours[0]),
            peer,
            theirs: format!("send({} bytes)", ours[1]),
        },
        abi::FAULT_CONCURRENT => ErrorKind::ConcurrentUse { operation },
        abi::FAULT_TOO_LARGE => {
            ErrorKind::TooLarge { bytes: ours[0] as usize, limit: ours[1] as usize }
        }
        abi::FAULT_NO_PEER if ours[1] == 0 => ErrorKind::Inactive { peer: ours[0] as usize },
        abi::FAULT_NO_PEER => ErrorKind::UndeclaredPeer { peer: ours[0] as usize },
        abi::FAULT_STALE => ErrorKind::StaleGraph { operation },
        abi::FAULT_TOO_MANY_TOKENS => {
            ErrorKind::TooManyTokens { num_tokens: ours[0] as usize, limit: ours[1] as usize }
        }
        abi::FAULT_BAD_EXPERT => ErrorKind::BadExpert {
            token: ours[0] as usize,
            id: ours[1] as i64,
            num_experts: ours[2] as usize,
        },
        abi::FAULT_BAD_INDEX => ErrorKind::BadIndex {
            position: ours[0] as usize,
            index: ours[1] as i64,
            num_rows: ours[2] as usize,
        },
        abi::FAULT_ABSENT_EXPERT => ErrorKind::AbsentExpert {
            token: ours[0] as usize,
            expert: ours[1] as usize,
            peer: ours[2] as usize,
        },
        abi::FAULT_TOO_FEW_ROWS => ErrorKind::TooFewRows {
            operation,
            peer,
            rows: ours[0] as usize,
            room: ours[1] as usize,
        },
        abi::FAULT_TOO_MANY_ARRIVALS => invalid(format!(
            "{operation} number {sequence} brings {} tokens, but the MoE's max_arrivals is {}",
            ours[0], ours[1]
        )),
        abi::FAULT_BAD_PLACEMENT => invalid(format!(
            "the placement puts expert {} in slot {}, but there are {} slots, and -1 for none",
            ours[0], ours[1] as i64, ours[2]
        )),
        abi::FAULT_BAD_HANDLE => invalid(format!(
            "{operation} number {sequence} has a handle that no dispatch with this routing has filled in this epoch, or that was written since"
        )),
        abi::FAULT_OUT_OF_ORDER => invalid(format!(
            "{operation} number {sequence} has its halves out of order: on one batch, each send needs its receive before the next"
        )),
        abi::FAULT_OUTSIDE_HEAP => {
            invalid("a kernel gave the device header an address outside the symmetric heap".into())
        }
        abi::FAULT_UNMAPPED => ErrorKind::Unsupported {
            reason: format!(
                "a kernel named rank {}, which is proxied: the device header reaches only mapped peers",
                ours[0]
            ),
        },
        abi::FAULT_LAYOUT => invalid(
            "a kernel was built with another release's device header: build it again".into(),
        ),
        _ => ErrorKind::Aborted,
    }
}
