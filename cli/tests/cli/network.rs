//! Jobs over TCP: on loopback, and between network namespaces.

use serde_json::json;

use super::*;

#[test]
fn messages_and_collectives_over_tcp_in_the_clear() {
    let mut stress = ebuf(BRIEF);
    run(stress.args(["pp", "all-reduce", "--transport", "tcp"]).env("EBUF_ENCRYPTION", "off"), 0);
}

#[test]
fn every_suite_over_tcp() {
    let (report, text) = report(&mut ebuf(&format!("{BRIEF} -n 3 --transport tcp")), 0);
    assert_eq!(report["transports"], json!(["tcp"]));
    let pairs = report["pairs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(pairs.iter().map(|pair| pair["ranks"].clone())),
        [json!([0, 1]), json!([0, 2]), json!([1, 2])]
    );
    assert!(pairs.iter().all(|pair| pair["p99_us"].as_f64() > Some(0.0)
        && pair["p99_us"].as_f64() <= pair["worst_us"].as_f64()));
    assert_eq!(text.matches("(tcp): p99").count(), 3, "{text}");
}

#[test]
fn every_suite_on_hosts_of_several_ranks() {
    for options in
        ["-n 8 --hosts 2", "-n 5 --hosts 3 --threads", "-n 4 --hosts 2 --reduction rank-order"]
    {
        let (report, text) = report(&mut ebuf(&format!("{BRIEF} {options}")), 0);
        assert!(
            report["transports"] == json!(["mapped", "verbs"])
                || text.contains("over TCP, without RDMA: on rank 0, "),
            "{text}"
        );
        assert_eq!(report["transports"][0], "mapped");
    }
    run(
        &mut ebuf(
            "stress all-reduce moe --backend host -n 5 --hosts 2 --num-stress-iterations 1 --sizes 33,300007 --algos auto",
        ),
        0,
    );
}

#[test]
fn a_mismatch_names_both_hosts() {
    let text = run(&mut ebuf("stress pp --backend host -n 2 --hosts 2 --inject corrupt"), 1);
    assert!(text.contains("from rank 0 on host0 to rank 1 on host1"), "{text}");
}

#[test]
fn a_fallback_fails_what_is_required() {
    for (wanted, cause) in [
        ("rdma", "rank 0 on host0 and rank 1 on host1 use TCP"),
        ("gpudirect", "use TCP"),
        ("p2p", "rank 0 on host0 has no GPU"),
        ("GPU-per-rank,rdma", "has no GPU"),
    ] {
        for tool in ["stress barrier", "bench barrier", "doctor"] {
            let text = run(
                &mut ebuf(&format!(
                    "{tool} --backend host -n 2 --hosts 2 --transport tcp --require {wanted}"
                )),
                1,
            );
            assert!(text.contains("--require") && text.contains(cause), "{text}");
        }
    }
    assert!(run(&mut ebuf("stress --require nvlink"), 2).contains("gpu-per-rank"));
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value) in
        [("EBUF_IB_SL", "16"), ("EBUF_IB_GID_INDEX", "three"), ("EBUF_INTERFACES", "nonesuch0")]
    {
        let text = run(ebuf("stress barrier --backend host -n 2 --hosts 2").env(name, value), 2);
        assert!(text.contains(name) && text.contains(value), "{text}");
    }
}

#[test]
fn doctor_measures_every_pair() {
    const DOCTOR: &str = "doctor --backend host -n 3 --hosts 2 --bytes 4096";
    let (found, _) = report(&mut ebuf(DOCTOR), 0);
    let pairs = found["pairs"].as_array().unwrap();
    assert_eq!(
        (pairs.len(), &pairs[0]["route"], &found["machines"][2]["versions"]["ebuf"]),
        (6, &json!("mapped"), &json!(env!("CARGO_PKG_VERSION")))
    );
    for key in ["alone_gb_per_s", "together_gb_per_s", "round_trip_us"] {
        assert!(pairs.iter().all(|pair| pair[key].as_f64() > Some(0.0)), "{found}");
    }
    let (found, text) = report(ebuf(DOCTOR).args(["--min-gb-per-s", "1e6"]), 1);
    assert!(
        found["ok"] == false && text.contains("rank 2 on host1 to rank 0 on host0 has"),
        "{text}"
    );
    assert!(run(&mut ebuf("doctor --min-gb-per-s 1"), 2).contains("give -n"));
}

