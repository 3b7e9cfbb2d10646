//! Copies between strided views.

use std::ops::Range;

use bytemuck::Pod;

use super::transfer::PIECE;
use crate::base::Call;
use crate::memory::Backing;
use crate::{Error, Region, Result, Stream, Strided};

impl Stream {
    /// Copies each row of `from` to the same row of `to`: in one driver call on CUDA, and row by row
    /// on OpenCL. The host does not wait.
    ///
    /// Each side is device or pinned memory, and has a stride of its own. They may be different
    /// columns of one matrix. Between two pinned views the rows pass through device memory, as for
    /// [`copy`](Self::copy), and with another device's buffer each row is a copy of its own.
    ///
    /// CUDA cannot change a 2D copy in a graph, so a cached step is built anew whenever its copy moves.
    /// For rows that move at every step, as when appending to a KV cache, give the view to a kernel
    /// instead.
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
        let call = Call::new("copy_2d");
        let rows = from.rows();
        if (rows, from.width()) != (to.rows(), to.width()) {
            let shape = |view: &Strided<T>, noun| {
                let noun = view.region.describe(noun);
                format!("the {noun} has {} rows of {} values", view.rows(), view.width())
            };
            let message = format!("{}, and {}", shape(from, "source"), shape(to, "destination"));
            return Err(Error::invalid(call.op, message).with_help("only the strides may differ"));
        }
        let (source, destination) = (&from.region, &to.region);
        if source.rows().is_none() && destination.rows().is_none() {
            return self.copy_regions(call, source, destination);
        }
        let is_pinned = |side: &Region| matches!(side.backing, Backing::Pinned(_));
        let is_reachable = |side| is_pinned(side) || side.is_on(self.context().primary());
        let are_reachable = is_reachable(source) && is_reachable(destination);
        if are_reachable && !(is_pinned(source) && is_pinned(destination)) {
            return self.queue_copy(call, call.op, source, destination);
        }

        source.check_apart(call.op, destination)?;
        let width = from.width() * size_of::<T>();
        let parts = |rows: Range<usize>| {
            [from, to].map(|view| {
                let stride = view.stride() * size_of::<T>();
                view.region.rows_at(rows.start * stride, rows.len(), width, stride)
            })
        };
        if are_reachable && width <= PIECE {
            return self.copy_through_device(call, rows, width, parts);
        }
        for row in 0..rows {
            let [from, to] = parts(row..row + 1);
            self.copy_regions(call, &from, &to)?;
        }
        Ok(())
    }
}
