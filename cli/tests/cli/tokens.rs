//! Who can join a job.

use std::path::PathBuf;

use super::*;

const BARRIER: &str = "stress barrier --backend host --num-stress-iterations 1 --num-barriers 1";

/// One of two ranks that start by address, with this home folder.
fn at_home(rank: usize, port: u16, home: &Path) -> Command {
    let mut ebuf = ebuf(&format!("{BARRIER} --rank {rank} --world-size 2 --master-port {port}"));
    ebuf.env_remove("XDG_CONFIG_HOME").env("HOME", home);
    ebuf
}

fn token_file(home: &Path) -> PathBuf {
    home.join(".config/elastic-buffer/token")
}

#[test]
fn a_shared_home_needs_no_step() {
    let (home, port) = (tempfile::tempdir().unwrap(), free_port());
    let ranks = [1, 0].map(|rank| at_home(rank, port, home.path()).spawn().unwrap());
    let text = ranks.map(|rank| finish(rank, 0)).concat();
    assert!(text.contains("PASSED: 2 ranks") && !text.contains("unauthenticated"), "{text}");
    assert!(token_file(home.path()).is_file());
}

#[test]
fn another_home_is_refused_until_it_has_the_token() {
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [ours, theirs] = homes.each_ref().map(|home| token_file(home.path()));
    for by_variable in [true, false] {
        let port = free_port();
        let first = at_home(0, port, homes[0].path()).spawn().unwrap();
        let mut second = at_home(1, port, homes[1].path());
        let text = run(&mut second, 2);
        assert!(text.contains(&format!("{}: copy that file", theirs.display())), "{text}");
        if by_variable {
            second.env("EBUF_TOKEN", std::fs::read_to_string(&ours).unwrap());
        } else {
            std::fs::copy(&ours, &theirs).unwrap();
        }
        run(&mut second, 0);
        assert!(finish(first, 0).contains("turned away a rank 1 that has another token"));
    }
}

#[test]
fn no_token_takes_a_setting_on_all_ranks() {
    let (home, port) = (tempfile::tempdir().unwrap(), free_port());
    let with = |rank, token| {
        let mut ebuf = at_home(rank, port, home.path());
        ebuf.env("EBUF_TOKEN", token);
        ebuf
    };
    let first = with(0, "none").spawn().unwrap();
    assert!(run(&mut with(1, "secret"), 2).contains("different tokens"));
    run(&mut with(1, "None"), 0);
    assert!(finish(first, 0).contains("unauthenticated"));
    assert_eq!(home.path().read_dir().unwrap().count(), 0);

    // A blank variable is not that setting.
    let first = with(0, " ").spawn().unwrap();
    assert!(run(&mut with(1, "none"), 2).contains("This rank has none"));
    run(&mut with(1, ""), 0);
    assert!(!finish(first, 0).contains("unauthenticated"));
}

#[test]
fn the_variable_counts_on_one_host() {
    let (folder, port) = (tempfile::tempdir().unwrap(), std::process::id().to_string());
    let with = |rank, token| {
        let mut ebuf = ebuf(BARRIER);
        ebuf.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_PORT", &port)]);
        ebuf.env("EBUF_TOKEN", token).env("XDG_CONFIG_HOME", folder.path());
        ebuf
    };
    let first = with("0", "ours").spawn().unwrap();
    for token in ["theirs", ""] {
        let text = run(&mut with("1", token), 2);
        assert!(text.contains("different tokens") && text.contains("EBUF_TOKEN"), "{text}");
    }
    run(&mut with("1", "ours"), 0);
    finish(first, 0);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
