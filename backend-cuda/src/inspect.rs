//! Looking into a graph's nodes.

use std::ops::Range;
use std::ptr;

use stream_core_types::Result;

use crate::Driver;
use crate::sys::{self, Handle, Memcpy3DSide};

impl Driver {
    /// Whether a side of a copy is memory that the driver does not know. What the graph itself
    /// has `allocated` does not exist before a launch, so the driver is not asked about that.
    pub(crate) fn is_unpinned(
        &self,
        side: &Memcpy3DSide,
        allocated: &[Range<u64>],
    ) -> Result<bool> {
        let address = match side.memory_type {
            sys::MEMORYTYPE_HOST => side.host as u64,
            sys::MEMORYTYPE_UNIFIED => side.address,
            _ => return Ok(false),
        };
        if allocated.iter().any(|range| range.contains(&address)) {
            return Ok(false);
        }
        let mut memory_type = 0u32;
        let attribute = sys::POINTER_ATTRIBUTE_MEMORY_TYPE;
        let out = &raw mut memory_type;
        // SAFETY: the attribute's value is 4 bytes long. Any address may be asked about.
        self.check(unsafe {
            self.api.cuPointerGetAttributes(1, &attribute, &out.cast(), address)
        })?;
        Ok(memory_type == 0)
    }

    /// Gives `visit` each node and its type, with the nodes of child graphs in place of those
    /// graphs. The graph must be live, and no other thread may be using it.
    pub(crate) unsafe fn for_each_node(
        &self,
        graph: Handle,
        visit: &mut dyn FnMut(Handle, u32) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the graph owns its nodes and children, and the list has room for `count` nodes.
        unsafe {
            let mut count =
                self.output(|out| self.api.cuGraphGetNodes(graph, ptr::null_mut(), out))?;
            if count == 0 {
                return Ok(());
            }
            let mut nodes = vec![0; count];
            self.check(self.api.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
            for node in nodes {
                match self.output(|out| self.api.cuGraphNodeGetType(node, out))? {
                    sys::GRAPH_NODE_TYPE_GRAPH => {
                        let child =
                            self.output(|out| self.api.cuGraphChildGraphNodeGetGraph(node, out))?;
                        self.for_each_node(child, visit)?;
                    }
                    kind => visit(node, kind)?,
                }
            }
        }
        Ok(())
    }
}
