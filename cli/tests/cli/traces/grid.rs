//! The traces of a 2 x 2 grid's four buffers. Its ranks are threads.

use std::collections::BTreeSet;
use std::sync::Barrier;

use elastic_buffer::{
    Change, ElasticBuffer, Grid, Group, Host, HostStream, Pipeline, Profiler, Recording, Recovery,
    ReduceOp, Rendezvous, Spare, UniqueId,
};

use super::*;

const WAIT: Duration = Duration::from_secs(30);
const STEPS: usize = 3;
/// A name that would end a JSON string, or clear a terminal.
const ODD: &str = "t\"}],\\\n\u{1b}[2Jé";

/// One rank, whose buffers are being recorded in `<stem>_tp.json` and `<stem>_pp.json`.
struct Engine {
    group: Group,
    buffers: [ElasticBuffer<Host>; 2],
    profiler: Profiler,
    _recordings: [Recording; 2],
}

impl Engine {
    fn build(group: Group, tp_name: &str, folder: &TempDir) -> Self {
        let grid = group.grid(Grid::new().tensor(2).pipeline(2)).unwrap();
        let on = |group| ElasticBuffer::builder(group).timeout(WAIT).collectives(1 << 16);
        let tp = on(&grid.tensor).name(tp_name).build(Host::new()).unwrap();
        let pp = on(&grid.pipeline).pipeline(Pipeline::new(64, 2)).build(Host::new()).unwrap();
        let stem = group.rank().to_string();
        Self::record(group, [tp, pp], &stem, folder)
    }

    fn record(
        group: Group,
        buffers: [ElasticBuffer<Host>; 2],
        stem: &str,
        folder: &TempDir,
    ) -> Self {
        let profiler = Profiler::new();
        let _recordings = [(0, "tp"), (1, "pp")].map(|(index, kind)| {
            let path = folder.path().join(format!("{stem}_{kind}.json"));
            profiler.record(&buffers[index], path).unwrap()
        });
        Self { group, buffers, profiler, _recordings }
    }

    /// Each step has four messages in the whole grid. Then all ranks wait for each other.
    fn run(&self) {
        let ([tp, pp], stream, mut x) = (&self.buffers, HostStream::new(), [1f32]);
        for _ in 0..STEPS {
            let _step = self.profiler.annotate("step");
            tp.all_reduce_in_place(&mut x, ReduceOp::Max, &stream).unwrap();
            pp.pp_send(&x, 1 - pp.rank(), &stream).unwrap();
            pp.pp_recv(&mut x, 1 - pp.rank(), &stream).unwrap();
        }
        self.buffers.iter().for_each(|buffer| buffer.synchronize(&stream).unwrap());
    }
}

/// Runs the four ranks of a job, and `other` beside them.
fn run_job(rank: impl Fn(Group) + Sync, other: impl FnOnce()) {
    let (id, rank) = (&UniqueId::new().unwrap(), &rank);
    let join = move |number| Rendezvous::unique_id(number, 4, id).timeout(WAIT).join().unwrap();
    std::thread::scope(|scope| {
        (0..4).for_each(|number| drop(scope.spawn(move || rank(join(number)))));
        other();
    });
}

fn dump_grid(tp_name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let rank = |group| {
        let engine = Engine::build(group, tp_name, &folder);
        engine.run();
        engine.group.all_gather(&[]).unwrap();
    };
    run_job(rank, || ());
    folder
}

/// Merges a folder. Gives what was printed, and the file.
fn merged(folder: &TempDir) -> (String, PathBuf) {
    let path = folder.path().join("merged.json");
    (merge(folder.path(), &path, 0), path)
}

fn summary(folder: &TempDir) -> String {
    run(ebuf("trace summary").arg(folder.path()), 0)
}

/// The first column of Perfetto's answer to each query, whose name must be `text`.
fn ask<const N: usize>(path: &Path, queries: [&str; N]) -> [Vec<String>; N] {
    let text = run(script("perfetto/query", "").arg(path).args(queries), 0);
    let mut answers = text.lines().map(|line| serde_json::from_str::<Vec<Value>>(line).unwrap());
    queries.map(|_| {
        answers.next().unwrap().iter().map(|row| row["text"].as_str().unwrap().into()).collect()
    })
}

/// Each pair of tracks that messages join, with their number.
const ARROWS: &str = "with placed as (select slice.id, process.name || '/' || thread.name as place \
    from slice join thread_track on track_id = thread_track.id join thread using (utid) \
    join process using (upid) where category like 'ebuf%') \
    select a.place || ' > ' || b.place || ' x' || count(*) as text from flow \
    join placed a on a.id = slice_out join placed b on b.id = slice_in \
    group by a.place, b.place order by 1";

fn move_clock(folder: &TempDir, stem: &str, seconds: i64) {
    for kind in ["tp", "pp"] {
        edit(&folder.path().join(format!("{stem}_{kind}.json")), |trace| {
            let base = &mut trace["baseTimeNanoseconds"];
            *base = (base.as_i64().unwrap() + seconds * 1_000_000_000).into();
        });
    }
}

