//! Where a dictionary is received from, and how its replicated tensors are sliced and gathered.

use crate::api::buffer::ElasticBuffer;
use crate::base::{Error, Result};
use crate::device::Backend;
use crate::message::{Dict, Value};

/// Where a dictionary comes from. Wherever one is expected, a plain rank will do.
#[derive(Debug)]
#[must_use]
pub struct Source<'g, B> {
    pub(super) rank: usize,
    pub(super) gather: Gather<'g, B>,
}

/// How the replicated tensors of a dictionary are completed.
#[derive(Debug)]
pub(super) struct Gather<'g, B> {
    pub group: Option<&'g ElasticBuffer<B>>,
    pub allow_absent: bool,
}

impl<B> Gather<'_, B> {
    pub const NONE: Self = Self { group: None, allow_absent: false };
}

impl<'g, B> Source<'g, B> {
    /// A pipeline peer.
    pub fn rank(rank: usize) -> Self {
        Self { rank, gather: Gather::NONE }
    }

    /// Completes [replicated](crate::dict::Dict::set_replicated) tensors by all-gathers over
    /// `group`. This rank must have the same number in `group` as its sender has in the sender's
    /// group, and all ranks of `group` must receive the tensors.
    ///
    /// If one of them is inactive, the receive returns [`Inactive`](crate::ErrorKind::Inactive),
    /// and the dictionary is discarded.
    pub fn gather_over(mut self, group: &'g ElasticBuffer<B>) -> Self {
        self.gather.group = Some(group);
        self
    }

    /// Goes on without the slices of the gathering group's inactive ranks, which become zeros. All
    /// ranks of that group must make the same choice.
    pub fn allow_absent(mut self) -> Self {
        self.gather.allow_absent = true;
        self
    }
}

impl<B> From<usize> for Source<'_, B> {
    fn from(rank: usize) -> Self {
        Self::rank(rank)
    }
}

impl<B: Backend> Dict<B> {
    /// Says that every rank of `group` has the same device tensor under `key`. A send then carries
    /// only this rank's slice, and the receivers [gather](Source::gather_over) the rest.
    pub fn set_replicated(&mut self, key: &str, group: &ElasticBuffer<B>) -> Result<()> {
        match self.0.get_mut(key) {
            Some(Value::Array(array)) if !array.is_on_host() => {
                array.set_slice(group.rank(), group.num_ranks());
                Ok(())
            }
            _ => Err(Error::invalid(format!("the dictionary has no device tensor {key:?}"))),
        }
    }
}
