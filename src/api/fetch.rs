//! Rows by index from tables that lie on any rank.

use std::fmt;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{ProcessLocal, Result};
use crate::device::{Backend, Marker, Tensor, TensorMut};

/// The end of a [`fetch`](ElasticBuffer::fetch), for which another stream can wait.
pub struct Fetched(ProcessLocal<Option<Box<dyn Marker>>>);

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetched").finish_non_exhaustive()
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// Fills `output` with the row of `table` that each of the `indices` names.
    ///
    /// `table` is [symmetric](Self::alloc), in device or [host](Self::alloc_on_host) memory, and has
    /// rows of `row_len` elements. Its rows are numbered across the rank slots: with `r` rows each,
    /// rank 1 has those from `r` on. The indices are i32 or i64. One that is out of range fails the
    /// buffer with [`BadIndex`](crate::ErrorKind::BadIndex), and one of an inactive rank with
    /// [`Inactive`](crate::ErrorKind::Inactive). Put a [`barrier`](Self::barrier) between any
    /// fetch and any write to the table.
    ///
    /// If [all ranks are mapped](Self::is_all_mapped), no peer takes part. In any other job a
    /// fetch is collective, and needs a workspace; ranks may still differ in how many rows they
    /// take. So a program in which all ranks make each fetch runs on any machine.
    ///
    /// ```
    /// # use elastic_buffer::*;
    /// # let group = Rendezvous::unique_id(0, 1, &UniqueId::new()?).join()?;
    /// # let stream = HostStream::new();
    /// let buffer = ElasticBuffer::builder(&group).host_heap(1 << 20).build(Host::new())?;
    /// let mut table = buffer.alloc_on_host::<i32>(6)?;
    /// buffer.copy_from_host(&[0, 1, 10, 11, 20, 21], &mut table, &stream)?;
    /// buffer.barrier(&stream)?;
    ///
    /// let mut rows = [0; 4];
    /// buffer.fetch(&table, 2, &[2, 0], &mut rows, &stream)?;
    /// assert_eq!(rows, [20, 21, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn fetch<'a>(
        &self,
        table: &(impl Tensor<B> + ?Sized),
        row_len: usize,
        indices: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let stream = call.cudarc();
        self.report(self.epoch_state()?.collectives.fetch(
            [
                &table.borrow_raw(stream),
                &indices.borrow_raw(stream),
                &output.borrow_raw_mut(stream),
            ],
            row_len,
            &call.options,
        ))
    }

    /// A [`fetch`](Self::fetch) on a stream beside the one that needs the rows. Give the result to
    /// [`fetch_wait`](Self::fetch_wait) on that one.
    pub fn fetch_begin<'a>(
        &self,
        table: &(impl Tensor<B> + ?Sized),
        row_len: usize,
        indices: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        call: impl Into<Call<'a, B>>,
    ) -> Result<Fetched> {
        let call = call.into();
        self.fetch(table, row_len, indices, output, call)?;
        let end =
            self.report(self.epoch_state()?.runtime.memory.device.mark(call.options.stream))?;
        Ok(Fetched(ProcessLocal::new(end)))
    }

    /// Makes the stream wait for a fetch. That holds no SM.
    pub fn fetch_wait<'a>(&self, fetched: &Fetched, call: impl Into<Call<'a, B>>) -> Result<()> {
        let stream = call.into().options.stream;
        self.report(fetched.0.get()?.iter().try_for_each(|end| end.precede(stream)))?;
        self.report(self.epoch_state()?.runtime.check_usable())
    }
}
