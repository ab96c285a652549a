//! What becomes of the processes below `ebuf run`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::*;

/// A rank whose program is behind a shell, in a session of its own and with no environment. It
/// prints the shell's parent and the program's process id.
const WRAPPED: &str = r#"setsid env -i sh -c 'echo $0 $$; exec sleep 600' $PPID; echo finished"#;

/// Gives the job, its supervisor and the two programs.
fn start(script: &str) -> (Child, Pid, [Pid; 2]) {
    // Under `nohup`, or in a shell's background job, some signals would be ignored.
    let mut job = command("env", "--default-signal");
    job.arg(EBUF).args("run -n 2 -- sh -c".split(' ')).arg(script);
    let mut job = job.process_group(0).spawn().unwrap();
    let mut lines = BufReader::new(job.stdout.as_mut().unwrap()).lines();
    let [first, second] = [(); 2].map(|()| {
        let line = lines.next().unwrap().unwrap();
        Vec::from_iter(line.split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()))
    });
    (job, first[0], [first[1], second[1]])
}

fn exists(pid: &Pid) -> bool {
    rustix::process::test_kill_process(*pid).is_ok()
}

#[test]
fn wrapped_ranks_end_with_a_signal_to_ebuf_or_from_the_terminal() {
    type Send = fn(Pid, Signal) -> rustix::io::Result<()>;
    for (send, signal) in [
        (kill_process as Send, Signal::TERM),
        (kill_process, Signal::KILL),
        (kill_process_group, Signal::INT),
        (kill_process_group, Signal::HUP),
    ] {
        let (mut job, _, programs) = start(WRAPPED);
        send(Pid::from_child(&job), signal).unwrap();
        let status = job.wait().unwrap();
        assert!(!status.success());
        if status.code().is_some() {
            assert!(!programs.iter().any(exists), "{signal:?}");
        }
        eventually(|| !programs.iter().any(exists));
    }
}

#[test]
fn wrapped_ranks_end_when_the_supervisor_is_killed() {
    let (job, supervisor, programs) = start(WRAPPED);
    kill_process(supervisor, Signal::KILL).unwrap();
    finish(job, 137);
    assert!(!programs.iter().any(exists));
}

#[test]
fn what_a_rank_leaves_running_may_finish_and_is_then_ended() {
    let (job, _, programs) = start("(sleep 0.2; echo late) & sleep 600 & echo $PPID $!");
    assert_eq!(finish(job, 0), "late\nlate\n");
    assert!(!programs.iter().any(exists));
}

#[test]
fn a_child_from_before_the_job_is_left_alone() {
    let script = r#"exec "$0" run -n 1 -- echo word > >(cat; echo "reader ended")"#;
    assert_eq!(run(command("bash", "-c").args([script, EBUF]), 0), "word\nreader ended\n");
}

#[test]
fn rank_0_reads_the_terminal() {
    let mut terminal = command("script", "-qec");
    terminal.arg(format!("'{EBUF}' run -n 2 -- sh -c 'if read word; then echo got $word; fi'"));
    let mut job = terminal.arg("/dev/null").stdin(Stdio::piped()).spawn().unwrap();
    job.stdin.as_mut().unwrap().write_all(b"this\n").unwrap();
    assert_eq!(finish(job, 0).matches("got this").count(), 1);
}

#[test]
fn a_rank_that_dies_is_started_again_as_a_spare_with_its_local_rank() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        if [ -n "$EBUF_SPARE" ]; then
            echo "spare $EBUF_LOCAL_RANK [$EBUF_RANK] ${#EBUF_SPARE_ID}"; touch "$0/$EBUF_LOCAL_RANK"; exec sleep 600
        fi
        [ "$EBUF_RANK" = 1 ] && kill -9 $$
        until [ -e "$0/1" ] && [ -e "$0/2" ]; do sleep 0.01; done"#;
    let text =
        run(ebuf("run -n 2 --respawn --spares 1 -- sh -c").arg(script).arg(folder.path()), 0);
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    assert_eq!(lines, ["local rank 1 was killed by signal 9", "spare 1 [] 256", "spare 2 [] 256"]);
}

#[test]
fn spares_end_with_a_job_whose_ranks_all_fail() {
    let script = r#"[ -n "$EBUF_SPARE" ] && exec sleep 600; sleep 0.$EBUF_RANK; exit 3"#;
    run(ebuf("run -n 2 --respawn --spares 2 -- sh -c").arg(script), 3);
    let text = run(ebuf("doctor --backend host").env("EBUF_SPARE", "1"), 2);
    assert!(text.contains("this process is a spare"), "{text}");
}
