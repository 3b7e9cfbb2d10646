//! The parameters and the priorities of a graph's nodes.

use std::ptr;

use stream_core_types::{Error, KernelLaunch, Result};

use crate::Driver;
use crate::kernel::ArgumentPointers;
use crate::memory::bad_pattern;
use crate::sys::{self, Handle, KernelNodeAttrValue, KernelNodeParams, MemsetNodeParams};

impl Driver {
    /// Makes each kernel, those of child graphs too, at least as urgent as `level`, which is one of
    /// CUDA's. Lists each kernel that it changes, with its earlier level. The graph must be live, and
    /// no other thread may be using it.
    pub(crate) unsafe fn raise(
        &self,
        graph: Handle,
        level: i32,
        raised: &mut Vec<(Handle, i32)>,
    ) -> Result<()> {
        const PRIORITY: u32 = sys::KERNEL_NODE_ATTRIBUTE_PRIORITY;
        // SAFETY: the graph is live, and only kernel nodes are asked for their priority.
        unsafe {
            self.for_each_node(graph, &mut |node, kind| {
                if kind == sys::GRAPH_NODE_TYPE_KERNEL {
                    let value: sys::KernelNodeAttrValue = self.output(|out| {
                        self.api.cuGraphKernelNodeGetAttribute(node, PRIORITY, out)
                    })?;
                    if value.priority > level {
                        self.set_priority(node, level)?;
                        raised.push((node, value.priority));
                    }
                }
                Ok(())
            })
        }
    }

    /// Gives a kernel one of CUDA's priority levels. Its graph must be live, and no other thread may
    /// be using that.
    pub(crate) unsafe fn set_priority(&self, node: Handle, priority: i32) -> Result<()> {
        const PRIORITY: u32 = sys::KERNEL_NODE_ATTRIBUTE_PRIORITY;
        let value = KernelNodeAttrValue::with_priority(priority);
        // SAFETY: the node is a live kernel node, and the value has the attribute's type.
        self.check(unsafe { self.api.cuGraphKernelNodeSetAttribute(node, PRIORITY, &value) })
    }
}

pub(crate) fn not_compiled() -> Error {
    Error::unsupported("graph node", "simulated kernels")
}

/// The result points into `arguments`, which must outlive its use.
#[inline]
pub(crate) fn kernel_params(
    launch: &KernelLaunch<'_>,
    arguments: &ArgumentPointers,
) -> KernelNodeParams {
    KernelNodeParams {
        function: launch.kernel.0,
        blocks: launch.grid.blocks(),
        threads: launch.grid.threads(),
        shared_memory: launch.grid.shared_memory_bytes(),
        arguments: arguments.as_ptr(),
        extra: ptr::null_mut(),
        kernel: 0,
        context: 0,
    }
}

pub(crate) fn memset(
    address: u64,
    pattern: &[u8],
    stride: usize,
    count: usize,
) -> Result<MemsetNodeParams> {
    let (value, element_size) = match *pattern {
        [a] => (a.into(), 1),
        [a, b] => (u16::from_ne_bytes([a, b]).into(), 2),
        [a, b, c, d] => (u32::from_ne_bytes([a, b, c, d]), 4),
        _ => return Err(bad_pattern()),
    };
    // A strided fill is a 2D one, with `count` rows of one element.
    let is_dense = stride == pattern.len() || count == 1;
    let (pitch, width, height) = if is_dense { (0, count, 1) } else { (stride, 1, count) };
    Ok(MemsetNodeParams { address, pitch, value, element_size, width, height })
}
