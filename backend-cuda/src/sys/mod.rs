//! The driver's ABI: the constants, structures and functions of `cuda.h` that this crate uses.
//!
//! Each constant and structure here needs a line in `tests.rs`, which holds it to cudarc's bindings.

pub(crate) mod table;
#[cfg(test)]
mod tests;

use std::ffi::c_void;

use stream_core_types::Copy2d;

/// Any of the driver's opaque pointers. None is dereferenced here.
pub(crate) type Handle = usize;

/// `CUhostFn`.
pub(crate) type HostFn = unsafe extern "C" fn(*mut c_void);

/// Whether a `CUstream` is one of the reserved handles, which mean a default stream.
#[inline]
pub(crate) fn is_default_stream(handle: Handle) -> bool {
    handle <= STREAM_PER_THREAD
}

/// Converts a priority level to CUDA's convention, in which lower is more urgent, or back.
pub(crate) fn flip_priority(level: i32) -> i32 {
    level.saturating_neg()
}

/// Values of `CUresult`.
pub(crate) mod code {
    pub(crate) const SUCCESS: i32 = 0;
    pub(crate) const INVALID_VALUE: i32 = 1;
    pub(crate) const OUT_OF_MEMORY: i32 = 2;
    pub(crate) const NOT_INITIALIZED: i32 = 3;
    pub(crate) const DEINITIALIZED: i32 = 4;
    pub(crate) const STUB_LIBRARY: i32 = 34;
    /// Named only by the runtime's header.
    pub(crate) const INSUFFICIENT_DRIVER: i32 = 35;
    pub(crate) const CALL_REQUIRES_NEWER_DRIVER: i32 = 36;
    pub(crate) const DEVICE_UNAVAILABLE: i32 = 46;
    pub(crate) const NO_DEVICE: i32 = 100;
    pub(crate) const INVALID_DEVICE: i32 = 101;
    pub(crate) const INVALID_IMAGE: i32 = 200;
    pub(crate) const INVALID_CONTEXT: i32 = 201;
    pub(crate) const NO_BINARY_FOR_GPU: i32 = 209;
    pub(crate) const ECC_UNCORRECTABLE: i32 = 214;
    pub(crate) const INVALID_PTX: i32 = 218;
    pub(crate) const NVLINK_UNCORRECTABLE: i32 = 220;
    pub(crate) const UNSUPPORTED_PTX_VERSION: i32 = 222;
    pub(crate) const CONTAINED: i32 = 226;
    pub(crate) const INVALID_SOURCE: i32 = 300;
    pub(crate) const OPERATING_SYSTEM: i32 = 304;
    pub(crate) const INVALID_HANDLE: i32 = 400;
    pub(crate) const ILLEGAL_STATE: i32 = 401;
    pub(crate) const NOT_FOUND: i32 = 500;
    pub(crate) const NOT_READY: i32 = 600;
    pub(crate) const ILLEGAL_ADDRESS: i32 = 700;
    pub(crate) const LAUNCH_TIMEOUT: i32 = 702;
    pub(crate) const CONTEXT_IS_DESTROYED: i32 = 709;
    pub(crate) const ASSERT: i32 = 710;
    pub(crate) const HARDWARE_STACK_ERROR: i32 = 714;
    pub(crate) const ILLEGAL_INSTRUCTION: i32 = 715;
    pub(crate) const MISALIGNED_ADDRESS: i32 = 716;
    pub(crate) const INVALID_ADDRESS_SPACE: i32 = 717;
    pub(crate) const INVALID_PC: i32 = 718;
    pub(crate) const LAUNCH_FAILED: i32 = 719;
    pub(crate) const TENSOR_MEMORY_LEAK: i32 = 721;
    pub(crate) const NOT_SUPPORTED: i32 = 801;
    pub(crate) const SYSTEM_NOT_READY: i32 = 802;
    pub(crate) const SYSTEM_DRIVER_MISMATCH: i32 = 803;
    pub(crate) const COMPAT_NOT_SUPPORTED_ON_DEVICE: i32 = 804;
    pub(crate) const MPS_CLIENT_TERMINATED: i32 = 810;
    pub(crate) const STREAM_CAPTURE_UNSUPPORTED: i32 = 900;
    pub(crate) const STREAM_CAPTURE_INVALIDATED: i32 = 901;
    pub(crate) const STREAM_CAPTURE_MERGE: i32 = 902;
    pub(crate) const STREAM_CAPTURE_UNMATCHED: i32 = 903;
    pub(crate) const STREAM_CAPTURE_UNJOINED: i32 = 904;
    pub(crate) const STREAM_CAPTURE_ISOLATION: i32 = 905;
    pub(crate) const STREAM_CAPTURE_IMPLICIT: i32 = 906;
    pub(crate) const CAPTURED_EVENT: i32 = 907;
    pub(crate) const STREAM_CAPTURE_WRONG_THREAD: i32 = 908;
    pub(crate) const GRAPH_EXEC_UPDATE_FAILURE: i32 = 910;
    pub(crate) const EXTERNAL_DEVICE: i32 = 911;
    pub(crate) const INVALID_RESOURCE_CONFIGURATION: i32 = 915;
}

