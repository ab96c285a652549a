//! Runs the calls that wait on the CPU for other ranks: making communicators and windows.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::{Builder, JoinHandle};

use crate::comm::Comm;
use crate::error::{Code, Error, Result, catch};

/// One such call.
pub struct Setup {
    /// The communicator that the call was made on, or else the one that it makes.
    pub comm: Arc<Comm>,
    /// The call returns `InProgress` at once, and `ncclCommGetAsyncError` gives its outcome.
    pub in_background: bool,
    pub work: Box<dyn FnOnce() -> Result + Send>,
}

/// Runs each communicator's calls in order, and those of different communicators together, since
/// they may be ranks that wait for each other.
pub fn run(setups: Vec<Setup>) -> Result<Code> {
    let mut by_comm: Vec<Vec<Setup>> = Vec::new();
    for setup in setups {
        match by_comm.iter_mut().find(|known| Arc::ptr_eq(&known[0].comm, &setup.comm)) {
            Some(known) => known.push(setup),
            None => by_comm.push(vec![setup]),
        }
    }
    let (mut code, mut threads) = (Code::Success, Vec::new());
    for setups in by_comm {
        let comm = setups[0].comm.clone();
        let in_background = setups.iter().all(|setup| setup.in_background);
        // Each runs, whatever became of the one before, so that no communicator stays in progress.
        let work = || setups.into_iter().map(|setup| catch(setup.work)).fold(Ok(()), Result::and);
        if !in_background {
            threads.push(spawn(work));
            continue;
        }
        comm.in_progress.fetch_add(1, Relaxed);
        let theirs = comm.clone();
        let finish = |comm: &Comm, outcome: Result| {
            outcome.err().into_iter().for_each(|error| _ = comm.failure.set(error));
            comm.in_progress.fetch_sub(1, Release); // pairs with `Comm::is_in_progress`
        };
        let started = spawn(move || {
            finish(&theirs, work());
            Ok(())
        });
        started.map(drop).inspect_err(|error| finish(&comm, Err(error.clone())))?;
        code = Code::InProgress;
    }
    join_all(threads).map(|()| code)
}

/// Runs `work` on a thread of its own.
pub fn spawn(work: impl FnOnce() -> Result + Send + 'static) -> Result<JoinHandle<Result>> {
    let thread = Builder::new().name("ebuf-nccl".into()).spawn(|| catch(work));
    thread.map_err(|error| Error::system(format!("cannot start a thread: {error}")))
}

/// Waits for all the threads, and gives the first error.
pub fn join_all(threads: Vec<Result<JoinHandle<Result>>>) -> Result {
    let join = |thread: Result<JoinHandle<Result>>| {
        thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    };
    threads.into_iter().map(join).fold(Ok(()), Result::and)
}
