//! What the MoE suite and benchmark share: cases, their expected results, and their tensors.

mod case;
mod fixture;
mod solution;

pub(crate) use case::{Case, Limits, Payload};
pub(crate) use fixture::{Fixture, MoeMemory};
pub(crate) use solution::Solution;
