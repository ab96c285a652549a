//! Ranks with too few file descriptors.

use super::*;

/// Raises one rank's limit until the job passes, so that each step of set-up runs short in turn.
/// Until then each rank that reports an error must name that limit.
fn sweep(options: &str) {
    let folder = tempfile::tempdir().unwrap();
    for short in [0, 2] {
        let passes = |limit: &usize| {
            let shell = format!(
                r#"exec >"$EBUF_RANK" 2>&1
                [ "$EBUF_RANK" != {short} ] || ulimit -n {limit}
                exec "$0" stress barrier --backend host --num-stress-iterations 1 --num-barriers 1 {options}"#
            );
            let mut job = ebuf("run -n 3 -- sh -c");
            let status = job.args([&shell, EBUF]).current_dir(&folder).output().unwrap().status;
            let read = |rank| std::fs::read_to_string(folder.path().join(rank)).unwrap();
            let text = ["0", "1", "2"].map(read).concat();
            let cause = format!("too many open files: raise `ulimit -n`, which is {limit}");
            let mut errors =
                text.lines().filter(|line| line.starts_with("error") || line.starts_with("FAILED"));
            let is_named = text.contains(&cause) && errors.all(|line| line.contains(&cause));
            assert!(status.success() || is_named, "rank {short} at {limit}: {text}");
            status.success()
        };
        assert!((5..100).find(passes) > Some(5));
    }
}

#[test]
fn a_shortage_is_named_with_mapped_peers() {
    sweep("");
}

#[test]
fn a_shortage_is_named_over_tcp() {
    sweep("--transport tcp");
}

#[test]
fn a_shortage_is_named_between_hosts() {
    sweep("--hosts 2");
}
