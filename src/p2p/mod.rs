//! Pipeline messages.

mod resize;
mod send_recv;

pub(crate) use self::send_recv::{Direction, HeldSlot, Receive};
