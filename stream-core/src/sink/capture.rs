//! Adding an operation to a capture of the driver's.

use stream_core_ranges::{Position, label_access};

use super::entry::Entry;
use super::recording::{Handover, Log, Member};
use crate::Result;
use crate::backend::NodeWork;
use crate::base::{Arc, log_failure};
use crate::driver::EventHandle;
use crate::hub::MemoryId;
use crate::memory::{Allocation, Backing, Block, NeedsBlock, Request, Use};
use crate::op::{Kind, Op, Part};
use crate::queue::GraphEvent;

/// An entered stream that the driver is capturing.
pub(super) struct CaptureSink<'a> {
    pub(super) entry: &'a Entry<'a>,
    pub(super) member: &'a Member,
}

impl CaptureSink<'_> {
    pub(super) fn submit(&self, op: &mut Op<'_>) -> Result<()> {
        let Self { entry, member } = *self;
        if !entry.admit(op)? {
            return Ok(());
        }
        let is_timed = entry.runtime.hub.is_active() && !matches!(op.kind, Kind::Record(_));
        let start = if is_timed { self.record_span_event() } else { None };
        self.retain(op)?;
        // The work is logged after the driver has it, so that no point claims work that its event
        // lacks. That is done also if a closure fails or panics.
        let Op { name, uses, .. } = *op;
        let work = scopeguard::guard((), |()| self.log_work(name, uses));
        // SAFETY: `op` is valid, and the graph keeps all that it needs.
        unsafe { op.issue(&entry.handle, true) }?;
        drop(work);
        entry.report(op);
        if let Some(start) = start
            && let Some(end) = self.record_span_event()
        {
            member.recording.edit_unless_ended(|log| {
                if let Some(spans) = &mut log.spans {
                    spans.add(op, entry.call.location, [start, end]);
                }
            });
        }
        if let Some(input) = entry.report_input(op) {
            // If this fails, the input is in use until the whole launch ends.
            member
                .recording
                .edit_unless_ended(|log| log_failure(self.record_end_of_input(log, input)));
        }
        Ok(())
    }

    /// Enters an operation in the capture's topology.
    fn log_work(&self, name: &str, uses: &[Use<'_>]) {
        let Member { recording, index } = self.member;
        recording.edit_unless_ended(|log| {
            let epoch = log.topology.add_work(*index, |label| {
                label.push_str(name);
                for used in uses {
                    label_access(label, used.region.name.as_deref(), used.read, used.write);
                }
            });
            for used in uses {
                if let Some(origin) = used.origin_in(recording.id) {
                    log.temporaries.placer.add_use(origin.index, epoch);
                }
            }
        });
    }

    /// Makes the graph keep all that `op` needs.
    fn retain(&self, op: &mut Op<'_>) -> Result<()> {
        let Self { entry, member: Member { recording, .. } } = *self;
        let allocations = op.uses.iter().filter_map(|used| match &used.region.backing {
            Backing::Device(allocation) => Some(allocation),
            _ => None,
        });
        recording.edit(entry.call.op, |log| {
            log.retained.add_op(entry.call.op, op, recording.is_foreign())?;
            Use::track_shared_blocks(op.uses, recording.id);
            if let Some(launch) = op.launch() {
                log.retained.add_code(&launch.function.code);
            }
            for allocation in allocations.clone() {
                match &allocation.origin {
                    Some(origin) if origin.graph == recording.id => {
                        self.wait_for_memory(log, origin.index)?
                    }
                    _ => log.retained.add_allocation(allocation),
                }
            }
            Ok(())
        })?;
        // Another library's launches are not seen, so they cannot be made to wait for memory.
        if recording.is_foreign() {
            for allocation in allocations {
                allocation.block.wait_until_ready()?;
            }
        }
        Ok(())
    }

    /// Allocates a buffer of the capture, unless that needs a block which is not `new_block`.
    pub(super) fn try_allocate(
        &self,
        bytes: usize,
        new_block: &mut Option<Arc<Block>>,
    ) -> Result<Result<Arc<Allocation>, NeedsBlock>> {
        let Self { entry, member: &Member { ref recording, index: stream } } = *self;
        recording.edit(entry.call.op, |log| {
            let position = Some(Position { stream, clock: log.clocks.of(&log.topology, stream) });
            let request = Request {
                bytes,
                graph: recording.id,
                is_foreign: recording.is_foreign(),
                position,
            };
            let blocks = &mut log.retained.own_memory;
            let place = match log.temporaries.find_place(&request, blocks, new_block) {
                Ok(place) => place,
                Err(needs_block) => return Ok(Err(needs_block)),
            };
            if !place.earlier_uses.is_empty() {
                let event = EventHandle::plain(entry.context())?;
                entry.handle.record(entry.call.op, &event)?;
                let point = log.topology.add_record(stream);
                let handover = Handover { earlier_uses: place.earlier_uses.clone(), point, event };
                log.handovers.insert(log.temporaries.next_index(), handover);
            }
            Ok(Ok(log.temporaries.allocate(&request, place, blocks)))
        })
    }

    /// Orders the stream after the earlier uses of the memory of one of the capture's allocations.
    fn wait_for_memory(&self, log: &mut Log, allocation: usize) -> Result<()> {
        let Self { entry, member } = *self;
        if let Some(handover) = log.handovers.get(&allocation)
            && !log.clocks.of(&log.topology, member.index).covers(&handover.earlier_uses)
        {
            entry.wait(entry.call.op, &handover.event)?;
            log.topology.add_wait(member.index, handover.point);
        }
        Ok(())
    }

    /// Adds a timed event to the graph, if a timeline sees inside it, and returns the event's place.
    fn record_span_event(&self) -> Option<usize> {
        self.member.recording.edit_unless_ended(|log| {
            let events = &mut log.spans.as_mut()?.events;
            let event = log_failure(EventHandle::timed(self.entry.context()))?;
            // SAFETY: the stream is in the capture, whose graph keeps the event.
            log_failure(unsafe { self.entry.handle.queue(NodeWork::Record(event.raw)) })?;
            events.push(event);
            Some(events.len() - 1)
        })
    }

    /// Adds an event after a copy from `input`. The log is locked meanwhile, so that threads which share
    /// the stream list its events in their order.
    fn record_end_of_input(&self, log: &mut Log, input: MemoryId) -> Result<()> {
        let Self { entry, member } = *self;
        let event = GraphEvent::new(&entry.runtime, EventHandle::plain(entry.context())?, None);
        log.retained.parts.push(Part::Event(event.clone()));
        // SAFETY: the stream is in the capture, whose graph keeps the event.
        unsafe { entry.handle.queue(NodeWork::Record(event.handle.raw)) }?;
        log.retained.pinned_uses.end_copy_at(input, member.index, event);
        Ok(())
    }
}
