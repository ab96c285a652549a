//! The verbs transport, on emulated hosts with Soft-RoCE.

use std::sync::Mutex;

use serde_json::json;

use super::*;

/// Every suite, as briefly as an emulator needs.
const SUITES: &str = "stress --backend host --num-stress-iterations 1 --num-sends 30 --num-barriers 5 \
    --num-sleep-cycles 0 --num-collective-cases 12 --num-dicts 5 --num-moe-cases 4 --num-tokens 32 \
    --dtypes f32 --reduce-ops sum --sizes 7,70001 --algos auto --require rdma";

struct Lab {
    share: tempfile::TempDir,
    text: String,
}

impl Lab {
    /// Runs `shell` on each host. In it, `job NAME PORT WORDS...` runs a rank of ebuf with a
    /// report.
    fn run(options: &str, shell: &str) -> Self {
        // The emulators of one lab fill a small machine.
        static ALONE: Mutex<()> = Mutex::new(());
        let (_alone, share) = (ALONE.lock(), tempfile::tempdir().unwrap());
        let prelude = format!(
            r#"SUITES='{SUITES}'
            job() {{ MASTER_PORT=$2 "$0" "${{@:3}}" --json "$LAB_SHARE/$1"; }}"#
        );
        let mut lab = script("softroce-lab", &format!("{options} --timeout 900 --share"));
        lab.arg(share.path()).args(["--", "bash", "-ec", &format!("{prelude}\n{shell}"), EBUF]);
        Self { text: run(&mut lab, 0), share }
    }

    fn report(&self, name: &str) -> Value {
        read_report(&self.share.path().join(name)).unwrap()
    }

    /// What each rank reports under `key`, in a run that must have passed.
    fn ranks(&self, name: &str, key: &str) -> Vec<Value> {
        let report = self.report(name);
        assert_eq!((&report["ok"], &report["mismatches"]), (&json!(true), &json!(0)));
        report["ranks"].as_array().unwrap().iter().map(|rank| rank[key].clone()).collect()
    }
}

#[test]
fn in_the_lab_on_a_switch() {
    let lab = Lab::run(
        "--hosts 2 --switch",
        r#"job plain 2000 $SUITES

        # Two ranks a host, whose NICs write the device's memory.
        for place in 0 1; do
            EBUF_GPUDIRECT=on WORLD_SIZE=4 RANK=$((2 * RANK + place)) job direct 2010 $SUITES &
        done
        wait -n && wait -n

        # Ranks die and join. They are all on one host, but reach each other through its NIC.
        ((RANK)) || env -u RANK -u WORLD_SIZE "$0" stress chaos --backend host -n 3 --transport verbs --hidden 64 \
             --faults kill --num-faults 2 --silence-limit-ms 30000 --json "$LAB_SHARE/chaos"
        # A second NIC, with a smaller MTU at one end.
        ip link set mgmt0 mtu $((RANK ? 1100 : 4200))
        rdma link add rxe9 type rxe netdev mgmt0
        job rails 2020 stress pp --backend host --num-stress-iterations 1 --num-sends 12 --num-sleep-cycles 0 --num-tokens 1024
        echo "rxe9 sent $(cat /sys/class/infiniband/rxe9/ports/1/hw_counters/sent_pkts) packets"
        EBUF_IB_DEVICES=rxe9 EBUF_IB_TC=32 EBUF_IB_SL=1 job chosen 2030 stress barrier --backend host --num-barriers 3

        # A subnet for each NIC, and a route between them that only a rule for its address picks.
        ours=10.20.$RANK.1
        ip addr flush dev rdma0 && ip addr add $ours/31 dev rdma0
        ip route add default via 10.0.0.$((2 - RANK))
        ip route add default via 10.20.$((1 - RANK)).1 dev rdma0 onlink table 7
        ip rule add from $ours table 7
        EBUF_IB_DEVICES=rxe0 job ruled 2050 stress barrier --backend host --num-barriers 3

        # One rank may lock too little memory.
        ((RANK)) || ulimit -l 1024
        MASTER_PORT=2040 setpriv --bounding-set -ipc_lock "$0" stress pp --backend host --num-sends 3 --json "$LAB_SHARE/locked""#,
    );
    assert_eq!(lab.ranks("plain", "links")[0][1], "rxe0:1 (10.100.0.1) to rxe0:1 (10.100.0.2)");
    assert_eq!(lab.ranks("chaos", "routes")[0][1], "verbs");
    assert_eq!(lab.report("chaos")["recoveries"].as_array().unwrap().len(), 2);
    assert_eq!(lab.ranks("direct", "gpudirect"), [true; 4]);
    assert_eq!(lab.ranks("direct", "routes")[1], json!(["mapped", "mapped", "verbs", "verbs"]));
    let rails = lab.ranks("rails", "links")[0][1].to_string();
    assert!(
        rails.contains("rxe0:1 (10.100.0.2)") && rails.contains("rxe9:1 (10.0.0.2)"),
        "{rails}"
    );
    let packets = lab
        .text
        .lines()
        .filter_map(|line| line.split_once("rxe9 sent ")?.1.split(' ').next()?.parse::<u32>().ok());
    assert!(packets.sum::<u32>() > 500, "{}", lab.text);
    assert_eq!(lab.ranks("chosen", "links")[1][0], "rxe9:1 (10.0.0.2) to rxe9:1 (10.0.0.1)");
    assert_eq!(lab.ranks("ruled", "links")[0][1], "rxe0:1 (10.20.0.1) to rxe0:1 (10.20.1.1)");
    assert_eq!(lab.ranks("locked", "routes")[0][1], "tcp");
    assert!(lab.text.contains("`ulimit -l` is 1024"), "{}", lab.text);
}

