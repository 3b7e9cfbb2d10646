//! What the checker tells the user.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

use crate::{MemoryId, Side};

/// The sort of bug that a [`Finding`] is.
///
/// The first three are races between streams, inside a graph, or between a replay and other work.
/// "After" is the order of submission; on the device, either access may come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// A read is not ordered after an earlier write.
    ReadAfterWrite,
    /// A write is not ordered after an earlier read.
    WriteAfterRead,
    /// A write is not ordered after an earlier write.
    WriteAfterWrite,
    /// The host touched memory while conflicting work may have been pending.
    HostAccess,
    /// Foreign memory was freed or reused while work on it may have been pending, while the same
    /// thread's open capture used it, or before a launch of a graph that uses it.
    FreedInUse,
    /// Bytes were read that nothing had written.
    UnwrittenRead,
    /// A thread did something outside its open capture that conflicts with work inside it. The
    /// uncaptured work runs once, now, but the captured work runs at each launch. A cached step may
    /// touch host memory before it queues the work that uses that memory.
    Uncaptured,
    /// Two threads of a kernel that the mock ran touched the same shared memory in no fixed order.
    SharedMemoryRace,
    /// A kernel that the mock ran wrote memory that its launch declared as only read.
    WriteToInput,
    /// A kernel that the mock ran made an access that was not inferred from its code. That is a bug
    /// in this library.
    OutsideEffects,
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadAfterWrite => "write/read race",
            Self::WriteAfterRead => "read/write race",
            Self::WriteAfterWrite => "write/write race",
            Self::HostAccess => "host access with work pending",
            Self::FreedInUse => "foreign memory freed or reused too early",
            Self::UnwrittenRead => "read of memory never written",
            Self::Uncaptured => "conflict between captured and uncaptured work",
            Self::SharedMemoryRace => "race in shared memory",
            Self::WriteToInput => "write through an `In`",
            Self::OutsideEffects => "access outside a kernel's inferred effects",
        })
    }
}

/// An ordering bug that the checker saw, or a mistake inside a kernel that the mock ran. Its text
/// names both call sites and the missing wait, or else the kernel's line, thread and memory.
///
/// Repeats of one kind from one pair of call sites are folded into the first, and
/// [counted](Self::count).
#[derive(Clone, Debug)]
pub struct Finding {
    pub(crate) kind: FindingKind,
    pub(crate) earlier: Option<Side>,
    pub(crate) later: Side,
    pub(crate) memory: Option<MemoryId>,
    /// The allocation's first address, if the checker saw it being made.
    pub(crate) base: Option<u64>,
    pub(crate) addresses: Range<u64>,
    pub(crate) count: u64,
    /// For an unwritten read, the launch at which the allocation lost what it held.
    pub(crate) wiped_by: Option<&'static Location<'static>>,
    /// Whether the later stream writes the bytes itself, and so may not need what they held.
    pub(crate) overwrites: bool,
    /// Whether it was found in strict mode.
    pub(crate) strict: bool,
    /// What happened, for a mistake inside a kernel.
    pub(crate) in_kernel: Option<Box<str>>,
}

impl Finding {
    /// The sort of bug.
    pub fn kind(&self) -> FindingKind {
        self.kind
    }

    /// The access that was submitted first. [`FindingKind::UnwrittenRead`] has none.
    pub fn earlier(&self) -> Option<&Side> {
        self.earlier.as_ref()
    }

    /// The access at which the bug was found.
    pub fn later(&self) -> &Side {
        &self.later
    }

    /// The allocation, or `None` for foreign memory and for a mistake inside a kernel.
    pub fn memory(&self) -> Option<MemoryId> {
        self.memory
    }

    /// The bytes concerned. If they are in several separate runs, this is one of them. For a
    /// mistake inside a kernel it is empty, and the text gives the place.
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    /// The same bytes, counted from the start of the allocation. `None` for foreign memory, and for
    /// an allocation that is older than the checker.
    pub fn offsets(&self) -> Option<Range<u64>> {
        let base = self.base?;
        Some(self.addresses.start.checked_sub(base)?..self.addresses.end - base)
    }

