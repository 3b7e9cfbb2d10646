//! Typed views of device memory.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::panic::Location;

use bytemuck::Pod;

use super::region::sealed::Sealed;
use super::{Allocation, AsRegion, Backing, Block, Elements, Region, bytes_of};
use crate::sync::Arc;
use crate::{Device, Error, ErrorKind, Result, Stream};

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

impl Stream {
    /// Allocates `len` values, which hold nothing in particular until written.
    ///
    /// The memory may be what this stream's earlier work is still using, so another stream's first
    /// use waits for this point. In a capture, the memory belongs to the graph: a buffer that is
    /// dropped there by the capturing thread is reused, and one that outlives the capture stays
    /// valid. Either holds nothing in particular when a launch begins.
    ///
    /// # Errors
    ///
    /// If the size overflows, or there is no room even after waiting for dropped buffers.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let allocation = self.allocate(bytes_of::<T>("alloc", len)?, Location::caller())?;
        Ok(Buffer::whole(allocation, len))
    }

    /// Allocates `len` values, and sets them to zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc(len)?;
        self.fill_bytes(buffer.region(), &[0], Location::caller())?;
        Ok(buffer)
    }

    fn allocate(
        &self,
        bytes: usize,
        location: &'static Location<'static>,
    ) -> Result<Arc<Allocation>> {
        const OP: &str = "alloc";
        let (slot, engine) = (&self.slot, self.slot.engine());
        slot.admit(OP)?;
        let total = slot.device.primary().info.memory;
        if bytes as u64 > total {
            let message = format!("{bytes} bytes are more than the device's {total}");
            return Err(Error::new(ErrorKind::OutOfMemory, OP, message));
        }
        if bytes == 0 {
            return Ok(Allocation::new(Block::new(&slot.device, 0, 0, None), 0, None, location));
        }
        let allocation = slot.device.with_room(|| {
            let entry = slot.enter(OP)?;
            match &entry.member {
                Some(member) => member.allocate(slot, bytes, location),
                None => Ok(Allocation::new(Block::on_stream(slot, bytes)?, bytes, None, location)),
            }
        });
        if Block::reaps(engine, bytes) {
            engine.reap();
        }
        allocation
    }
}

impl Device {
    /// Uses another library's memory as a buffer. `owner` (or `()`) is dropped once the last view
    /// is gone and the device is done with it. The checker counts it as written.
    ///
    /// # Errors
    ///
    /// If the size overflows, or the address is null or not aligned for `T`.
    ///
    /// # Safety
    ///
    /// `address` is the start of `len` values of this device's memory, which are ready for any
    /// stream and stay allocated until `owner` is dropped.
    #[track_caller]
    pub unsafe fn adopt_buffer<T: Pod>(
        &self,
        address: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        const OP: &str = "adopt_buffer";
        self.engine().admit(OP)?;
        self.engine().reap();
        let bytes = bytes_of::<T>(OP, len)?;
        let fits = address.checked_add(bytes as u64).is_some() && (address != 0 || bytes == 0);
        if !fits || !address.is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::invalid(OP, format!("{len} such values cannot be at {address:#x}")));
        }
        let block = Block::new(self.state(), address, bytes, Some(Box::new(owner)));
        Ok(Buffer::whole(Allocation::new(block, bytes, None, Location::caller()), len))
    }
}

impl<T: Pod> Buffer<T> {
    fn whole(allocation: Arc<Allocation>, len: usize) -> Self {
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
            buffer.field("device", &allocation.block.device.ordinal);
        }
        buffer
            .field("address", &format_args!("{:#x}", self.region.addresses.start))
            .field("len", &self.len)
            .finish()
    }
}