pub(crate) const DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: u32 = 2;
pub(crate) const DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: u32 = 3;
pub(crate) const DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: u32 = 4;
pub(crate) const DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: u32 = 5;
pub(crate) const DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: u32 = 6;
pub(crate) const DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: u32 = 7;
pub(crate) const DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
pub(crate) const DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: u32 = 41;
pub(crate) const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
pub(crate) const DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
pub(crate) const DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: u32 = 115;
pub(crate) const DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: u32 = 120;

pub(crate) const JIT_ERROR_LOG_BUFFER: u32 = 5;
pub(crate) const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
pub(crate) const FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: u32 = 0;
pub(crate) const FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: u32 = 1;
pub(crate) const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
pub(crate) const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: u32 = 11;
pub(crate) const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: u32 = 12;
pub(crate) const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: u32 = 13;
pub(crate) const FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;

const STREAM_PER_THREAD: Handle = 2;
pub(crate) const STREAM_NON_BLOCKING: u32 = 1;
pub(crate) const STREAM_WAIT_VALUE_GEQ: u32 = 0;

pub(crate) const EVENT_BLOCKING_SYNC: u32 = 1;
pub(crate) const EVENT_DISABLE_TIMING: u32 = 2;
pub(crate) const EVENT_RECORD_EXTERNAL: u32 = 1;

pub(crate) const MEMHOSTALLOC_PORTABLE: u32 = 1;
pub(crate) const MEMHOSTALLOC_DEVICEMAP: u32 = 2;
pub(crate) const MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: u32 = 3;
pub(crate) const MEMPOOL_ATTR_RELEASE_THRESHOLD: u32 = 4;
pub(crate) const MEMPOOL_ATTR_RESERVED_MEM_CURRENT: u32 = 5;
pub(crate) const MEMPOOL_ATTR_USED_MEM_CURRENT: u32 = 7;
pub(crate) const POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
pub(crate) const MEMORYTYPE_HOST: u32 = 1;
pub(crate) const MEMORYTYPE_UNIFIED: u32 = 4;
const MEM_ALLOCATION_TYPE_PINNED: u32 = 1;
const MEM_HANDLE_TYPE_NONE: u32 = 0;
const MEM_LOCATION_TYPE_DEVICE: u32 = 1;

pub(crate) const STREAM_CAPTURE_MODE_GLOBAL: u32 = 0;
pub(crate) const STREAM_CAPTURE_MODE_THREAD_LOCAL: u32 = 1;
pub(crate) const STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
pub(crate) const STREAM_CAPTURE_STATUS_NONE: u32 = 0;
pub(crate) const STREAM_CAPTURE_STATUS_ACTIVE: u32 = 1;

