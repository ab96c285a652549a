//! InfiniBand, which Soft-RoCE cannot play, through `tests/mocks/verbs.cc`.

use std::sync::LazyLock;

use super::*;

const PP: &str = "stress pp --backend host --threads -n 2 --hosts 2 --num-stress-iterations 1 \
    --num-sends 8 --num-sleep-cycles 0 --num-tokens 256";

static FOLDER: LazyLock<String> = LazyLock::new(|| {
    let folder = format!("{}/mock-verbs", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    let mut compiler = command("c++", "-std=c++17 -Wall -Werror -shared -fPIC -o");
    compiler.arg(format!("{folder}/libibverbs.so.1"));
    run(compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mocks/verbs.cc")), 0);
    folder
});

fn on(ports: &str, words: &str) -> Command {
    let mut ebuf = ebuf(words);
    ebuf.env("LD_LIBRARY_PATH", &*FOLDER).env("MOCK_PORTS", ports);
    ebuf
}

/// One of the numbers that the mock prints for a port.
#[track_caller]
fn count(text: &str, port: &str, name: &str) -> u64 {
    let line = text.lines().find(|line| line.starts_with(&format!("{port} written="))).expect(text);
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.unwrap().parse().unwrap()
}

#[test]
fn equal_ports_share_the_bytes_and_a_slow_one_only_stands_by() {
    let (report, text) = report(&mut on("slow:0:100 a:0:400 b:0:400", PP), 0);
    assert_eq!(
        report["ranks"][0]["links"][1],
        "a:1 (LID 2) to a:1 (LID 2) and b:1 (LID 3) to b:1 (LID 3)"
    );
    let [slow, a, b] = ["slow", "a", "b"].map(|port| count(&text, port, "written"));
    assert!(a.min(b) > slow && count(&text, "slow", "relaxed") == 0, "{text}");
}

#[test]
fn a_dead_pair_of_ports_is_tried_once_for_all_buffers() {
    let text = run(&mut on("compute:0:400 storage:1:400", PP), 0);
    // Each rank has built two buffers, with two regions each, and has lost one probe.
    assert_eq!(["relaxed", "lost"].map(|name| count(&text, "compute", name)), [8, 2]);
}

#[test]
fn large_buffers_link_over_rdma_and_leave_dead_ports_out() {
    // Rank 4 is the tree's root, so it has two children beside its neighbours in the ring.
    for (suites, num_linked) in [("barrier", 4), ("all-reduce moe", 7)] {
        let words = format!(
            "stress {suites} --backend host --threads -n 8 --hosts 8 --sizes 7,70001 \
             --num-stress-iterations 1 --num-barriers 3 --num-moe-cases 2 --num-tokens 16 \
             --dtypes f32 --reduce-ops sum --algos auto --require rdma"
        );
        let mut job = on("compute:0:400 storage:1:100", &words);
        let (report, _) = report(job.env("EBUF_PLAY_LARGE", "on"), 0);
        let links = report["ranks"][4]["links"].as_array().unwrap().iter();
        let names = Vec::from_iter(links.filter_map(Value::as_str).filter(|it| !it.is_empty()));
        assert_eq!(names, vec!["compute:1 (LID 1) to compute:1 (LID 1)"; num_linked]);
    }
}

#[test]
fn the_settings_reach_the_queue_pairs() {
    let names = ["pkey", "timeout", "retries", "relaxed"];
    let text = run(&mut on("a:0:400", PP), 0);
    assert_eq!(names.map(|name| count(&text, "a", name)), [0, 18, 6, 8]);
    let variables = [
        ("EBUF_IB_PKEY", "3"),
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_RETRY_CNT", "13"),
        ("EBUF_IB_PCI_RELAXED_ORDERING", "0"),
    ];
    let text = run(on("a:0:400", PP).envs(variables), 0);
    assert_eq!(names.map(|name| count(&text, "a", name)), [3, 22, 7, 0]);
}

#[test]
fn a_bonded_port_gets_a_queue_pair_for_each_member() {
    let devices = tempfile::tempdir().unwrap();
    let bonding = devices.path().join("bond/device/net/eth0/master/bonding");
    std::fs::create_dir_all(&bonding).unwrap();
    std::fs::write(bonding.join("slaves"), "eth0 eth1\n").unwrap();
    let count_with = |variables: &[(&str, &str)]| {
        let mut job = on("bond:0:400", &PP.replace("256", "1024"));
        let text = run(job.env("MOCK_DEVICES", devices.path()).envs(variables.to_vec()), 0);
        count(&text, "bond", "carriers")
    };
    // Each of the two ranks sends.
    assert_eq!([count_with(&[]), count_with(&[("NCCL_IB_QPS_PER_CONNECTION", "3")])], [4, 6]);
}

#[test]
fn with_gpudirect_the_receiver_flushes_and_nothing_is_read_over_the_network() {
    let text = run(on("a:0:400", PP).env("EBUF_GPUDIRECT", "on"), 0);
    // Four of those reads are the trials of the two ranks' two buffers.
    assert!(count(&text, "a", "reads") == 0 && count(&text, "a", "flushes") > 4, "{text}");
}

#[test]
fn efa_is_named_as_the_reason_for_tcp() {
    let text = run(&mut on("efa_0:0:400", PP), 0);
    assert!(text.contains("over TCP, without RDMA: on rank 0, efa_0 is neither"), "{text}");
}
