//! The profiler's traces.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use elastic_buffer::*;
use serde_json::{Value, json};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::harness::*;
use crate::moe;

on_both_back_ends!(
    a_trace_has_every_call_with_its_kernel_and_its_phases,
    a_late_rank_is_named_as_the_one_waited_for,
    the_latest_events_are_kept_and_the_rest_counted,
    a_failure_writes_the_trace_at_once,
    a_trace_names_its_buffer_and_the_epoch_of_each_operation,
);

pub fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The slices of a category, in the order of their starts.
pub fn slices<'a>(trace: &'a Value, category: &str) -> Vec<&'a Value> {
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let mut found: Vec<_> =
        events.filter(|event| event["ph"] == "X" && event["cat"] == category).collect();
    found.sort_by(|a, b| number(a, "ts").total_cmp(&number(b, "ts")));
    found
}

fn number(event: &Value, key: &str) -> f64 {
    event[key].as_f64().unwrap()
}

fn names<'a>(slices: &[&'a Value]) -> Vec<&'a str> {
    slices.iter().map(|slice| slice["name"].as_str().unwrap()).collect()
}

fn build<B: Target>(r: &Rank<B>) -> ElasticBuffer<B> {
    r.build(r.builder().pipeline(Pipeline::new(1 << 17, 2).named_slots(1)).collectives(1 << 20))
}

/// The trace of `work`, which all ranks begin together.
pub fn record<B: Target>(
    r: &Rank<B>,
    buffer: &ElasticBuffer<B>,
    profiler: &Profiler,
    work: impl FnOnce(),
) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    r.host_sync();
    let recording = profiler.record(buffer, &path).unwrap();
    r.host_sync();
    work();
    buffer.synchronize(r.call()).unwrap();
    r.host_sync();
    recording.finish().unwrap();
    r.host_sync();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "no draft is left");
    read(&path)
}

fn a_trace_names_its_buffer_and_the_epoch_of_each_operation<B: Target>() {
    job::<B, _>(2, |r| {
        let ids = [build(r), build(r)].map(|buffer| {
            let mut epoch = 0;
            let trace = record(r, &buffer, &Profiler::new().cupti(false), || {
                let (tensor, peer) = (r.tensor(&[1f32; 8]), r.next());
                // The recovery's own barrier takes the second barrier's number and record.
                buffer.barrier(r.call()).unwrap();
                buffer.barrier(r.call()).unwrap();
                buffer.pp_send(tensor, peer, r.call()).unwrap();
                buffer.synchronize(r.call()).unwrap();
                r.host_sync();
                epoch = buffer.recover().unwrap().number;
                buffer.pp_recv(tensor, peer, r.call()).unwrap();
            });
            let ops = slices(&trace, "ebuf_op");
            let epoch_of =
                |name| &ops.iter().find(|op| op["name"] == name).unwrap()["args"]["Epoch"];
            assert!(epoch > 0);
            // The recovery sends the message again.
            assert_eq!(["barrier", "pp_send", "pp_recv"].map(epoch_of), [0, epoch, epoch]);
            assert_eq!(trace["elasticBuffer"]["epochs"], json!([0, epoch]));
            trace["elasticBuffer"]["id"].as_str().unwrap().to_string()
        });
        assert_ne!(ids[0], ids[1]);
        let all = r.group.all_gather(ids.concat().as_bytes()).unwrap();
        assert_eq!(all[0], all[1]);
    });
}

