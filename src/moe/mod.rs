//! Dispatch and combine: tokens go to the ranks that have their experts, and the results come back.
//!
//! ```
//! use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
//! # use elastic_buffer::*;
//! # let group = Rendezvous::unique_id(0, 1, &UniqueId::new()?).join()?;
//! # let stream = HostStream::new();
//! const HIDDEN: usize = 2;
//! let buffer = ElasticBuffer::builder(&group).moe(Moe::new(16, 4 * HIDDEN)).build(Host::new())?;
//!
//! // Two tokens, each with two of four experts.
//! let (x, ids, weights) = ([1f32, 2.0, 10.0, 20.0], [0, 3, 3, -1], [0.25f32, 0.5, 2.0, 0.0]);
//! let routing = Routing::new(2, 4, 2).grouped(1);
//! let mut handle = vec![0i32; buffer.moe_handle_len(&routing)?];
//! let most = buffer.moe_max_rows(&routing)?;
//! let (mut rows, mut row_weights) = (vec![0f32; most * HIDDEN], vec![0f32; most]);
//!
//! let input = DispatchIn::new(&x, HIDDEN).ids(&ids).weights(&weights);
//! let output = DispatchOut::new(&mut rows, HIDDEN).weights(&mut row_weights);
//! buffer.dispatch(&routing, &mut handle, input, output, &stream)?;
//! assert_eq!(buffer.dispatch_counts(&routing, &mut handle, &stream)?.for_expert, [1, 0, 0, 2]);
//!
//! // The experts work on `rows` here.
//! let mut y = [0f32; 4];
//! let input = CombineIn::new(&rows, HIDDEN).weights(&row_weights);
//! buffer.combine(&routing, &handle, input, CombineOut::new(&mut y, HIDDEN), &stream)?;
//! assert_eq!(y, [0.75, 1.5, 20.0, 40.0]);
//! # Ok::<(), Error>(())
//! ```
//!
//! The *handle* is a tensor of `i32` on the device, in which a dispatch keeps its routing. Any
//! tensor may be longer than the call needs. All calls but `dispatch_counts` are collective: a
//! refusal on one rank ends the epoch on all. A handle is good until then.

// The kernels are in `cuda/moe/`. The files here:
// - `tensors`: the public builders that collect a call's tensors.
// - `routing`: the public `Routing`, its checked `Plan`, and the layout of the handle.
// - `operands`: the checks of a call's tensors.
// - `dispatch`, `combine`: the arguments and the kernels of each half.
// - `launch`: `MoeCalls`, and the launch of the halves. Start here.
mod combine;
mod dispatch;
mod launch;
mod operands;
mod routing;
mod tensors;

pub(crate) use self::launch::MoeCalls;
pub(crate) use self::operands::Operands;
pub use self::routing::{Counts, Routing};
pub(crate) use self::tensors::Borrowed;
pub use self::tensors::{CombineIn, CombineOut, DispatchIn, DispatchOut, ScaleOrder, Scaling};
