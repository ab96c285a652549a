//! Builds the kernels for the host and, where nvcc is found, for GPUs; and the shim over
//! libibverbs. It also keeps the generated C++ headers equal to their Rust sources.

#[path = "build/abi_header.rs"]
mod abi_header;
#[path = "build/kernel_list.rs"]
mod kernel_list;
#[path = "build/nvcc.rs"]
mod nvcc;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ABI: &str = "src/protocol/abi";
const KERNELS: &str = "src/protocol/kernels.rs";
const HOST_BRIDGE: &str = "src/device/host/ffi.rs";
const VERBS_BRIDGE: &str = "src/transport/verbs/ffi.rs";

fn main() {
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

fn build() -> Result<()> {
    for path in ["cpp", "cuda", ABI, KERNELS, HOST_BRIDGE, VERBS_BRIDGE] {
        println!("cargo::rerun-if-changed={path}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    check_generated("cuda/include/elastic_buffer/detail/abi.h", ABI, abi_header::generate()?)?;
    check_generated("cuda/kernel_list.h", KERNELS, kernel_list::generate()?)?;
    println!("cargo::metadata=include={}/cuda/include", env::var("CARGO_MANIFEST_DIR")?);
    let gpu = nvcc::start(&out)?;
    build_for_host()?;
    build_verbs(&out)?;
    gpu.map_or(Ok(()), nvcc::Running::finish)
}

fn build_for_host() -> Result<()> {
    let mut build = cxx_build::bridge(HOST_BRIDGE);
    build
        .file("cpp/host_kernels.cc")
        .includes(["cpp", "cuda", "cuda/include"])
        .std("c++17")
        .opt_level(3)
        .flag("-ffp-contract=off")
        .flag("-fno-strict-aliasing");
    if env::var_os("CARGO_FEATURE_UNSTABLE_TSAN").is_some() {
        build.flag("-fsanitize=thread").opt_level(1).debug(true);
        println!("cargo::rustc-link-lib=tsan");
    }
    Ok(build.try_compile("ebuf_host_kernels")?)
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The shim over libibverbs if its header is there, and else one that says that it is not.
fn build_verbs(out: &Path) -> Result<()> {
    let mut build = cxx_build::bridge(VERBS_BRIDGE);
    build.include("cpp").std("c++17").opt_level(2);
    let has_header = || -> Result<bool> {
        let probe = out.join("verbs_probe.cc");
        fs::write(&probe, "#include <infiniband/verbs.h>\nauto probe = &ibv_reg_dmabuf_mr;\n")?;
        Ok(build
            .try_get_compiler()?
            .to_command()
            .arg("-fsyntax-only")
            .arg(probe)
            .output()?
            .status
            .success())
    };
    let wanted = match setting("EBUF_VERBS").map(|value| value.to_lowercase()).as_deref() {
        None | Some("auto") => has_header()?,
        Some("off") => false,
        Some("require") if has_header()? => true,
        Some("require") => {
            return Err(
                "EBUF_VERBS=require, but there is no infiniband/verbs.h of rdma-core 34 or later"
                    .into(),
            );
        }
        Some(other) => {
            return Err(format!("EBUF_VERBS is {other:?}: use auto, require or off").into());
        }
    };
    Ok(build
        .file(if wanted { "cpp/verbs.cc" } else { "cpp/verbs_absent.cc" })
        .try_compile("ebuf_verbs")?)
}

/// Generated headers are kept in the repository, for editors and for kernels that are built without
/// Cargo. This refuses one that is stale, or with `EBUF_GENERATE` rewrites it.
fn check_generated(path: &str, source: &str, body: String) -> Result<()> {
    let text = format!(
        "// Generated from {source}. After changing that, build once with EBUF_GENERATE=1.\n\
         // clang-format off\n#pragma once\n\n{body}"
    );
    if fs::read_to_string(path).is_ok_and(|current| current.lines().eq(text.lines())) {
        return Ok(());
    }
    if env::var_os("EBUF_GENERATE").is_none() {
        return Err(format!("{path} differs from {source}: build once with EBUF_GENERATE=1").into());
    }
    Ok(fs::write(path, text)?)
}
