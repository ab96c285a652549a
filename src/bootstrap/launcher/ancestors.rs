//! The environments that this process and those above it were started with. They show which of
//! several launchers set its variables last.

use std::collections::HashMap;

pub(super) type Environment = HashMap<String, String>;

/// The environment of this process, then its parent's, and so on, as far as they can be read.
pub(super) fn environments() -> Vec<Environment> {
    let processes = std::iter::successors(Some("self".to_string()), |process| parent_of(process));
    processes.map_while(|process| environment_of(&process)).collect()
}

fn parent_of(process: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().into())
}

fn environment_of(process: &str) -> Option<Environment> {
    let bytes = std::fs::read(format!("/proc/{process}/environ")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
    Some(pairs.map(|(name, value)| (name.into(), value.into())).collect())
}
