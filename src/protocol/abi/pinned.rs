//! The state in pinned host memory, which the CPU reads and writes without a CUDA call.

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::constants::*;

/// A type that the CPU may read while kernels or other processes write it.
///
/// # Safety
/// All of the type is atomic integers.
pub unsafe trait Atomic: Sync {}

macro_rules! atomic {
    ($($type:ty),*) => {$(
        // SAFETY: every field in this file is an atomic integer, or a struct or array of them.
        unsafe impl Atomic for $type {}
    )*};
}
atomic!(AtomicU64, Progress, Trap, Status, Command, ProxyQueue);

/// What a channel publishes to the CPU.
#[repr(C)]
pub struct Progress {
    /// Copies of the fields of `ChannelState`.
    pub sequence: AtomicU64,
    pub turn: AtomicU64,
    /// 0, or the turn of a receive of the wrong size. It is set after the two sizes.
    pub halted: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub asked_bytes: AtomicU64,
    /// A copy of `ChannelState::park_credit`.
    pub park_credit: AtomicU64,
    /// The stream of a parked receive waits until the low half is 0. Meanwhile that is one of the
    /// `PARKED_` codes. A mapped sender stores a `wake_word` here after each message.
    pub wake: AtomicU64,
    /// The `long_wait_word` of the last receive that has parked.
    pub parked: AtomicU64,
}

/// The state by which kernels on a failed buffer decide to trap. It outlives epochs.
#[repr(C)]
pub struct Trap {
    /// How long kernels may go on running after the failure, or `NONE` for ever.
    pub grace_ns: AtomicU64,
    /// When the first such kernel ran, by the device's clock.
    pub since_ns: AtomicU64,
    /// Set by a kernel that is about to trap: its channel's index, plus one.
    pub requested: AtomicU64,
    /// Set once the CPU has logged the cause.
    pub logged: AtomicU64,
    /// How long a kernel waits before it traps, for `grace_ns` to become `NONE`.
    pub delay_ns: AtomicU64,
}

/// A futex on which CPU threads sleep until there is something new.
#[repr(C)]
pub struct Doorbell {
    pub rings: AtomicU32,
    pub sleepers: AtomicU32,
}

/// The record of a rank's first fault.
#[repr(C)]
pub struct Fault {
    /// One of the `FAULT_` codes. It is set last, with a release.
    pub kind: AtomicU64,
    pub operation: AtomicU64,
    pub sequence: AtomicU64,
    pub peer: AtomicU64,
    /// The two headers of a mismatch, or the details of another kind of fault.
    pub ours: [AtomicU64; HEADER_WORDS],
    pub theirs: [AtomicU64; HEADER_WORDS],
}

/// What the CPU and the kernels tell each other about one epoch.
#[repr(C)]
pub struct Status {
    /// The abort flag, which ends every wait.
    pub stop: AtomicU64,
    /// The bitwise or of the words of `left`.
    pub any_left: AtomicU64,
    pub timeout_ns: AtomicU64,
    /// A long wait keeps writing its `long_wait_word` here.
    pub waiting: AtomicU64,
    pub doorbell: Doorbell,
    pub fault: Fault,
    /// A bit for each rank that has closed its buffer.
    pub left: [AtomicU64; MAX_RANKS / 64],
}

/// A request to the proxy: copy `bytes` from staging to the same offset in the peer's inbox, and
/// then store `value` at the offset `signal` of our `SignalPad` there, unless that is `NONE`.
#[repr(C)]
pub struct Command {
    /// The command's position in the queue, plus one. It is set last.
    pub number: AtomicU64,
    pub peer: AtomicU32,
    pub region: AtomicU32,
    pub offset: AtomicU64,
    pub bytes: AtomicU64,
    pub signal: AtomicU64,
    pub value: AtomicU64,
}

/// The head of the proxy's queue. A ring of `Command`s follows it.
#[repr(C)]
pub struct ProxyQueue {
    /// The commands that the proxy has taken.
    pub tail: AtomicU64,
    pub doorbell: Doorbell,
    /// Set once the proxy has stopped, and no link will announce what it reads from staging.
    pub stopped: AtomicU64,
    pub padding: [AtomicU64; 13],
}
