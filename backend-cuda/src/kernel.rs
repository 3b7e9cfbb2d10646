//! The arguments and the attributes of a kernel's launch or node.

use std::ffi::c_void;
use std::ptr;

use smallvec::SmallVec;
use stream_core_types::{Grid, KernelLaunch, RawStream, Result};

use crate::Driver;
use crate::sys::{self, KernelNodeAttrValue, LaunchAttribute, LaunchConfig};

/// The address of each argument's bytes, which is how the driver takes them. It copies the bytes
/// during the call. A launch with up to 32 arguments allocates nothing.
pub(crate) type ArgumentPointers = SmallVec<[*const c_void; 32]>;

#[inline]
pub(crate) fn argument_pointers(launch: &KernelLaunch<'_>) -> ArgumentPointers {
    launch.arguments.iter().map(|argument| argument.bytes().as_ptr().cast()).collect()
}

/// The attributes that make a launch or a node cooperative, or give it a cluster shape.
pub(crate) fn launch_attributes(grid: &Grid) -> SmallVec<[LaunchAttribute; 2]> {
    let attribute =
        |id, words| LaunchAttribute { id, value: KernelNodeAttrValue::with_words(words) };
    let mut attributes = SmallVec::new();
    if let Some(shape) = grid.cluster_shape() {
        attributes.push(attribute(sys::KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION, shape));
    }
    if grid.is_cooperative() {
        attributes.push(attribute(sys::KERNEL_NODE_ATTRIBUTE_COOPERATIVE, [1, 0, 0]));
    }
    attributes
}

impl Driver {
    /// # Safety
    ///
    /// As for [`launch_kernel`](stream_core_types::Streams::launch_kernel).
    pub(crate) unsafe fn launch_with_attributes(
        &self,
        stream: RawStream,
        launch: &KernelLaunch<'_>,
    ) -> Result<()> {
        let attributes = launch_attributes(&launch.grid);
        let config = LaunchConfig {
            blocks: launch.grid.blocks(),
            threads: launch.grid.threads(),
            shared_memory: launch.grid.shared_memory_bytes(),
            stream: stream.handle,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        };
        let arguments = argument_pointers(launch);
        // SAFETY: the caller vouches for the stream, the function and its arguments, and `attributes`
        // outlives the call.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuLaunchKernelEx(&config, launch.kernel.0, arguments.as_ptr(), ptr::null_mut())
        })
    }
}
