//! Work on a failed buffer is stopped by a trap, unless the caller has seen the error. A trap ends
//! a CUDA context, or on the host back end the process, so those tests run in a child.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use elastic_buffer::*;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::harness::*;
use crate::workload::Topology;

on_both_back_ends!(
    stop_on_failure_ends_the_first_failed_replay,
    replays_that_nobody_asks_about_are_stopped,
    a_recovery_makes_the_next_failure_stop_work_again,
    any_call_that_returns_the_failure_lets_work_go_on,
    a_cleared_receive_does_not_shorten_a_later_grace_period,
    a_stop_delay_ends_with_a_trap,
    a_close_within_the_stop_delay_lets_work_go_on,
);

const CHILD: &str = "EBUF_TEST_CHILD";
const STOPPED: i32 = 77;
const GRACE: Duration = Duration::from_millis(300);

struct Stderr;

impl<S: tracing::Subscriber> Layer<S> for Stderr {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            eprintln!("{}: {value:?}", event.metadata().level());
        });
    }
}

/// Runs the calling test again in a child, where `body` runs and must be stopped. Gives its log.
fn stopped_in_a_child(body: impl FnOnce()) -> String {
    if std::env::var_os(CHILD).is_some() {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Stderr))
            .unwrap();
        body();
        panic!("the work was not stopped");
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", &test, "--include-ignored", "--nocapture"]).env(CHILD, "1");
    let output = child.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    let is_aborted = output.status.signal() == Some(rustix::process::Signal::ABORT.as_raw());
    assert!(is_aborted || output.status.code() == Some(STOPPED), "{}: {log}", output.status);
    log
}

/// A rank on its own, whose graph receives a message from itself and sums it.
struct Replay<'r, B: Target> {
    r: &'r Rank<B>,
    buffer: ElasticBuffer<B>,
    output: RawTensor,
    graph: Box<dyn Fn()>,
}

impl<'r, B: Target> Replay<'r, B> {
    fn new(r: &'r Rank<B>, builder: Builder<'_, B>) -> Self {
        let buffer = r.build_for_graphs(Topology::Mapped.configure(builder, 0));
        let (input, mut output) = (r.tensor(&[0]), raw::<B, i32>(r.tensor(&[0]), 0, 1));
        let graph = B::capture(&r.stream, || {
            buffer.pp_recv(input, 0, r.call()).unwrap();
            buffer.all_reduce(input, &mut output, ReduceOp::Sum, r.call()).unwrap();
        });
        Self { r, buffer, output, graph }
    }

    /// Reads the result, as a caller does who never asks for the status.
    fn run(&self) -> i32 {
        (self.graph)();
        let mut value = [0];
        if self.buffer.copy_to_host(&self.output, &mut value, self.r.call()).is_err() {
            assert_kind!(self.buffer.synchronize(self.r.call()), Aborted);
            std::process::exit(STOPPED);
        }
        value[0]
    }

    fn succeed(&self) {
        self.buffer.pp_send(self.r.tensor(&[5]), 0, self.r.call()).unwrap();
        assert_eq!(self.run(), 5);
    }

    /// Two failed replays, with more than the grace period between them.
    fn outlast_the_grace(&self) {
        assert_eq!(self.run(), -1);
        eprintln!("read the poison");
        std::thread::sleep(GRACE * 3 / 2);
        assert_eq!(self.run(), -1);
    }
}

fn a_stop_delay_ends_with_a_trap<B: Target>() {
    let log = stopped_in_a_child(|| {
        job::<B, _>(1, |r| {
            let replay = Replay::new(r, r.builder().stop_on_failure());
            replay.buffer.set_stop_delay(GRACE);
            replay.buffer.abort();
            replay.run();
        });
    });
    assert!(log.contains("ERROR: rank 0 stops all work"), "{log}");
}

fn a_close_within_the_stop_delay_lets_work_go_on<B: Target>() {
    job::<B, _>(1, |r| {
        let replay = Replay::new(r, r.builder().stop_on_failure());
        let (buffer, began) = (&replay.buffer, std::time::Instant::now());
        buffer.set_stop_delay(100 * GRACE);
        buffer.abort();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(GRACE);
                buffer.close();
            });
            assert_eq!(replay.run(), -1);
            assert!(began.elapsed() >= GRACE, "the stream was not held");
        });
    });
}

fn stop_on_failure_ends_the_first_failed_replay<B: Target>() {
    let log = stopped_in_a_child(|| {
        job::<B, _>(1, |r| {
            let replay = Replay::new(r, r.builder().stop_on_failure());
            replay.succeed();
            replay.buffer.abort();
            // Even a caller who has heard of it may have threads that read outputs.
            assert_kind!(replay.buffer.status(), Aborted);
            replay.run();
        });
    });
    assert!(log.contains("ERROR: rank 0 stops all work") && log.contains("aborted"), "{log}");
}

fn replays_that_nobody_asks_about_are_stopped<B: Target>() {
    let log = stopped_in_a_child(|| {
        job::<B, _>(1, |r| {
            let replay = Replay::new(r, r.builder().grace(GRACE));
            replay.buffer.abort();
            replay.outlast_the_grace();
        });
    });
    assert!(log.contains("read the poison") && log.contains("without asking"), "{log}");
}

fn a_recovery_makes_the_next_failure_stop_work_again<B: Target>() {
    let log = stopped_in_a_child(|| {
        job::<B, _>(1, |r| {
            let replay = Replay::new(r, r.builder().grace(GRACE));
            replay.buffer.abort();
            assert_kind!(replay.buffer.status(), Aborted);
            replay.outlast_the_grace();
            replay.buffer.recover().unwrap();
            replay.succeed();
            replay.buffer.abort();
            replay.outlast_the_grace();
        });
    });
    assert_eq!(log.matches("read the poison").count(), 2, "{log}");
}

fn any_call_that_returns_the_failure_lets_work_go_on<B: Target>() {
    job::<B, _>(1, |r| {
        let replay = Replay::new(r, r.builder().grace(GRACE));
        let buffer = &replay.buffer;
        let calls: [&dyn Fn() -> Result<()>; 5] = [
            &|| buffer.synchronize(r.call()),
            &|| buffer.barrier(r.call()),
            &|| buffer.broadcast(r.tensor(&[0]), 0, r.call()),
            &|| buffer.pp_send(r.tensor(&[0]), 0, r.call()),
            &|| buffer.broadcast_object(Some(&1), 0, r.call()).map(drop),
        ];
        for call in calls {
            buffer.abort();
            assert_kind!(call(), Aborted);
            replay.outlast_the_grace();
            buffer.recover().unwrap();
            replay.succeed();
        }
    });
}

fn a_cleared_receive_does_not_shorten_a_later_grace_period<B: Target>() {
    job::<B, _>(1, |r| {
        let replay = Replay::new(r, r.builder().grace(GRACE));
        let (buffer, short) = (&replay.buffer, r.tensor(&[0]));
        let receive = B::capture(&r.stream, || buffer.pp_recv(short, 0, r.call()).unwrap());
        buffer.pp_send(r.tensor(&[1, 2]), 0, r.call()).unwrap();
        receive();
        r.peek::<i32>(buffer, short, 1); // waits for the receive to fail, and reports nothing
        buffer.pp_clear_error(0, r.call()).unwrap();
        buffer.pp_recv(r.tensor(&[0, 0]), 0, r.call()).unwrap();
        replay.succeed();
        std::thread::sleep(GRACE * 3 / 2);
        buffer.abort();
        assert_eq!(replay.run(), -1);
    });
}
