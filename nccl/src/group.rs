//! Group calls: what a thread queues between `ncclGroupStart` and `ncclGroupEnd`, and its launch.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::Arc;

use crate::comm::Comm;
use crate::error::{Code, Error, Result, guard, guard_code};
use crate::launch::{Collective, Message};
use crate::setup::{self, Setup};

thread_local! {
    /// How many groups the thread has started and not ended.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static QUEUED: RefCell<Queued> = RefCell::default();
}

#[derive(Default)]
struct Queued {
    setups: Vec<Setup>,
    /// In the order of each communicator's first call.
    calls: Vec<Calls>,
    /// The first error of a call in the group, after which none is launched.
    failure: Option<Error>,
}

/// One communicator's calls in a group.
struct Calls {
    comm: Arc<Comm>,
    /// Its [`Rank::id`](crate::comm::Rank::id).
    id: u64,
    collectives: Vec<Collective>,
    messages: Vec<Message>,
}

impl Calls {
    /// The collectives are a launch each, and then the messages are one.
    fn num_launches(&self) -> usize {
        self.collectives.len() + usize::from(!self.messages.is_empty())
    }

    fn launch(&mut self, index: usize) -> Result {
        let rank = self.comm.ready()?;
        match self.collectives.get(index) {
            Some(collective) => collective.launch(rank),
            None => Message::launch_together(&mut self.messages, rank),
        }
    }
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Passes on the outcome of a call, whose error also fails the group that it is in.
#[inline]
pub fn note<T>(outcome: Result<T>) -> Result<T> {
    if let Err(error) = &outcome
        && is_open()
    {
        QUEUED.with_borrow_mut(|queued| _ = queued.failure.get_or_insert_with(|| error.clone()));
    }
    outcome
}

fn queue(comm: &Arc<Comm>, add: impl FnOnce(&mut Calls)) -> Result {
    let id = comm.ready()?.id;
    QUEUED.with_borrow_mut(|Queued { calls, .. }| {
        let known = calls.iter().position(|calls| Arc::ptr_eq(&calls.comm, comm));
        let index = known.unwrap_or_else(|| {
            calls.push(Calls {
                comm: comm.clone(),
                id,
                collectives: Vec::new(),
                messages: Vec::new(),
            });
            calls.len() - 1
        });
        add(&mut calls[index]);
    });
    Ok(())
}

pub fn queue_collective(comm: &Arc<Comm>, collective: Collective) -> Result {
    queue(comm, |calls| calls.collectives.push(collective))
}

pub fn queue_message(comm: &Arc<Comm>, message: Message) -> Result {
    queue(comm, |calls| calls.messages.push(message))
}

/// Runs set-up calls now or, in a group, at its end.
pub fn run_or_queue(setups: Vec<Setup>) -> Result<Code> {
    if !is_open() {
        return setup::run(setups);
    }
    QUEUED.with_borrow_mut(|queued| queued.setups.extend(setups));
    Ok(Code::Success)
}

/// Launches communicator after communicator. Ranks of the same one take turns, since a stream's
/// queue is finite and one rank's kernels end only once the others' have begun.
fn launch_in_turns(all: &mut [Calls]) -> Result {
    for first in 0..all.len() {
        let id = all[first].id;
        if all[..first].iter().any(|earlier| earlier.id == id) {
            continue;
        }
        let ranks = all.iter().filter(|calls| calls.id == id);
        for index in 0..ranks.map(Calls::num_launches).max().unwrap_or(0) {
            let mut ranks = all.iter_mut().filter(|it| it.id == id && index < it.num_launches());
            ranks.try_for_each(|calls| calls.launch(index))?;
        }
    }
    Ok(())
}

/// On the host back end a launch waits for the peers, so each communicator gets a thread.
fn launch_on_threads(all: Vec<Calls>) -> Result {
    let spawn = |calls: Calls| setup::spawn(move || launch_or_refuse(&mut [calls], None));
    setup::join_all(all.into_iter().map(spawn).collect())
}

/// Peers may be waiting for any call that is not launched, so an error fails all the communicators.
fn launch_or_refuse(all: &mut [Calls], failure: Option<Error>) -> Result {
    failure.map_or_else(|| launch_in_turns(all), Err).inspect_err(|error| {
        all.iter().flat_map(|calls| calls.comm.ready()).for_each(|rank| rank.refuse(error));
    })
}

/// Ends the innermost group. The outermost one gives all that is queued.
fn end() -> Result<Option<Queued>> {
    let depth =
        DEPTH.get().checked_sub(1).ok_or_else(|| Error::usage("no group has been started"))?;
    DEPTH.set(depth);
    Ok((depth == 0).then(|| QUEUED.take()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    DEPTH.set(DEPTH.get() + 1);
    Code::Success
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    guard_code("ncclGroupEnd", || {
        let Some(Queued { setups, mut calls, failure }) = end()? else { return Ok(Code::Success) };
        let launched = match &calls[..] {
            [first, _, ..] if first.comm.device.is_host() && failure.is_none() => {
                launch_on_threads(calls)
            }
            _ => launch_or_refuse(&mut calls, failure),
        };
        launched.and(setup::run(setups))
    })
}

/// It ends the group without launching its operations, as NCCL's does, but has no estimate.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(_info: *mut c_void) -> Code {
    guard("ncclGroupSimulateEnd", || {
        end()?.map(|queued| setup::run(queued.setups)).transpose()?;
        Err(Error::usage("simulating a group is not supported, and its operations are dropped"))
    })
}
