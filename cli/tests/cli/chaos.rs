//! Ranks that really die, stop and join.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::*;

const CHAOS: &str = "stress chaos --backend host --timeout 30";

fn lost(report: &Value) -> Vec<u64> {
    report["recoveries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["rank"].as_u64().unwrap())
        .collect()
}

#[test]
fn two_hundred_kills_leave_no_wrong_byte_and_no_leak() {
    let (report, text) =
        report(&mut ebuf(&format!("{CHAOS} --faults kill --num-faults 200 --hidden 64")), 0);
    assert_eq!(
        (&report["faults"], &report["mismatches"]),
        (&json!({"kill": 200}), &json!(0)),
        "{text}"
    );
    assert!(lost(&report).len() >= 195 && lost(&report).contains(&0), "{text}");
    let usage = |key: &str| [0, 1].map(|end| report["usage"][end][key].as_u64().unwrap());
    for key in ["descriptors", "threads", "mappings"] {
        assert!(usage(key)[1] <= usage(key)[0] + 2, "{}", report["usage"]);
    }
    assert!(
        usage("resident_bytes")[1] < usage("resident_bytes")[0] + (16 << 20),
        "{}",
        report["usage"]
    );
}

#[test]
fn every_fault_on_every_route() {
    for options in ["-n 3", "-n 3 --transport proxy", "-n 3 --transport tcp", "-n 4 --hosts 2"] {
        let (report, text) =
            report(&mut ebuf(&format!("{CHAOS} {options} --seed 5 --num-faults 10")), 0);
        assert_eq!(report["faults"].as_object().unwrap().len(), 6, "{text}");
        assert!(report["ops"]["pp_recv"].as_u64() > Some(0) && text.contains("PASSED"), "{text}");
    }
}

#[test]
fn one_injected_fault_is_survived_and_timed() {
    for (fault, rank) in [("kill", 0), ("KILL", 2), ("stall", 0)] {
        let (report, _) = report(&mut ebuf(&format!("{CHAOS} -n 3 --inject {fault}:{rank}")), 0);
        let entry = &report["recoveries"][0];
        assert_eq!((lost(&report), &entry["fault"]), (vec![rank], &json!(fault.to_lowercase())));
        assert!(
            Some(0.0) < entry["detect_ms"].as_f64()
                && entry["detect_ms"].as_f64() <= entry["recover_ms"].as_f64()
        );
    }
}

#[test]
fn wrong_data_fails_it() {
    assert!(
        run(&mut ebuf(&format!("{CHAOS} --inject corrupt")), 1)
            .contains("wrong data in all_reduce")
    );
}

#[test]
fn in_the_other_suites_an_injected_fault_ends_the_run() {
    for (fault, cause) in [
        ("kill:0", "rank 0 is lost"),
        ("kill:2", "rank 2 is lost"),
        ("stall:1", "the waits lead to rank 1"),
    ] {
        let words = format!(
            "stress barrier --backend host -n 3 --num-barriers 2 --timeout 2 --inject {fault}"
        );
        // The ranks hold the pipes, so this also waits until none is left.
        let (report, text) = report(&mut ebuf(&words), 1);
        assert!(text.contains(cause), "{text}");
        assert_eq!(report["failed_ranks"].to_string(), format!("[{}]", &fault[fault.len() - 1..]));
    }
}

#[test]
fn an_injection_that_cannot_work_is_refused() {
    for (words, cause) in [
        ("stress chaos --threads", "processes"),
        ("stress pp --threads --inject kill:1", "processes"),
        ("stress pp --inject kill", "kill:RANK"),
        ("stress pp --backend host -n 2 --inject kill:2", "3 ranks or more"),
        ("stress chaos --backend host -n 2 --inject stall:1", "3 ranks or more"),
        ("stress chaos --faults explode", "kill-two"),
    ] {
        assert!(run(&mut ebuf(words), 2).contains(cause), "{words}");
    }
}

#[test]
fn ranks_started_by_hand_outlive_a_kill_from_outside() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let ranks = survivors_of_a_kill(&format!("{CHAOS} --duration 10m --faults resize"), 0, &path);
    eventually(|| lost(&read_report(&path).unwrap()) == [0]);
    ranks.iter().for_each(|rank| kill_process(Pid::from_child(rank), Signal::TERM).unwrap());
    let text: String = ranks.into_iter().map(|rank| finish(rank, 143)).collect();
    assert!(text.contains("INTERRUPTED") && text.contains("(outside)"), "{text}");
}

