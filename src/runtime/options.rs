//! A call's options, as the caller gave them and once they have been checked.

use crate::base::{Algorithm, DType, now_ns};
use crate::device::{RawTensor, Stream};

/// A rank's factor in a pre-multiplied sum.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Factor {
    /// An element, in the low bytes of the word.
    Value(u64, DType),
    /// A tensor, whose one element the kernel reads.
    At(RawTensor),
}

/// What a [`Call`](crate::Call) holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallOptions<'a> {
    pub stream: Stream<'a>,
    pub num_sms: Option<usize>,
    pub algorithm: Algorithm,
    pub no_deadline: bool,
    pub allow_absent: bool,
    pub shape: Option<&'a [usize]>,
    pub factor: Option<Factor>,
    /// The call is one piece of an async call, which has already waited for the calls before it.
    pub async_call: bool,
}

impl<'a> CallOptions<'a> {
    pub fn on(stream: Stream<'a>) -> Self {
        Self {
            stream,
            num_sms: None,
            algorithm: Algorithm::Auto,
            no_deadline: false,
            allow_absent: false,
            shape: None,
            factor: None,
            async_call: false,
        }
    }
}

/// A call whose stream and SM budget have been checked.
#[derive(Clone, Copy)]
pub(crate) struct CheckedCall<'a> {
    pub stream: Stream<'a>,
    pub num_sms: usize,
    pub capturing: bool,
    pub no_deadline: bool,
    pub async_call: bool,
    /// The buffer has failed, so the call is launched only to poison its outputs.
    pub skipped: bool,
    pub name: &'static str,
    /// A number that no other call on the buffer has.
    pub token: u64,
    /// When the call began. It is `None` unless a profiler is on.
    pub began: Option<u64>,
}

impl CheckedCall<'_> {
    pub fn now_if_traced(&self) -> Option<u64> {
        self.began.map(|_| now_ns())
    }
}
