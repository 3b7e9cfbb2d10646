//! Typed views of device memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Backing, Region};
use crate::{Error, Result};

/// Values in device memory.
///
/// It is a cheap handle: clones and [`slice`](Self::slice)s are views of the same memory. After the
/// last is dropped, the memory is freed once every stream that used it is done with it and no graph
/// holds it. Any stream of the device may use it. Ordering those uses is up to you, and the checker
/// tells when you forget.
///
/// A later wait, graph launch or allocation does the freeing. An allocation of up to 1 MiB does it only
/// once about 32 dropped things have built up. Until then, a stream reuses a dropped block of the same
/// size that only it has used, with no driver call.
pub struct Buffer<T> {
    pub(crate) region: Region,
    len: usize,
    _values: PhantomData<fn() -> T>,
}

super::view::view!(Buffer);

impl<T: Pod> Buffer<T> {
    /// A view of the same bytes as values of another type.
    ///
    /// # Errors
    ///
    /// If they are not a whole number of `U`s, or not aligned for it.
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let address = self.region.addresses.start;
        let (bytes, size) = (self.region.bytes(), size_of::<U>());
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
