//! Copies of rows, on a stream and in a graph.

use std::ptr;

use smallvec::{SmallVec, smallvec};
use stream_core_types::{Copy2d, RawContext, Result};

use crate::Driver;
use crate::handles::Context;
use crate::sys::{Handle, Memcpy3D};

/// The longest stride that the driver takes: the `MAX_PITCH` of every device.
const MAX_STRIDE: usize = i32::MAX as usize;

/// Copies that the driver takes: `copy` itself or, if its rows are too far apart, one for each row.
pub(crate) fn parts(copy: Copy2d) -> SmallVec<[Copy2d; 1]> {
    let fits = copy.from_stride.max(copy.to_stride) <= MAX_STRIDE;
    if fits { smallvec![copy] } else { copy.each_row().collect() }
}

impl Driver {
    /// Lends `take` a graph that makes `copy`, to be the child graph of a node: the copy may have
    /// several [`parts`]. The driver patches that node only if each part is one row.
    ///
    /// The context must be live and current.
    pub(crate) unsafe fn with_copy_graph<T>(
        &self,
        context: RawContext,
        copy: Copy2d,
        take: impl FnOnce(Handle) -> T,
    ) -> Result<T> {
        // SAFETY: the context is live, and nobody else has the graph, which the driver clones.
        unsafe {
            let graph = self.output(|graph| self.api.cuGraphCreate(graph, 0))?;
            let on = Context::of(context).bound;
            let added = parts(copy).into_iter().map(Memcpy3D::new).try_for_each(|part| {
                self.check(self.api.cuGraphAddMemcpyNode(&mut 0, graph, ptr::null(), 0, &part, on))
            });
            let result = added.map(|()| take(graph));
            let _ = self.api.cuGraphDestroy(graph);
            result
        }
    }
}
