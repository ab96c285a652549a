//! The counters, as a recorder of the `metrics` crate gets them.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use elastic_buffer::metrics::*;
use elastic_buffer::*;

use crate::harness::*;

/// The counters of the buffer `exported`, by name and labels.
static COUNTERS: Mutex<BTreeMap<String, Arc<AtomicU64>>> = Mutex::new(BTreeMap::new());

struct TestRecorder;

impl Recorder for TestRecorder {
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
        let text = key.name().to_owned() + &labels.collect::<String>();
        if !text.contains(" buffer=exported ") {
            return Counter::noop();
        }
        Counter::from_arc(COUNTERS.lock().unwrap().entry(text).or_default().clone())
    }
    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}

/// A counter of job rank 0, which is the buffer's rank 1.
fn read(name: &str, more_labels: &str) -> u64 {
    let key = format!("elastic_buffer_{name}_total buffer=exported rank=1 job_rank=0{more_labels}");
    COUNTERS.lock().unwrap().get(&key).map_or(0, |counter| counter.load(Relaxed))
}

#[test]
fn counters_are_exported_while_a_buffer_runs_and_when_it_is_dropped() {
    set_global_recorder(TestRecorder).unwrap();
    let waited = || read("wait_microseconds", " peer=0 peer_job_rank=1");
    let all = job::<Host, _>(2, |r| {
        let reversed = r.group.split(0, -(r.rank as isize)).unwrap();
        let builder = ElasticBuffer::builder(&reversed).name("exported").collectives(1 << 16);
        let buffer = r.build(builder);
        buffer.barrier(r.call()).unwrap();
        if r.rank == 1 {
            eventually(|| (waited() > 0 && read("calls", " kind=collectives") == 1).then_some(()));
        }
        buffer.all_reduce_in_place(&mut [0i32; 5], ReduceOp::Sum, r.call()).unwrap();
        r.host_sync();
        buffer.recover().unwrap();
        r.host_sync();
        buffer.counters()
    });
    assert_eq!([read("calls", " kind=collectives"), read("bytes", " kind=collectives")], [2, 20]);
    assert_eq!([read("calls", " kind=sends"), read("recoveries", "")], [0, 1]);
    assert_eq!(waited(), (all[0].wait_seconds[0] * 1e6) as u64);
}
