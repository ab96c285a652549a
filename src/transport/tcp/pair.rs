//! What both ends of a TCP stream use.

use crate::base::CloseOnFork;
use crate::bootstrap::cipher::Cipher;

/// The most that one system call moves, so that the links take turns.
pub(super) const MAX_CALL_BYTES: usize = 1 << 20;
/// How many records one system call moves. They stay in a core's cache meanwhile.
pub(super) const CALL_RECORDS: usize = 4;

/// A stream: a connection for each direction. Linux locks a socket while it copies, so on a single
/// one the two threads would take turns.
pub(crate) struct Pair {
    pub peer: usize,
    pub outgoing: (CloseOnFork, Option<Cipher>),
    pub incoming: (CloseOnFork, Option<Cipher>),
}
