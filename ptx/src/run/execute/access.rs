//! Reads and writes memory for one lane, with every check.

use super::Executor;
use crate::run::address::{STACK_START, Storage};
use crate::run::memory::{Access, Conflict, Direction, Misuse};
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::LANES;

/// One access by one lane.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) lane: usize,
    pub(super) address: u64,
    pub(super) storage: Storage,
    pub(super) is_strong: bool,
}

impl Executor<'_, '_> {
    /// Reads for one lane. The length of `bytes` is a power of two, up to 32.
    #[inline(always)]
    pub(super) fn read(&mut self, target: Target, bytes: &mut [u8]) -> Faulting<()> {
        let Target { lane, address, .. } = target;
        let len = bytes.len();
        self.check_alignment(target, len, Direction::Read)?;
        match target.storage {
            Storage::Global => {
                if let Some(found) = self.machine.global.try_read(address, len) {
                    bytes.copy_from_slice(found);
                } else {
                    let result = self.machine.global.read(address, bytes);
                    self.note_misuse(lane, result)?;
                }
            }
            Storage::Shared => {
                self.check_shared(target, len, Direction::Read)?;
                self.read_shared(target, bytes);
            }
            Storage::Private => {
                if let Some(found) = self.warp.stacks.get(lane, address as u32, len) {
                    bytes.copy_from_slice(found);
                } else if let Some(found) = self.machine.parameter_bytes(address as u32, len) {
                    bytes.copy_from_slice(found);
                } else {
                    return Err(self.outside_stack(target, len, Direction::Read));
                }
            }
        }
        Ok(())
    }

    /// Writes for one lane. The length of `bytes` is a power of two, up to 32.
    #[inline(always)]
    pub(super) fn write(&mut self, target: Target, bytes: &[u8]) -> Faulting<()> {
        let Target { lane, address, .. } = target;
        let len = bytes.len();
        self.check_alignment(target, len, Direction::Write)?;
        match target.storage {
            Storage::Global => {
                if !self.machine.global.try_write(address, bytes) {
                    let result = self.machine.global.write(address, bytes);
                    self.note_misuse(lane, result)?;
                }
            }
            Storage::Shared => {
                self.check_shared(target, len, Direction::Write)?;
                self.write_shared(target, bytes, false);
            }
            Storage::Private => match self.warp.stacks.get(lane, address as u32, len) {
                Some(found) => found.copy_from_slice(bytes),
                None => return Err(self.outside_stack(target, len, Direction::Write)),
            },
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_alignment(
        &self,
        target: Target,
        len: usize,
        direction: Direction,
    ) -> Faulting<()> {
        if target.address & (len as u64 - 1) == 0 {
            return Ok(());
        }
        Err(self.misaligned(target, len, direction))
    }

    /// Checks the bounds of an access to shared memory, and makes that memory ready for it.
    pub(super) fn check_shared(
        &mut self,
        target: Target,
        len: usize,
        direction: Direction,
    ) -> Faulting<()> {
        let layout = &self.machine.shared_layout;
        if !layout.holds(target.address as u32, len) {
            let (access, place) = (direction.describe(len), self.locate(target));
            let text = format!("{access} at {place}, outside the block's shared memory");
            return Err(Fault::new(ProblemKind::OutOfBounds, text).in_lane(target.lane));
        }
        self.block.shared.prepare(layout, len, &mut self.machine.budget)
    }

    /// Who makes an access to shared memory, for the search for races.
    #[inline(always)]
    pub(super) fn access_of(&self, target: Target) -> Access {
        let thread = (self.warp.index * LANES + target.lane) as u16;
        Access { line: self.line, thread, is_strong: target.is_strong, is_swap: false }
    }

    /// Reads shared memory whose bounds have been checked.
    #[inline(always)]
    pub(super) fn read_shared(&mut self, target: Target, bytes: &mut [u8]) {
        let access = self.access_of(target);
        if let Some(conflict) = self.block.shared.read(target.address as u32, bytes, access) {
            self.report_race(target, bytes.len(), Direction::Read, conflict);
        }
    }

    /// Writes shared memory whose bounds have been checked. `is_swap` is for a compare-and-swap.
    #[inline(always)]
    pub(super) fn write_shared(&mut self, target: Target, bytes: &[u8], is_swap: bool) {
        let access = Access { is_swap, ..self.access_of(target) };
        if let Some(conflict) = self.block.shared.write(target.address as u32, bytes, access) {
            self.report_race(target, bytes.len(), Direction::Write, conflict);
        }
    }

    /// Says where an address is.
    fn locate(&self, Target { address, storage, .. }: Target) -> String {
        match storage {
            Storage::Global => self.machine.global.locate(address),
            Storage::Shared => self.machine.shared_layout.locate(address as u32),
            Storage::Private => {
                let offset = (address as u32).wrapping_sub(STACK_START).cast_signed();
                format!("offset {offset} of the thread's local memory")
            }
        }
    }

    #[cold]
    fn misaligned(&self, target: Target, len: usize, direction: Direction) -> Box<Fault> {
        let (access, place) = (direction.describe(len), self.locate(target));
        let text = format!("{access} at {place}, and that address is not a multiple of {len}");
        Fault::new(ProblemKind::Misaligned, text).in_lane(target.lane)
    }

    #[cold]
    fn outside_stack(&self, target: Target, len: usize, direction: Direction) -> Box<Fault> {
        let access = direction.describe(len);
        let text = if self.machine.parameter_bytes(target.address as u32, 0).is_some() {
            format!("{access} among the kernel's parameters, past their end or where it may not")
        } else {
            let size = self.warp.stacks.tops[target.lane] - STACK_START;
            format!("{access} at {}, which has only {size} bytes", self.locate(target))
        };
        Fault::new(ProblemKind::OutOfBounds, text).in_lane(target.lane)
    }

    fn note_misuse(&mut self, lane: usize, result: Faulting<Option<Misuse>>) -> Faulting<()> {
        if let Some(misuse) = result.map_err(|fault| fault.in_lane(lane))?
            && !(self.may_read_padding && misuse.is_beside_written_bytes)
        {
            let site = self.site(lane);
            self.machine.report(misuse.kind, site, |machine| machine.global.describe(misuse));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn report_race(
        &mut self,
        target: Target,
        len: usize,
        direction: Direction,
        other: Conflict,
    ) {
        let site = self.site(target.lane);
        let other_thread = usize::from(other.access.thread);
        let is_in_warp = other_thread / LANES == self.warp.index;
        self.machine.report(ProblemKind::SharedRace, site, |machine| {
            let place = machine.shared_layout.locate(target.address as u32);
            let noun = if other.direction == Direction::Read { "read" } else { "write" };
            let thread = machine.describe_thread(other_thread);
            let line = machine.program.describe_line(other.access.line);
            let cure =
                if is_in_warp { "`__syncwarp` or `__syncthreads`" } else { "`__syncthreads`" };
            format!(
                "{} at {place}, which races with a {noun} by {thread} at {line}; a {cure} may be \
                 missing between them",
                direction.describe(len)
            )
        });
    }

    /// Lets the warp's accesses so far be ordered before those of a warp that later sees its flag.
    pub(super) fn publish(&mut self) {
        self.block.shared.races.release(self.warp.index, &mut self.block.published);
    }

    /// Orders all that has been published before the warp's later accesses.
    pub(super) fn observe(&mut self) {
        self.block.shared.races.acquire(self.warp.index, &self.block.published);
    }
}
