//! Results outlast a stdout or a stderr that cannot be written.

use super::*;

/// Runs ebuf with stdout and stderr in a pipe whose reader has gone.
fn unread(command: &mut Command) -> Option<i32> {
    let (_, writer) = std::io::pipe().unwrap();
    command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().code()
}

#[test]
fn without_a_reader_the_status_and_the_report_are_right() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    for (fault, code, state) in [("", 0, "passed"), ("--inject corrupt", 1, "failed")] {
        let mut job = ebuf(&format!("stress pp --backend host -n 2 --num-sends 9 {fault} --json"));
        assert_eq!(unread(job.arg(&path).env("EBUF_LOG", "debug")), Some(code));
        let report = read_report(&path).unwrap();
        assert_eq!((&report["ok"], &report["state"]), (&(code == 0).into(), &state.into()));
    }
    let code = unread(ebuf("doctor --json").arg(&path));
    assert_eq!(code, Some((read_report(&path).unwrap()["ok"] == false).into()));
    assert_eq!(unread(&mut ebuf("stress --profile nonesuch")), Some(2));
    assert_eq!(unread(ebuf("run -n 1 -- sh -c").arg("kill -9 $$")), Some(137));
}

#[test]
fn a_result_that_a_full_disk_loses_is_an_error() {
    let mut summary = ebuf("trace summary");
    summary.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../profiles/trace"));
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert!(run(summary.stdout(full), 2).contains("cannot write to stdout"));
}

#[test]
fn an_earlier_runs_report_does_not_stand_for_a_run_that_never_met() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    for verb in ["stress", "bench", "doctor"] {
        std::fs::write(&path, r#"{"ok": true}"#).unwrap();
        run(ebuf(&format!("{verb} --rank 2 --world-size 2 --json")).arg(&path), 2);
        assert_eq!(read_report(&path), None, "{verb}");
    }
}
