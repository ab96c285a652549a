//! The steps of `docs/tutorial.md`. Run one with `ebuf run -n RANKS -- tutorial STEP`.
//!
//! Each step checks its own results. They use the host back end, whose tensors are plain slices;
//! `tutorial 3 cuda` is step 3 on a GPU.

mod step1_message;
mod step2_all_reduce;
mod step3_graph;
mod step4_moe;
mod step5_recovery;
mod step6_grid;
mod step7_grid_recovery;

use std::process::ExitCode;

use elastic_buffer::{Group, Spare};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Joins the job that the launcher started, which must have `num_ranks` ranks.
fn join(num_ranks: usize) -> Outcome<Group> {
    let group = Group::from_env()?;
    if group.num_ranks() != num_ranks {
        return Err(format!("this step needs {num_ranks} ranks, not {}", group.num_ranks()).into());
    }
    Ok(group)
}

fn run(arguments: &[&str]) -> Outcome {
    match arguments {
        ["1"] => step1_message::run(&join(2)?),
        ["2"] => step2_all_reduce::run(&join(3)?),
        ["3"] => step3_graph::run(&join(2)?),
        ["3", "cuda"] => step3_graph::run_on_gpu(&join(2)?),
        ["4"] => step4_moe::run(&join(2)?),
        ["5"] => step5_recovery::run(&join(3)?),
        ["6"] => step6_grid::run(&join(4)?),
        ["7"] => match Spare::from_env()? {
            None => step7_grid_recovery::run(&join(4)?),
            Some(spare) => step7_grid_recovery::run_as_spare(&spare),
        },
        _ => Err("give the number of a step, from 1 to 7".into()),
    }
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let outcome = run(&Vec::from_iter(arguments.iter().map(String::as_str)))
        .inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
