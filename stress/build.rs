//! Builds the fill, check and sleep kernels with the nvcc that the library found, if any.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=cuda");
    let image = PathBuf::from(env::var("OUT_DIR")?).join("test_device.fatbin");
    let Ok(nvcc) = env::var("DEP_ELASTIC_BUFFER_NVCC") else {
        return Ok(fs::write(image, [])?);
    };
    let flags = env::var("DEP_ELASTIC_BUFFER_NVCC_FLAGS")?;
    let status = Command::new(nvcc)
        .args(flags.split(' '))
        .args(["cuda/test_device.cu", "-o"])
        .arg(image)
        .status()?;
    if status.success() { Ok(()) } else { Err(format!("nvcc failed: {status}").into()) }
}
