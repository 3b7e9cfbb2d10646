//! A region names the memory that work touches, whatever its kind and the type of its values.

mod layout;

use std::borrow::Cow;
use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::Location;

pub(crate) use layout::Layout;

use super::{Allocation, HostBlock, Pinned, VariableKind};
use crate::base::Arc;
use crate::driver::Context;
use crate::hub::{Access, Action};
use crate::queue::RuntimeShared;
use crate::{Error, ErrorKind, Result};

/// A range of bytes, or some rows or pages within one. It keeps them alive if they are this library's.
#[derive(Clone)]
pub struct Region {
    pub(crate) addresses: Range<u64>,
    pub(crate) backing: Backing,
    pub(crate) name: Option<Arc<str>>,
    /// `None` if all of `addresses` belong to it.
    pub(crate) layout: Option<Arc<Layout>>,
}

#[derive(Clone)]
pub(crate) enum Backing {
    Device(Arc<Allocation>),
    Pinned(Arc<Pinned>),
    /// The host's side of an upload or a download. Users and observers never see it.
    Staging(Arc<HostBlock>),
    /// Another library's memory.
    Foreign(Option<&'static Uncapturable>),
}

/// Says that the library which owns some memory would break a capture that used it.
pub(crate) struct Uncapturable {
    pub(crate) cure: &'static str,
    /// Whether the region has the memory's address. Asking for it may have been impossible without
    /// breaking a capture.
    pub(crate) located: bool,
}

/// Memory that work can declare. Implement it for your own tensor type.
pub trait AsRegion {
    /// The bytes. If the type holds a buffer, return that buffer's `as_region`, so that a launch
    /// changes no reference count.
    fn as_region(&self) -> Cow<'_, Region>;
}

/// Values that [`Stream::copy`](crate::Stream::copy) can move: a [`Buffer`](crate::Buffer) or a
/// [`PinnedBuffer`](crate::PinnedBuffer). It is sealed.
pub trait Elements<T>: AsRegion + sealed::Holds<T> {
    /// How many values there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(super) mod sealed {
    /// Its region is some `T`s with no gaps. Without the `T`, another crate could implement
    /// `Elements<Its>` for any sealed type, and copy with a false length.
    pub trait Holds<T> {}
}

impl Region {
    /// Another library's memory, on the device or pinned. It is only a name for the checker:
    /// nothing is kept alive, and a twin cannot reach it.
    /// [`Device::adopt_buffer`](crate::Device::adopt_buffer) gives both.
    pub fn foreign(address: u64, bytes: usize) -> Self {
        Self::new(Backing::Foreign(None), address, bytes)
    }

    /// The addresses of its bytes, and of any gaps between them.
    #[inline]
    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    pub(crate) fn new(backing: Backing, address: u64, bytes: usize) -> Self {
        let addresses = address..address.saturating_add(bytes as u64);
        Self { addresses, backing, name: None, layout: None }
    }

    /// All of `allocation`.
    #[inline]
    pub(crate) fn whole(allocation: Arc<Allocation>) -> Self {
        let Allocation { address, bytes, .. } = *allocation;
        Self::new(Backing::Device(allocation), address, bytes)
    }

    /// No memory, at the null address.
    pub(crate) fn null() -> &'static Self {
        static NULL: Region =
            Region { addresses: 0..0, backing: Backing::Foreign(None), name: None, layout: None };
        &NULL
    }