fn a_trace_has_every_call_with_its_kernel_and_its_phases<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, peer) = (build(r), r.next());
        let (small, large, other) =
            (r.tensor(&[1f32; 8]), r.tensor(&[1f32; 30_000]), r.tensor(&[0f32; 8]));
        buffer.barrier_blocking(r.call()).unwrap(); // before the trace
        let trace = record(r, &buffer, &Profiler::new().cupti(false), || {
            buffer
                .all_reduce_in_place(
                    large,
                    ReduceOp::Max,
                    r.call().algorithm(Algorithm::TwoShotPull),
                )
                .unwrap();
            (0..2).for_each(|_| buffer.pp_send(large, peer, r.call()).unwrap());
            buffer.barrier(r.call()).unwrap();
            (0..2).for_each(|_| buffer.pp_recv(large, peer, r.call()).unwrap());
            buffer.pp_acquire::<u8>(0, 5, peer, r.call()).unwrap().commit(r.call()).unwrap();
            buffer.pp_wait::<u8>(0, 5, peer, r.call()).unwrap().release(r.call()).unwrap();
            buffer.send_recv(small, peer, other, peer, r.call()).unwrap();
        });
        assert_eq!(
            trace["distributedInfo"],
            json!({"backend": "elastic-buffer", "rank": r.rank, "world_size": 2})
        );

        let calls = [
            "all_reduce",
            "pp_send",
            "pp_send",
            "barrier",
            "pp_recv",
            "pp_recv",
            "pp_acquire",
            "pp_commit",
            "pp_wait",
            "pp_release",
            "send_recv",
        ];
        assert_eq!(names(&slices(&trace, "cpu_op")), calls.map(|call| format!("ebuf::{call}")));
        let (launches, kernels, ops) =
            (slices(&trace, "cuda_runtime"), slices(&trace, "kernel"), slices(&trace, "ebuf_op"));
        assert_eq!((launches.len(), kernels.len(), ops.len()), (11, 11, 12));
        assert_eq!(names(&ops)[..10], calls[..10]);
        assert_eq!(slices(&trace, "ebuf_phase").len(), 24);
        for (launch, kernel) in launches.iter().zip(&kernels) {
            assert_eq!(launch["args"]["correlation"], kernel["args"]["correlation"]);
            // Far above the true delay, and far below the distance between two unrelated clocks.
            assert!((0.0..5e6).contains(&(number(kernel, "ts") - number(launch, "ts"))));
        }

        let expect = |slice: &Value, args: Value| {
            args.as_object()
                .unwrap()
                .iter()
                .for_each(|(key, value)| assert_eq!(slice["args"][key], *value, "{key}"));
        };
        assert_eq!(kernels[0]["name"], "ebuf_all_reduce_tiles_f32");
        expect(
            kernels[0],
            json!({"Collective name": "allreduce", "dtype": "Float", "In msg nelems": 30_000, "Bytes": 120_000,
                "Link bytes": 120_000, "Algorithm": "two-shot-pull", "Reduction": "max", "Seq": 1, "Group size": 2}),
        );
        expect(
            ops[2],
            json!({"Src Rank": r.rank, "Dst Rank": peer, "Bytes": 120_000, "Seq": 1, "Finished": true}),
        );
        expect(ops[8], json!({"Src Rank": peer, "Slot": 0, "Bytes": 5, "Seq": 0}));
        expect(ops[11], json!({"Through": "packets", "Bytes": 32, "Seq": 2}));

        // Nothing is received before the barrier, so the second send finds the first still there.
        let counter =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "C");
        assert!(
            counter
                .map(|event| event["args"]["messages"].as_u64().unwrap())
                .take(4)
                .eq([0, 1, 1, 2])
        );
    });
}

fn a_late_rank_is_named_as_the_one_waited_for<B: Target>() {
    job::<B, _>(3, |r| {
        let buffer = build(r);
        let trace = record(r, &buffer, &Profiler::new().cupti(false), || {
            pause(if r.rank == 1 { 300 } else { 0 });
            buffer.barrier(r.call()).unwrap();
        });
        if r.rank != 1 {
            let (op, phases) = (slices(&trace, "ebuf_op")[0], slices(&trace, "ebuf_phase"));
            assert_eq!(op["args"]["Waited for"], 1);
            assert_eq!(names(&phases), ["wait", "move"]);
            assert!(number(phases[0], "dur") > number(phases[1], "dur"));
        }
    });
}

fn the_latest_events_are_kept_and_the_rest_counted<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, profiler) = (r.build(r.builder().trace(8 * 64)), Profiler::new().cupti(false));
        let barriers = |count| (0..count).for_each(|_| buffer.barrier_blocking(r.call()).unwrap());
        let numbers = |trace: &Value| {
            slices(trace, "ebuf_op")
                .iter()
                .map(|op| op["args"]["Seq"].as_u64().unwrap())
                .collect::<Vec<_>>()
        };
        barriers(5);
        let trace = record(r, &buffer, &profiler, || barriers(20));
        assert_eq!(numbers(&trace), Vec::from_iter(17..25));
        assert_eq!(
            trace["elasticBuffer"]["dropped"],
            json!({"operations": 12, "launches": 4, "annotations": 0, "other_kernels": 0})
        );
        // Nothing of one recording, or of the time between, gets into the next.
        barriers(1);
        let trace = record(r, &buffer, &profiler, || barriers(2));
        assert_eq!(
            (numbers(&trace), &trace["elasticBuffer"]["dropped"]["operations"]),
            (vec![26, 27], &json!(0))
        );
    });
}

