//! Registers the caller's own allocations, which peers map so that a collective needs no
//! workspace. Each rank calls `register`, and then all call `commit_registrations`.

use super::Collectives;
use crate::base::{Error, Result};
use crate::device::{CallerMemory, Export, RawTensor, Stream};
use crate::memory::{ChannelId, Import, Region};
use crate::protocol::abi::{MAX_REGISTRATIONS, Registered};
use crate::protocol::{MODEL_TYPES, OpDescriptor, abi};
use crate::runtime::CallOptions;

const CALL: &str = "commit_registrations";

impl Collectives {
    /// Notes the tensor's allocation for the next commit. False if it cannot be registered.
    pub fn register(&self, tensor: RawTensor) -> bool {
        let found = self.runtime.memory.device.allocation_of(tensor);
        let Some(allocation) = found.filter(|_| self.runtime.memory.layout().maps_all_heaps())
        else {
            return false;
        };
        let mut registered = self.runtime.memory.persistent.registered.lock();
        if registered.contains(&Some(allocation)) {
            return true;
        }
        registered.resize(MAX_REGISTRATIONS, None);
        let free = registered.iter_mut().find(|entry| entry.is_none());
        free.map(|entry| *entry = Some(allocation)).is_some()
    }

    pub fn unregister(&self, tensor: RawTensor) {
        for entry in self.runtime.memory.persistent.registered.lock().iter_mut() {
            entry.take_if(|allocation| allocation.holds(tensor));
        }
    }

    /// False if the caller has freed `allocation`, even if another has taken its addresses.
    fn is_allocated(&self, allocation: CallerMemory) -> bool {
        self.runtime.memory.device.allocation_of(allocation.tensor()) == Some(allocation)
    }

    /// A registered tensor's allocation number and its offset in that allocation, packed for a
    /// kernel. A tensor in the heap counts, unless it is marked as symmetric and so needs no location.
    fn registered_location(&self, tensor: RawTensor) -> Option<u64> {
        let memory = &self.runtime.memory;
        let (address, bytes) =
            (memory.at(memory.rank, Region::Heap, 0), memory.layout().sizes.heap_end());
        if !tensor.symmetric && (CallerMemory { address, bytes, id: 0 }).holds(tensor) {
            return Some(abi::registered_location(
                MAX_REGISTRATIONS as u64,
                tensor.address - address,
            ));
        }
        let registered = self.runtime.memory.persistent.registered.lock();
        registered.iter().zip(0u64..).find_map(|(entry, number)| {
            let allocation = entry.filter(|it| it.holds(tensor) && self.is_allocated(*it))?;
            Some(abi::registered_location(number, tensor.address - allocation.address))
        })
    }

    /// The kernel's description of a call's tensors, if they let it skip the workspace. `zero_copy`
    /// gives that call's descriptor and the bytes of its slices.
    pub(super) fn registered(
        &self,
        [input, output]: [RawTensor; 2],
        zero_copy: impl FnOnce() -> (OpDescriptor, usize),
    ) -> Option<Registered> {
        let is_aligned = (input.address | output.address).is_multiple_of(16);
        let input = is_aligned.then(|| self.registered_location(input))??;
        let (output, (descriptor, slice_bytes)) = (self.registered_location(output)?, zero_copy());
        let has_kernel = !descriptor.reduces()
            || (!descriptor.is_general() && MODEL_TYPES.contains(&descriptor.dtype));
        // A reduction would read the peers' tensors.
        let is_faster = !descriptor.reduces() || !self.link.is_slow_to_read();
        let layout = self.runtime.layout();
        (has_kernel && is_faster && layout.is_small_and_mapped()).then(|| Registered {
            mappings: self.runtime.memory.persistent.at(layout.mappings_offset()),
            input,
            output,
            slice_bytes: slice_bytes as u32,
            what: descriptor.bits() as u32,
        })
    }

    /// Maps the peers' registered allocations. This is collective. False, on all ranks, if any
    /// allocation could not be mapped, as in a large buffer none can.
    pub fn commit_registrations(&self, options: &CallOptions<'_>) -> Result<bool> {
        let _one_at_a_time = self.runtime.host_call.lock();
        self.runtime.check_usable()?;
        if self.runtime.layout().sizes.is_large {
            return Ok(false);
        }
        let exports = self.await_idle(options.stream).map(|()| self.export_all());
        let all = self.runtime.membership.all_gather(CALL, exports)?;
        let (rank, mut imports) = (self.runtime.rank(), self.runtime.memory.imports.lock());
        // Every rank is idle, so no kernel uses a mapping that is dropped.
        imports.retain(|import| all.get(import.rank).is_some_and(|it| it.contains(&import.entry)));
        let mut addresses = self.runtime.memory.heap_mappings();
        let mapped = all.iter().try_for_each(|(owner, entries)| {
            entries.iter().try_for_each(|entry| {
                let index = abi::mapping_index(owner as u32, (entry.0 % MAX_REGISTRATIONS) as u64);
                addresses[index as usize] = match owner == rank {
                    true => entry.1.allocation.address,
                    false => self.import(&mut imports, owner, entry)?,
                };
                Ok(())
            })
        });
        let outcome = self.runtime.membership.all_ok(CALL, mapped);
        self.runtime.membership.check()?;
        if let Err(error) = &outcome {
            tracing::warn!(%error, "{}registered tensors go through the workspace", self.log_prefix());
            imports.clear();
            addresses = self.runtime.memory.heap_mappings();
        }
        let persistent = &self.runtime.memory.persistent;
        let written = persistent.write(
            persistent.at(self.runtime.layout().mappings_offset()),
            bytemuck::cast_slice(&addresses),
        );
        written.map(|()| outcome.is_ok()).map_err(|error| self.runtime.membership.fail(error))
    }

    fn log_prefix(&self) -> String {
        self.runtime.membership.control.label().prefix(self.runtime.rank())
    }

    fn await_idle(&self, stream: Stream<'_>) -> Result<()> {
        self.runtime.refuse_capture(stream, CALL)?;
        self.runtime.drain_channel(
            ChannelId::COLLECTIVES,
            CALL,
            self.runtime.membership.status.timeout(),
        )?;
        self.runtime.synchronize(stream)
    }

    /// Exports the registered allocations, each with its number. Forgets those that have been
    /// freed, or cannot be exported.
    fn export_all(&self) -> Vec<(usize, Export)> {
        let prefix = self.log_prefix();
        let mut registered = self.runtime.memory.persistent.registered.lock();
        let export = |(number, entry): (usize, &mut Option<CallerMemory>)| {
            let allocation = entry.take().filter(|&it| self.is_allocated(it))?;
            let warn =
                |error: &Error| tracing::warn!(%error, "{prefix}an allocation is not registered");
            let export = self.runtime.memory.device.export(allocation).inspect_err(warn).ok()?;
            *entry = Some(allocation);
            Some((number, export))
        };
        registered.iter_mut().enumerate().filter_map(export).collect()
    }

    fn import(
        &self,
        imports: &mut Vec<Import>,
        rank: usize,
        entry: &(usize, Export),
    ) -> Result<u64> {
        if let Some(known) = imports.iter().find(|it| it.rank == rank && it.entry == *entry) {
            return Ok(known.mapping.address);
        }
        let mapping = self.runtime.memory.device.import(&entry.1)?;
        let address = mapping.address;
        imports.push(Import { rank, entry: entry.clone(), mapping });
        Ok(address)
    }
}
