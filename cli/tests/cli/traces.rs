//! Recorded traces, and `ebuf trace`.

mod grid;

use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const SMALL: &str = "stress pp barrier all-reduce collectives moe --backend host -n 3 \
                     --num-stress-iterations 1 --num-sends 60 --num-barriers 5 \
                     --sizes 9,5000 --dtypes f32 --reduce-ops sum --algos auto --dump-profile-traces";

/// The traces of a small run, and its report.
fn dump() -> (TempDir, Value) {
    let folder = tempfile::tempdir().unwrap();
    let (report, _) = report(ebuf(SMALL).arg(folder.path()), 0);
    (folder, report)
}

fn file(folder: &TempDir, rank: usize) -> PathBuf {
    folder.path().join(format!("stress_rank{rank}.json"))
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut trace = read_report(path).unwrap();
    change(&mut trace);
    std::fs::write(path, trace.to_string()).unwrap();
}

fn merge(folder: &Path, output: &Path, code: i32) -> String {
    run(ebuf("trace merge").arg(folder).arg("-o").arg(output), code)
}

fn count(trace: &Value, key: &str, value: &str) -> usize {
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event[key] == value).count()
}

/// Loads a trace into Perfetto's trace processor, and checks that it has every slice and arrow.
/// Gives how many arrows lead from a channel of one rank to a channel of another.
fn check_in_perfetto(path: &Path) -> u64 {
    let queries = [
        "select name from stats where value > 0 and (severity != 'info' or name like 'flow%')",
        "select (select count(*) from slice) as slices, (select count(*) from flow) as flows, \
         (select count(*) from counter) as counters",
        "with placed as (select slice.id, upid, thread.name as thread_name from slice \
         join thread_track on track_id = thread_track.id join thread using (utid)) \
         select count(*) as n from flow join placed a on a.id = slice_out join placed b on b.id = slice_in \
         where a.upid != b.upid and a.thread_name like '%to rank%' and b.thread_name like '%from rank%'",
    ];
    let text =
        run(command(&format!("{ROOT}/scripts/perfetto/query"), "").arg(path).args(queries), 0);
    let answers: Vec<Value> =
        text.lines().take(3).map(|line| serde_json::from_str(line).unwrap()).collect();
    let trace = read_report(path).unwrap();
    let [slices, flows, counters] = ["X", "s", "C"].map(|phase| count(&trace, "ph", phase));
    assert_eq!(
        answers[..2],
        [json!([]), json!([{"slices": slices, "flows": flows, "counters": counters}])]
    );
    answers[2][0]["n"].as_u64().unwrap()
}

#[test]
fn every_slice_and_arrow_loads_in_perfetto() {
    let (folder, report) = dump();
    let merged = folder.path().join("merged.json");
    assert!(merge(folder.path(), &merged, 0).contains("3 ranks"));
    assert_eq!((check_in_perfetto(&file(&folder, 1)), check_in_perfetto(&merged)), (0, 60));
    let trace = read_report(&merged).unwrap();
    for op in ["barrier", "all_reduce", "all_gather", "reduce", "all_to_all", "all_reduce_rms_norm"]
    {
        assert_eq!(report["ops"][op], count(&trace, "name", op));
    }
    assert_eq!(count(&trace, "cat", "kernel"), count(&trace, "cat", "cpu_op"));
    assert_eq!(count(&trace, "cat", "ac2g"), 2 * count(&trace, "cat", "kernel"));
}

/// This is a stored file of format 1, from a GPU. It must open in every later version.
#[test]
fn the_sample_trace_loads_in_perfetto() {
    let (sample, merged) =
        (Path::new(ROOT).join("profiles/trace"), tempfile::NamedTempFile::new().unwrap());
    assert!(merge(&sample, merged.path(), 0).ends_with("2 ranks, 313 events, 12 messages\n"));
    assert_eq!(check_in_perfetto(&sample.join("stress_rank0.json")), 0);
    assert_eq!(check_in_perfetto(merged.path()), 12);
    assert!(run(ebuf("trace summary").arg(sample), 0).contains("The others waited longest"));
}

/// Removes the traces' ids and epochs, which format 1 makes optional.
fn remove_ids(folder: &TempDir) {
    for rank in 0..3 {
        edit(&file(folder, rank), |trace| {
            let extras = trace["elasticBuffer"].as_object_mut().unwrap();
            assert!(extras.remove("id").is_some() && extras.remove("epochs").is_some());
            for event in trace["traceEvents"].as_array_mut().unwrap() {
                event.get_mut("args").and_then(|args| args.as_object_mut()?.remove("Epoch"));
            }
        });
    }
}

#[test]
fn traces_of_two_runs_are_refused_and_without_ids_warned_of() {
    let ((ours, _), (theirs, _)) = (dump(), dump());
    std::fs::copy(file(&theirs, 1), file(&ours, 1)).unwrap();
    let output = ours.path().join("merged.json");
    for (has_ids, code) in [(true, 2), (false, 0)] {
        if !has_ids {
            remove_ids(&ours);
        }
        let summary = run(ebuf("trace summary").arg(ours.path()), code);
        for text in [merge(ours.path(), &output, code), summary] {
            assert!(
                text.contains("different runs") && text.contains("stress_rank1.json"),
                "{text}"
            );
        }
        assert_eq!(output.exists(), !has_ids);
    }
}

