//! What a buffer has done so far.

use serde::{Deserialize, Serialize};

/// What one rank's buffer has done since it was built, in all its epochs. No figure ever falls.
///
/// [`ElasticBuffer::counters`](crate::ElasticBuffer::counters) gives them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Barriers, all-reduces and the other collectives. A call's bytes are those of its input or
    /// its output, whichever is larger.
    pub collectives: Traffic,
    /// Pipeline messages to all peers, through named slots too.
    pub sends: Traffic,
    /// Pipeline messages from all peers. A receive that accepts a shorter message counts the bytes
    /// that it has room for.
    pub receives: Traffic,
    /// Dispatches and combines. A call's bytes are one row for each of this rank's tokens.
    pub moe: Traffic,
    /// By rank slot: for how long this rank's calls have waited for that peer. It is sampled every
    /// 10 ms, and leaves out about the first 1 ms of each wait on a GPU, and 10 ms on the host.
    pub wait_seconds: Vec<f64>,
    /// How many new epochs this rank has begun by a recovery, the buffer's or the job's.
    pub recoveries: u64,
}

/// The calls of one kind in [`Counters`]. A dictionary counts as its pieces that kernels move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// How many calls have completed, those of graph replays included.
    pub calls: u64,
    /// The bytes of the eager calls that have been launched. Graph replays add none.
    pub bytes: u64,
}

impl Counters {
    /// Each kind of call, with the name of its field.
    pub fn traffic(&self) -> [(&'static str, Traffic); 4] {
        [
            ("collectives", self.collectives),
            ("sends", self.sends),
            ("receives", self.receives),
            ("moe", self.moe),
        ]
    }
}
