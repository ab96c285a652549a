//! Ranks that other launchers start.

use std::os::unix::process::CommandExt;

use super::*;

/// Starts two jobs at once. Their seeds differ, so they would fail if their ranks met.
fn two_jobs(launcher: &str, options: &str) {
    let start = |seed| {
        command(launcher, options)
            .arg(EBUF)
            .args(format!("{BRIEF} --seed {seed}").split(' '))
            .spawn()
            .unwrap()
    };
    for job in [1, 2].map(start) {
        assert!(finish(job, 0).contains("PASSED: 3 ranks"));
    }
}

#[test]
fn two_jobs_under_openmpi() {
    two_jobs("mpirun.openmpi", "--allow-run-as-root --oversubscribe -n 3");
}

#[test]
fn two_jobs_under_mpich() {
    two_jobs("mpirun.mpich", "-n 3");
}

#[test]
fn two_jobs_under_ebuf_run() {
    two_jobs(EBUF, "run -n 3 --");
}

#[test]
fn eight_ranks_of_quick_under_openmpi() {
    let mut mpirun = command("mpirun.openmpi", "--allow-run-as-root --oversubscribe -n 8");
    let (report, _) = report(mpirun.args([EBUF, "stress", "--backend", "host"]), 0);
    assert_eq!((&report["ok"], &report["world_size"]), (&true.into(), &8.into()));
}

#[test]
fn deepep_pp_under_openmpi() {
    let mut mpirun = command("mpirun.openmpi", "--allow-run-as-root --oversubscribe -n 4");
    let (report, _) =
        report(mpirun.arg(EBUF).args("stress pp --profile deepep-pp --backend host".split(' ')), 0);
    assert_eq!(report["bytes_verified"], 4 * 128 * (56u64 << 20));
}

/// Two jobs of two ranks, with the variables that a launcher would set.
fn two_jobs_with(variables: impl Fn(u32, u32) -> String) {
    let start = |(job, rank)| {
        let variables = variables(std::process::id() * 2 + job, rank);
        let variables = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        ebuf(&format!("{BRIEF} --seed {job}")).envs(variables).spawn().unwrap()
    };
    let texts = [(0, 1), (1, 0), (1, 1), (0, 0)].map(start).map(|rank| finish(rank, 0));
    assert_eq!(texts.concat().matches("PASSED: 2 ranks").count(), 2);
}

#[test]
fn two_jobs_with_sruns_variables() {
    two_jobs_with(|job, rank| {
        format!(
            "SLURM_JOB_ID=9 SLURM_STEP_ID={job} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank} SLURM_LOCALID={rank}"
        )
    });
}

#[test]
fn two_jobs_with_torchruns_variables() {
    two_jobs_with(|job, rank| {
        format!(
            "TORCHELASTIC_RUN_ID=none MASTER_ADDR=localhost MASTER_PORT={job} WORLD_SIZE=2 RANK={rank} LOCAL_RANK={rank}"
        )
    });
}

const ONE_TASK: &str = "--allow-run-as-root --bind-to none -n 1";
const BARRIERS: &str = "stress barrier --backend host --num-barriers 2";

#[test]
fn workers_inside_one_task_are_one_job() {
    let workers = format!(
        r#"export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}
        RANK=0 "$0" {BARRIERS} & RANK=1 exec "$0" {BARRIERS}"#,
        free_port()
    );
    let text = run(command("mpirun.openmpi", ONE_TASK).args(["sh", "-c", &workers, EBUF]), 0);
    assert!(text.contains("PASSED: 2 ranks") && text.matches("PASSED").count() == 1, "{text}");
}

#[test]
fn mpirun_inside_another_launcher_counts() {
    let inner =
        format!("mpirun.openmpi --allow-run-as-root --oversubscribe -n 3 {EBUF} {BARRIERS}");
    let torchrun = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=2 MASTER_PORT=29500";
    for mut outer in
        [ebuf(&format!("run -n 1 -- {inner}")), command("env", &format!("{torchrun} {inner}"))]
    {
        let text = run(&mut outer, 0);
        assert!(text.contains("PASSED: 3 ranks") && text.matches("PASSED").count() == 1, "{text}");
    }
}