/// Each job rank with each of its shifts, to the nearest 100 s.
fn shifts(path: &Path) -> Vec<(u64, i64)> {
    let trace = read_report(path).unwrap();
    let shifts = trace["elasticBuffer"]["merged"].as_array().unwrap().iter().map(|entry| {
        let job_rank =
            &entry["elasticBuffer"]["job_ranks"][entry["rank"].as_u64().unwrap() as usize];
        (job_rank.as_u64().unwrap(), entry["shift_ns"].as_i64().unwrap())
    });
    let rounded = |(rank, shift)| (rank, (shift as f64 / 1e11).round() as i64 * 100);
    BTreeSet::from_iter(shifts).into_iter().map(rounded).collect()
}

#[test]
fn each_job_rank_is_a_process_with_its_buffers_tracks() {
    let folder = dump_grid(ODD);
    let (text, path) = merged(&folder);
    assert!(text.contains(": 4 ranks, 4 buffers, ") && text.ends_with(" 12 messages\n"), "{text}");
    assert_eq!(check_in_perfetto(&folder.path().join("3_tp.json")), 0);
    assert_eq!(check_in_perfetto(&path), 12);
    let [processes, tracks, counters, arrows] = ask(
        &path,
        [
            "select name as text from process where name is not null order by pid",
            "select thread.name as text from thread join process using (upid) \
             where process.name = 'job rank 2' and thread.name is not null order by tid",
            "select t.name as text from process_counter_track t join process using (upid) \
             where process.name = 'job rank 2'",
            ARROWS,
        ],
    );
    assert_eq!(processes, [0, 1, 2, 3].map(|rank| format!("job rank {rank}")));
    let mut buffers = Vec::from_iter(tracks.iter().map(|name| name.split_once(": ").unwrap().0));
    buffers.dedup();
    assert_eq!(buffers, ["pipeline, rank 1", &format!("{ODD}, rank 0")]);
    assert_eq!(counters, ["pipeline, rank 1: window: to rank 0 messages"]);
    assert_eq!(
        arrows,
        [
            "job rank 0/pipeline, rank 0: to rank 1 (job rank 2) > job rank 2/pipeline, rank 1: from rank 0 x3",
            "job rank 1/pipeline, rank 0: to rank 1 (job rank 3) > job rank 3/pipeline, rank 1: from rank 0 (job rank 1) x3",
            "job rank 2/pipeline, rank 1: to rank 0 > job rank 0/pipeline, rank 0: from rank 1 (job rank 2) x3",
            "job rank 3/pipeline, rank 1: to rank 0 (job rank 1) > job rank 1/pipeline, rank 0: from rank 1 (job rank 3) x3",
        ]
    );
}

#[test]
fn a_clock_is_aligned_through_the_ranks_that_share_its_buffers() {
    let folder = dump_grid("tensor");
    // Job ranks 0 and 3 share no buffer.
    for (stem, seconds) in [("1", 3600), ("2", -700), ("3", 9000)] {
        move_clock(&folder, stem, seconds);
    }
    let (text, path) = merged(&folder);
    assert!(text.contains(" 12 messages; job rank 1 moved by -3"), "{text}");
    assert_eq!(shifts(&path), [(0, 0), (1, -3600), (2, 700), (3, -9000)]);
}

#[test]
fn a_summary_goes_by_buffer_and_then_adds_up_each_job_ranks_waits() {
    let folder = dump_grid(ODD);
    // Only the waits of job rank 1 are left: 1 us for rank 0 of one buffer, and 2 us for rank 1 of
    // the other, in each operation.
    for (rank, kind) in (0..4).flat_map(|rank| [(rank, "tp"), (rank, "pp")]) {
        let (peer, wait) = if kind == "tp" { (0, 1000) } else { (1, 2000) };
        edit(&folder.path().join(format!("{rank}_{kind}.json")), |trace| {
            let events = trace["traceEvents"].as_array_mut().unwrap().iter_mut();
            for op in events.filter(|event| event["cat"] == "ebuf_op") {
                op["args"]["Waited for"] = json!((rank == 1).then_some(peer));
                (op["dur"], op["args"]["Wait ns"]) = (json!(5), json!(wait));
            }
        });
    }
    std::fs::remove_file(folder.path().join("2_tp.json")).unwrap();
    let text = summary(&folder);
    assert!(!text.contains('\u{1b}'), "{text}");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut rest = &words[..];
    for part in [
        "== \"pipeline\" on job ranks [0, 2]",
        "pp_recv 6 5.00",
        "No rank waited",
        "== \"pipeline\" on job ranks [1, 3]",
        "rank 1 (job rank 3) 6 0.012 100%",
        &format!("== {ODD:?} on job ranks [0, 1]"),
        "all_reduce 6 5.00",
        "waited longest for rank 0 (job rank 0).",
        &format!("== {ODD:?} on job ranks [2, 3]"),
        "all_reduce 3 5.00",
        "== all buffers",
        "job rank 3 6 0.012 80% job rank 0 3 0.003 20% The others waited longest for job rank 3.",
        &format!("no trace of ranks [0] of {ODD:?} on job ranks [2, 3]"),
    ] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("{part}: {text}")).1;
    }
}