    /// The first `bytes` of a staging block, as one side of a copy.
    pub(crate) fn staging(block: Arc<HostBlock>, bytes: usize) -> Self {
        assert!(bytes <= block.size());
        let address = block.address();
        Self::new(Backing::Staging(block), address, bytes)
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    /// All addresses between two offsets, which the caller has checked.
    #[inline]
    pub(crate) fn part(&self, offsets: Range<usize>) -> Self {
        let start = self.addresses.start;
        let addresses = start + offsets.start as u64..start + offsets.end as u64;
        Self { addresses, backing: self.backing.clone(), name: self.name.clone(), layout: None }
    }

    /// Some of the `len` values that the region holds, and how many those are.
    pub(super) fn slice<T>(
        &self,
        range: impl RangeBounds<usize>,
        len: usize,
    ) -> Result<(Self, usize)> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => len as u128,
        };
        if start > end || end > len as u128 {
            let buffer = self.describe("buffer");
            let message = format!(
                "{start}..{end} is not a range within a length of {len}, which the {buffer} has"
            );
            return Err(Error::invalid("slice", message));
        }
        let (start, end) = (start as usize, end as usize);
        Ok((self.part(start * size_of::<T>()..end * size_of::<T>()), end - start))
    }

    /// Adds the region's name, if it has one, to an error that is about it.
    pub(crate) fn blame(&self, error: Error) -> Error {
        match &self.name {
            Some(name) => error.about(name),
            None => error,
        }
    }

    /// `noun`, and then the region's name if it has one, for messages.
    pub(crate) fn describe(&self, noun: &str) -> String {
        self.name.as_ref().map_or_else(|| noun.to_owned(), |name| format!("{noun} {name:?}"))
    }

    #[inline]
    pub(crate) fn contains(&self, addresses: &Range<u64>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }

    /// Whether a kernel that is given `address` reaches the region's bytes from it. A list of pages is
    /// reached from the start of the view that it was taken from.
    pub(crate) fn is_pointed_to_by(&self, address: u64) -> bool {
        self.addresses.contains(&address)
            && (address == self.addresses.start || self.has_run(&(address..address + 1)))
    }

    /// What kind of variable of a module it is in, if it is in one.
    pub(crate) fn variable_kind(&self) -> Option<VariableKind> {
        let Backing::Device(allocation) = &self.backing else { return None };
        allocation.block.variable
    }

    /// Whether the region is in a buffer on the device with that primary context.
    pub(crate) fn is_on(&self, device: &Context) -> bool {
        matches!(&self.backing, Backing::Device(allocation) if allocation.block.context.is(device))
    }

    /// Refuses memory of another runtime and, unless `any_device`, of another device than `from`'s.
    pub(crate) fn check_reachable(
        &self,
        op: &'static str,
        from: &Context,
        any_device: bool,
    ) -> Result<()> {
        let (driver, noun) = match &self.backing {
            Backing::Device(allocation) => (&allocation.block.context.driver, "buffer"),
            Backing::Pinned(pinned) => (&pinned.runtime.driver, "pinned buffer"),
            Backing::Staging(_) | Backing::Foreign(_) => return Ok(()),
        };
        if !Arc::ptr_eq(driver, &from.driver) {
            return Err(Error::other_runtime(op, &self.describe(noun)));
        }
        let Backing::Device(allocation) = &self.backing else { return Ok(()) };
        let (home, ordinal) = (allocation.block.context.ordinal, from.ordinal);
        if any_device || home == ordinal {
            return Ok(());
        }
        let buffer = self.describe(noun);
        let message = format!("the {buffer} is on device {home}, and the stream on {ordinal}");
        Err(Error::new(ErrorKind::Mismatch, op, message)
            .with_help("move the values with `Stream::copy`"))
    }

    /// What observers are told of a read or a write of it.
    pub(crate) fn accesses(&self, write: bool) -> impl Iterator<Item = Access> {
        let (memory, spans) = match &self.backing {
            Backing::Device(allocation) => (allocation.id, self.spans()),
            Backing::Pinned(pinned) => (Some(pinned.id), self.spans()),
            Backing::Staging(_) => (None, &[][..]),
            Backing::Foreign(_) => (None, self.spans()),
        };
        spans.iter().map(move |span| {
            Access::new(memory, span.clone(), self.rows(), write, self.name.clone())
        })
    }

    /// Tells observers that the host reads or writes it now.
    #[track_caller]
    pub(crate) fn report_host_access(&self, runtime: &RuntimeShared, write: bool) {
        for access in self.accesses(write) {
            let access = &access;
            runtime.hub.emit(None, Location::caller(), || Action::HostAccess { access });
        }
    }
}

impl AsRegion for Region {
    #[inline]
    fn as_region(&self) -> Cow<'_, Region> {
        Cow::Borrowed(self)
    }
}

impl<R: AsRegion + ?Sized> AsRegion for &R {
    fn as_region(&self) -> Cow<'_, Region> {
        (**self).as_region()
    }
}

/// Gives a struct that has the field `region`, and only plain values besides, the methods of a handle.
macro_rules! typed_region {
    ($name:ident) => {
        impl<T> $name<T> {
            /// Its memory, without the type of its values.
            pub fn region(&self) -> Region {
                self.region.clone()
            }

            /// The addresses from its first byte to the end of its last.
            pub fn addresses(&self) -> std::ops::Range<u64> {
                self.region.addresses()
            }
        }

        impl<T> super::AsRegion for $name<T> {
            fn as_region(&self) -> std::borrow::Cow<'_, Region> {
                std::borrow::Cow::Borrowed(&self.region)
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                Self { region: self.region.clone(), ..*self }
            }
        }
    };
}

pub(super) use typed_region;

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:#x}, {} bytes)", self.addresses.start, self.bytes())
    }
}