pub(crate) const GRAPH_NODE_TYPE_KERNEL: u32 = 0;
pub(crate) const GRAPH_NODE_TYPE_MEMCPY: u32 = 1;
pub(crate) const GRAPH_NODE_TYPE_GRAPH: u32 = 4;
pub(crate) const GRAPH_NODE_TYPE_EMPTY: u32 = 5;
pub(crate) const GRAPH_NODE_TYPE_EVENT_RECORD: u32 = 7;
pub(crate) const GRAPH_NODE_TYPE_MEM_ALLOC: u32 = 10;
pub(crate) const GRAPH_NODE_TYPE_MEM_FREE: u32 = 11;
pub(crate) const GRAPH_NODE_TYPE_CONDITIONAL: u32 = 13;
const GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC: u8 = 1;
const GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC: u8 = 1;
pub(crate) const GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH: u64 = 1;
pub(crate) const GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY: u64 = 8;
pub(crate) const KERNEL_NODE_ATTRIBUTE_COOPERATIVE: u32 = 2;
pub(crate) const KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION: u32 = 4;
pub(crate) const KERNEL_NODE_ATTRIBUTE_PRIORITY: u32 = 8;
pub(crate) const KERNEL_NODE_ATTRIBUTE_MEM_SYNC_DOMAIN: u32 = 10;
pub(crate) const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub(crate) const GRAPH_USER_OBJECT_MOVE: u32 = 1;

pub(crate) const DEV_RESOURCE_TYPE_SM: u32 = 1;
pub(crate) const GREEN_CTX_DEFAULT_STREAM: u32 = 1;

/// `CUmemPoolProps`. Each version gives names to more of the tail, where zero means the default.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct MemPoolProps {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location_id: i32,
    tail: [u64; 9],
}

impl MemPoolProps {
    pub(crate) fn on_device(device: i32) -> Self {
        Self {
            allocation_type: MEM_ALLOCATION_TYPE_PINNED,
            handle_types: MEM_HANDLE_TYPE_NONE,
            location_type: MEM_LOCATION_TYPE_DEVICE,
            location_id: device,
            tail: [0; 9],
        }
    }
}

/// `CUkernelNodeAttrValue`, a union, seen as its `priority`.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct KernelNodeAttrValue {
    pub(crate) priority: i32,
    tail: [u32; 15],
}

impl KernelNodeAttrValue {
    pub(crate) fn with_priority(priority: i32) -> Self {
        Self { priority, ..Self::default() }
    }

    /// A value whose first three [`words`](Self::words) are these.
    pub(crate) fn with_words([first, second, third]: [u32; 3]) -> Self {
        let mut value = Self::with_priority(first.cast_signed());
        value.tail[..2].copy_from_slice(&[second, third]);
        value
    }

    /// The union's first three words. They hold a cluster's shape, or any smaller attribute.
    pub(crate) fn words(&self) -> [u32; 3] {
        [self.priority.cast_unsigned(), self.tail[0], self.tail[1]]
    }
}

