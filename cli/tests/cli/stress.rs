//! `ebuf stress`: its reports and injected faults.

use serde_json::json;

use super::*;

#[test]
fn the_default_run_checks_every_suite_and_reports() {
    let (report, _) = report(&mut ebuf("stress --backend host"), 0);
    for (key, value) in [
        ("ok", json!(true)),
        ("backend", json!("host")),
        ("profile", json!("quick")),
        ("world_size", json!(4)),
        ("transports", json!(["mapped"])),
        ("mismatches", json!(0)),
        ("failed_ranks", json!([])),
        ("recoveries", json!([])),
        ("repeat", json!(null)),
        // Two rounds: 1,000 messages of each kind; 204 barriers and 5,760 all-reduces on each rank.
        (
            "ops",
            json!({
                "pp_send": 2000, "pp_recv": 2000, "send": 2000, "recv": 2000,
                "barrier": 1632, "all_reduce": 46080,
                "all_gather": 640, "reduce_scatter": 640, "broadcast": 640, "reduce": 640,
                "all_to_all": 640, "all_reduce_rms_norm": 640, "broadcast_dict": 132,
                "send_dict": 124, "dispatch": 384, "combine": 384,
                "all_gather_wait": 124, "fetch": 64,
            }),
        ),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    assert!(report["bytes_verified"].as_u64() > Some(1 << 30));
    assert_eq!(report["ranks"][3]["routes"], json!(["mapped", "mapped", "mapped", "mapped"]));
    assert_eq!(report["ranks"][3]["device"], "host memory");
}

#[test]
fn every_peer_can_be_proxied() {
    for ranks in ["-n 8", "-n 2 --threads"] {
        let (report, _) = report(&mut ebuf(&format!("{BRIEF} {ranks} --transport proxy")), 0);
        assert_eq!(report["transports"], json!(["proxy"]));
    }
    let text = run(&mut ebuf(&format!("{BRIEF} --transport proxy --algos two-shot-pull")), 2);
    assert!(text.contains("two-shot-pull reads the peers' memory"), "{text}");
}

#[test]
fn one_rank_and_sixty_four() {
    for (ranks, suites) in [
        ("-n 64 --threads", "pp barrier all-reduce --sizes 3,9000 --num-barriers 4"),
        ("-n 64", "moe --num-tokens 5 --hidden 128 --num-moe-cases 6"),
        ("-n 64", "collectives messages --sizes 9000 --num-collective-cases 12 --num-dicts 2"),
    ] {
        for ranks in ["-n 1", ranks] {
            assert!(run(&mut ebuf(&format!("{BRIEF} {ranks} {suites}")), 0).contains("PASSED"));
        }
    }
}

#[test]
fn many_messages_pass_through_a_window_of_one() {
    let words = "stress pp --backend host -n 8 --num-sends 20000 --num-max-inflight-tensors 1 --num-tokens 1";
    assert_eq!(report(&mut ebuf(words), 0).0["ops"]["pp_recv"], 40_000);
}

#[test]
fn the_all_reduce_matrix_is_exact() {
    // Eight ranks leave the two largest sizes to `gpu-test matrix`.
    for (ranks, sizes, num_sizes) in
        [(2, "", 10), (8, "--sizes 16,32,512,1024,1040,4096,32768,262144", 8)]
    {
        let words = format!(
            "stress all-reduce --backend host --profile all-reduce-matrix -n {ranks} --num-replays 0 {sizes}"
        );
        let expected = ranks * 3 * 2 * 3 * num_sizes * 4;
        assert_eq!(report(&mut ebuf(&words), 0).0["ops"]["all_reduce"], expected);
    }
}

#[test]
fn moe_is_exact_for_the_models_and_for_odd_shapes() {
    for words in [
        "--profile deepseek-v3-decode -n 4 --num-tokens 16 --num-moe-cases 8",
        "--profile mixtral --num-tokens 8 --num-moe-cases 8 --transport proxy",
        "-n 3 --num-topk 32 --num-experts 37 --hidden 2176 --num-tokens 70 --num-moe-cases 60",
    ] {
        assert!(
            run(&mut ebuf(&format!("stress moe --backend host {words}")), 0).contains("PASSED")
        );
    }
}

#[test]
fn corruption_is_found_and_the_printed_command_repeats_it() {
    let folder = tempfile::tempdir().unwrap();
    let profile = folder.path().join("it's a $profile.json");
    std::fs::write(&profile, r#"{"num_ranks": 2}"#).unwrap();
    for (suite, operation) in [
        ("pp", "pp_"),
        ("barrier", "barrier"),
        ("all-reduce", "all_reduce"),
        ("collectives", "AllGather"),
        ("batches", "recv of"),
        ("sessions", "copy engines"),
        ("fetch", "a fetch of"),
        ("messages", "dict"),
        ("moe", "dispatch"),
    ] {
        let words = format!(
            "stress {suite} --backend host --inject corrupt --seed 5 --sizes 9,33 --profile"
        );
        let (first, text) = report(ebuf(&words).arg(&profile), 1);
        assert!(text.contains(operation) && text.contains("first wrong byte at offset"), "{text}");
        assert_eq!((&first["ok"], &first["mismatches"]), (&json!(false), &json!(2)));

        let repeat = text.lines().find_map(|line| line.strip_prefix("To repeat: ebuf")).unwrap();
        let again = run(command("sh", "-c").arg(format!(r#""$0"{repeat}"#)).arg(EBUF), 1);
        assert!(again.contains(first["errors"][0].as_str().unwrap()), "{again}");
    }
}

#[test]
fn a_duration_runs_many_rounds() {
    let (report, _) = report(
        &mut ebuf(
            "stress barrier --backend host -n 2 --duration 3s --num-barriers 2 --num-sleep-cycles 0",
        ),
        0,
    );
    assert!(
        report["rounds"].as_u64() > Some(2) && report["seconds"].as_f64() >= Some(3.0),
        "{report}"
    );
}
