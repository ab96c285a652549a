//! Builds the kernels for the host, and for GPUs if the library found nvcc.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    ["ring_sum", "one_hop"].into_iter().try_for_each(build)
}

fn build(kernel: &str) -> Result<(), Box<dyn Error>> {
    let (source, include) = (format!("src/{kernel}.cu"), env::var("DEP_ELASTIC_BUFFER_INCLUDE")?);
    println!("cargo::rerun-if-changed={source}");
    println!("cargo::rerun-if-changed={include}");
    let mut host = cc::Build::new();
    host.cpp(true)
        .std("c++17")
        .flag("-xc++")
        .include(&include)
        .file(&source)
        .try_compile(kernel)?;

    let image = PathBuf::from(env::var("OUT_DIR")?).join(format!("{kernel}.fatbin"));
    let Ok(nvcc) = env::var("DEP_ELASTIC_BUFFER_NVCC") else {
        return Ok(fs::write(image, [])?);
    };
    let flags = env::var("DEP_ELASTIC_BUFFER_NVCC_FLAGS")?;
    let mut nvcc = Command::new(nvcc);
    let status =
        nvcc.args(flags.split(' ')).args(["-I", &include, &source, "-o"]).arg(image).status()?;
    if status.success() { Ok(()) } else { Err(format!("nvcc failed: {status}").into()) }
}
