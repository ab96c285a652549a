//! What a caller asks of the job's recovery.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::membership::{RECOVER_ALL, RECOVER_FAILED};

/// What [`Job::recover`](crate::Job::recover) is to do. By default it recovers every buffer, sends
/// undelivered messages again, and gives vacant places to the spares that are already waiting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Recovery {
    pub(super) only_failed: bool,
    pub(super) discards: bool,
    pub(super) steps: Option<u64>,
    pub(super) spare_timeout: Duration,
}

impl Recovery {
    /// The default recovery.
    pub fn new() -> Self {
        Self::default()
    }

    /// Recovers only the buffers that have failed, have lost a rank, get a spare, or have a call
    /// that waits for a rank which is recovering. The others keep their epochs. All ranks must give
    /// this, or none.
    pub fn only_failed(self) -> Self {
        Self { only_failed: true, ..self }
    }

    /// Drops the messages and dictionaries that were sent but not received, so that the recovered
    /// buffers' queues are empty. All ranks must give this, or none.
    pub fn discard_messages(self) -> Self {
        Self { discards: true, ..self }
    }

    /// How many steps of its own loop this rank has completed. [`Recovered::steps`] gives all ranks
    /// the least such count, which is where they can go on together.
    ///
    /// [`Recovered::steps`]: crate::Recovered::steps
    pub fn completed_steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Waits up to `timeout` for a spare for each vacant place, and then goes on with those that
    /// have come. The job waits for as long as any rank asks.
    pub fn wait_for_spares(self, timeout: Duration) -> Self {
        Self { spare_timeout: timeout, ..self }
    }

    /// The name of the recovery's all-gathers.
    pub(super) fn call(&self) -> &'static str {
        if self.only_failed { RECOVER_FAILED } else { RECOVER_ALL }
    }
}
