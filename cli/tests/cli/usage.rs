//! Bad usage, and `ebuf doctor` on one machine.

use super::*;

#[test]
fn bad_usage_exits_with_2_and_names_the_cause() {
    for (words, cause) in [
        ("stress ring", "pp, batches, barrier, all-reduce"),
        ("stress -n 1025", "1 to 1024"),
        ("stress --timeout 0", "above zero"),
        ("stress --duration soon", "8h"),
        ("stress --dtypes fp4", "bf16"),
        ("stress --num-max-inflight-tensors 0", "num_max_inflight_tensors is 0"),
        ("stress --num-sends 99999999999", "the most is"),
        ("stress --profile nonesuch", "deepep-pp"),
        ("stress --profile /dev/zero", "larger than"),
        ("stress --sizes 1.5", "is not a size"),
        ("doctor --bytes 2GiB", "1 byte to 1GiB"),
        ("stress --rank 1", "--world-size"),
        ("stress --json /no/such/folder/report.json", "/no/such/folder"),
        (
            "stress pp --backend host --num-tokens 131072 --hidden 131072 --num-max-inflight-tensors 64",
            "do not fit in host memory",
        ),
        ("stress pp --backend host --num-sends 0 --inject corrupt", "no data to spoil"),
        ("run -n 2", "PROGRAM"),
        ("top --pid 0", "--pid"),
    ] {
        let text = run(&mut ebuf(words), 2);
        assert!(text.contains(cause), "{words}: {text}");
    }
    let text = run(ebuf("stress --backend cuda").env("CUDA_VISIBLE_DEVICES", ""), 2);
    assert!(text.contains("--backend cuda: "), "{text}");
    let text = run(ebuf("run -n 2 --").args([EBUF, "stress", "-n", "3"]), 2);
    assert!(text.contains("the launcher started 2"), "{text}");
}

#[test]
fn a_profile_reads_the_same_however_it_was_saved() {
    let text = "{\r\n  \"NUM_SENDS\": 17,\r\n  \"num_ranks\": 2\r\n}\r\n";
    let marked = format!("\u{feff}{text}");
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    for bytes in
        [text.into(), marked.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        std::fs::write(&path, bytes).unwrap();
        let (report, _) = report(ebuf("stress pp --backend host --profile").arg(&path), 0);
        assert_eq!((&report["ops"]["pp_send"], &report["world_size"]), (&17.into(), &2.into()));
    }
}

#[test]
fn sizes_in_flags_take_suffixes() {
    let words = "stress pp --backend host -n 2 --inject corrupt --hidden 1K --sizes 7,16k,1MiB";
    let text = run(&mut ebuf(words), 1);
    assert!(text.contains("--hidden 1024") && text.contains("--sizes 7,16384,1048576"), "{text}");
}

#[test]
fn auto_says_what_it_chose_and_why() {
    let text = run(ebuf("stress barrier -n 2").env("CUDA_VISIBLE_DEVICES", ""), 0);
    assert!(text.contains("host, because "), "{text}");
}

#[test]
fn doctor_tries_both_routes() {
    // The doctor's exit code depends on the machine's GPUs.
    let text = String::from_utf8(ebuf("doctor").output().unwrap().stdout).unwrap();
    assert!(text.contains("works (mapped)") && text.contains("works (proxy)"), "{text}");
}
