//! `ebuf run --nccl`: finding our NCCL library, and making a program load it in place of NVIDIA's.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use elastic_buffer_stress::{Error, Result};

use crate::launch;

/// The variable that names the library's folder.
const FOLDER: &str = "EBUF_NCCL_DIR";
/// The file's name. Its soname is `libnccl.so.2`, so one file serves programs that ask for either.
const FILE: &str = "libnccl.so";
/// Prints the folder of the Python package, without the seconds that importing it takes.
const FIND_PACKAGE: &str = "import importlib.util as it
print(it.find_spec('elastic_buffer').submodule_search_locations[0], end='')";

fn in_wheel() -> Option<PathBuf> {
    let mut python = Command::new("python3");
    let output = python.args(["-c", FIND_PACKAGE]).stderr(Stdio::null()).output().ok()?;
    let package = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    Some(PathBuf::from(package).join("lib"))
}

fn find_folder() -> Result<PathBuf> {
    let has_library = |folder: &PathBuf| folder.join(FILE).is_file();
    if let Some(folder) = std::env::var_os(FOLDER).filter(|folder| !folder.is_empty()) {
        let missing = || Error::Usage(format!("{FOLDER} is {folder:?}, which has no {FILE}"));
        return std::path::absolute(&folder).ok().filter(has_library).ok_or_else(missing);
    }
    let beside = launch::own_program()?.parent().map(PathBuf::from);
    beside.filter(has_library).or_else(|| in_wheel().filter(has_library)).ok_or_else(|| {
        Error::Usage(format!(
            "there is no {FILE} beside ebuf, nor in python3's package elastic_buffer: build it with \
             `cargo build --release -p elastic-buffer-nccl`, and set {FOLDER} to its folder"
        ))
    })
}

/// The variables that make a program, and all that it starts, use the library.
pub fn variables() -> Result<Vec<(&'static str, String)>> {
    let found = find_folder()?;
    let folder = found.to_str().filter(|folder| !folder.contains([' ', ':', ';'])).ok_or_else(|| {
        Error::Usage(format!("the loader cannot take {found:?}: move {FILE} to a path of UTF-8 without spaces, colons or semicolons"))
    })?;
    let library = format!("{folder}/{FILE}");
    let current = |name| std::env::var(name).ok().filter(|list| !list.is_empty());
    // What is preloaded already stays first, as a sanitizer must.
    let preload = current("LD_PRELOAD").map_or(library.clone(), |list| format!("{list}:{library}"));
    let path = current("LD_LIBRARY_PATH").map_or(folder.into(), |list| format!("{folder}:{list}"));
    Ok(vec![
        // Only this wins over an RPATH, such as PyTorch's.
        ("LD_PRELOAD", preload),
        ("LD_LIBRARY_PATH", path),
        ("VLLM_NCCL_SO_PATH", library.clone()),
        ("SGLANG_NCCL_SO_PATH", library),
    ])
}
