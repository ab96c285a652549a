//! Runs that a signal ends.

use rustix::process::{Pid, Signal, kill_process};

use super::*;

const LONG: &str = "stress all-reduce --backend host --dtypes f32 --reduce-ops sum --duration 10m";

#[test]
fn sigterm_leaves_a_report() {
    for ranks in ["-n 3", "-n 3 --threads"] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report.json");
        let job = ebuf(&format!("{LONG} {ranks} --json")).arg(&path).spawn().unwrap();
        wait_for_a_round(&path);
        kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
        // The ranks hold the pipes too, so this also waits until none is left.
        assert!(finish(job, 143).contains("INTERRUPTED"));
        let report = read_report(&path).unwrap();
        assert_eq!((&report["state"], &report["ok"]), (&"interrupted".into(), &true.into()));
    }
}

#[test]
fn the_survivors_name_a_killed_rank_and_no_other() {
    for (victim, transport) in [(1, "auto"), (0, "auto"), (2, "proxy")] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report.json");
        let ranks = survivors_of_a_kill(&format!("{LONG} --transport {transport}"), victim, &path);
        let text: String = ranks.into_iter().map(|rank| finish(rank, 1)).collect();
        assert!(text.contains(&format!("rank {victim} is lost")), "{text}");
        assert_eq!(
            read_report(&path).unwrap()["failed_ranks"],
            serde_json::json!([victim]),
            "{text}"
        );
    }
}

#[test]
fn ranks_do_not_outlive_a_killed_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let mut job = ebuf(&format!("{LONG} -n 2 --json")).arg(&path).spawn().unwrap();
    wait_for_a_round(&path);
    job.kill().unwrap();
    // The ranks hold the pipes, so this returns when they are gone. They had not finished.
    assert!(job.wait_with_output().unwrap().stdout.is_empty());
}
