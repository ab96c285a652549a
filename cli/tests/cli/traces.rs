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
    merge(&sample, merged.path(), 0);
    assert_eq!(check_in_perfetto(&sample.join("stress_rank0.json")), 0);
    assert_eq!(check_in_perfetto(merged.path()), 12);
    assert!(run(ebuf("trace summary").arg(sample), 0).contains("The others waited longest"));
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
    let trace = json!({
        "distributedInfo": {"rank": 0, "world_size": 3}, "baseTimeNanoseconds": 0,
        "elasticBuffer": {"format": 1, "dropped": {"operations": 7}}, "traceEvents": (1..=100).map(op).collect::<Vec<_>>(),
    });
    std::fs::write(file(&folder, 0), trace.to_string()).unwrap();
    let text = run(ebuf("trace summary").arg(folder.path()), 0);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "all_reduce 100 50.00 99.00 25.00 2.00 4.00",
        "rank 2 99 2.52",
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
    for (contents, cause) in [
        (&whole[..whole.len() / 2], "is truncated"),
        (b"", "is empty"),
        (b"{\"traceEvents\": []}", "is not a trace of elastic-buffer"),
        (b"[1, 2]", "is not a trace of elastic-buffer"),
        (b"rank,time\n", "is not JSON"),
        (b"\x1f\x8b\x08\0\0", "gzip data is damaged"),
        (b"\x89PNG\0", "is not text"),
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
