//! Jobs of more than 64 ranks, and small ones that play them.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::top::{Launcher, ranks_where, top};
use super::*;

#[test]
fn small_jobs_pass_every_suite_as_large_ones() {
    for words in [
        format!("{BRIEF} -n 6 --hosts 3"),
        format!("{BRIEF} -n 7 --hosts 4 all-reduce collectives"),
        "stress chaos --backend host --num-stress-iterations 4 --grid 2x3 -n 6 --hosts 3".into(),
    ] {
        assert!(run(ebuf(&words).env("EBUF_PLAY_LARGE", "on"), 0).contains("PASSED"));
    }
}

#[test]
fn doctor_times_two_pairs_for_each_of_72_ranks() {
    let words = "doctor --backend host -n 72 --hosts 9 --bytes 4096 --timeout 200";
    let (found, _) = report(&mut ebuf(words), 0);
    let pairs = found["pairs"].as_array().unwrap();
    let of_rank_40 = pairs.iter().filter(|pair| pair["from"] == 40);
    let routes = Vec::from_iter(of_rank_40.map(|pair| json!([pair["to"], pair["route"]])));
    assert_eq!((pairs.len(), routes), (144, vec![json!([4, "tcp"]), json!([41, "mapped"])]));
    assert!(pairs.iter().all(|pair| pair["round_trip_us"].as_f64() > Some(0.0)), "{found}");
}

#[test]
fn top_and_the_traces_of_72_ranks_fit_a_screen() {
    let folder = tempfile::tempdir().unwrap();
    let (report, traces) = (folder.path().join("report.json"), folder.path().join("traces"));
    let mut command = ebuf("stress barrier --backend host -n 72 --hosts 9 --num-barriers 4");
    command.args(["--duration", "200s", "--timeout", "200", "--json"]).arg(&report);
    command.arg("--dump-profile-traces").arg(&traces).stdout(Stdio::null()).stderr(Stdio::null());
    let launcher = Launcher(command.spawn().unwrap());
    let pid = launcher.0.id();
    wait_for_a_round(&report);
    let ranks = ranks_where(pid, |ranks| (0..72).all(|rank| ranks[rank]["pid"].is_u64()));
    let victim = Pid::from_raw(ranks[40]["pid"].as_i64().unwrap() as i32).unwrap();
    kill_process(victim, Signal::STOP).unwrap();
    let mut table = String::new();
    eventually(|| {
        table = top(pid, "");
        table.lines().any(|line| line.contains("(silent)") && line.ends_with("[40]"))
    });
    kill_process(victim, Signal::CONT).unwrap();
    assert!(table.lines().count() < 30, "{table}");
    assert!(top(pid, "--all").lines().count() > 72);
    drop(launcher);

    let merged = folder.path().join("merged.json");
    assert!(run(ebuf("trace merge").arg(&traces).arg("-o").arg(merged), 0).contains("72 ranks"));
    let summary = run(ebuf("trace summary").arg(&traces), 0);
    assert!(summary.contains("barrier") && summary.lines().count() < 50, "{summary}");
}
