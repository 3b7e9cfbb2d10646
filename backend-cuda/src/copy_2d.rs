//! Copies of rows, on a stream and in a graph.

use std::ptr;

use crate::error::need;
use crate::sys::{Handle, Memcpy2D, Memcpy3D};
use crate::{Context, Driver, Result, Stream};

/// The longest stride that the driver takes: the `MAX_PITCH` of every device.
const MAX_STRIDE: usize = i32::MAX as usize;

/// A copy of rows that are a fixed distance apart on each side. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copy2d {
    /// The first byte read.
    pub from: u64,
    /// From the start of one row that is read to that of the next; at least `width`.
    pub from_stride: usize,
    /// The first byte written.
    pub to: u64,
    /// From the start of one row that is written to that of the next; at least `width`.
    pub to_stride: usize,
    /// The size of a row; at least one.
    pub width: usize,
    /// How many rows; at least one.
    pub rows: usize,
}

impl Copy2d {
    /// Copies that the driver takes: this one or, if its rows are too far apart, one for each.
    fn parts(self) -> impl Iterator<Item = Self> {
        let fits = self.from_stride.max(self.to_stride) <= MAX_STRIDE;
        let rows = (0..if fits { 0 } else { self.rows }).map(move |row| Self {
            from: self.from + (row * self.from_stride) as u64,
            to: self.to + (row * self.to_stride) as u64,
            rows: 1,
            ..self
        });
        fits.then_some(self).into_iter().chain(rows)
    }
}

impl Driver {
    /// Queues a copy of rows, whose sides are as for [`copy`](Self::copy). It is one call, unless the
    /// rows are 2 GiB or more apart.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for the rows. Those of one side may lie between the other's.
    pub unsafe fn copy_2d(&self, stream: Stream, copy: Copy2d) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the rows.
        unsafe {
            let _bound = self.enter(stream.context)?;
            copy.parts().try_for_each(|part| {
                self.check(if part.rows == 1 {
                    self.api.cuMemcpyAsync(part.to, part.from, part.width, stream.handle)
                } else {
                    need(&self.copies_2d)?.cuMemcpy2DAsync(&Memcpy2D::new(part), stream.handle)
                })
            })
        }
    }

    /// Lends `take` a graph that makes `copy`, to be the child graph of a node: the copy may have
    /// several [parts](Copy2d::parts). The driver patches that node only if each part is one row.
    ///
    /// The context must be live and current.
    pub(crate) unsafe fn with_copy_graph<T>(
        &self,
        context: Context,
        copy: Copy2d,
        take: impl FnOnce(Handle) -> T,
    ) -> Result<T> {
        let (api, graphs) = (need(&self.graph_nodes)?, need(&self.graphs)?);
        // SAFETY: the context is live, and nobody else has the graph, which the driver clones.
        unsafe {
            let graph = self.output(|graph| api.cuGraphCreate(graph, 0))?;
            let added = copy.parts().try_for_each(|part| {
                let (part, on) = (Memcpy3D::new(part), context.driver_handle());
                self.check(api.cuGraphAddMemcpyNode(&mut 0, graph, ptr::null(), 0, &part, on))
            });
            let result = added.map(|()| take(graph));
            let _ = graphs.cuGraphDestroy(graph);
            result
        }
    }
}
