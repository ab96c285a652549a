//! The collective call that set-up code is written against.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::{ByRank, Result};

/// An all-gather of results, so that set-up code can run over a group or over a running epoch.
pub(crate) trait Agree {
    /// Gathers every rank's value. If some give an error, all get that of the lowest rank.
    fn agree<T: Serialize + DeserializeOwned>(&self, ours: Result<T>) -> Result<ByRank<T>>;

    /// False once `agree` is known to fail, so that other waits can end early.
    fn is_healthy(&self) -> bool {
        true
    }
}