#[test]
fn inside_one_task_ebuf_starts_its_own_ranks() {
    for (options, count) in [("", 4), ("-n 3", 3), ("-n 1", 1), ("-n 2 --threads", 2)] {
        let mut job = command("mpirun.openmpi", &format!("{ONE_TASK} {EBUF} {BARRIERS} {options}"));
        assert_eq!(report(&mut job, 0).0["world_size"], count, "{options}");
    }
}

fn by_hand(rank: usize, world_size: usize, port: u16) -> Command {
    ebuf(&format!("{BRIEF} --rank {rank} --world-size {world_size} --master-port {port}"))
}

#[test]
fn by_hand_with_rank_0_last() {
    let port = free_port();
    let ranks = [2, 1, 0].map(|rank| {
        std::thread::sleep(Duration::from_millis(100));
        by_hand(rank, 3, port).spawn().unwrap()
    });
    assert!(ranks.map(|rank| finish(rank, 0))[2].contains("PASSED: 3 ranks"));
}

#[test]
fn by_hand_another_jobs_rank_is_turned_away() {
    let port = free_port();
    let first = by_hand(0, 2, port).env("EBUF_TOKEN", "ours").spawn().unwrap();
    assert!(run(by_hand(1, 2, port).env("EBUF_TOKEN", "theirs"), 2).contains("different tokens"));
    run(by_hand(1, 2, port).env("EBUF_TOKEN", "ours"), 0);
    finish(first, 0);
}

#[test]
fn by_hand_mistakes_name_their_cause() {
    let port = free_port();
    for rank in [0, 1, 1].map(|rank| by_hand(rank, 3, port).spawn().unwrap()) {
        assert!(finish(rank, 2).contains("rank 1 was started twice"));
    }
    let ranks = [0, 1]
        .map(|rank| by_hand(rank, 2, port).args(["--hidden", ["8", "16"][rank]]).spawn().unwrap());
    assert!(
        ranks.map(|rank| finish(rank, 2))[0].contains("hidden is 8 on rank 0 but 16 on rank 1")
    );
    assert!(
        run(by_hand(0, 2, port).args(["--timeout", "1"]), 1).contains("ranks [1] did not start")
    );
    assert!(run(&mut by_hand(2, 2, port), 2).contains("rank 2 is out of range"));
    let _squatter = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    assert!(
        run(&mut by_hand(0, 2, port), 2).contains(&format!("port {port} of 127.0.0.1 is in use"))
    );
}

#[test]
fn unprivileged_siblings() {
    use std::os::unix::fs::PermissionsExt;
    // The checkout may be closed to other users. A copy that this process wrote could still be
    // open in a child of another test, and would then refuse to run.
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
    run(command("cp", "").arg(EBUF).arg(folder.path()), 0);
    let mut ebuf = command(folder.path().join("ebuf").to_str().unwrap(), BRIEF);
    if rustix::process::geteuid().is_root() {
        ebuf.uid(65534).gid(65534);
    }
    assert!(run(ebuf.current_dir(folder.path()), 0).contains("PASSED: 4 ranks"));
}

#[test]
fn ebuf_run_passes_arguments_as_they_are_and_gives_the_first_failure() {
    let script = r#"echo "$EBUF_RANK/$EBUF_WORLD_SIZE $1"; exit $((EBUF_RANK * 7))"#;
    let text = run(ebuf("run -n 2 -- sh -c").args([script, "sh", "a $b; 'c'"]), 7);
    assert!(text.contains("0/2 a $b; 'c'") && text.contains("1/2 a $b; 'c'"), "{text}");
    assert!(run(&mut ebuf("run -n 2 -- /no/such/program"), 2).contains("/no/such/program"));
}

#[test]
fn ebuf_run_ends_the_ranks_that_outlast_a_failure() {
    let text = run(
        ebuf("run -n 2 -- sh -c")
            .arg(r#"[ "$EBUF_RANK" = 1 ] && exit 3; echo waiting; exec sleep 600"#),
        3,
    );
    assert_eq!(text, "waiting\n");
}