#[test]
fn a_report_has_the_hosts_the_pairs_and_timings_but_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let mut doctor = ebuf("doctor --backend host --bytes 64KiB --report");
    run(doctor.arg(&path).env("EBUF_TOKEN", "a-secret").env("NCCL_IB_SL", "3"), 0);
    let report = read_report(&path).unwrap();
    let host = report["hosts"].as_object().unwrap().values().next().unwrap();
    assert_eq!((&report["ok"], &host["variables"]["NCCL_IB_SL"]), (&json!(true), &json!("3")));
    assert!(report["job"]["pairs"][1]["alone_gb_per_s"].as_f64() > Some(0.0), "{report}");
    assert!(report["bench"]["rows"][0]["time_us"].as_f64() > Some(0.0), "{report}");
    assert!(!report.to_string().contains("a-secret"));
    assert!(run(&mut ebuf("doctor --report /no/such/folder"), 2).contains("cannot write /no/such"));
}

#[test]
fn data_streams_carry_every_operation_with_and_without_encryption() {
    for encryption in ["on", "off"] {
        let mut job = ebuf(
            "stress pp all-reduce batches moe --backend host -n 3 --transport tcp \
             --profile quick --num-stress-iterations 1 --sizes 7,300001",
        );
        run(job.env("EBUF_TCP_STREAMS", "3").env("EBUF_ENCRYPTION", encryption), 0);
    }
}

#[test]
fn one_ranks_variable_turns_its_mapping_off_and_a_bad_value_is_named() {
    let barrier = "stress barrier --backend host --num-barriers 2";
    let shell = r#"[ $EBUF_RANK != 1 ] || export NCCL_P2P_DISABLE=1; exec "$0" "$@""#;
    let mut job = ebuf("run -n 3 -- sh -c");
    let (found, _) = report(job.args([shell, EBUF]).args(barrier.split(' ')), 0);
    assert_eq!(found["ranks"][0]["routes"], json!(["mapped", "pinned", "pinned"]));
    for variable in ["EBUF_P2P", "EBUF_ENCRYPTION"] {
        let text = run(ebuf(barrier).env(variable, "no"), 2);
        assert!(text.contains(&format!(r#"{variable} is "no": use on or off"#)), "{text}");
    }
}

/// Runs a shell's command on the first of two hosts. `$0` is ebuf, and `$@` the words of a brief
/// run.
fn on_two_hosts(shell: &str) -> Command {
    let mut lab = script("netns-lab", "timeout 300 sh -c");
    lab.args([shell, EBUF]).args(BRIEF.split(' '));
    lab
}

fn check_two_hosts(launcher: &str, hosts: [&str; 4]) {
    let (report, text) = report(&mut on_two_hosts(&format!(r#"{launcher} "$0" "$@""#)), 0);
    assert_eq!(
        Vec::from_iter(report["ranks"].as_array().unwrap().iter().map(|rank| &rank["host"])),
        hosts
    );
    assert!(
        report["transports"] == json!(["mapped", "tcp"]) && !text.contains("unauthenticated"),
        "{text}"
    );
}

#[test]
fn in_namespaces_under_openmpi() {
    let mpirun =
        "mpirun.openmpi --allow-run-as-root --bind-to none --mca plm_rsh_agent netns-lab-rsh";
    check_two_hosts(
        &format!("{mpirun} -H host0:2,host1:2 -n 4"),
        ["host0", "host0", "host1", "host1"],
    );
}

#[test]
fn in_namespaces_under_mpich() {
    let mpirun = "mpirun.mpich -launcher rsh -launcher-exec /run/bin/netns-lab-rsh";
    check_two_hosts(
        &format!("{mpirun} -hosts host1,host0 -n 4"),
        ["host1", "host0", "host1", "host0"],
    );
}

#[test]
fn in_namespaces_by_address_and_the_token_is_checked() {
    let shell = r#"export MASTER_ADDR=host0 MASTER_PORT=29500 WORLD_SIZE=2
        RANK=0 "$0" "$@" &
        RANK=1 EBUF_TOKEN=guess ip netns exec host1 "$0" "$@"
        RANK=1 ip netns exec host1 "$0" "$@" && wait $!"#;
    let text = run(&mut on_two_hosts(shell), 0);
    assert!(
        text.contains("different tokens, or are of two jobs that both use port 29501 of 10.9.0.1")
            && text.contains("PASSED: 2 ranks, host, tcp"),
        "{text}"
    );
}

#[test]
fn in_namespaces_one_hosts_job_never_opens_a_port() {
    // A namespace counts the TCP connections ever made in it. While rank 0 waits, nothing listens.
    let shell = r#"export RANK=0 WORLD_SIZE=2 MASTER_PORT=1
        "$0" "$@" &
        until ss -Hlx | grep -q elastic-buffer; do sleep 0.05; done
        echo "listening: [$(ss -Hltu)]"
        RANK=1 "$0" "$@" && wait $! && awk '/^Tcp: [0-9]/ { print "opened:", $6 + $7 }' /proc/net/snmp"#;
    let text = run(&mut on_two_hosts(shell), 0);
    assert!(text.contains("listening: []") && text.contains("opened: 0"), "{text}");
}
