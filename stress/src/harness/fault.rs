//! The kinds of fault that a profile can ask of the `chaos` suite.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::names::Named;

/// A value of `--faults`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// A rank is killed, and a newcomer replaces it.
    Kill,
    /// A rank is killed, and a second one while the rest recover.
    KillTwo,
    /// A rank is stopped until it is evicted, and then joins again.
    Stall,
    /// A rank is stopped, too briefly to be evicted.
    Pause,
    /// A rank leaves on purpose, and joins again.
    Leave,
    /// The buffer gets other sizes.
    Resize,
}

impl Named for Fault {
    const ALL: &'static [Self] =
        &[Self::Kill, Self::KillTwo, Self::Stall, Self::Pause, Self::Leave, Self::Resize];
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["kill", "kill-two", "stall", "pause", "leave", "resize"][*self as usize])
    }
}
