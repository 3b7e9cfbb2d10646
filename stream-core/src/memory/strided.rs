//! Typed views of rows that are a fixed distance apart.

use std::fmt;
use std::marker::PhantomData;

use super::Region;
use crate::{Error, Result};

/// Rows of a [`Buffer`](crate::Buffer) or a [`PinnedBuffer`](crate::PinnedBuffer) that are a fixed
/// distance apart, such as some columns of a matrix. It comes from their `strided`.
///
/// [`Stream::copy_2d`](crate::Stream::copy_2d) copies it, and a kernel or a [`Work`](crate::Work) can
/// declare it. A parameter receives the address of its first value, and a twin sees its rows end to
/// end. The checker and planned steps count only the rows as touched, so work on other columns of the
/// same matrix does not conflict. It is a cheap handle, which keeps the memory alive.
///
/// Checking and planning cost the same for any number of rows. Where different strides meet, the cost
/// grows with their least common multiple, up to about that of a slice for each row. Making a view
/// allocates, so keep those that do not change between steps.
pub struct Strided<T> {
    pub(crate) region: Region,
    rows: usize,
    width: usize,
    stride: usize,
    _values: PhantomData<fn() -> T>,
}

super::region::typed_region!(Strided);

impl<T> Strided<T> {
    /// A view of `buffer`, which has `len` values.
    pub(super) fn new(
        buffer: &Region,
        len: usize,
        rows: usize,
        width: usize,
        stride: usize,
    ) -> Result<Self> {
        let shape = || format!("{rows} rows of {width} values, {stride} apart");
        if rows > 1 && stride < width {
            return Err(Error::invalid("strided", format!("{}, overlap", shape()))
                .with_help("give a stride of at least the width"));
        }
        let needed = rows.saturating_sub(1) as u128 * stride as u128 + width as u128;
        if rows > 0 && width > 0 && needed > len as u128 {
            let buffer = buffer.describe("buffer");
            let message = format!("{}, need {needed}, and the {buffer} has {len}", shape());
            return Err(Error::invalid("strided", message)
                .with_help("all three count values, from the start of the buffer or slice"));
        }
        let bytes = |values: usize| values.saturating_mul(size_of::<T>());
        let region = buffer.rows_at(0, rows, bytes(width), bytes(stride));
        Ok(Self { region, rows, width, stride, _values: PhantomData })
    }

    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// How many values each row has.
    pub fn width(&self) -> usize {
        self.width
    }

    /// How many values there are from the start of one row to that of the next.
    pub fn stride(&self) -> usize {
        self.stride
    }
}

impl<T> fmt::Debug for Strided<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Strided")
            .field("address", &format_args!("{:#x}", self.region.addresses.start))
            .field("rows", &self.rows)
            .field("width", &self.width)
            .field("stride", &self.stride)
            .finish()
    }
}
