//! `cp.async`.
//!
//! A copy reads its source at once, but its bytes reach shared memory only when the thread waits
//! for it. So a kernel that lacks the wait reads stale bytes, as it may on a GPU. For races, a
//! copy is a write both when it starts and when it completes.

use super::Executor;
use super::access::Target;
use super::request::addresses;
use crate::run::address::Storage;
use crate::run::code::AsyncCopy;
use crate::run::memory::Direction;
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{LANES, Mask, Registers, lanes_of};
use crate::run::warp::{Copies, PendingCopy};

/// The most copies that a thread has pending. Beyond that the oldest completes.
const MAX_PENDING: usize = 256;

impl Executor<'_, '_> {
    pub(super) fn start_copies(
        &mut self,
        copy: &AsyncCopy,
        lanes: Mask,
        registers: &Registers,
    ) -> Faulting<()> {
        self.warp.copies.resize_with(LANES, Copies::default);
        let (sources, targets) = (addresses(registers, copy.from), addresses(registers, copy.to));
        let ignoring = copy.ignores_source.read(registers);
        let len = copy.bytes;
        for lane in lanes_of(lanes) {
            let wanted = registers.row(copy.bytes_read)[lane] as usize;
            let wanted = if ignoring >> lane & 1 == 0 { wanted } else { 0 };
            let from =
                Target { lane, address: sources[lane], storage: Storage::Global, is_strong: false };
            let bytes = self.read_source(from, wanted, len)?;

            let to = Target { address: targets[lane], storage: Storage::Shared, ..from };
            self.check_alignment(to, len, Direction::Write)?;
            self.check_shared(to, len, Direction::Write)?;
            let access = self.access_of(to);
            let offset = to.address as u32;
            if let Some(conflict) = self.block.shared.announce_write(offset, &bytes[..len], access)
            {
                self.report_race(to, len, Direction::Write, conflict);
            }
            if self.warp.copies[lane].pending.len() == MAX_PENDING {
                self.complete_oldest(lane)?;
            }
            let Copies { pending, committed_groups } = &mut self.warp.copies[lane];
            let capacity = pending.capacity();
            let group = *committed_groups;
            pending.push_back(PendingCopy { group, to: offset, bytes, len, line: self.line });
            self.machine
                .budget
                .spend((pending.capacity() - capacity) * size_of::<PendingCopy>())?;
        }
        Ok(())
    }

    /// Reads the first `wanted` bytes of a copy of `len`, and leaves the others zero.
    fn read_source(&mut self, from: Target, wanted: usize, len: usize) -> Faulting<[u8; 16]> {
        let mut bytes = [0; 16];
        if wanted > len {
            let text = format!("it asks for {wanted} bytes of an asynchronous copy of {len}");
            return Err(Fault::new(ProblemKind::InvalidOperand, text).in_lane(from.lane));
        }
        if wanted > 0 {
            self.check_alignment(from, len, Direction::Read)?;
        }
        let mut done = 0;
        while done < wanted {
            let piece = 1 << (wanted - done).ilog2();
            let address = from.address + done as u64;
            self.read(Target { address, ..from }, &mut bytes[done..done + piece])?;
            done += piece;
        }
        Ok(bytes)
    }

    pub(super) fn commit_copies(&mut self, lanes: Mask) {
        for lane in lanes_of(lanes) {
            if let Some(copies) = self.warp.copies.get_mut(lane) {
                copies.committed_groups += 1;
            }
        }
    }

    /// Completes the committed copies but for the latest groups, or with `None` every copy.
    pub(super) fn complete_copies(
        &mut self,
        lanes: Mask,
        groups_left: Option<u64>,
    ) -> Faulting<()> {
        if self.warp.copies.is_empty() {
            return Ok(());
        }
        for lane in lanes_of(lanes) {
            let committed = self.warp.copies[lane].committed_groups;
            let end = groups_left.map_or(u64::MAX, |left| committed.saturating_sub(left));
            while self.warp.copies[lane].pending.front().is_some_and(|copy| copy.group < end) {
                self.complete_oldest(lane)?;
            }
        }
        Ok(())
    }

    fn complete_oldest(&mut self, lane: usize) -> Faulting<()> {
        let Some(copy) = self.warp.copies[lane].pending.pop_front() else { return Ok(()) };
        let storage = Storage::Shared;
        let address = storage.window() + u64::from(copy.to);
        // A race is reported at the line of the copy, and not at that of the wait.
        let line = std::mem::replace(&mut self.line, copy.line);
        self.write(Target { lane, address, storage, is_strong: false }, &copy.bytes[..copy.len])?;
        self.line = line;
        Ok(())
    }
}
