//! `ebuf bench`: its rows, floors and baselines.

use serde_json::Value;

use crate::*;

const BRIEF_BENCH: &str =
    "bench --backend host --num-replays 1 --num-sleep-cycles 1000 --num-max-inflight-tensors 3";

fn rows<'a>(table: &'a Value, op: &str) -> Vec<&'a Value> {
    table["rows"].as_array().unwrap().iter().filter(|row| row["op"] == op).collect()
}

#[test]
fn every_row_has_its_time_floor_and_link_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = ebuf(&format!(
        "{BRIEF_BENCH} pp barrier all-reduce overhead -n 3 --sizes 3000 --algos one-shot-pull,two-shot-pull --dump-profile-traces"
    ));
    let (table, text) = report(command.arg(folder.path()), 0);
    assert!(table["ok"] == true && table["device"] == "host memory", "{table}");
    assert!(text.contains("bus GB/s") && text.contains("SKIPPED: the overhead rows"), "{text}");
    let counts = ["ring_step", "batch_ring_step", "pp_send", "pp_recv", "barrier", "all_reduce"]
        .map(|op| rows(&table, op).len());
    assert_eq!(counts, [2, 2, 7, 7, 1, 4]);

    // Three ranks each read and write 6,000 bytes: once to reduce, and twice through a slot.
    let copy_us = 3.0 * 2.0 * 6000.0 / (1000.0 * table["copy_gb_per_s"].as_f64().unwrap());
    for (op, copies, link_bytes) in [
        ("ring_step", 2.0, &[6000, 6000][..]),
        ("batch_ring_step", 2.0, &[6000, 6000]),
        ("all_reduce", 1.0, &[12_000, 8000, 12_000, 8000]),
    ] {
        for (row, link_bytes) in rows(&table, op).into_iter().zip(link_bytes) {
            assert!((row["floor_us"].as_f64().unwrap() / copy_us - copies).abs() < 1e-9, "{row}");
            assert!(
                row["link_bytes"] == *link_bytes && row["ranks"] == 3 && row["bytes"] == 6000,
                "{row}"
            );
            assert!(
                row["time_us"].as_f64() > Some(0.0)
                    && row["dtype"] == "bf16"
                    && row["peer_us"].is_null(),
                "{row}"
            );
        }
    }
    assert_eq!(rows(&table, "all_reduce")[3]["case"], "two-shot-pull, tensors");

    assert_eq!(folder.path().read_dir().unwrap().count(), 2 + 2 + 7 + 1 + 4);
    for (case, op) in [("ring_6000_bf16_plain", "pp_recv"), ("batch_ring_6000_bf16_plain", "recv")]
    {
        let summary = run(ebuf("trace summary").arg(folder.path().join(case)), 0);
        assert!(summary.contains(op) && !summary.contains("warning"), "{summary}");
    }
}

#[test]
fn moe_rows_count_each_byte_of_their_floor() {
    // With both experts chosen, every token goes to both ranks.
    let (table, _) = report(
        &mut ebuf(&format!(
            "{BRIEF_BENCH} moe --num-tokens 5 --hidden 128 --num-experts 2 --num-topk 2"
        )),
        0,
    );
    assert_eq!(["dispatch", "combine"].map(|op| rows(&table, op).len()), [10, 4]);
    let row_us = 2.0 * 256.0 / (1000.0 * table["copy_gb_per_s"].as_f64().unwrap());
    for op in ["dispatch", "combine"] {
        // Symmetric: 5 tokens and 10 rows. Plain: those rows twice more, through the slabs.
        for (row, moved) in rows(&table, op).into_iter().zip([15.0, 35.0]) {
            assert!((row["floor_us"].as_f64().unwrap() / row_us - moved).abs() < 1e-9, "{row}");
            assert!(row["num_tokens"] == 5 && row["link_bytes"] == 5 * 256, "{row}");
        }
    }
}

#[test]
fn the_other_collectives_and_dictionaries_have_rows() {
    let (table, _) = report(
        &mut ebuf(&format!(
            "{BRIEF_BENCH} all-gather reduce-scatter rms-norm messages -n 3 --sizes 3000 --hidden 64"
        )),
        0,
    );
    // A rank sends its 2,000 bytes, or theirs, to each of two others.
    for op in ["all_gather", "reduce_scatter"] {
        let sizes = rows(&table, op).into_iter().map(|row| [&row["bytes"], &row["link_bytes"]]);
        assert_eq!(Vec::from_iter(sizes), [[6000, 4000]; 2], "{op}");
    }
    let fused = rows(&table, "all_reduce_rms_norm");
    assert_eq!([&fused[0]["num_tokens"], &fused[fused.len() - 1]["num_tokens"]], [1, 512]);
    assert!(fused.iter().all(|row| row["time_us"].as_f64() > Some(0.0)), "{table}");
    assert_eq!(rows(&table, "dict_trip").len(), 3);
}

#[test]
fn tokens_and_hidden_give_the_size_of_a_message() {
    let (table, _) =
        report(&mut ebuf(&format!("{BRIEF_BENCH} pp --threads --num-tokens 3 --hidden 7")), 0);
    assert!(
        rows(&table, "ring_step").iter().map(|row| &row["bytes"]).eq([42, 42].iter()),
        "{table}"
    );
}

#[test]
fn open_mpi_is_timed_in_the_same_run_under_openmpi() {
    let words = format!(
        "--allow-run-as-root --oversubscribe --mca btl self,vader -n 2 {EBUF} {BRIEF_BENCH} all-reduce --peer mpi --sizes 1001 --dtypes f32,bf16"
    );
    let (table, _) = report(&mut command("mpirun.openmpi", &words), 0);
    // MPI has neither symmetric memory nor bf16.
    let timed = rows(&table, "all_reduce")
        .into_iter()
        .map(|row| row["peer"] == "mpi" && row["peer_us"].as_f64() > Some(0.0));
    assert!(timed.eq([true, false, false, false]), "{table}");
}

#[test]
fn what_cannot_be_timed_is_refused_once() {
    for (words, cause) in [
        ("--peer nccl", "--peer nccl needs --backend cuda"),
        ("--peer mpi", "Open MPI's mpirun"),
        ("--peer gloo", "nccl, mpi"),
        ("--json /absent/rows.json", "cannot write /absent/rows.json"),
        ("--dump-profile-traces /dev/null/traces", "cannot make /dev/null/traces"),
        ("all-reduce --transport proxy --algos one-shot-pull", "some peers are proxied"),
    ] {
        let text = run(&mut ebuf(&format!("{BRIEF_BENCH} barrier -n 3 --sizes 8 {words}")), 2);
        assert_eq!(text.matches(cause).count(), 1, "{words}: {text}");
    }
}

#[test]
fn sessions_and_fetches_have_rows() {
    let words = format!("{BRIEF_BENCH} sessions fetch -n 2 --sizes 3000 --hidden 64");
    let (table, _) = report(&mut ebuf(&words), 0);
    assert_eq!(rows(&table, "session_gather")[0]["link_bytes"], 3000);
    let fetches = rows(&table, "fetch");
    let found = fetches.iter().map(|row| format!("{} {}", row["memory"], row["bytes"]));
    let expected =
        ["symmetric", "host"].map(|it| [256, 128].map(|row| format!("{it:?} {}", 4096 * row)));
    assert_eq!(Vec::from_iter(found), expected.concat());
    assert!(fetches.iter().all(|row| row["floor_us"].as_f64() > Some(0.0)), "{table}");
}
