//! `ebuf top`. Other tests' jobs run too, so each call names its own with `--pid` or `--job`.

use elastic_buffer::{ElasticBuffer, Host, Rendezvous, UniqueId};
use rustix::process::{Pid, Signal, kill_process};

use super::*;

pub fn top(pid: u32, options: &str) -> String {
    run(&mut ebuf(&format!("top --pid {pid} {options}")), 0)
}

/// The ranks of the first snapshot for which `holds`.
#[track_caller]
pub fn ranks_where(pid: u32, holds: impl Fn(&Value) -> bool) -> Value {
    let mut ranks = Value::Null;
    eventually(|| {
        let mut all: Value = serde_json::from_str(&top(pid, "--json")).unwrap();
        ranks = all.pointer_mut("/jobs/0/ranks").map(Value::take).unwrap_or_default();
        holds(&ranks)
    });
    ranks
}

/// Ends a launcher, and with it its ranks, also if the test fails.
pub struct Launcher(pub Child);

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

#[test]
fn the_waits_lead_to_a_stopped_rank_and_the_job_goes_on() {
    let words = "stress barrier --backend host -n 3 --hosts 2 --duration 100s --timeout 100";
    let launcher =
        Launcher(ebuf(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let pid = launcher.0.id();
    let calls = |ranks: &Value| {
        let buffers = ranks[0]["buffers"].as_array().into_iter().flatten();
        buffers.filter_map(|it| it["counters"]["collectives"]["calls"].as_u64()).sum::<u64>()
    };
    let ranks =
        ranks_where(pid, |ranks| calls(ranks) > 0 && (0..3).all(|it| ranks[it]["pid"].is_u64()));
    let signal = |rank: usize, signal| {
        let pid = Pid::from_raw(ranks[rank]["pid"].as_i64().unwrap() as i32).unwrap();
        kill_process(pid, signal).unwrap();
    };

    // The rank that is asked first.
    signal(0, Signal::STOP);
    let mut table = String::new();
    eventually(|| {
        table = top(pid, "");
        table.contains("the waits of ranks [1, 2] lead to rank 0, which is silent")
    });
    let row = Vec::from_iter(table.lines().nth(2).unwrap().split_whitespace());
    assert_eq!(
        [row[0], row[2], row[4]],
        ["0", &ranks[0]["pid"].to_string(), "(silent)"],
        "{table}"
    );

    [1, 2].into_iter().for_each(|rank| signal(rank, Signal::STOP));
    ranks_where(pid, |ranks| (0..3).all(|rank| ranks[rank]["state"] == "silent"));

    (0..3).for_each(|rank| signal(rank, Signal::CONT));
    let before = calls(&ranks_where(pid, |ranks| calls(ranks) > 0));
    ranks_where(pid, |ranks| calls(ranks) > 0 && calls(ranks) != before);
    drop(launcher);
    assert!(top(pid, "--once").starts_with("no job of this user"));
}

/// This process is the rank. Its children are other tests' jobs, so the job is named by its id.
#[test]
fn a_name_stays_text() {
    let group = Rendezvous::unique_id(0, 1, &UniqueId::new().unwrap()).join().unwrap();
    let name = "a\x1b[2J\n\u{9b}\"é";
    let buffer = ElasticBuffer::builder(&group).name(name).build(Host::new()).unwrap();
    buffer.refuse("\x1b[31m");
    let top = |options| run(&mut ebuf(&format!("top --job {} {options}", group.job().id())), 0);
    let mut table = String::new();
    eventually(|| {
        table = top("");
        table.contains("(failed)")
    });
    assert!(table.contains(r#"a\u{1b}[2J\n\u{9b}"é"#) && table.contains(r"\u{1b}[31m"), "{table}");
    assert!(table.chars().all(|c| c == '\n' || !c.is_control()), "{table:?}");
    eventually(|| {
        let all: Value = serde_json::from_str(&top("--json")).unwrap();
        all["jobs"][0]["ranks"][0]["buffers"][0]["name"] == name
    });
}