#[test]
fn buffers_of_one_name_are_told_apart_and_those_of_two_runs_refused() {
    let (ours, theirs) = (dump_grid("pipeline"), dump_grid("tensor"));
    let trace = read_report(&ours.path().join("0_tp.json")).unwrap();
    let id = &trace["elasticBuffer"]["id"].as_str().unwrap()[..8];
    assert!(summary(&ours).contains(&format!("== \"pipeline {id}\" on job ranks [0, 1]")));

    for name in ["2_tp.json", "3_tp.json"] {
        std::fs::copy(theirs.path().join(name), ours.path().join(name)).unwrap();
    }
    let text = run(ebuf("trace summary").arg(ours.path()), 2);
    let is_theirs = |line: &str| line.contains("2_tp.json") && line.matches(".json").count() == 2;
    assert!(text.contains("different runs,") && text.lines().any(is_theirs), "{text}");
}

#[test]
fn a_spare_continues_its_job_ranks_process_on_a_clock_of_its_own() {
    let (folder, id) = (tempfile::tempdir().unwrap(), UniqueId::new().unwrap());
    let has_left = Barrier::new(4);
    let finish = |engine: Engine| {
        engine.run();
        engine.group.all_gather(&[]).unwrap();
    };
    let rank = |group: Group| {
        group.job().accept_spares(&id).unwrap();
        let engine = Engine::build(group, "tensor", &folder);
        (0..2).for_each(|_| engine.run());
        has_left.wait();
        let survivor = (engine.group.rank() != 3).then_some(engine);
        has_left.wait();
        let Some(engine) = survivor else { return };
        engine.group.job().recover(&Recovery::new().wait_for_spares(WAIT)).unwrap();
        finish(engine);
    };
    run_job(rank, || {
        let mut place = Spare::new(&id).timeout(WAIT).join(Host::new()).unwrap();
        let buffers = ["tensor", "pipeline"].map(|name| place.take_buffer(name).unwrap());
        finish(Engine::record(place.group, buffers, "spare", &folder));
    });
    let (text, path) = merged(&folder);
    // Of 36. Job rank 1's six with the spare count from 0 again, and take the records of its first.
    assert!(text.contains(": 4 ranks, 4 buffers, ") && text.ends_with(" 30 messages\n"), "{text}");
    let [arrows] = ask(&path, [ARROWS]);
    for track in ["> job rank 3/pipeline, rank 1: ", "> job rank 3/pipeline, rank 1 from epoch "] {
        assert!(arrows.iter().any(|it| it.contains(track) && it.ends_with(" x3")), "{arrows:?}");
    }

    move_clock(&folder, "spare", 500);
    for name in ["spare_tp.json", "spare_pp.json"] {
        edit(&folder.path().join(name), |trace| trace["elasticBuffer"]["process"] = json!("b:1"));
    }
    assert!(merged(&folder).0.contains(" 30 messages; job rank 3 from epoch "));
    assert_eq!(shifts(&path), [(0, 0), (1, 0), (2, 0), (3, -500), (3, 0)]);
}

#[test]
fn a_newcomer_is_a_process_of_its_own() {
    let (folder, id) = (tempfile::tempdir().unwrap(), UniqueId::new().unwrap());
    let record = |buffer: &ElasticBuffer<Host>, stem: &str| {
        Profiler::new().record(buffer, folder.path().join(format!("{stem}.json"))).unwrap()
    };
    let barrier =
        |buffer: &ElasticBuffer<Host>| buffer.barrier_blocking(&HostStream::new()).unwrap();
    let has_ended = Barrier::new(5);
    let rank = |group: Group| {
        let (rank, pair) = (group.rank(), group.split(group.rank() / 2, 0).unwrap());
        let builder = ElasticBuffer::builder(&pair).name("pair").timeout(WAIT);
        let buffer = builder.capacity(2 + rank / 2).build(Host::new()).unwrap();
        let _recording = record(&buffer, &rank.to_string());
        if rank >= 2 {
            buffer.change(&Change::new().admit(2, &id)).unwrap();
        }
        barrier(&buffer);
        has_ended.wait();
    };
    run_job(rank, || {
        let buffer = ElasticBuffer::newcomer(2, &id).timeout(WAIT).build(Host::new()).unwrap();
        let _recording = record(&buffer, "newcomer");
        barrier(&buffer);
        has_ended.wait();
    });
    let (text, path) = merged(&folder);
    assert!(text.contains(": 5 ranks, 2 buffers, "), "{text}");
    let [processes] =
        ask(&path, ["select name as text from process where name is not null order by pid"]);
    assert_eq!(processes[3..], ["job rank 3", "rank 2 of \"pair\""]);
    let text = summary(&folder);
    assert!(text.contains("== \"pair\" on job ranks [2, 3, -]"), "{text}");

    // It names the job by itself.
    for name in ["2.json", "3.json"] {
        std::fs::remove_file(folder.path().join(name)).unwrap();
    }
    assert!(merged(&folder).0.contains(": 3 ranks, 2 buffers, "));
}