#[test]
fn run_can_keep_going_without_a_rank() {
    let words = format!("run -n 3 --keep-going -- {EBUF} {CHAOS} --inject kill:1");
    assert!(run(&mut ebuf(&words), 0).contains("rank 1 was killed by signal 9"));
    run(ebuf("run -n 2 --keep-going -- sh -c").arg("exit 7"), 7);
}

#[test]
fn under_openmpi_with_recovery_enabled() {
    let mpirun = "--allow-run-as-root --oversubscribe --bind-to none --enable-recovery -n 3";
    let mut job = command("mpirun.openmpi", &format!("{mpirun} {EBUF} {CHAOS} --inject kill:1"));
    assert!(String::from_utf8_lossy(&job.output().unwrap().stdout).contains("PASSED"));
}

/// Runs `shell` on the first of two hosts, with `ebuf` as `$0`.
fn on_two_hosts(shell: &str) -> String {
    let shell = format!("export MASTER_ADDR=host0 MASTER_PORT=29500 EBUF_TOKEN=secret\n{shell}");
    run(script("netns-lab", "timeout 120 sh -c").args([&shell, EBUF]), 0)
}

/// Of three ranks, `fault` parts the last from the others, once they are at work.
fn only_the_majority_goes_on(fault: &str) {
    let text = on_two_hosts(&format!(
        r#"export WORLD_SIZE=3
        set -- {CHAOS} --faults resize --duration 8s --json /run/report
        RANK=0 "$0" "$@" & RANK=1 "$0" "$@" &
        (until grep -qs '"rounds": [1-9]' /run/report; do sleep 0.05; done; {fault}) &
        RANK=2 ip netns exec host1 "$0" "$@"; wait"#
    ));
    assert!(text.matches("PASSED").count() == 1, "{text}");
    assert!(text.contains("ranks [2] are no majority"), "{text}");
}

#[test]
fn in_namespaces_a_majority_goes_on_when_a_cable_is_cut() {
    only_the_majority_goes_on("ip link set cable down");
}

#[test]
fn in_namespaces_resets_from_a_firewall_do_not_split_the_job() {
    only_the_majority_goes_on(
        "nft 'add table ip t; add chain ip t i { type filter hook input priority 0; }
              add rule ip t i ip saddr 10.9.0.2 ip protocol tcp reject with tcp reset'",
    );
}

#[test]
fn in_namespaces_half_of_the_ranks_go_on_only_after_a_proved_death() {
    // The shell is there because the first process of a pid namespace cannot kill itself.
    let hidden = r#"unshare --pid --fork sh -c '"$0" "$@"; true'"#;
    for (wrapper, outcome) in [("", "PASSED"), (hidden, "ranks [0] are no majority")] {
        let text = on_two_hosts(&format!(
            r#"export WORLD_SIZE=2
            set -- {CHAOS} --inject kill:1
            RANK=0 "$0" "$@" & RANK=1 ip netns exec host1 {wrapper} "$0" "$@"; wait"#
        ));
        assert!(text.contains(outcome), "{text}");
    }
}

#[test]
fn in_namespaces_a_rank_of_the_same_host_is_a_witness_of_deaths() {
    // Rank 0 cannot see the second host's processes, and needs rank 3 to tell it of their end.
    let text = on_two_hosts(&format!(
        r#"export WORLD_SIZE=4
        set -- {CHAOS} --faults resize --duration 8s --json /run/report
        RANK=0 "$0" "$@" &
        ip netns exec host1 unshare --pid --fork sh -c '
            RANK=1 "$0" "$@" & first=$!
            RANK=2 "$0" "$@" & second=$!
            RANK=3 "$0" "$@" &
            until grep -qs "rounds.: [1-9]" /run/report; do sleep 0.05; done
            kill -STOP $first $second; kill -KILL $first $second; wait' "$0" "$@"
        wait; tr -d ' \n' </run/report"#
    ));
    let has_lost = |rank| text.contains(&format!(r#"{{"rank":{rank},"fault""#));
    assert!(text.contains("PASSED") && has_lost(1) && has_lost(2), "{text}");
}
