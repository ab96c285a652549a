//! What the examples share: the choice of back end, and a copy to the CPU.
//!
//! They do their arithmetic on the CPU, so that the same code runs on both back ends. An engine
//! would queue its own kernels on the stream instead, and never wait between the calls.

use std::process::ExitCode;

use elastic_buffer::{
    Backend, Call, Cuda, ElasticBuffer, Element, Group, Host, HostStream, Result, Symmetric,
};

pub type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;
type Run<B> = fn(&Group, B, Call<'_, B>) -> Outcome;

/// Joins the launcher's job, and runs on the back end that the first argument names.
pub fn launch(on_host: Run<Host>, on_gpu: Run<Cuda>) -> ExitCode {
    let outcome = choose(on_host, on_gpu).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn choose(on_host: Run<Host>, on_gpu: Run<Cuda>) -> Outcome {
    match std::env::args().nth(1).as_deref() {
        Some("host") => on_host(&Group::from_env()?, Host::new(), Call::on(&HostStream::new())),
        Some("cuda") => {
            let group = Group::from_env()?;
            let cuda = Cuda::new(group.local_rank())?;
            let stream = cuda.context().new_stream()?;
            on_gpu(&group, cuda, Call::on(&stream))
        }
        _ => Err("name the back end: host or cuda".into()),
    }
}

/// A tensor's values once the stream has run, or the error of an operation that failed.
pub fn read<T: Element + Default, B: Backend>(
    buffer: &ElasticBuffer<B>,
    tensor: &Symmetric<T, B>,
    call: Call<'_, B>,
) -> Result<Vec<T>> {
    let mut values = vec![T::default(); tensor.len()];
    buffer.copy_to_host(tensor, &mut values, call)?;
    buffer.status().map(|()| values)
}
