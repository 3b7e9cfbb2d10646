//! The launch attributes that the driver keeps when it changes an executable graph.
//!
//! An update, a child graph's patch and a kernel's patch all report success when a kernel's cluster
//! shape differs, and then run the new kernel with the old shape. So the caller must compare first.
//!
//! The driver refuses an update that changes whether a launch is cooperative or programmatic, and it
//! applies a new grid and new shared memory. No kernel can see which memory synchronisation domain
//! it got, so that is compared too. The other attributes only tune speed.

use std::collections::HashMap;
use std::ptr;

use stream_core_types::Result;

use crate::Driver;
use crate::error::need;
use crate::sys::{self, GraphEdgeData, Handle, KernelNodeAttrValue};

const KEPT_ATTRIBUTES: [u32; 2] =
    [sys::KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION, sys::KERNEL_NODE_ATTRIBUTE_MEM_SYNC_DOMAIN];

impl Driver {
    /// Adds each kept attribute that a kernel node has set. The node must be live.
    pub(crate) unsafe fn describe_kernel(
        &self,
        node: Handle,
        index: u32,
        description: &mut Vec<u32>,
    ) -> Result<()> {
        for attribute in KEPT_ATTRIBUTES {
            let mut value = KernelNodeAttrValue::default();
            // SAFETY: the node is a live kernel node, and the call only writes the value.
            let status =
                unsafe { self.api.cuGraphKernelNodeGetAttribute(node, attribute, &mut value) };
            if self.check_accepted(status)? && value.words() != [0; 3] {
                description.extend([index, attribute]);
                description.extend(value.words());
            }
        }
        Ok(())
    }

    /// Adds the indices of the nodes that each node follows. The nodes must be live.
    pub(crate) unsafe fn describe_edges(
        &self,
        nodes: &[Handle],
        description: &mut Vec<u32>,
    ) -> Result<()> {
        let api = need(&self.edge_data)?;
        let indices: HashMap<Handle, u32> = nodes.iter().copied().zip(0..).collect();
        for &node in nodes {
            // SAFETY: the node is live, and with no lists the call only writes the count.
            let mut count = self.output(|count| unsafe {
                api.cuGraphNodeGetDependencies(node, ptr::null_mut(), ptr::null_mut(), count)
            })?;
            description.push(count as u32);
            if count == 0 {
                continue;
            }
            let mut earlier = vec![0; count];
            // The driver refuses to list a programmatic edge unless it can return the edge's data.
            let mut data: Vec<_> = (0..count).map(|_| GraphEdgeData::programmatic()).collect();
            // SAFETY: the node is live, and both lists have room for `count` edges.
            self.check(unsafe {
                api.cuGraphNodeGetDependencies(
                    node,
                    earlier.as_mut_ptr(),
                    data.as_mut_ptr(),
                    &mut count,
                )
            })?;
            // A child graph's own node is not listed, and so has no index.
            let index_of = |node| indices.get(node).copied().unwrap_or(u32::MAX);
            description.extend(earlier.iter().map(index_of));
        }
        Ok(())
    }
}
