//! The public interface: `ElasticBuffer` and its calls, `Job` and `Spare`.

mod batch;
mod buffer;
mod builder;
mod call;
mod collectives;
pub mod dict;
mod elastic;
mod fetch;
mod footprint;
mod gather_area;
pub mod inspect;
mod job;
mod moe;
mod pipeline;
mod profiler;
mod registration;
mod settings;
mod spare;
mod state;
mod symmetric;
#[cfg(feature = "unstable")]
mod test_hooks;

pub use self::batch::Batch;
pub use self::buffer::{Channel, ElasticBuffer};
pub use self::builder::{Builder, MAX_BUFFER_RANKS};
pub use self::call::Call;
pub use self::collectives::RmsNorm;
pub use self::elastic::Change;
pub use self::fetch::Fetched;
pub use self::footprint::Footprint;
pub use self::gather_area::GatherArea;
pub use self::job::Job;
pub use self::pipeline::{RecvSlot, SendSlot};
pub use self::profiler::{Annotation, Profiler, Recording};
pub use self::settings::{Moe, Pipeline};
pub use self::spare::{Place, Spare};
pub use self::state::StateCopy;
pub use self::symmetric::{Symmetric, SymmetricView, SymmetricViewMut};
