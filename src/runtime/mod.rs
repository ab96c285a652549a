//! What all operations share: admitting a call, ordering it on its channel, launching and waiting.

mod history;
mod launch;
mod launch_log;
pub(crate) mod tensor_checks;

pub(crate) use self::history::CallHistory;
pub use self::history::{CallState, PastCall};
pub(crate) use self::launch::{CallOptions, CheckedCall, PlanInputs, Runtime};
pub(crate) use self::launch_log::Launch;
