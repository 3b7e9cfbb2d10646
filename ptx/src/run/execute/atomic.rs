//! `atom`, `red` and `mbarrier`. The lanes take their turns from the lowest.

use super::Executor;
use super::access::Target;
use super::request::{Request, addresses};
use crate::run::address::Storage;
use crate::run::block::Mbarrier;
use crate::run::code::{Atomic, MbarrierOperation, Pointer, Value};
use crate::run::memory::Direction;
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{Mask, Registers, lanes_of};
use crate::syntax::Space;

/// The most arrivals that a phase of an `mbarrier` can expect.
const MAX_ARRIVALS: u32 = (1 << 20) - 1;

fn invalid(lane: usize, text: impl Into<String>) -> Box<Fault> {
    Fault::new(ProblemKind::InvalidOperand, text).in_lane(lane)
}

impl Executor<'_, '_> {
    pub(super) fn atomic(
        &mut self,
        atomic: &Atomic,
        lanes: Mask,
        registers: &mut Registers,
    ) -> Faulting<()> {
        let size = atomic.combine.element.size() as usize;
        let request = Request {
            lanes,
            addresses: &addresses(registers, atomic.address),
            storage: atomic.address.storage,
            bytes: size * atomic.elements.len(),
            is_strong: true,
        };
        let synchronizes = atomic.synchronizes || self.block.has_fenced;
        if synchronizes {
            self.publish();
        }
        for lane in lanes_of(lanes) {
            let mut target = request.target(lane);
            self.check_alignment(target, request.bytes, Direction::Write)?;
            let space = match target.storage {
                Storage::Global => Space::Global,
                Storage::Shared => Space::Shared,
                Storage::Private => return Err(invalid(lane, "it uses an atomic on local memory")),
            };
            for element in &atomic.elements {
                let mut bytes = [0; 16];
                if atomic.overwrites && space == Space::Global {
                    let read = self.machine.global.read(target.address, &mut bytes[..size]);
                    read.map_err(|fault| fault.in_lane(lane))?;
                } else {
                    self.read(target, &mut bytes[..size])?;
                }
                let old = u128::from_le_bytes(bytes);
                let operand = |value: Value| registers.lane(value.slot, value.rows, lane);
                let second = element.second.map_or(0, operand);
                let new = atomic.combine.apply(space, old, operand(element.first), second);
                let new_bytes = &new.to_le_bytes()[..size];
                if space == Space::Shared && atomic.combine.has_second_operand() {
                    self.write_shared(target, new_bytes, true);
                } else {
                    self.write(target, new_bytes)?;
                }
                if let Some(result) = element.result {
                    registers.set_lane(result.slot, result.rows, lane, old);
                    self.has_polled |= new == old;
                }
                target.address = target.address.wrapping_add(size as u64);
            }
        }
        if synchronizes {
            self.observe();
        }
        Ok(())
    }

    pub(super) fn mbarrier(
        &mut self,
        address: Pointer,
        operation: &MbarrierOperation,
        lanes: Mask,
        registers: &mut Registers,
    ) -> Faulting<()> {
        let addresses = addresses(registers, address);
        for lane in lanes_of(lanes) {
            let (address, storage) = (addresses[lane], Storage::of_generic(addresses[lane]));
            if storage != Storage::Shared {
                return Err(invalid(lane, "it uses an `mbarrier` outside shared memory"));
            }
            let target = Target { lane, address, storage, is_strong: true };
            self.check_alignment(target, size_of::<u64>(), Direction::Write)?;
            self.check_shared(target, size_of::<u64>(), Direction::Write)?;
            self.mbarrier_in_lane(address as u32, operation, lane, registers)?;
        }
        Ok(())
    }

    fn mbarrier_in_lane(
        &mut self,
        address: u32,
        operation: &MbarrierOperation,
        lane: usize,
        registers: &mut Registers,
    ) -> Faulting<()> {
        match *operation {
            MbarrierOperation::Initialize { count } => {
                let expected = registers.row(count)[lane];
                if !(1..=MAX_ARRIVALS).contains(&expected) {
                    return Err(invalid(lane, format!("an `mbarrier` cannot expect {expected}")));
                }
                let fresh = Mbarrier { expected, pending: expected, ..Mbarrier::default() };
                self.block.mbarriers.insert(address, fresh);
            }
            MbarrierOperation::Invalidate => {
                self.block.mbarriers.remove(&address);
            }
            MbarrierOperation::Arrive { state, count, drops_out } => {
                let phase = self.arrive_at(address, lane, registers.row(count)[lane], drops_out)?;
                registers.set_lane(state, 2, lane, phase.into());
            }
            MbarrierOperation::ArriveAfterCopies { counts } => {
                self.complete_copies(1 << lane, None)?;
                self.arrive_at(address, lane, counts.into(), false)?;
            }
            MbarrierOperation::Test { result, phase } => {
                let barrier =
                    self.block.mbarriers.get(&address).ok_or_else(|| uninitialized(lane))?;
                let is_over = (barrier.phase ^ registers.row(phase)[lane]) & 1 != 0;
                if is_over {
                    self.block.shared.races.acquire(self.warp.index, &barrier.completed);
                }
                self.has_polled |= !is_over;
                registers.set_predicate(result, 1 << lane, Mask::from(is_over) << lane);
            }
        }
        Ok(())
    }

    /// Counts arrivals at an `mbarrier`. Returns the phase that they were in.
    fn arrive_at(
        &mut self,
        address: u32,
        lane: usize,
        count: u32,
        drops_out: bool,
    ) -> Faulting<u32> {
        let barrier = self.block.mbarriers.get_mut(&address).ok_or_else(|| uninitialized(lane))?;
        let Mbarrier { phase, pending, .. } = *barrier;
        if count > pending {
            let text = format!("it arrives {count} times at an `mbarrier` that expects {pending}");
            return Err(invalid(lane, text));
        }
        self.block.shared.races.release(self.warp.index, &mut barrier.arrived);
        barrier.pending -= count;
        if drops_out {
            barrier.expected -= count;
        }
        if barrier.pending == 0 {
            barrier.pending = barrier.expected;
            barrier.phase = phase.wrapping_add(1);
            barrier.completed = barrier.arrived;
        }
        Ok(phase)
    }
}

fn uninitialized(lane: usize) -> Box<Fault> {
    invalid(lane, "it uses an `mbarrier` that has not been initialized")
}
