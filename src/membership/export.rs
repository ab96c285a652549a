//! Passing the buffers' counters to the recorder of the `metrics` crate.

use rustix_futex_sync::Mutex;
use std::sync::Arc;
use std::time::Duration;

use metrics::{Unit, counter, describe_counter};

use super::meter::Meter;
use crate::base::{Counters, Label};

pub(super) const EXPORT_PERIOD: Duration = Duration::from_secs(1);

const CALLS: &str = "elastic_buffer_calls_total";
const BYTES: &str = "elastic_buffer_bytes_total";
const WAIT: &str = "elastic_buffer_wait_microseconds_total";
const RECOVERIES: &str = "elastic_buffer_recoveries_total";

/// One buffer's exporter. It adds what is new, so buffers with the same labels add up.
pub(super) struct Exporter {
    meter: Arc<Meter>,
    rank: usize,
    exported: Mutex<Option<Counters>>,
}

impl Exporter {
    pub fn new(meter: Arc<Meter>, rank: usize) -> Self {
        Self { meter, rank, exported: Mutex::default() }
    }

    /// This runs the program's recorder, so the control plane's lock must not be held.
    pub fn export(&self, label: &Label) {
        let mut exported = self.exported.lock();
        let now = self.meter.counters();
        let before = exported.replace(now.clone()).unwrap_or_else(|| {
            describe();
            Counters::default()
        });
        let job_rank = |rank| label.job_rank(rank).map(|it| it.to_string()).unwrap_or_default();
        let ours = [
            ("buffer", label.name.clone().unwrap_or_default()),
            ("rank", self.rank.to_string()),
            ("job_rank", job_rank(self.rank)),
        ];
        let add = |name: &'static str, more: &[(&'static str, String)], [before, now]: [u64; 2]| {
            let labels = Vec::from_iter(ours.iter().chain(more).map(metrics::Label::from));
            counter!(name, labels).increment(now.saturating_sub(before));
        };
        for ((kind, now), (_, before)) in now.traffic().into_iter().zip(before.traffic()) {
            add(CALLS, &[("kind", kind.into())], [before.calls, now.calls]);
            add(BYTES, &[("kind", kind.into())], [before.bytes, now.bytes]);
        }
        for (peer, &seconds) in now.wait_seconds.iter().enumerate().filter(|pair| *pair.1 > 0.0) {
            let seconds = [before.wait_seconds.get(peer).copied().unwrap_or(0.0), seconds];
            let labels = [("peer", peer.to_string()), ("peer_job_rank", job_rank(peer))];
            add(WAIT, &labels, seconds.map(|seconds| (seconds * 1e6) as u64));
        }
        add(RECOVERIES, &[], [before.recoveries, now.recoveries]);
    }
}

fn describe() {
    describe_counter!(CALLS, "Calls that have completed, those of graph replays included");
    describe_counter!(BYTES, Unit::Bytes, "Bytes of the eager calls that have been launched");
    describe_counter!(WAIT, Unit::Microseconds, "Time that calls have waited for a peer, sampled");
    describe_counter!(RECOVERIES, "Epochs that a recovery has begun");
}