fn a_failure_writes_the_trace_at_once<B: Target>() {
    job::<B, _>(2, |r| {
        let (buffer, folder, profiler) =
            (build(r), tempfile::tempdir().unwrap(), Profiler::new().cupti(false));
        if r.rank == 0 {
            let path = folder.path().join("trace.json");
            let _recording = profiler.record(&buffer, &path).unwrap();
            assert!(read(&path)["elasticBuffer"]["notes"][0].to_string().contains("not finish"));
            let _open = profiler.annotate("still open");
            buffer.set_timeout(Duration::from_millis(100));
            assert_kind!(buffer.barrier_blocking(r.call()), Timeout { .. });
            let has_error = |trace: &Value| {
                trace["elasticBuffer"]["error"]
                    .as_str()
                    .is_some_and(|error| error.contains("waiting for rank 1"))
            };
            let trace = (0..6000).map(|_| (pause(10), read(&path)).1).find(has_error).unwrap();
            let args = &slices(&trace, "ebuf_op")[0]["args"];
            assert_eq!((&args["Finished"], &args["Waited for"]), (&json!(false), &json!(1)));
            assert_eq!(names(&slices(&trace, "user_annotation")), ["still open"]);
        }
        r.host_sync();
    });
}

#[test]
fn a_trace_gives_its_buffers_name_and_job_ranks() {
    let job_of_a_run = || {
        let jobs = job::<Host, _>(3, |r| {
            let group = r.group.split(0, -(r.rank as isize)).unwrap();
            let named = r.build(ElasticBuffer::builder(&group).name("a\"b").capacity(4));
            let [named, plain] = [named, build(r)].map(|buffer| {
                record(r, &buffer, &Profiler::new(), || buffer.barrier(r.call()).unwrap())
            });
            let label = |trace: &Value| {
                let (extras, events) = (&trace["elasticBuffer"], trace["traceEvents"].as_array());
                let mut names = events.unwrap().iter().filter_map(|it| it["args"]["name"].as_str());
                json!([extras["name"], extras["job_ranks"], names.rfind(|it| it.ends_with("host"))])
            };
            let process = [
                r#"rank 2 of "a\"b" (job rank 0): host"#,
                r#"rank 1 of "a\"b": host"#,
                r#"rank 0 of "a\"b" (job rank 2): host"#,
            ];
            assert_eq!(label(&named), json!(["a\"b", [2, 1, 0, null], process[r.rank]]));
            assert_eq!(label(&plain), json!([null, [0, 1, 2], "host"]));
            [named, plain].map(|trace| trace["elasticBuffer"]["job"].as_str().unwrap().to_string())
        });
        assert!(jobs.iter().flatten().all(|job| *job == jobs[0][0]));
        jobs[0][0].clone()
    };
    assert_ne!(job_of_a_run(), job_of_a_run());
}

/// Sends on the text of each log line.
struct Log(mpsc::Sender<String>);

impl<S: tracing::Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            self.0.send(format!("{value:?}")).unwrap();
        });
    }
}

#[test]
fn a_log_line_gives_its_buffers_name_and_job_ranks() {
    job::<Host, _>(2, |r| {
        let (sender, lines) = mpsc::channel();
        let _subscriber =
            tracing::subscriber::set_default(tracing_subscriber::registry().with(Log(sender)));
        let reversed = r.group.split(0, -(r.rank as isize)).unwrap();
        let (ours, theirs) = (r.rank, r.next());
        let plain = format!("rank {ours} reaches ranks [{theirs}] over TCP");
        let named = format!(
            "rank {theirs} of \"a\" (job rank {ours}) reaches \
             ranks [{ours}] of \"a\" (job ranks [{theirs}]) over TCP"
        );
        for (builder, expected) in
            [(r.builder(), plain), (ElasticBuffer::builder(&reversed).name("a"), named)]
        {
            let buffer = r.build(builder.host(format!("host {ours}")));
            let is_tcp = buffer.ranks()[&(1 - buffer.rank())].route == Route::Tcp;
            let lines = Vec::from_iter(lines.try_iter());
            assert_eq!(lines.iter().any(|line| line.starts_with(&expected)), is_tcp, "{lines:?}");
            r.host_sync();
        }
    });
}

