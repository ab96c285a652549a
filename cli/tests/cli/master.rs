//! Two hosts whose ranks find rank 0 by name, where that name or its ports are not as they should be.

use super::*;

/// Runs a job. In `shell`, `first` and `second` run its ranks 0 and 1 through any words, each with
/// its own `/etc/hosts`: `/run/hosts0` and `/run/hosts1`. Rank 0 prints the result, so it must be in
/// the foreground, or be the last to be put in the background.
fn meet(shell: &str) {
    let prelude = r#"export WORLD_SIZE=2 MASTER_ADDR=host0 MASTER_PORT=29500
        echo 'hosts: files' >/run/nsswitch && mount --bind /run/nsswitch /etc/nsswitch.conf
        cp /run/hosts /run/hosts0 && cp /run/hosts /run/hosts1
        rank() {
            number=$1 && shift
            RANK=$number unshare --mount sh -c 'mount --bind /run/hosts$RANK /etc/hosts && exec "$@"' - \
                "$@" stress barrier --backend host --num-barriers 2 --timeout 60
        }
        first() { rank 0 "$@" "$EBUF"; }
        second() { rank 1 nsenter --net=/run/netns/host1 "$@" "$EBUF"; }"#;
    let mut lab = script("netns-lab", "timeout 200 sh -ec");
    let text = run(lab.arg(format!("{prelude}\n{shell}\nwait $!")).env("EBUF", EBUF), 0);
    assert!(text.lines().any(|line| line.contains("PASSED") && line.contains("tcp")), "{text}");
}

#[test]
fn in_namespaces_the_name_appears_late() {
    meet(
        ": >/run/hosts0; : >/run/hosts1
        second & sleep 1; echo 10.9.0.1 host0 >>/run/hosts1; first",
    );
}

#[test]
fn in_namespaces_the_names_first_address_is_dead() {
    meet(
        "ip -n host1 addr add fd09::2/64 dev cable nodad; echo fd09::1 host0 >>/run/hosts1
        first & second",
    );
}

#[test]
fn in_namespaces_the_name_is_localhost_on_rank_0s_host() {
    meet(
        "export WORLD_SIZE=3
        rank 0 env MASTER_ADDR=localhost RANK=2 $EBUF & first env MASTER_ADDR=localhost & second",
    );
}

#[test]
fn in_namespaces_the_name_is_127_0_1_1_on_rank_0s_host() {
    let by_hand =
        r#"sh -c 'r=$RANK; unset RANK; "$@" --rank $r --world-size 2 --master-ip host0' -"#;
    meet(&format!("echo 127.0.1.1 host0 >/run/hosts0; first {by_hand} & second {by_hand}"));
}

#[test]
fn in_namespaces_other_programs_have_the_next_ports() {
    // One never says a word. The other is rank 0 of a job that has the same token.
    let silent = "import socket, time; s = socket.create_server(('', 29501)); time.sleep(200)";
    meet(&format!(
        r#"python3 -c "{silent}" &
        first env MASTER_PORT=29501 &
        until [ "$(ss -Hlt | wc -l)" = 2 ]; do sleep 0.05; done
        first & second"#
    ));
}

#[test]
fn in_namespaces_a_second_job_with_the_same_port_fails_at_once() {
    meet(
        r#"first &
        until ss -Hlt | grep -q 29501; do sleep 0.05; done
        first 2>&1 | grep 'port 29501 of this host'
        second"#,
    );
}
