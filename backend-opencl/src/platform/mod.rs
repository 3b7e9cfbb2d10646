//! An open platform. `device`, `stream`, `event` and `memory` each implement one of the backend
//! traits, and the other modules have what those work with.

mod bridge;
mod device;
mod event;
mod host;
mod indirect;
mod kernel;
mod memory;
mod parameters;
mod pinned;
mod program;
mod queue;
mod stream;

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use opencl_sys::*;
use stream_core_types::{Backend, Captures, Result};

use crate::installed::{Device, Installed, context_groups};
use crate::sys::{lock, pointer};
use host::HostThread;
use kernel::Kernels;
use memory::DeviceMemory;
use parameters::ProbedTypes;
use pinned::PinnedMemory;
use queue::Queues;

/// One vendor's driver, and each of its devices that has shared virtual memory. Its contexts live
/// as long as the process.
///
/// A `RawContext` is a device's ordinal, and the methods panic if there is no such device. A stream's
/// handle is its `cl_command_queue`, and a kernel's is its `cl_kernel`. An event, a module or a gate is
/// *live* if one of the methods returned it and none has destroyed it.
#[derive(Debug)]
pub struct Platform {
    devices: Vec<Device>,
    /// Whether all devices share a context. If not, `bridge.rs` joins them.
    has_one_context: bool,
    /// For each device, the queue of [`service_queue`](Self::service_queue) once it is made.
    service_queues: Vec<Mutex<Option<usize>>>,
    queues: Queues,
    /// For each device.
    memory: Vec<DeviceMemory>,
    pinned: PinnedMemory,
    kernels: Kernels,
    probed_types: Arc<ProbedTypes>,
    host_thread: HostThread,
}

// SAFETY: the queues are in-order, work counts as done only once a marker behind it is reached, and
// no error is a `DeviceFault`.
unsafe impl Backend for Platform {}

impl Captures for Platform {}

impl Platform {
    /// Makes the platform's contexts.
    pub fn open(Installed { id, mut devices, .. }: Installed) -> Result<Self> {
        let groups = context_groups(&devices);
        for group in &groups {
            let ids: Vec<_> = group.iter().map(|&place| pointer(devices[place].id)).collect();
            let properties = [CL_CONTEXT_PLATFORM as cl_context_properties, id as _, 0];
            // SAFETY: the devices are the platform's, and the properties end with a zero.
            let context = unsafe {
                let count = ids.len() as cl_uint;
                let ids = ids.as_ptr();
                create!(clCreateContext(properties.as_ptr(), count, ids, None, null_mut()))
            }?;
            for &place in group {
                devices[place].context = context.expose_provenance();
            }
        }
        let has_one_context = groups.len() == 1;
        // Every device copies from pinned memory, and none may use another context's shared memory.
        let is_fine_grained = has_one_context
            && devices.iter().all(|device| device.sharing & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0);
        Ok(Self {
            has_one_context,
            service_queues: devices.iter().map(|_| Mutex::default()).collect(),
            queues: Queues::default(),
            memory: devices.iter().map(|_| DeviceMemory::default()).collect(),
            pinned: PinnedMemory::new(is_fine_grained),
            kernels: Kernels::default(),
            probed_types: Arc::default(),
            host_thread: HostThread::default(),
            devices,
        })
    }

    #[inline]
    fn context(&self, device: usize) -> cl_context {
        pointer(self.devices[device].context)
    }

    /// The device's queue for this crate's own blocking commands. It waits for no event, so it is
    /// never held up, and it is never released.
    fn service_queue(&self, device: usize) -> Result<cl_command_queue> {
        let mut queue = lock(&self.service_queues[device]);
        let handle = match *queue {
            Some(handle) => handle,
            None => *queue.insert(self.new_raw_queue(device)?.expose_provenance()),
        };
        Ok(pointer(handle))
    }

    /// A new in-order queue that times its commands.
    fn new_raw_queue(&self, device: usize) -> Result<cl_command_queue> {
        let properties = [CL_QUEUE_PROPERTIES.into(), CL_QUEUE_PROFILING_ENABLE, 0];
        let context = self.context(device);
        let device = pointer(self.devices[device].id);
        // SAFETY: the device is in the context, and the properties end with a zero.
        unsafe { create!(clCreateCommandQueueWithProperties(context, device, properties.as_ptr())) }
    }
}
