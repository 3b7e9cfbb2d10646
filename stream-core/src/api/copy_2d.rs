//! Copies between strided views.

use bytemuck::Pod;

use super::transfer::PIECE;
use crate::base::Call;
use crate::memory::Backing;
use crate::{AsRegion, Error, Region, Result, Stream, Strided};

impl Stream {
    /// Copies each row of `from` to the same row of `to`: in one driver call on CUDA, and row by row
    /// on OpenCL. The host does not wait.
    ///
    /// Each side is device or pinned memory, and has a stride of its own. They may be different
    /// columns of one matrix. Between two pinned views the rows pass through device memory, as for
    /// [`copy`](Self::copy), and with another device's buffer each row is a copy of its own.
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
    /// let matrix = stream.upload(&[1u32, 2, 3, 4, 5, 6])?; // Two rows of three.
    /// let packed = stream.alloc::<u32>(4)?;
    /// stream.copy_2d(&matrix.slice(1..).strided(2, 2, 3)?, &packed.strided(2, 2, 2)?)?;
    /// assert_eq!(stream.download(&packed)?, [2, 3, 5, 6]);
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the two differ in their rows or their width, and otherwise as [`copy`](Self::copy).
    #[track_caller]
    pub fn copy_2d<T: Pod>(&self, from: &Strided<T>, to: &Strided<T>) -> Result<()> {
        let (call, rows) = (Call::new("copy_2d"), from.rows());
        if (rows, from.width()) != (to.rows(), to.width()) {
            let shape = |view: &Strided<T>, noun| {
                let (noun, rows, width) = (view.region.describe(noun), view.rows(), view.width());
                format!("the {noun} has {rows} rows of {width} values")
            };
            let message = format!("{}, and {}", shape(from, "source"), shape(to, "destination"));
            return Err(Error::invalid(call.op, message).with_help("only the strides may differ"));
        }
        let sides = [&from.region, &to.region];
        if sides.iter().all(|side| side.rows().is_none()) {
            return self.copy_regions(call, sides[0], sides[1]);
        }
        let is_pinned = |side: &&Region| matches!(side.backing, Backing::Pinned(_));
        let is_elsewhere =
            |side: &&Region| !is_pinned(side) && !side.is_on(self.context().primary());
        let is_direct = !sides.iter().any(is_elsewhere);
        if is_direct && !sides.iter().all(is_pinned) {
            return self.queue_copy(call, call.op, sides[0], sides[1]);
        }

        from.region.check_apart(call.op, &to.region)?;
        let width = from.width() * size_of::<T>();
        let part = |view: &Strided<T>, first: usize, count: usize| {
            let stride = view.stride() * size_of::<T>();
            view.region.rows_at(first * stride, count, width, stride)
        };
        if !is_direct || width > PIECE {
            let copy_row = |row| self.copy_regions(call, &part(from, row, 1), &part(to, row, 1));
            return (0..rows).try_for_each(copy_row);
        }
        let at_once = rows.min(PIECE / width);
        let between = self.alloc_for::<u8>(call, at_once * width)?;
        (0..rows).step_by(at_once).try_for_each(|first| {
            let count = at_once.min(rows - first);
            let between = between.borrow_region().part(0..count * width);
            self.queue_copy(call, call.op, &part(from, first, count), &between)?;
            self.queue_copy(call, call.op, &between, &part(to, first, count))
        })
    }
}