#[test]
fn in_the_lab_on_a_triangle_whose_link_goes_down() {
    let lab = Lab::run(
        "--hosts 3 --mesh",
        r#"job whole 2000 ${SUITES/stress/stress pp all-reduce moe}

        received() { cat /sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts; }
        cut_soon() {
            local goal=$(($(received) + 3000))
            until (($(received) > goal)); do sleep 0.2; done
            ip link set rdma1 down
        }
        ((RANK != 2)) || cut_soon &
        job cut 2010 stress pp --backend host --duration 10m --num-sleep-cycles 0 --num-tokens 512 && exit 9
        job around 2020 stress barrier --backend host --num-barriers 3"#,
    );
    assert_eq!(
        lab.ranks("whole", "links")[1],
        json!([
            "rxe0:1 (10.1.2.2) to rxe0:1 (10.1.2.1)",
            null,
            "rxe1:1 (10.2.3.2) to rxe1:1 (10.2.3.3)"
        ])
    );
    let errors = lab.report("cut")["errors"].to_string();
    assert!(errors.contains("the link rxe1:1 (10.2.3.") && !errors.contains("10.1."), "{errors}");
    assert_eq!(lab.ranks("around", "relays")[1], json!([[], [], [0]]));
}

#[test]
fn in_the_lab_on_a_ring_with_shuffled_ranks() {
    let lab = Lab::run(
        "--hosts 4 --ring",
        r#"order=(0 2 1 3)
        export RANK=${order[RANK]}
        job ring 2000 $SUITES --transport verbs

        ((RANK != 3)) || { ip link set rdma0 down; ip link set rdma1 down; }
        job alone 2010 stress barrier --backend host --transport verbs && exit 9
        true"#,
    );
    let relays = lab.ranks("ring", "relays");
    assert_eq!((&relays[0], &relays[3]), (&json!([[], [2], [], []]), &json!([[], [], [0], []])));
    let errors = lab.report("alone")["errors"].to_string();
    assert!(errors.contains("no route to rank 3 on host3: on rank 3, rxe0:1 is down"), "{errors}");
}
