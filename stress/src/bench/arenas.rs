//! The memory that timed operations work on, and its contents.

use serde::Serialize;

use super::baseline::Baseline;
use crate::harness::buffer::{Allocation, Buffer};
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::Result;

/// The arenas' contents repeat after this many bytes, which is a multiple of no tensor's stride.
pub(super) const PERIOD: usize = 16 * 65_521;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Memory {
    #[default]
    Plain,
    Symmetric,
    /// The host heap, which has no arena.
    Host,
}

/// Memory for many inputs, and for as many outputs.
#[derive(Clone, Copy)]
pub(super) struct Arena {
    pub inputs: Span,
    pub outputs: Span,
}

/// Tensors of one size that a run's operations take in turn, so that none is found in a cache.
#[derive(Clone, Copy)]
pub(super) struct Rotation {
    arena: Arena,
    bytes: usize,
    count: usize,
    /// The offset and size of the part of each output that an operation writes.
    written: (usize, usize),
    restored: Option<Span>,
}

impl Arena {
    fn halves(whole: Span) -> Self {
        let half = whole.bytes / 2;
        Self { inputs: whole.part(0, half), outputs: whole.part(half, half) }
    }

    pub fn rotation(self, bytes: usize, operations: usize) -> Rotation {
        let capacity = self.inputs.bytes / bytes.max(1).next_multiple_of(ALIGNMENT);
        Rotation {
            arena: self,
            bytes,
            count: operations.min(capacity),
            written: (0, bytes),
            restored: None,
        }
    }
}

impl Rotation {
    pub fn writing(self, offset: usize, bytes: usize) -> Self {
        Self { written: (offset, bytes), ..self }
    }

    /// Adds memory that the operations modify. `restore` resets it to the inputs before each
    /// sample.
    pub fn restoring(self, span: Span) -> Self {
        Self { restored: Some(span.part(0, self.count * self.bytes)), ..self }
    }

    pub fn restore(&self, device: &dyn TestDevice) -> Result<()> {
        self.restored.map_or(Ok(()), |span| device.fill(span, Some(self.arena.inputs)))
    }

    fn offset(&self, turn: usize) -> usize {
        turn % self.count * self.bytes.next_multiple_of(ALIGNMENT)
    }

    pub fn input(&self, turn: usize) -> Span {
        self.arena.inputs.part(self.offset(turn), self.bytes)
    }

    pub fn output(&self, turn: usize) -> Span {
        self.arena.outputs.part(self.offset(turn), self.bytes)
    }

    /// The written parts of the outputs, each with its offset in the arena.
    pub fn outputs(&self) -> Vec<(Span, usize)> {
        let (offset, bytes) = self.written;
        if bytes == self.bytes && bytes.is_multiple_of(ALIGNMENT) {
            return vec![(self.arena.outputs.part(0, self.count * self.bytes), 0)];
        }
        (0..self.count)
            .map(|turn| (self.output(turn).part(offset, bytes), self.offset(turn) + offset))
            .collect()
    }
}

/// A rank's arenas in each kind of memory. `load` fills them before a benchmark.
pub(super) struct Arenas {
    pub plain: Arena,
    symmetric: Arena,
    /// The baseline's own symmetric memory (an NCCL window), if it has any.
    window: Option<Arena>,
    /// The bytes that the outputs must hold after a run.
    pub expected: Span,
    _owner: Allocation,
}

impl Arenas {
    pub fn bytes_for(device: &dyn TestDevice, largest_tensor: usize) -> usize {
        (2 * largest_tensor.next_multiple_of(ALIGNMENT))
            .max(device.past_cache_bytes())
            .next_multiple_of(2 << 20)
    }

    /// Allocates arenas of `bytes`. The collective allocations come first, so that a rank whose
    /// local allocation fails misses none of them.
    pub fn new(
        device: &dyn TestDevice,
        buffer: &Buffer<'_>,
        baseline: Option<&dyn Baseline>,
        bytes: usize,
    ) -> Result<Self> {
        let _owner = buffer.alloc(2 * bytes)?;
        let symmetric = Arena::halves(_owner.span());
        let window = baseline
            .map(|baseline| baseline.window(2 * bytes))
            .transpose()?
            .flatten()
            .map(Arena::halves);
        let (plain, expected) = (Arena::halves(device.alloc(2 * bytes)?), device.alloc(bytes)?);
        Ok(Self { plain, symmetric, window, expected, _owner })
    }

    /// Our arena in that kind of memory, and the baseline's if it has one.
    pub fn of(&self, memory: Memory) -> (Arena, Option<Arena>) {
        match memory {
            Memory::Plain | Memory::Host => (self.plain, Some(self.plain)),
            Memory::Symmetric => (self.symmetric, self.window),
        }
    }

    /// Fills all inputs with repeats of `input`, and the expected bytes with repeats of `expected`.
    pub fn load(&self, device: &dyn TestDevice, input: &[u8], expected: &[u8]) -> Result<()> {
        for (span, period) in [(self.plain.inputs, input), (self.expected, expected)] {
            device.upload(span, period)?;
            let mut filled = period.len();
            while filled < span.bytes {
                device.fill(span.part(filled, filled.min(span.bytes - filled)), Some(span))?;
                filled *= 2;
            }
        }
        let mut others = [self.symmetric].into_iter().chain(self.window);
        others.try_for_each(|arena| device.fill(arena.inputs, Some(self.plain.inputs)))
    }
}