/// Runs `ebuf trace` with this many bytes for its heap and its data.
fn within(bytes: usize, words: &str, folder: &TempDir, code: i32) -> String {
    let mut limited = command("prlimit", &format!("--data={bytes} {EBUF} trace {words}"));
    run(limited.current_dir(folder), code)
}

#[test]
fn a_merge_needs_under_three_times_its_input_and_the_rest_no_more_for_larger_files() {
    const FLAT: usize = 4 << 20;
    let (folder, mut input) = (tempfile::tempdir().unwrap(), 0);
    for (rank, name) in ["pp_send", "pp_recv"].into_iter().enumerate() {
        let events = Vec::from_iter((0..40_000).map(|seq| {
            format!(
                r#"{{"ph":"X","cat":"ebuf_op","name":"{name}","pid":0,"tid":1,"ts":{},"dur":5,"args":{{"Src Rank":0,"Dst Rank":1,"Seq":{seq},"Wait ns":0,"Finished":true}}}}"#,
                10 * seq + rank
            )
        }));
        let trace = format!(
            r#"{{"distributedInfo": {{"rank": {rank}, "world_size": 2}}, "baseTimeNanoseconds": 0,
            "elasticBuffer": {{"format": 1}}, "traceEvents": [{}]}}"#,
            events.join(",")
        );
        input += trace.len();
        std::fs::write(file(&folder, rank), trace).unwrap();
    }
    assert!(input > 2 * FLAT);
    assert!(within(3 * input, "merge . -o /dev/null", &folder, 0).ends_with(" 40000 messages\n"));
    assert!(within(FLAT, "summary .", &folder, 0).contains("pp_recv       40000        5.00"));

    let events = std::fs::read_to_string(file(&folder, 0)).unwrap().replace("elasticBuffer", "x");
    for foreign in [events, format!(r#"{{"text": "{}"}}"#, "a".repeat(2 * FLAT))] {
        std::fs::write(file(&folder, 0), foreign).unwrap();
        let text = within(FLAT, "summary stress_rank0.json", &folder, 2);
        assert!(text.contains("is not a trace of elastic-buffer"), "{text}");
    }
}

#[test]
fn the_traces_of_a_run_with_newcomers_merge_on_one_clock() {
    let (folder, output) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let words =
        "stress chaos --backend host -n 3 --faults kill,leave,resize --num-faults 8 --hidden 64";
    run(ebuf(words).arg("--dump-profile-traces").arg(folder.path()), 0);
    for has_ids in [true, false] {
        if !has_ids {
            remove_ids(&folder);
        }
        let text = merge(folder.path(), output.path(), 0);
        assert!(text.contains(" messages\n") && !text.contains(" 0 messages"), "{text}");
    }
}

#[test]
fn a_message_to_a_successor_is_not_paired_with_its_predecessors_receive() {
    let (folder, output) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let write = |rank: usize, epochs: [u64; 2], name: &str, ts: u64, epoch: u64| {
        let args = json!({"Src Rank": 0, "Dst Rank": 1, "Seq": 0, "Epoch": epoch, "Wait ns": 0, "Finished": true});
        let trace = json!({
            "distributedInfo": {"rank": rank, "world_size": 2}, "baseTimeNanoseconds": 0,
            "elasticBuffer": {"format": 1, "id": "a", "epochs": epochs},
            "traceEvents": [{"ph": "X", "cat": "ebuf_op", "name": name, "pid": 0, "tid": 1, "ts": ts, "dur": 5, "args": args}],
        });
        std::fs::write(file(&folder, rank), trace.to_string()).unwrap();
    };
    write(0, [0, 3], "pp_send", 9000, 2);
    write(1, [0, 0], "pp_recv", 100, 0);
    assert!(merge(folder.path(), output.path(), 0).ends_with(" 0 messages\n"));
    write(1, [2, 3], "pp_recv", 9100, 3);
    assert!(merge(folder.path(), output.path(), 0).ends_with(" 1 messages\n"));
}

#[test]
fn a_clock_that_is_off_is_brought_back() {
    let (folder, _) = dump();
    let merged = folder.path().join("merged.json");
    let shifts = || {
        assert!(merge(folder.path(), &merged, 0).contains("60 messages"));
        let ranks = read_report(&merged).unwrap()["elasticBuffer"]["merged"].clone();
        [0, 1, 2].map(|rank| ranks[rank]["shift_ns"].as_i64().unwrap() as f64 / 1e9)
    };
    assert_eq!(shifts(), [0.0; 3]);
    for (rank, seconds) in [(1, 3600i64), (2, -70)] {
        edit(&file(&folder, rank), |trace| {
            trace["baseTimeNanoseconds"] =
                (trace["baseTimeNanoseconds"].as_i64().unwrap() + seconds * 1_000_000_000).into();
        });
    }
    assert_eq!(shifts().map(f64::round), [0.0, -3600.0, 70.0]);
}

