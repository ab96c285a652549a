//! Time limits.

use std::time::{Duration, Instant};

/// The longest that a wait lasts, unless the caller sets another limit.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(100);

/// A time limit of any length, `Duration::MAX` included.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    pub limit: Duration,
    /// How much longer than `limit` it really is.
    extension: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { start: Instant::now(), limit, extension: Duration::ZERO }
    }

    pub fn extended(self, extension: Duration) -> Self {
        Self { extension, ..self }
    }

    /// A deadline that has passed, for trying something once without waiting.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// How long to sleep before looking again; `None` once the time is up.
    pub fn remaining(&self) -> Option<Duration> {
        let left = self.limit.saturating_add(self.extension).checked_sub(self.start.elapsed())?;
        Some(left.min(Duration::from_secs(3600)))
    }
}