/// `CUlaunchAttribute`. A kernel's node takes the same attributes as its launch.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    pub(crate) id: u32,
    pub(crate) value: KernelNodeAttrValue,
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) shared_memory: u32,
    pub(crate) stream: Handle,
    pub(crate) attributes: *const LaunchAttribute,
    pub(crate) attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`. The last two fields count only if there is no `function`.
#[repr(C)]
pub(crate) struct KernelNodeParams {
    pub(crate) function: Handle,
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) shared_memory: u32,
    pub(crate) arguments: *const *const c_void,
    pub(crate) extra: *mut *mut c_void,
    pub(crate) kernel: Handle,
    pub(crate) context: Handle,
}

/// `CUDA_MEMCPY2D_v2`, whose two sides have the same fields.
#[repr(C)]
pub(crate) struct Memcpy2D {
    from: Memcpy2DSide,
    to: Memcpy2DSide,
    width: usize,
    height: usize,
}

/// The `src` or the `dst` fields of `CUDA_MEMCPY2D_v2`.
#[derive(Default)]
#[repr(C)]
struct Memcpy2DSide {
    origin: [usize; 2],
    memory_type: u32,
    host: usize,
    address: u64,
    array: Handle,
    pitch: usize,
}

impl Memcpy2D {
    /// The driver tells each side's kind of memory from its address.
    pub(crate) fn new(Copy2d { from, from_stride, to, to_stride, width, rows }: Copy2d) -> Self {
        let side = |address, pitch| Memcpy2DSide {
            memory_type: MEMORYTYPE_UNIFIED,
            address,
            pitch,
            ..Default::default()
        };
        Self { from: side(from, from_stride), to: side(to, to_stride), width, height: rows }
    }
}

/// `CUDA_MEMCPY3D_v2`, whose two sides have the same fields.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Memcpy3D {
    pub(crate) from: Memcpy3DSide,
    pub(crate) to: Memcpy3DSide,
    width: usize,
    height: usize,
    depth: usize,
}

/// The `src` or the `dst` fields of `CUDA_MEMCPY3D_v2`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Memcpy3DSide {
    origin: [usize; 4],
    pub(crate) memory_type: u32,
    pub(crate) host: usize,
    pub(crate) address: u64,
    array: Handle,
    reserved: usize,
    pitch: usize,
    height: usize,
}

impl Memcpy3D {
    /// A copy of one layer of rows.
    pub(crate) fn new(Copy2d { from, from_stride, to, to_stride, width, rows }: Copy2d) -> Self {
        let mut copy = Self::linear(from, to, width);
        if rows > 1 {
            copy.from.pitch = from_stride;
            copy.from.height = rows;
            copy.to.pitch = to_stride;
            copy.to.height = rows;
            copy.height = rows;
        }
        copy
    }

    /// A copy of one row. The driver tells each side's kind of memory from its address.
    pub(crate) fn linear(from: u64, to: u64, bytes: usize) -> Self {
        let side = |address| Memcpy3DSide {
            memory_type: MEMORYTYPE_UNIFIED,
            address,
            ..Default::default()
        };
        Self { from: side(from), to: side(to), width: bytes, height: 1, depth: 1 }
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS_v1`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MemAllocNodeParams {
    pool: MemPoolProps,
    peers: [usize; 2],
    pub(crate) bytes: usize,
    pub(crate) address: u64,
}

/// `CUDA_MEMSET_NODE_PARAMS_v1`.
#[repr(C)]
pub(crate) struct MemsetNodeParams {
    pub(crate) address: u64,
    pub(crate) pitch: usize,
    pub(crate) value: u32,
    pub(crate) element_size: u32,
    pub(crate) width: usize,
    pub(crate) height: usize,
}

/// `CUDA_HOST_NODE_PARAMS_v1`.
#[repr(C)]
pub(crate) struct HostNodeParams {
    pub(crate) function: HostFn,
    pub(crate) data: *mut c_void,
}

/// `CUgraphEdgeData`.
#[repr(C)]
pub(crate) struct GraphEdgeData {
    from_port: u8,
    to_port: u8,
    edge_type: u8,
    reserved: [u8; 5],
}

impl GraphEdgeData {
    pub(crate) fn programmatic() -> Self {
        Self {
            from_port: GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
            to_port: 0,
            edge_type: GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
            reserved: [0; 5],
        }
    }
}

/// `CUgraphExecUpdateResultInfo`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct GraphExecUpdateResultInfo {
    result: u32,
    error_node: Handle,
    error_from_node: Handle,
}

/// `CUdevResource`, with room to grow.
///
/// It is 144 bytes from CUDA 12.4 to 13.x, and the two named fields have never moved, but the rest
/// varies. The spare room is sound only because no array of more than one is ever passed.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct DevResource {
    resource_type: u32,
    internal: [u32; 23],
    sm_count: u32,
    tail: [u32; 11],
    spare: [u64; 32],
}

impl DevResource {
    /// How many multiprocessors it holds. An empty remainder has no valid type.
    pub(crate) fn multiprocessors(&self) -> u32 {
        if self.resource_type == DEV_RESOURCE_TYPE_SM { self.sm_count } else { 0 }
    }
}
