//! The `messages` suite: random dictionaries go round the ring and are broadcast, by blocking and
//! non-blocking calls. A receiver draws what its sender drew, and compares.

use elastic_buffer::dict::{Array, Dict, Object, Value};
use elastic_buffer::{Backend, Call, DType, ElasticBuffer};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::profile::Profile;
use crate::reference::data::{Rng, random_bytes, rng};
use crate::stress::session::{Prepared, Session};

const DTYPES: [DType; 7] =
    [DType::BF16, DType::F32, DType::I64, DType::I8, DType::U8, DType::Bool, DType::F8E4M3];
/// A tensor's data starts in the pool at a multiple of 8 bytes below this.
const SLACK: usize = 1 << 14;
const BATCH: usize = 8;

pub(super) fn slot_bytes(profile: &Profile) -> usize {
    profile.message_bytes().max(64)
}

struct Suite<'s, B> {
    session: &'s Session<'s>,
    buffer: &'s ElasticBuffer<B>,
    call: Call<'s, B>,
    pool: Span,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let pool = session.device.alloc((3 * slot_bytes(session.profile)).min(8 << 20) + SLACK)?;
    with_backend!(session.buffer, |buffer, call| {
        let suite = Suite { session, buffer, call, pool };
        Ok(Box::new(move |seed| suite.round(seed)))
    })
}

/// The tensors of a value, in order.
fn arrays<'v, B>(value: &'v Value<B>, found: &mut Vec<&'v Array<B>>) {
    match value {
        Value::Array(array) => found.push(array),
        Value::List(items) => items.iter().for_each(|item| arrays(item, found)),
        Value::Dict(dict) => dict.iter().for_each(|(_, item)| arrays(item, found)),
        _ => {}
    }
}

fn span_of<B: Backend>(array: &Array<B>) -> Span {
    let bytes = array.shape().iter().product::<usize>() * array.dtype().size();
    // SAFETY: the suite keeps its dictionaries until the stream has run.
    unsafe { Span::new(array.as_ptr().cast(), bytes, false) }
}

