//! The documented ways to start under a real Slurm, in `scripts/slurm-lab`.

use super::*;

#[test]
fn in_namespaces_under_slurm() {
    let job = r#""$0" stress barrier --backend host --num-barriers 2"#;
    let twice = format!(r#"sh -c '{job} >/dev/null && {job}' "$0""#);
    let cases = [
        (format!("srun -N1 -n3 --mpi=none {job}"), "3 ranks, host, mapped"),
        (format!("srun -N2 -n4 --mpi=pmi2 -m cyclic {job}"), "4 ranks, host, mapped and tcp"),
        (format!("srun -N2 -n2 --mpi=pmix {twice}"), "2 ranks, host, tcp"),
        (format!("srun -N2 -n2 --mpi=pmi2 {twice}"), "2 ranks, host, tcp"),
        (format!("srun -N2 -n2 --mpi=none {job}"), "2 ranks, host, tcp"),
        (
            format!("MASTER_ADDR=host0 MASTER_PORT=29500 srun -N2 -n2 --mpi=none {job}"),
            "2 ranks, host, tcp",
        ),
        // As in the shell of `srun --pty bash`.
        (format!("srun -n1 {job} -n 3"), "3 ranks, host, mapped"),
    ];
    let shell = Vec::from_iter(cases.iter().map(|(command, _)| &**command)).join("\n");
    let text = run(script("slurm-lab", "timeout 300 sh -ec").args([&shell, EBUF]), 0);
    let passed = Vec::from_iter(text.lines().filter_map(|line| line.split_once("PASSED: ")));
    assert_eq!(passed.len(), cases.len(), "{text}");
    for ((_, found), (_, expected)) in passed.iter().zip(&cases) {
        assert!(found.starts_with(expected), "{text}");
    }
}
