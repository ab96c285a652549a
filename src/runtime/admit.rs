//! The checks that every call passes before it is launched.

use std::sync::atomic::Ordering::Relaxed;

use super::options::{CallOptions, CheckedCall};
use super::{Runtime, tensor_checks};
use crate::base::{Error, ErrorKind, Result, now_ns};
use crate::device::{Origin, RawTensor, TensorRef};
use crate::memory::Region;

impl Runtime {
    /// Checks a call that has no outputs to poison.
    pub fn admit<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        self.check_usable()?;
        self.check_options(name, options)
    }

    /// Checks a call with outputs. On a failed buffer an eager call is still admitted, as
    /// `skipped`: its launch poisons the outputs, and then returns the buffer's error.
    pub fn admit_or_skip<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let Err(error) = self.check_usable() else { return self.check_options(name, options) };
        // Nothing needs poisoning: a suspended buffer's tensors may have no memory, and those of a
        // failed async call never reach the caller.
        if self.suspended.load(Relaxed) || options.async_call {
            return Err(error);
        }
        let call = self.check_options(name, options).ok().filter(|call| !call.capturing);
        call.map(|call| CheckedCall { skipped: true, began: None, ..call }).ok_or(error)
    }

    fn check_options<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let began = self.call_history.log.is_on().then(now_ns);
        let num_sms = options.num_sms.unwrap_or(self.num_sms);
        if num_sms == 0 {
            return Err(Error::invalid("num_sms must be at least 1"));
        }
        let capturing = self.memory.device.is_capturing(options.stream)?;
        if capturing && !self.allow_capture {
            return Err(ErrorKind::CaptureNotAllowed.into());
        }
        let token = self.call_history.next_token();
        Ok(CheckedCall {
            stream: options.stream,
            num_sms,
            capturing,
            no_deadline: options.no_deadline,
            async_call: options.async_call,
            skipped: false,
            name,
            token,
            began,
        })
    }

    pub fn check_tensor(&self, tensor: &TensorRef<'_>, capturing: bool) -> Result<RawTensor> {
        if let Some(is_used_elsewhere) = tensor.owner
            && !std::ptr::eq(is_used_elsewhere, &self.memory.persistent.is_used_elsewhere)
        {
            // The tensor is another buffer's, whose `await_heap_users` reads this flag. Whatever
            // orders the tensor's drop after this call also orders this store.
            is_used_elsewhere.store(true, Relaxed);
        }
        tensor_checks::check(&*self.memory.device, tensor, capturing)
    }

    /// A symmetric tensor's offset in this rank's heap. It is `None` for a plain tensor, and for a
    /// symmetric tensor of another buffer.
    pub fn symmetric_offset(&self, tensor: &TensorRef<'_>) -> Result<Option<u64>> {
        if !tensor.raw.symmetric {
            return Ok(None);
        }
        let heap = self.memory.at(self.rank(), Region::Heap, 0);
        let max_offset = self.memory.layout().sizes.heap_end().checked_sub(tensor.raw.bytes());
        let offset = tensor.raw.address.checked_sub(heap);
        match offset
            .filter(|&offset| max_offset.is_some_and(|max_offset| offset <= max_offset as u64))
        {
            None if matches!(tensor.origin, Origin::Unknown) && tensor.raw.len > 0 => {
                Err(Error::invalid(
                    "a raw tensor is marked symmetric, but is not in this buffer's heap",
                ))
            }
            offset => Ok(offset),
        }
    }
}