#[test]
fn annotations_and_spans_keep_their_text() {
    const ODD: &str = "a \"quote\", a \\ and \u{1}";
    job::<Host, _>(1, |r| {
        let (buffer, profiler) = (build(r), Profiler::new());
        let _subscriber =
            tracing::subscriber::set_default(tracing_subscriber::registry().with(profiler.clone()));
        let early = tracing::info_span!("early");
        drop((profiler.annotate("before"), early.enter()));
        let trace = record(r, &buffer, &profiler, || {
            let _outer = profiler.annotate(ODD);
            let _long = profiler.annotate("é".repeat(1000));
            let span = tracing::info_span!("layer", index = 3, note = tracing::field::Empty);
            span.record("note", ODD).in_scope(|| early.in_scope(|| pause(1)));
        });
        let found = slices(&trace, "user_annotation");
        assert_eq!(names(&found), [ODD, &"é".repeat(128), "layer", "early"]);
        assert_eq!(found[2]["args"], json!({"index": "3", "note": ODD}));
        assert!(found.windows(2).all(|pair| number(pair[0], "dur") >= number(pair[1], "dur")));
    });
}

#[test]
fn a_recording_that_cannot_start_says_why_and_changes_nothing() {
    job::<Host, _>(1, |r| {
        let (buffer, folder, profiler) = (build(r), tempfile::tempdir().unwrap(), Profiler::new());
        let path = folder.path().join("trace.json");
        let error = assert_kind!(
            profiler.record(&buffer, folder.path().join("absent/trace.json")),
            System { .. }
        );
        assert!(error.to_string().contains("absent/trace.json"), "{error}");
        assert_kind!(
            profiler.record(&r.build(r.builder().trace(0)), &path),
            InvalidArgument { .. }
        );
        assert_kind!(r.builder().trace(usize::MAX).size_hint(), InvalidArgument { .. });

        let recording = profiler.record(&buffer, &path).unwrap();
        assert_kind!(profiler.record(&buffer, &path), InvalidArgument { .. });
        buffer.barrier(r.call()).unwrap();
        // A recording may outlive its buffer, and a drop writes it.
        drop(buffer);
        drop(recording);
        let trace = read(&path);
        assert_eq!(
            (slices(&trace, "ebuf_op").len(), &trace["elasticBuffer"]["error"]),
            (1, &Value::Null)
        );
    });
}

#[test]
fn names_for_holistic_trace_analysis_are_opt_in() {
    job::<Host, _>(1, |r| {
        let buffer = build(r);
        for (hta_names, expected) in [
            (false, ["ebuf_barrier", "run kernel"]),
            (true, ["ncclKernel_ebuf_barrier", "cudaLaunchKernel"]),
        ] {
            let trace = record(r, &buffer, &Profiler::new().hta_names(hta_names), || {
                buffer.barrier(r.call()).unwrap()
            });
            assert_eq!(
                ["kernel", "cuda_runtime"].map(|category| names(&slices(&trace, category))[0]),
                expected
            );
        }
    });
}

#[test]
fn each_half_of_dispatch_and_combine_is_an_operation() {
    job::<Host, _>(2, |r| {
        let buffer = moe::build(r, Transport::Auto);
        let mut layer = moe::Layer::new(r, &buffer, &[0, 3, 0, 1], (4, 2, moe::HIDDEN));
        let trace = record(r, &buffer, &Profiler::new(), || layer.check(r, &buffer));
        let ops = slices(&trace, "ebuf_op");
        assert_eq!(names(&ops), ["dispatch_send", "dispatch_recv", "combine_send", "combine_recv"]);
        // Both tokens of each rank go to rank 0, and the first also to rank 1.
        let link_rows = ops
            .iter()
            .map(|op| op["args"]["Link bytes"].as_u64().unwrap() / (4 * moe::HIDDEN as u64));
        assert!(link_rows.eq([[1, 0, 2, 0], [2, 0, 1, 0]][r.rank]));
    });
}
