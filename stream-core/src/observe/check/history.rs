//! The accesses to one run of bytes, and the rule for a race.

use std::cmp::Reverse;
use std::ops::Range;

use super::chains::Now;
use super::compact::Renaming;
use super::{FindingKind, Side};
use crate::base::clock::Epoch;
use crate::observe::MemoryId;

/// An access that lies within one allocation, or wholly in foreign memory.
pub(super) struct Touch<'a> {
    pub(super) memory: Option<MemoryId>,
    pub(super) bytes: Range<u64>,
    pub(super) side: &'a Side,
}

#[derive(Clone, PartialEq)]
struct Record {
    epoch: Epoch,
    side: Side,
}

/// The accesses that a later one could race with.
///
/// An access is dropped once another is ordered after it and conflicts with all that it does: what
/// races with the first then races with the second. Unordered writes are all kept, so that one race
/// does not hide the next.
#[derive(Clone, Default, PartialEq)]
pub(super) struct History(Vec<Record>);

impl History {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Adds an access, and calls `race` with each earlier one that it races with.
    pub(super) fn add(
        &mut self,
        side: &Side,
        now: &Now<'_>,
        mut race: impl FnMut(FindingKind, &Side),
    ) {
        // If this operation already touched these bytes, it was checked against the writes then.
        let again = self.0.iter().any(|record| Some(record.epoch) == now.epoch);
        let mut unrecorded = now.epoch;
        self.0.retain_mut(|earlier| {
            if now.follows(earlier.epoch) {
                // In a loop, reuse the last iteration's record, which saves cloning the `Arc`s.
                if let Some(epoch) = unrecorded.take_if(|_| earlier.side.is(side)) {
                    earlier.epoch = epoch;
                    return true;
                }
                // A later read does not replace a write, unless the write is done.
                return earlier.side.write && !side.write && !now.chains.is_done(earlier.epoch);
            }
            let kind = match (earlier.side.write, side.write) {
                (false, false) => return true,
                (true, _) if again => return true,
                _ if now.epoch.is_none() => FindingKind::HostAccess,
                (true, false) => FindingKind::ReadAfterWrite,
                (false, true) => FindingKind::WriteAfterRead,
                (true, true) => FindingKind::WriteAfterWrite,
            };
            race(kind, &earlier.side);
            true
        });
        if let Some(epoch) = unrecorded {
            // Most runs never hold more than one.
            self.0.reserve_exact(usize::from(self.0.is_empty()));
            self.0.push(Record { epoch, side: side.clone() });
        }
    }

    /// Empties the history, and gives the accesses that are not ordered before `now`.
    pub(super) fn drain_pending(&mut self, now: &Now<'_>) -> impl Iterator<Item = Side> {
        self.0.drain(..).filter(|record| !now.follows(record.epoch)).map(|record| record.side)
    }

    /// Drops what is done, renames the rest, and keeps the latest read and write of each chain.
    pub(super) fn sweep(&mut self, renaming: &mut Renaming) {
        self.0.retain_mut(|record| {
            renaming.rename(record.epoch).map(|new| record.epoch = new).is_some()
        });
        self.0.sort_by_key(|record| {
            (record.side.write, record.epoch.chain, Reverse(record.epoch.tick))
        });
        self.0.dedup_by_key(|record| (record.side.write, record.epoch.chain));
    }
}
