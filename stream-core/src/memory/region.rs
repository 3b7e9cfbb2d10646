//! Naming the memory that work touches.

use std::fmt;
use std::ops::Range;
use std::panic::Location;

use super::{Allocation, Pinned};
use crate::device::DeviceState;
use crate::observe::{Access, Action};
use crate::sync::Arc;
use crate::{Error, ErrorKind, Result, Runtime};

/// A range of bytes, which keeps them alive if they are this library's.
#[derive(Clone)]
pub struct Region {
    pub(crate) addresses: Range<u64>,
    pub(crate) backing: Backing,
}

#[derive(Clone)]
pub(crate) enum Backing {
    Device(Arc<Allocation>),
    Pinned(Arc<Pinned>),
    /// `uncapturable` is what to do instead, if its owner would break a capture that used it.
    Foreign {
        uncapturable: Option<&'static &'static str>,
    },
}

/// Memory that work can declare. Implement it for your own tensor type.
pub trait AsRegion {
    /// The bytes.
    fn region(&self) -> Region;

    /// Their addresses. Override it if that is cheaper than [`region`](Self::region).
    fn addresses(&self) -> Range<u64> {
        self.region().addresses
    }
}

/// Values that [`Stream::copy`](crate::Stream::copy) can move: a [`Buffer`](crate::Buffer) or a
/// [`PinnedBuffer`](crate::PinnedBuffer). It is sealed.
pub trait Elements<T>: AsRegion + sealed::Sealed {
    /// How many values there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(super) mod sealed {
    pub trait Sealed {}
}

impl Region {
    /// Another library's memory, on the device or pinned. It is only a name for the checker:
    /// nothing is kept alive, and a twin cannot reach it.
    /// [`Device::adopt_buffer`](crate::Device::adopt_buffer) gives both.
    pub fn foreign(address: u64, bytes: usize) -> Self {
        let addresses = address..address.saturating_add(bytes as u64);
        Self { addresses, backing: Backing::Foreign { uncapturable: None } }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    /// A part of it, by offsets that the caller has checked.
    #[inline]
    pub(crate) fn part(&self, offsets: Range<usize>) -> Self {
        let start = self.addresses.start;
        let addresses = start + offsets.start as u64..start + offsets.end as u64;
        Self { addresses, backing: self.backing.clone() }
    }

    #[inline]
    pub(crate) fn contains(&self, addresses: &Range<u64>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }

    #[inline]
    pub(crate) fn check_reachable(
        &self,
        op: &'static str,
        from: &DeviceState,
        any_device: bool,
    ) -> Result<()> {
        match &self.backing {
            Backing::Device(allocation) => {
                let home = &allocation.block.device;
                from.engine.check_same(op, &home.engine, "buffer")?;
                if any_device || home.ordinal == from.ordinal {
                    Ok(())
                } else {
                    Err(elsewhere(op, home, from))
                }
            }
            Backing::Pinned(pinned) => from.engine.check_same(op, &pinned.engine, "pinned buffer"),
            Backing::Foreign { .. } => Ok(()),
        }
    }

    pub(crate) fn access(&self, write: bool) -> Option<Access> {
        let memory = match &self.backing {
            Backing::Device(allocation) => allocation.id,
            Backing::Pinned(pinned) => Some(pinned.id),
            Backing::Foreign { .. } => None,
        };
        (!self.addresses.is_empty()).then(|| Access {
            memory,
            bytes: self.addresses.clone(),
            write,
        })
    }
}

#[cold]
fn elsewhere(op: &'static str, home: &DeviceState, from: &DeviceState) -> Error {
    let message =
        format!("the buffer is on device {}, and the stream on {}", home.ordinal, from.ordinal);
    Error::new(ErrorKind::Mismatch, op, message).with_help("move the values with `Stream::copy`")
}

impl AsRegion for Region {
    #[inline]
    fn region(&self) -> Region {
        self.clone()
    }

    #[inline]
    fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}

impl<R: AsRegion + ?Sized> AsRegion for &R {
    #[inline]
    fn region(&self) -> Region {
        (**self).region()
    }

    #[inline]
    fn addresses(&self) -> Range<u64> {
        (**self).addresses()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:#x}, {} bytes)", self.addresses.start, self.bytes())
    }
}

/// One declared access.
pub(crate) struct Use {
    pub(crate) region: Region,
    pub(crate) write: bool,
}

impl Use {
    pub(crate) fn access(&self) -> Option<Access> {
        self.region.access(self.write)
    }
}

/// Telling the checker what the host does to memory behind the library's back.
impl Runtime {
    /// Declares that the host reads `memory` now.
    #[track_caller]
    pub fn host_reads(&self, memory: &(impl AsRegion + ?Sized)) {
        self.host_access(&memory.region(), false);
    }

    /// Declares that the host writes `memory` now.
    #[track_caller]
    pub fn host_writes(&self, memory: &(impl AsRegion + ?Sized)) {
        self.host_access(&memory.region(), true);
    }

    #[track_caller]
    fn host_access(&self, region: &Region, write: bool) {
        if let Some(access) = &region.access(write) {
            self.engine().hub.emit(None, Location::caller(), || Action::HostAccess { access });
        }
    }

    /// Declares that another library's `memory` is freed, or handed to a new owner, now. A free in
    /// a stream's order is, to the checker, a write on that stream.
    #[track_caller]
    pub fn host_frees(&self, memory: &(impl AsRegion + ?Sized)) {
        let bytes = &memory.addresses();
        self.engine().hub.emit(None, Location::caller(), || Action::ForeignFreed { bytes });
    }
}
