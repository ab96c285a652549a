//! Python's objects, as dictionaries: a pickle, and the bytes of each device tensor that it names.

use std::sync::{Arc, Mutex};

use elastic_buffer::dict::{Array, Dict, Pending};
use elastic_buffer::{Backend, Cuda, ElasticBuffer, Host, Result};
use pyo3::prelude::*;

use crate::arguments::Options;
use crate::buffer::{AnyBuffer, Buffer, Either, on};
use crate::error::{OrRaise, invalid};
use crate::tensors::Raw;
use crate::waiting::lock;

const PICKLE: &str = "pickle";

/// A pickle, and its tensors.
type Parts = (Vec<u8>, Vec<Raw>);

/// What a call does: it has a peer, or with `is_broadcast` a root. Only a sender has parts.
#[derive(FromPyObject)]
struct Transfer(Option<Parts>, usize, bool);

fn to_dict<B>((pickle, tensors): Parts) -> Result<Dict<B>> {
    let (mut dict, shape) = (Dict::new(), [pickle.len()]);
    dict.insert(PICKLE, Array::host(pickle, &shape)?);
    for (index, raw) in tensors.into_iter().enumerate() {
        dict.insert(index.to_string(), Array::device(raw.tensor, &raw.shape)?);
    }
    Ok(dict)
}

impl Transfer {
    fn run<B: Backend>(self, buffer: &ElasticBuffer<B>, options: Options) -> Result<Dict<B>> {
        let (Self(parts, rank, is_broadcast), call) = (self, options.call());
        match parts.map(to_dict).transpose()? {
            dict if is_broadcast => buffer.broadcast_dict(dict.as_ref(), rank, call),
            Some(dict) => buffer.send_dict(&dict, rank, call).map(|()| dict),
            None => buffer.recv_dict(rank, call),
        }
    }

    fn start<B: Backend>(
        self,
        buffer: &ElasticBuffer<B>,
        options: Options,
    ) -> Result<Pending<'static, B>> {
        let (Self(parts, rank, is_broadcast), call) = (self, options.call());
        match parts.map(to_dict).transpose()? {
            dict if is_broadcast => buffer.ibroadcast_dict(dict, rank, call),
            Some(dict) => buffer.isend_dict(dict, rank, call),
            None => buffer.irecv_dict(rank, call),
        }
    }
}

/// A dictionary that has been sent or received. Dropping it frees the received tensors at once.
#[pyclass(frozen)]
pub struct Message(Either<Dict<Host>, Dict<Cuda>>);

/// The pickle, and the address and the bytes of each tensor.
type Contents<'a> = (&'a [u8], Vec<(usize, usize)>);

fn contents<B>(dict: &Dict<B>) -> PyResult<Contents<'_>> {
    let foreign = || invalid("the message is a dictionary that Python has not sent".into());
    let tensors = (0..).map_while(|index: usize| dict.array(&index.to_string())).map(|array| {
        (array.as_ptr().addr(), array.shape().iter().product::<usize>() * array.dtype().size())
    });
    Ok((dict.array(PICKLE).ok_or_else(foreign)?.as_slice().or_raise()?, tensors.collect()))
}

#[pymethods]
impl Message {
    fn contents(&self) -> PyResult<Contents<'_>> {
        on!(&self.0, |dict| contents(dict))
    }
}

/// A call that runs on a thread of the library's.
#[pyclass(frozen)]
pub struct PendingMessage(Arc<Mutex<Either<Pending<'static, Host>, Pending<'static, Cuda>>>>);

#[pymethods]
impl PendingMessage {
    /// False also while another thread waits for it.
    fn is_done(&self) -> bool {
        self.0.try_lock().is_ok_and(|pending| on!(&*pending, |it| it.is_done()))
    }
}

#[pymethods]
impl Buffer {
    fn transfer_object(
        &self,
        py: Python<'_>,
        transfer: Transfer,
        options: Options,
    ) -> PyResult<Message> {
        let run = move |either: &AnyBuffer| match either {
            Either::Host(it) => transfer.run(it, options).map(Either::Host),
            Either::Cuda(it) => transfer.run(it, options).map(Either::Cuda),
        };
        self.wait_collective(py, run).map(Message)
    }

    fn start_object(
        &self,
        py: Python<'_>,
        transfer: Transfer,
        options: Options,
    ) -> PyResult<PendingMessage> {
        let start = move |either: &AnyBuffer| match either {
            Either::Host(it) => transfer.start(it, options).map(Either::Host),
            Either::Cuda(it) => transfer.start(it, options).map(Either::Cuda),
        };
        Ok(PendingMessage(Arc::new(Mutex::new(self.wait_collective(py, start)?))))
    }

    fn await_object(&self, py: Python<'_>, pending: &PendingMessage) -> PyResult<Message> {
        let pending = pending.0.clone();
        let wait = move |_: &AnyBuffer| match &mut *lock(&pending) {
            Either::Host(it) => it.wait().cloned().map(Either::Host),
            Either::Cuda(it) => it.wait().cloned().map(Either::Cuda),
        };
        self.wait_collective(py, wait).map(Message)
    }
}