#[test]
fn a_summary_has_exact_figures_and_names_the_rank_waited_for() {
    let folder = tempfile::tempdir().unwrap();
    // A hundred of 1 to 100 us, half of each spent waiting: for rank 2, but for rank 1 in the
    // first.
    let op = |i: u64| {
        let args = json!({"Bytes": 101_000, "Seq": i, "Wait ns": 500 * i, "Finished": true, "Waited for": 2 - u64::from(i == 1)});
        json!({"ph": "X", "cat": "ebuf_op", "name": "all_reduce", "pid": 0, "tid": 1, "ts": 1000 * i, "dur": i, "args": args})
    };
    // It lasts to the end of the trace, which says nothing of its wait.
    let mut unfinished = op(1_000_000);
    (unfinished["args"]["Finished"], unfinished["args"]["Waited for"]) = (json!(false), json!(1));
    let events: Vec<_> = (1..=100).map(op).chain([unfinished]).collect();
    let trace = json!({
        "distributedInfo": {"rank": 0, "world_size": 3}, "baseTimeNanoseconds": 0,
        "elasticBuffer": {"format": 1, "dropped": {"operations": 7}, "notes": ["a note"]}, "traceEvents": events,
    });
    std::fs::write(file(&folder, 0), trace.to_string()).unwrap();
    let text = run(ebuf("trace summary").arg(folder.path()), 0);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "all_reduce 100 50.00 99.00 25.00 2.00 4.00",
        "rank 2 99 2.52",
        "rank 0: a note",
        "waited longest for rank 2",
        "dropped its oldest 7 operations",
        "no trace of ranks [1, 2]",
    ] {
        assert!(words.contains(part), "{part}: {text}");
    }
}

#[test]
fn gzip_and_a_byte_order_mark_read_like_a_clean_file() {
    let (folder, _) = dump();
    let summary = || run(ebuf("trace summary").arg(folder.path()), 0);
    let clean = summary();
    let packed = std::fs::File::create(folder.path().join("RANK0.JSON.GZ")).unwrap();
    let mut packer = flate2::write::GzEncoder::new(packed, flate2::Compression::fast());
    packer.write_all(&std::fs::read(file(&folder, 0)).unwrap()).unwrap();
    packer.finish().unwrap();
    assert!(run(ebuf("trace summary").arg(folder.path()), 2).contains("are both of rank 0"));

    std::fs::remove_file(file(&folder, 0)).unwrap();
    let text = std::fs::read_to_string(file(&folder, 1)).unwrap();
    std::fs::write(file(&folder, 1), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    merge(folder.path(), &folder.path().join("merged.json.gz"), 0);
    assert_eq!(summary(), clean);
}

#[test]
fn a_bad_file_is_named_and_the_rest_are_used() {
    let (folder, _) = dump();
    let (whole, output) =
        (std::fs::read(file(&folder, 2)).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let newer = String::from_utf8_lossy(&whole).replace("\"format\": 1", "\"format\": 2");
    // The file is refused before its end, which is missing.
    let endless = format!(r#"{{"weights": [{}"#, "0,".repeat(1 << 20));
    for (contents, cause) in [
        (&whole[..whole.len() / 2], "is truncated"),
        (b"", "is empty"),
        (b"{\"traceEvents\": []}", "is not a trace of elastic-buffer"),
        (b"[1, 2]", "is not a trace of elastic-buffer"),
        (b"rank,time\n", "is not JSON"),
        (b"\x1f\x8b\x08\0\0", "gzip data is damaged"),
        (b"\x89PNG\0", "is not JSON"),
        (endless.as_bytes(), "is not a trace of elastic-buffer"),
        (br#"{"elasticBuffer": {"format": 1}, "traceEvents": [7]}"#, "expected an event"),
        (newer.as_bytes(), "format is 2"),
    ] {
        std::fs::write(file(&folder, 2), contents).unwrap();
        let text = merge(folder.path(), output.path(), 2);
        assert!(
            ["stress_rank2.json: it", cause, "2 ranks"].iter().all(|part| text.contains(part)),
            "{cause}: {text}"
        );
    }
    let before = std::fs::read(file(&folder, 0)).unwrap();
    assert!(merge(folder.path(), &file(&folder, 0), 2).contains("is the trace of rank 0"));
    assert!(std::fs::read(file(&folder, 0)).unwrap() == before);
    assert!(
        run(ebuf("trace summary").arg(tempfile::tempdir().unwrap().path()), 2)
            .contains("has no trace")
    );
    assert!(run(&mut ebuf("trace summary /absent"), 2).contains("/absent: No such file"));
}

#[test]
fn a_run_that_fails_leaves_its_traces() {
    let folder = tempfile::tempdir().unwrap();
    run(ebuf(SMALL).arg(folder.path()).args(["--inject", "corrupt"]), 1);
    let text = run(ebuf("trace summary").arg(folder.path()), 0);
    assert!(text.contains("pp_send") && !text.contains("warning"), "{text}");
}
