//! Builds the kernel for the host, and for GPUs if the library found nvcc.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const SOURCE: &str = "src/ring_sum.cu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let include = env::var("DEP_ELASTIC_BUFFER_INCLUDE")?;
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed={include}");
    let mut host = cc::Build::new();
    host.cpp(true).std("c++17").flag("-xc++").include(&include).file(SOURCE).try_compile("ring")?;

    let image = PathBuf::from(env::var("OUT_DIR")?).join("ring_sum.fatbin");
    let Ok(nvcc) = env::var("DEP_ELASTIC_BUFFER_NVCC") else {
        return Ok(fs::write(image, [])?);
    };
    let flags = env::var("DEP_ELASTIC_BUFFER_NVCC_FLAGS")?;
    let mut nvcc = Command::new(nvcc);
    let status =
        nvcc.args(flags.split(' ')).args(["-I", &include, SOURCE, "-o"]).arg(image).status()?;
    if status.success() { Ok(()) } else { Err(format!("nvcc failed: {status}").into()) }
}
