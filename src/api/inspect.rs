//! Looking inside running jobs, from one of their ranks or from another process, as `ebuf top` does.
//!
//! ```no_run
//! for job in elastic_buffer::inspect::jobs()? {
//!     for rank in job.snapshot()?.into_iter().flat_map(|snapshot| snapshot.ranks) {
//!         for wait in rank.waits() {
//!             println!("rank {} has waited {} s, for {:?}", rank.rank, wait.seconds, wait.root);
//!         }
//!     }
//! }
//! # Ok::<(), elastic_buffer::Error>(())
//! ```

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use crate::base::{Deadline, ErrorContext, Result};
use crate::bootstrap::wire::Connection;
use crate::bootstrap::{InspectionAddress, host_name, wire};
use crate::membership::{ANSWER_TIMEOUT, MAX_REPLY_BYTES};
pub use crate::membership::{
    BufferSnapshot, CurrentCall, CurrentWait, JobSnapshot, RankSnapshot, RankState,
};

const ACTION: &str = "ask a job for a snapshot";
/// How long the ranks that have been asked get, before as many again are asked too.
const ASK_PERIOD: Duration = Duration::from_millis(100);
/// A rank may first have to end another client's inquiry.
const REPLY_TIMEOUT: Duration = ANSWER_TIMEOUT.saturating_mul(4);

/// A job that has ranks on this host.
#[derive(Clone, Debug)]
pub struct LocalJob {
    id: String,
    ranks: Vec<InspectionAddress>,
}

/// The jobs of this user that have a rank on this host, in this network namespace. It contacts none.
pub fn jobs() -> Result<Vec<LocalJob>> {
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for address in InspectionAddress::all()? {
        jobs.entry(address.job.clone()).or_default().push(address);
    }
    Ok(jobs.into_iter().map(|(id, ranks)| LocalJob { id, ranks }).collect())
}

impl LocalJob {
    /// The job's [id](crate::Job::id).
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The process of each of its ranks on this host.
    pub fn pids(&self) -> Vec<u32> {
        self.ranks.iter().map(|address| address.pid).collect()
    }

    /// Asks what all the job's ranks are doing, on every host. `None` if it has left this host.
    ///
    /// This does not disturb the ranks' calls. It takes some 20 ms, or half a second if a rank is
    /// silent. If no rank on this host answers within 2 s, the snapshot has just those, as silent.
    pub fn snapshot(&self) -> Result<Option<JobSnapshot>> {
        let mut silent = Vec::new();
        let mut ranks = match self.ask(&mut silent)? {
            Some(ranks) => ranks,
            None if silent.is_empty() => return Ok(None),
            None => {
                silent.sort();
                silent
                    .iter()
                    .map(|&rank| RankSnapshot::new(rank, RankState::Silent, host_name()))
                    .collect()
            }
        };
        for rank in ranks.iter_mut().filter(|rank| rank.state == RankState::Silent) {
            rank.pid = self.ranks.iter().find(|it| it.rank == rank.rank).map(|it| it.pid);
        }
        Ok(Some(JobSnapshot::new(self.id.clone(), ranks)))
    }

    /// The first reply of any rank. Without one, `silent` has the ranks that still listen.
    fn ask(&self, silent: &mut Vec<usize>) -> Result<Option<Vec<RankSnapshot>>> {
        let (mut unasked, mut asked) = (self.ranks.iter(), Vec::<(usize, Connection)>::new());
        while unasked.len() > 0 {
            for address in unasked.by_ref().take(asked.len().max(1)) {
                match address.connect() {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        silent.push(address.rank)
                    }
                    outcome => asked.extend(outcome.context(ACTION)?.map(|it| (address.rank, it))),
                }
            }
            let limit = if unasked.len() > 0 { ASK_PERIOD } else { REPLY_TIMEOUT };
            if let Some(reply) = await_reply(&mut asked, Deadline::after(limit)) {
                return wire::decode(&reply).map(Some);
            }
        }
        silent.extend(asked.iter().map(|pair| pair.0));
        Ok(None)
    }
}

/// Waits for any of the `asked` ranks, and removes those that close their connections.
fn await_reply(asked: &mut Vec<(usize, Connection)>, deadline: Deadline) -> Option<Vec<u8>> {
    while let Some(limit) = deadline.remaining().filter(|_| !asked.is_empty()) {
        wire::wait_readable(asked.iter().map(|pair| pair.1.as_fd()), limit);
        for index in (0..asked.len()).rev() {
            match asked[index].1.try_recv(MAX_REPLY_BYTES) {
                Ok(Some(frame)) => return Some(frame.payload),
                Ok(None) => {}
                Err(_) => drop(asked.remove(index)),
            }
        }
    }
    None
}
