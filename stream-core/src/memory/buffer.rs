//! Typed views of device memory.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::region::sealed::Sealed;
use super::{Allocation, AsRegion, Backing, Elements, Region};
use crate::base::sync::Arc;
use crate::{Error, Result};

/// Values in device memory.
///
/// It is a cheap handle: clones and [`slice`](Self::slice)s are views of the same memory. After the
/// last is dropped, the memory is freed once every stream that used it is done with it and no graph
/// holds it. Any stream of the device may use it. Ordering those uses is up to you, and the checker
/// tells when you forget.
pub struct Buffer<T> {
    region: Region,
    len: usize,
    _values: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn whole(allocation: Arc<Allocation>, len: usize) -> Self {
        let start = allocation.block.address;
        let addresses = start..start + (len * size_of::<T>()) as u64;
        let region = Region { addresses, backing: Backing::Device(allocation), name: None };
        Self { region, len, _values: PhantomData }
    }

    /// This view with a name for findings, errors, DOT and timelines. Its clones, slices and casts
    /// have the name too; views that were made earlier keep theirs.
    #[must_use]
    pub fn named(mut self, name: impl Into<Arc<str>>) -> Self {
        self.region.name = Some(name.into());
        self
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<&str> {
        self.region.name.as_deref()
    }

    /// How many values it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A view of some of the values.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, as indexing a slice does. See [`try_slice`](Self::try_slice).
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        match self.try_slice(range) {
            Ok(view) => view,
            Err(error) => panic!("{error}"),
        }
    }

    /// [`slice`](Self::slice), with an error for a range that is out of bounds.
    #[inline]
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (region, len) = self.region.slice::<T>(range, self.len)?;
        Ok(Self { region, len, _values: PhantomData })
    }

    /// A view of the same bytes as values of another type.
    ///
    /// # Errors
    ///
    /// If they are not a whole number of `U`s, or not aligned for it.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let (address, bytes, size) =
            (self.region.addresses.start, self.region.bytes(), size_of::<U>());
        if !bytes.is_multiple_of(size) || !address.is_multiple_of(align_of::<U>() as u64) {
            let (buffer, values) = (self.region.describe("buffer"), std::any::type_name::<U>());
            let message = format!(
                "the {bytes} bytes of the {buffer} at {address:#x} are not whole, aligned `{values}`s"
            );
            return Err(Error::invalid("cast", message));
        }
        let len = bytes.checked_div(size).unwrap_or(0);
        Ok(Buffer { region: self.region.clone(), len, _values: PhantomData })
    }
}

impl<T> AsRegion for Buffer<T> {
    #[inline]
    fn region(&self) -> Region {
        self.region.clone()
    }

    #[inline]
    fn borrow_region(&self) -> Cow<'_, Region> {
        Cow::Borrowed(&self.region)
    }
}

impl<T> Sealed for Buffer<T> {}

impl<T> Elements<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.len
    }
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { region: self.region.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("Buffer");
        if let Some(name) = &self.region.name {
            buffer.field("name", name);
        }
        if let Backing::Device(allocation) = &self.region.backing {
            buffer.field("device", &allocation.block.context.ordinal);
        }
        buffer
            .field("address", &format_args!("{:#x}", self.region.addresses.start))
            .field("len", &self.len)
            .finish()
    }
}