impl<B: Backend> Suite<'_, B> {
    fn round(&self, seed: u64) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        device.upload(self.pool, &random_bytes(seed, self.pool.bytes))?;
        let shared = &mut rng(seed, "dictionaries", 0);
        for first in (0..profile.num_dicts).step_by(BATCH) {
            let steps = first..profile.num_dicts.min(first + BATCH);
            let kept = steps.map(|step| self.step(step, shared)).collect::<Result<Vec<_>>>()?;
            self.session
                .finish_checks(&|id| format!("a tensor of {}: {:?}", kept[id].0, kept[id].1))?;
        }
        Ok(())
    }

    fn dict(&self, rng: &mut Rng, depth: usize) -> Result<Dict<B>> {
        (0..rng.random_range(0..6))
            .map(|key| Ok((format!("{}-{key}", rng.random::<char>()), self.value(rng, depth)?)))
            .collect()
    }

    fn value(&self, rng: &mut Rng, depth: usize) -> Result<Value<B>> {
        let size = |rng: &mut Rng, most: usize| {
            rng.random_range(0..=most) >> rng.random_range(0..=most.ilog2())
        };
        Ok(match rng.random_range(0..if depth < 3 { 12 } else { 10 }) {
            0 => Value::Null,
            1 => rng.random::<bool>().into(),
            2 => rng.random::<i64>().into(),
            3 => rng.random::<f64>().into(),
            4 => (0..size(rng, 9000)).map(|_| rng.random::<char>()).collect::<String>().into(),
            5 => Object::new(&(
                rng.random::<u128>(),
                vec![Some(rng.random::<f32>()); size(rng, 99)],
            ))?
            .into(),
            6 => {
                let bytes = random_bytes(rng.random(), size(rng, 300_000));
                let shape = [bytes.len()];
                Array::host(bytes, &shape)?.into()
            }
            7..10 => {
                let (dtype, rows) =
                    (*DTYPES.choose(rng).unwrap_or(&DType::U8), rng.random_range(1..5));
                let shape = [rows, size(rng, self.pool.bytes - SLACK) / rows / dtype.size()];
                let span = self
                    .pool
                    .part(8 * rng.random_range(0..SLACK / 8), rows * shape[1] * dtype.size());
                Array::device(span.tensor(dtype), &shape)?.into()
            }
            10 => Value::List(
                (0..rng.random_range(0..4))
                    .map(|_| self.value(rng, depth + 1))
                    .collect::<Result<_>>()?,
            ),
            _ => self.dict(rng, depth + 1)?.into(),
        })
    }

    fn step(&self, step: usize, shared: &mut Rng) -> Result<(String, Value<B>)> {
        let Self { buffer, call, .. } = *self;
        let (rank, n) = (buffer.rank(), buffer.num_ranks());
        let (seed, form, root) =
            (shared.random(), shared.random_range(0..5), shared.random_range(0..n));
        let of = |rank: usize| self.dict(&mut rng(seed, "dictionary", rank as u64), 0);
        let (next, previous) = ((rank + 1) % n, (rank + n - 1) % n);
        let (received, from) = match form {
            0 => (buffer.broadcast_dict(Some(&of(rank)?), root, call)?, root),
            1 => (buffer.ibroadcast_dict(Some(of(rank)?), root, call)?.into_dict()?, root),
            // Blocking calls need one rank that receives first.
            2 if n > 1 && rank == root => {
                let received = buffer.recv_dict(previous, call)?;
                buffer.send_dict(&of(rank)?, next, call).map(|()| (received, previous))?
            }
            2 if n > 1 => {
                buffer.send_dict(&of(rank)?, next, call)?;
                (buffer.recv_dict(previous, call)?, previous)
            }
            3 => {
                drop(buffer.isend_dict(of(rank)?, next, call)?);
                (buffer.irecv_dict(previous, call)?.into_dict()?, previous)
            }
            _ => {
                let receiving = buffer.irecv_dict(previous, call)?;
                buffer.isend_dict(of(rank)?, next, call)?.wait()?;
                (receiving.into_dict()?, previous)
            }
        };
        self.session.count(if form < 2 { "broadcast_dict" } else { "send_dict" }, 1);
        let (received, expected) = (received.into(), of(from)?.into());
        let name = format!("dictionary {step} from {}", self.session.topology.name(from));
        self.compare((step, &name), &received, &expected).map(|()| (name, received))
    }

    fn compare(
        &self,
        (step, name): (usize, &str),
        received: &Value<B>,
        expected: &Value<B>,
    ) -> Result<()> {
        let host = self.session.host();
        let wrong = |what: String| {
            self.session.stats.borrow_mut().mismatches += 1;
            Err(Error::Failed(format!("wrong data on {host} in {name}: {what}")))
        };
        // The `Debug` form shows every key, value, shape and type, in order.
        let texts = [received, expected].map(|dict| format!("{dict:?}"));
        if texts[0] != texts[1] {
            return wrong(format!("{:.300} should be {:.300}", texts[0], texts[1]));
        }
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        arrays(received, &mut ours);
        arrays(expected, &mut theirs);
        // A broadcast's root gets its own tensors back, which proves nothing.
        let pairs =
            ours.into_iter().zip(theirs).filter(|(ours, theirs)| ours.as_ptr() != theirs.as_ptr());
        for (ours, theirs) in pairs {
            if !ours.is_on_host() {
                self.session.check(span_of(ours), span_of(theirs), step % BATCH)?;
            } else if ours.as_slice::<u8>()? == theirs.as_slice::<u8>()? {
                self.session.stats.borrow_mut().bytes_verified += span_of(ours).bytes as u64;
            } else {
                return wrong(format!("{ours:?}"));
            }
        }
        Ok(())
    }
}
