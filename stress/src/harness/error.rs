//! The tools' errors, and their exit codes.

use elastic_buffer::ErrorKind;
use serde::{Deserialize, Serialize};

/// The result of a step of a run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run stops.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options or the profile are at fault.
    #[error("{0}")]
    Usage(String),
    /// A check found wrong data, or a system call failed.
    #[error("{0}")]
    Failed(String),
    /// The library reported an error.
    #[error(transparent)]
    Buffer(#[from] elastic_buffer::Error),
    /// The run stops for a reason that all ranks already know.
    #[error("the run was stopped")]
    Stopped,
}

impl Error {
    /// 2 for bad usage or input, and 1 for wrong data or a failed operation.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Buffer(error) => match error.kind() {
                ErrorKind::InvalidArgument { .. }
                | ErrorKind::RankOutOfRange { .. }
                | ErrorKind::ConfigMismatch { .. }
                | ErrorKind::DuplicateRank { .. }
                | ErrorKind::AddressInUse { .. }
                | ErrorKind::TokenMismatch { .. }
                | ErrorKind::NeedsMappedPeers { .. }
                | ErrorKind::OutOfMemory { .. }
                | ErrorKind::TooManyOpenFiles { .. }
                | ErrorKind::Unsupported { .. } => 2,
                _ => 1,
            },
            Self::Failed(_) | Self::Stopped => 1,
        }
    }

    /// The job's rank at the root of the error, if the library names one.
    pub(crate) fn culprit(&self) -> Option<usize> {
        let Self::Buffer(error) = self else {
            return None;
        };
        let rank = match *error.kind() {
            ErrorKind::PeerLost { peer, .. }
            | ErrorKind::PeerLeft { peer, .. }
            | ErrorKind::LinkFailed { peer, .. }
            | ErrorKind::NoRoute { peer, .. }
            | ErrorKind::PeerUnreachable { peer, .. }
            | ErrorKind::Timeout { root: peer, .. }
            | ErrorKind::Unresponsive { peer, .. } => Some(peer),
            _ => error.rank(),
        };
        rank.map(|rank| error.job_rank(rank).unwrap_or(rank))
    }
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        Self::Failed(format!("CUDA: {error}"))
    }
}

/// An error in the form in which ranks exchange it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub message: String,
    pub culprit: usize,
    pub exit_code: u8,
    pub rank_0_is_lost: bool,
}

impl Failure {
    pub fn new(error: &Error, rank: usize) -> Self {
        let message = match error {
            Error::Buffer(_) => error.to_string(),
            _ => format!("rank {rank}: {error}"),
        };
        let is_loss = |kind: &ErrorKind| matches!(kind, ErrorKind::PeerLost { .. });
        let rank_0_is_lost = matches!(error, Error::Buffer(error) if is_loss(error.kind()))
            && error.culprit() == Some(0);
        Self {
            message,
            culprit: error.culprit().unwrap_or(rank),
            exit_code: error.exit_code(),
            rank_0_is_lost,
        }
    }
}
