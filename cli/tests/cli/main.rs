//! `ebuf` as its users run it: real processes, real launchers, the host back end.

mod bench;
mod chaos;
mod grid;
mod lab;
mod large;
mod launchers;
mod master;
mod mock_nics;
mod network;
mod open_files;
mod output;
mod run;
mod signals;
mod slurm;
mod stress;
mod tokens;
mod top;
mod traces;
mod usage;

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

const EBUF: &str = env!("CARGO_BIN_EXE_ebuf");
/// The arguments of a brief run of all suites.
const BRIEF: &str = "stress --backend host --num-stress-iterations 1 --num-sends 100 --dtypes bf16 --reduce-ops sum";

fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(words.split_whitespace())
        .env_remove("EBUF_TOKEN")
        .env("XDG_CONFIG_HOME", env!("CARGO_TARGET_TMPDIR"))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn ebuf(words: &str) -> Command {
    command(EBUF, words)
}

fn script(name: &str, words: &str) -> Command {
    command(&format!("{}/../scripts/{name}", env!("CARGO_MANIFEST_DIR")), words)
}

/// Waits for the exit code, and gives all that was printed.
#[track_caller]
fn finish(child: Child, code: i32) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

#[track_caller]
fn run(command: &mut Command, code: i32) -> String {
    finish(command.spawn().unwrap(), code)
}

fn read_report(path: &Path) -> Option<Value> {
    Some(serde_json::from_slice(&std::fs::read(path).ok()?).unwrap())
}

/// Runs a command with `--json`, and gives the report and what was printed.
#[track_caller]
fn report(command: &mut Command, code: i32) -> (Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let text = run(command.arg("--json").arg(&path), code);
    (read_report(&path).unwrap(), text)
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn wait_for_a_round(path: &Path) {
    eventually(|| read_report(path).is_some_and(|report| report["rounds"].as_u64() > Some(0)));
}

/// Starts three ranks by hand, and kills one after the first round. Gives the other two.
fn survivors_of_a_kill(words: &str, victim: usize, report: &Path) -> Vec<Child> {
    let port = free_port();
    let start = |rank| {
        let words = format!("{words} --rank {rank} --world-size 3 --master-port {port} --json");
        ebuf(&words).arg(report).spawn().unwrap()
    };
    let mut ranks = Vec::from([0, 1, 2].map(start));
    wait_for_a_round(report);
    let mut killed = ranks.remove(victim);
    killed.kill().unwrap();
    killed.wait().unwrap();
    ranks
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
