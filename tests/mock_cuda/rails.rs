//! Two hosts with two GPUs and two NICs each, where each rail is a fabric of its own. The ranks are
//! threads, as the mock of libibverbs needs, and both hosts are played by the same devices.

use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use elastic_buffer::moe::*;
use elastic_buffer::*;

use crate::harness::{DRIVER, Rank, build_mock, this_test};
use crate::{builder, call, sum};

const LEN: usize = 5000;

fn on_device<T: Element>(buffer: &ElasticBuffer<Cuda>, values: &[T]) -> Symmetric<T, Cuda> {
    let mut tensor = buffer.alloc(values.len()).unwrap();
    buffer.copy_from_host(values, &mut tensor, call()).unwrap();
    tensor
}

fn read<T: Element + Default>(buffer: &ElasticBuffer<Cuda>, tensor: &Symmetric<T, Cuda>) -> Vec<T> {
    let mut values = vec![T::default(); tensor.len()];
    buffer.copy_to_host(tensor, &mut values, call()).and(buffer.status()).unwrap();
    values
}

/// Each token goes to every rank's one expert, and so comes back four times as large.
fn pass_tokens(buffer: &ElasticBuffer<Cuda>) {
    const HIDDEN: usize = 16;
    let (routing, values) = (Routing::new(1, 4, 4), [1.0 + buffer.rank() as f32; HIDDEN]);
    let mut handle = buffer.alloc::<i32>(buffer.moe_handle_len(&routing).unwrap()).unwrap();
    let mut rows = buffer.alloc::<f32>(buffer.moe_max_rows(&routing).unwrap() * HIDDEN).unwrap();
    let (mut token, ids) = (on_device(buffer, &values), on_device(buffer, &[0, 1, 2, 3]));
    let (input, output) =
        (DispatchIn::new(&token, HIDDEN).ids(&ids), DispatchOut::new(&mut rows, HIDDEN));
    buffer.dispatch(&routing, &mut handle, input, output, call()).unwrap();
    let (input, output) = (CombineIn::new(&rows, HIDDEN), CombineOut::new(&mut token, HIDDEN));
    buffer.combine(&routing, &handle, input, output, call()).unwrap();
    assert_eq!(read(buffer, &token), values.map(|value| 4.0 * value));
}

fn run_rank(rank: &Rank) {
    let number = rank.group.rank();
    let builder = builder(rank).moe(Moe::new(4, 256)).host(format!("host{}", number / 2));
    let buffer = builder.build(rank.cuda.clone()).unwrap();
    let (ours, mut all) =
        (on_device(&buffer, &[number as i32; LEN]), on_device(&buffer, &[9; 4 * LEN]));
    let (mut message, mut large) = (on_device(&buffer, &[9; LEN]), buffer.alloc(100_000).unwrap());
    for _ in 0..2 {
        sum(&buffer, &mut large).unwrap();
        buffer.all_gather(&ours, &mut all, Along::flat(), call()).unwrap();
        assert!(read(&buffer, &all) == Vec::from_iter((0..4).flat_map(|it| [it; LEN])));
        buffer.send_recv(&ours, (number + 1) % 4, &mut message, (number + 3) % 4, call()).unwrap();
        assert!(read(&buffer, &message) == [(number as i32 + 3) % 4; LEN]);
        pass_tokens(&buffer);
        rank.group.all_gather(&[]).unwrap();
        buffer.abort();
        buffer.recover().unwrap();
    }
    rank.group.all_gather(&[]).unwrap();
    if std::env::var_os("MOCK_LOSS").is_some() && number != 1 {
        sum(&buffer, &mut large).unwrap_err();
        buffer.recover().unwrap();
        assert!(buffer.ranks().values().all(|rank| rank.gpudirect));
        sum(&buffer, &mut large).unwrap();
    }
}

/// Runs the job with these variables, and gives what it and the mock of the NICs have printed.
fn run_on_rails(variables: &[(&str, &str)]) -> String {
    let tree = tempfile::tempdir().unwrap();
    let at = |path: String| tree.path().join(path);
    for rail in 0..2 {
        for folder in [
            format!("pci{rail}/gpu"),
            format!("pci{rail}/nic"),
            format!("nics/rail{rail}"),
            "gpus".into(),
        ] {
            std::fs::create_dir_all(at(folder)).unwrap();
        }
        symlink(at(format!("pci{rail}/gpu")), at(format!("gpus/fffe:0{rail}:00.0"))).unwrap();
        symlink(at(format!("pci{rail}/nic")), at(format!("nics/rail{rail}/device"))).unwrap();
    }
    let shell = r#"mount -t tmpfs none /sys/bus && mkdir /sys/bus/pci &&
        ln -s "$MOCK_DEVICES/../gpus" /sys/bus/pci/devices && exec "$0" "$@""#;
    static NICS: LazyLock<String> = LazyLock::new(|| build_mock("verbs.cc", "libibverbs"));
    let mut job = this_test(&["unshare", "--map-root-user", "--mount", "sh", "-c", shell], "", 2);
    job.env("LD_LIBRARY_PATH", format!("{}:{}", *DRIVER, *NICS));
    job.env("MOCK_PORTS", "rail0:0:400 rail1:1:400").env("MOCK_DEVICES", at("nics".into()));
    let output = job.envs(variables.to_vec()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn between_rails_a_nic_works_on_the_gpu_that_is_next_to_it() {
    if std::env::var_os("MOCK_PORTS").is_some() {
        let id = &UniqueId::new().unwrap();
        return std::thread::scope(|scope| {
            (0..4).for_each(|rank| drop(scope.spawn(move || run_rank(&Rank::join(rank, 4, id)))));
        });
    }
    let text = run_on_rails(&[]);
    assert!(text.matches(" far=0").count() == 2 && !text.contains(" near=0"), "{text}");
    assert!(!text.contains("no GPUDirect"), "{text}");
    // A home leaves, and the named slots must not move.
    run_on_rails(&[("MOCK_LOSS", "1")]);
    let text = run_on_rails(&[("NCCL_PXN_DISABLE", "1")]);
    assert!(text.matches(" near=0 far=0").count() == 2 && text.contains("no GPUDirect"), "{text}");
}
