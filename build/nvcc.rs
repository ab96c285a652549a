//! Finds nvcc and runs it.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use crate::{Result, setting};

/// The sources in `cuda/`, each of which becomes a module.
const MODULES: [&str; 2] = ["kernels", "trap"];

pub struct Running(Vec<Child>);

/// Starts the GPU build, or leaves empty images if there is to be none.
pub fn start(out: &Path) -> Result<Option<Running>> {
    let image = |module: &str| out.join(format!("{module}.fatbin"));
    let Some(nvcc) = choose()? else {
        MODULES.into_iter().try_for_each(|module| fs::write(image(module), []))?;
        println!("cargo::rustc-env=EBUF_NVCC_MAJOR=0");
        return Ok(None);
    };
    let version = version(&nvcc)?;
    let mut flags = architectures(version)?;
    flags.extend(
        ["-fatbin", "-std=c++17", "-O3", "--fmad=false", "-Xfatbin=-compress-all"]
            .map(String::from),
    );
    println!("cargo::rustc-env=EBUF_NVCC_MAJOR={}", version.0);
    // Dependent crates build their own kernels alike, from DEP_ELASTIC_BUFFER_NVCC and _NVCC_FLAGS.
    println!("cargo::metadata=nvcc={}", nvcc.display());
    println!("cargo::metadata=nvcc_flags={}", flags.join(" "));
    let compile = |module: &str| -> Result<Child> {
        Ok(Command::new(&nvcc)
            .args(&flags)
            .args(["--threads", &env::var("NUM_JOBS")?])
            .args([&format!("cuda/{module}.cu"), "-Icuda", "-Icuda/include"])
            .arg("-o")
            .arg(image(module))
            .stderr(Stdio::piped())
            .spawn()?)
    };
    Ok(Some(Running(MODULES.into_iter().map(compile).collect::<Result<_>>()?)))
}

impl Running {
    pub fn finish(self) -> Result<()> {
        for child in self.0 {
            let output = child.wait_with_output()?;
            let messages = String::from_utf8_lossy(&output.stderr);
            if !output.status.success() {
                return Err(
                    format!("nvcc failed (EBUF_CUDA=off builds without it):\n{messages}").into()
                );
            }
            for line in messages.lines() {
                println!("cargo::warning={line}");
            }
        }
        Ok(())
    }
}

fn choose() -> Result<Option<PathBuf>> {
    let found = setting("NVCC").map(PathBuf::from).or_else(|| {
        let home = setting("CUDA_HOME").map(|home| Path::new(&home).join("bin"));
        let path = setting("PATH").unwrap_or_default();
        let mut folders = home.into_iter().chain(env::split_paths(&path));
        folders.find_map(|folder| Some(folder.join("nvcc")).filter(|file| file.is_file()))
    });
    match setting("EBUF_CUDA").map(|value| value.to_lowercase()).as_deref() {
        None | Some("auto") => Ok(found),
        Some("off") => Ok(None),
        Some("require") if found.is_some() => Ok(found),
        Some("require") => {
            Err("EBUF_CUDA=require, but NVCC, CUDA_HOME and PATH lead to no nvcc".into())
        }
        Some(other) => Err(format!("EBUF_CUDA is {other:?}: use auto, require or off").into()),
    }
}

fn version(nvcc: &Path) -> Result<(u32, u32)> {
    let shown = nvcc.display();
    let output = Command::new(nvcc)
        .arg("--version")
        .output()
        .map_err(|error| format!("cannot run {shown}: {error}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let parse = || {
        let (major, minor) = text.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    match parse() {
        Some(version) if version >= (12, 0) => Ok(version),
        _ => {
            Err(format!("{shown} is not nvcc 12 or later (EBUF_CUDA=off builds without it)").into())
        }
    }
}

/// Machine code for each family of GPUs, and PTX for those to come.
fn architectures(version: (u32, u32)) -> Result<Vec<String>> {
    let (machine, ptx) = match setting("EBUF_CUDA_ARCH") {
        Some(text) => {
            match text.to_lowercase().trim_start_matches("sm_").replace('.', "").parse() {
                Ok(arch) if arch >= 80 => (vec![arch], arch),
                _ => {
                    return Err(
                        format!("EBUF_CUDA_ARCH is {text:?}: use 80 or later, such as 90").into()
                    );
                }
            }
        }
        None if version >= (12, 8) => (vec![80, 90, 100, 120], 90),
        None => (vec![80, 90], 90),
    };
    // The kernels use nothing newer than `ptx`, so later GPUs share one run of nvcc's front end.
    let gencode = |&arch: &u32| format!("-gencode=arch=compute_{},code=sm_{arch}", arch.min(ptx));
    let mut flags: Vec<_> = machine.iter().map(gencode).collect();
    flags.push(format!("-gencode=arch=compute_{ptx},code=compute_{ptx}"));
    Ok(flags)
}