    /// How many operations showed this bug, the first included.
    pub fn count(&self) -> u64 {
        self.count
    }

    fn write_count(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count > 1 { write!(f, " (seen {} times)", self.count) } else { Ok(()) }
    }

    fn write_bytes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offsets() {
            Some(offsets) => write!(f, "bytes {offsets:?}"),
            None => write!(f, "addresses {:#x}..{:#x}", self.addresses.start, self.addresses.end),
        }?;
        match (self.memory, self.later.buffer_name()) {
            (Some(MemoryId(serial)), _) => write!(f, " of allocation {serial}"),
            (None, Some(name)) => write!(f, " of {name:?}"),
            (None, None) => f.write_str(" of foreign memory"),
        }
    }

    fn write_fix(&self, earlier: &Side, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = earlier.queued();
        let second = self.later.queued();
        match self.kind {
            FindingKind::Uncaptured => f.write_str(
                "queue both on streams of the capture (`later.wait_stream(&earlier)` brings a \
                 stream into it), or move the uncaptured one before the capture or after the launch",
            ),
            FindingKind::FreedInUse if is_being_captured(earlier) => f.write_str(
                "keep the memory until the graph's last launch, and `stream.synchronize()` first",
            ),
            FindingKind::FreedInUse if self.later.is_captured() => f.write_str(
                "keep the memory until the graph's last launch, or capture the graph again",
            ),
            FindingKind::HostAccess | FindingKind::FreedInUse if self.later.stream().is_none() => {
                write!(f, "between the two, wait for {first} with `stream.synchronize()`")
            }
            _ => {
                let place = if is_being_captured(&self.later) { ", inside the capture" } else { "" };
                write!(
                    f,
                    "between the two{place}, make {second} wait for {first} with \
                     `later.wait_stream(&earlier)` or `later.wait(&earlier.record()?)`",
                )?;
                if self.overwrites {
                    f.write_str(
                        "\n           or, if this is scratch memory, give each stream a separate \
                         buffer, so that they still overlap",
                    )?;
                }
                Ok(())
            }
        }
    }
}

/// Whether the access was seen in its capture, and not in a launch of the graph.
fn is_being_captured(side: &Side) -> bool {
    side.is_captured() && side.launched_at().is_none()
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let later = &self.later;
        if let Some(text) = &self.in_kernel {
            write!(f, "{}", self.kind)?;
            self.write_count(f)?;
            let site = &later.site;
            return write!(f, "\n  inside: {text}\n  launch: on {site} at {}", site.location);
        }
        match self.wiped_by {
            Some(_) => f.write_str("read of memory not written since a launch on ")?,
            None => write!(f, "{} on ", self.kind)?,
        }
        self.write_bytes(f)?;
        self.write_count(f)?;
        if let Some(launch) = self.wiped_by {
            let why = "whose graph allocated the buffer, and may overwrite it";
            let fix =
                "allocate it outside the capture or step, or write it after each launch begins";
            return write!(f, "\n  launch: at {launch}, {why}\n  read:   {later}\n  fix:    {fix}");
        }
        let Some(earlier) = &self.earlier else {
            let fix = "fill, upload or write these bytes first, or declare the write that does";
            return write!(f, "\n  read: {later}\n  fix:  {fix}");
        };
        write!(f, "\n  earlier: {earlier}\n  later:   {later}\n  fix:     ")?;
        self.write_fix(earlier, f)?;
        let host_wait_would_help = earlier.stream().is_some() && !is_being_captured(later);
        if self.strict && host_wait_would_help && self.kind != FindingKind::Uncaptured {
            f.write_str(
                "\n  strict:  a poll, a callback or another thread's wait orders nothing; wait on \
                 this thread, or pass an `OrderToken`",
            )?;
        }
        Ok(())
    }
}
