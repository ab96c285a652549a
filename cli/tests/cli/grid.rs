//! `ebuf stress --grid`: the suites on two buffers at once, and chaos with spares.

use serde_json::json;

use super::*;

const SMALL: &str =
    "--sizes 7,4099 --num-barriers 8 --num-collective-cases 12 --num-dicts 4 --num-moe-cases 2";
const CHAOS: &str = "stress chaos --backend host --timeout 30 --hidden 64";
const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none -n 4";

#[test]
fn each_suite_runs_along_its_axis() {
    for (grid, options, pipelines) in
        [("2x3", "--threads", 2), ("3x2", "-n 6 --hosts 2", 3), ("1x6", "--threads", 1)]
    {
        let (report, text) =
            report(&mut ebuf(&format!("{BRIEF} {SMALL} --grid {grid} {options}")), 0);
        assert_eq!((&report["grid"], &report["world_size"]), (&json!(grid), &json!(6)));
        // Each pipeline has 100 messages, and each rank 12 barriers on either buffer.
        let ops = ["pp_recv", "barrier", "dispatch"].map(|op| report["ops"][op].as_u64().unwrap());
        assert_eq!(ops, [100 * pipelines, 6 * 2 * 12, 6 * 2 * 3], "{report}");
        assert_eq!(text.matches("PASSED").count(), 1, "{text}");
    }
}

#[test]
fn under_mpirun_each_rank_and_buffer_has_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let words = format!("{MPIRUN} {EBUF} {BRIEF} {SMALL} --grid 2x2 --dump-profile-traces");
    let (report, _) = report(command("mpirun.openmpi", &words).arg(folder.path()), 0);
    assert_eq!(report["state"], "passed");
    for (axis, op) in [("tensor", "all_reduce"), ("pipeline", "pp_send")] {
        for rank in 0..4 {
            let path = folder.path().join(format!("stress_{axis}_rank{rank}.json"));
            assert!(std::fs::read_to_string(path).unwrap().contains(op));
        }
    }
}

#[test]
fn a_failure_in_one_group_fails_the_job_and_names_its_rank() {
    let (report, text) = report(&mut ebuf(&format!("{BRIEF} pp --grid 2x2 --inject kill:3")), 1);
    assert_eq!(report["failed_ranks"], json!([3]), "{text}");
    let text = run(&mut ebuf(&format!("{BRIEF} pp --grid 2x2 --inject corrupt")), 1);
    assert!(text.contains("on its pipeline buffer") && text.contains("--grid=2x2"), "{text}");
    let text = run(&mut ebuf(&format!("{CHAOS} --grid 2x2 --inject corrupt")), 1);
    assert!(text.contains("wrong data in all_reduce"), "{text}");
}

#[test]
fn a_bad_grid_is_refused() {
    for (words, cause) in [
        ("4", "such as 4x2"),
        ("0x2", "such as 4x2"),
        ("2x2x2", "such as 4x2"),
        ("129x8", "at most 1024 ranks"),
        ("4294967296x4294967296", "at most 1024 ranks"),
        ("2x2 -n 3", "needs 4 ranks, not 3"),
    ] {
        assert!(run(&mut ebuf(&format!("{BRIEF} --grid {words}")), 2).contains(cause), "{words}");
    }
    let text = run(&mut ebuf(&format!("run -n 2 -- {EBUF} {BRIEF} --grid 2x2")), 2);
    assert!(text.contains("needs 4 ranks, not 2"), "{text}");
}

#[test]
fn spares_replace_killed_ranks_with_no_wrong_byte_and_no_leak() {
    let words = format!("{CHAOS} --grid 2x2 --faults kill,kill-two --num-faults 12");
    let (report, text) = report(&mut ebuf(&words), 0);
    for (fault, victims) in [("kill", 1), ("kill-two", 2)] {
        let (faults, times) =
            (report["faults"][fault].as_u64().unwrap(), &report["recover_ms"][fault]);
        assert_eq!(times["count"], victims * faults, "{text}");
        assert!(
            Some(0.0) < times["median"].as_f64() && times["p99"].as_f64() <= times["max"].as_f64()
        );
    }
    // Every rank checks two states after a fault, but a spare can be killed before it has reported.
    let num_survivors = 12 * 4 - report["recoveries"].as_array().unwrap().len() as u64;
    assert!(report["ops"]["copy_state"].as_u64() > Some(2 * num_survivors), "{report}");
    // The last rank may have become the one that the spares are connected to.
    for (key, slack) in [("descriptors", 4), ("threads", 0), ("mappings", 0)] {
        let [first, last] =
            [0, 1].map(|end| report["usage_by_rank"][3][end][key].as_u64().unwrap());
        assert!(last <= first + slack, "{}", report["usage"]);
    }
}

#[test]
fn a_grid_outlives_every_fault() {
    let words = format!("{CHAOS} --grid 2x2 --hosts 2 --seed 5 --num-faults 10");
    let (report, text) = report(&mut ebuf(&words), 0);
    assert_eq!(report["faults"].as_object().unwrap().len(), 6, "{text}");
    assert!(!text.contains("the launcher cannot be told"), "{text}");
    // The grid has recovered long before this rank wakes up.
    let text = run(&mut ebuf(&format!("{CHAOS} --grid 2x2 --inject stall:3")), 0);
    assert!(text.contains("1 ranks lost (stall)") && !text.contains("INTERRUPTED"), "{text}");
}
