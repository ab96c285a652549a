//! The launcher's key-value service, through which ranks on several hosts find rank 0.

mod pmi;
mod pmix;

use std::time::Duration;

use crate::base::{ErrorContext, Result};

/// The key under which rank 0 publishes its data.
const KEY: &str = "elastic-buffer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Service {
    Pmix,
    /// PMI-1, over this inherited descriptor.
    Pmi(i32),
}

impl Service {
    /// Whether an earlier program or group has used it up.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Pmi(descriptor) if pmi::has_ended(descriptor))
    }

    /// Gives every rank the `data` that rank 0 passes. The others pass `None`. This is collective.
    pub fn broadcast(self, data: Option<&[u8]>, timeout: Duration) -> Result<Vec<u8>> {
        let text = data.map(hex::encode);
        let text = match self {
            Self::Pmix => pmix::broadcast(text, timeout),
            Self::Pmi(descriptor) => pmi::broadcast(descriptor, text, timeout),
        }?;
        hex::decode(text).context("read rank 0's address")
    }
}
