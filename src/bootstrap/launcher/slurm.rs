//! Where rank 0 of a step of Slurm is, for steps that have no key-value service to ask.

use crate::bootstrap::master::Master;

/// The ports that steps take theirs from. They are below those that Linux gives to connections.
const PORTS: std::ops::Range<u64> = 20_000..29_000;

/// The first name of a list such as `gpu[03-05,9],login`.
fn first_host(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list.trim());
    loop {
        let (plain, later) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some((ranges, later)) = later.strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return name;
        };
        name.extend(ranges.split(['-', ',']).next());
        rest = later;
    }
}

/// The step's first node, which has its first task, with a port and a name that are the step's own.
pub(super) fn master(env: impl Fn(&str) -> Option<String>) -> Option<(Master, String)> {
    let number = |name| env(name)?.trim().parse::<u32>().ok().map(u64::from);
    let (job, step) = (number("SLURM_JOB_ID")?, number("SLURM_STEP_ID")?);
    let port = PORTS.start + (job * 101 + step) % (PORTS.end - PORTS.start);
    let host = first_host(&env("SLURM_STEP_NODELIST")?);
    Some((Master { host, port: port as u16 }, format!("{job}.{step}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros_and_suffix() {
        let lists = ["a", "a,b[1-2]", "gpu[03-05,9],login", "rack[2,4]-n[007-010]-ib"];
        assert_eq!(lists.map(first_host), ["a", "a", "gpu03", "rack2-n007-ib"]);
    }
}
