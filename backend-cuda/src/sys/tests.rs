//! Holds each constant and structure of the parent module to cudarc's bindings, which are generated
//! from `cuda.h`.

use std::collections::BTreeSet;
use std::mem::offset_of;

use cudarc::driver::sys as cu;
use cudarc::driver::sys::{
    CUdevice_attribute as DeviceAttribute, CUfunction_attribute as FunctionAttribute,
    CUmemPool_attribute as PoolAttribute,
};

use super::*;

/// The names that the parent module declares with `keyword`, such as `const`.
fn declared(keyword: &str) -> BTreeSet<&'static str> {
    let name_in = |line: &'static str| {
        let line = line.trim_start().trim_start_matches("pub(crate) ");
        line.strip_prefix(keyword)?.strip_prefix(' ')?.split([':', ' ', '(']).next()
    };
    include_str!("mod.rs").lines().filter_map(name_in).filter(|&name| name != "_").collect()
}

/// Asserts that each constant equals cudarc's, and gives their names.
macro_rules! same_values {
    ($($ours:ident = $theirs:expr,)*) => {
        [$({
            assert_eq!($ours as i64, $theirs as i64, stringify!($ours));
            stringify!($ours)
        }),*]
    };
}

#[test]
fn every_constant_is_cudarcs() {
    use code::*;
    use cu::cudaError_enum::*;

    let checked = same_values! {
        SUCCESS = CUDA_SUCCESS,
        INVALID_VALUE = CUDA_ERROR_INVALID_VALUE,
        OUT_OF_MEMORY = CUDA_ERROR_OUT_OF_MEMORY,
        NOT_INITIALIZED = CUDA_ERROR_NOT_INITIALIZED,
        DEINITIALIZED = CUDA_ERROR_DEINITIALIZED,
        STUB_LIBRARY = CUDA_ERROR_STUB_LIBRARY,
        INSUFFICIENT_DRIVER = cudarc::runtime::sys::cudaError::cudaErrorInsufficientDriver,
        CALL_REQUIRES_NEWER_DRIVER = CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER,
        DEVICE_UNAVAILABLE = CUDA_ERROR_DEVICE_UNAVAILABLE,
        NO_DEVICE = CUDA_ERROR_NO_DEVICE,
        INVALID_DEVICE = CUDA_ERROR_INVALID_DEVICE,
        INVALID_IMAGE = CUDA_ERROR_INVALID_IMAGE,
        INVALID_CONTEXT = CUDA_ERROR_INVALID_CONTEXT,
        NO_BINARY_FOR_GPU = CUDA_ERROR_NO_BINARY_FOR_GPU,
        ECC_UNCORRECTABLE = CUDA_ERROR_ECC_UNCORRECTABLE,
        INVALID_PTX = CUDA_ERROR_INVALID_PTX,
        NVLINK_UNCORRECTABLE = CUDA_ERROR_NVLINK_UNCORRECTABLE,
        UNSUPPORTED_PTX_VERSION = CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
        CONTAINED = CUDA_ERROR_CONTAINED,
        INVALID_SOURCE = CUDA_ERROR_INVALID_SOURCE,
        OPERATING_SYSTEM = CUDA_ERROR_OPERATING_SYSTEM,
        INVALID_HANDLE = CUDA_ERROR_INVALID_HANDLE,
        ILLEGAL_STATE = CUDA_ERROR_ILLEGAL_STATE,
        NOT_FOUND = CUDA_ERROR_NOT_FOUND,
        NOT_READY = CUDA_ERROR_NOT_READY,
        ILLEGAL_ADDRESS = CUDA_ERROR_ILLEGAL_ADDRESS,
        LAUNCH_TIMEOUT = CUDA_ERROR_LAUNCH_TIMEOUT,
        CONTEXT_IS_DESTROYED = CUDA_ERROR_CONTEXT_IS_DESTROYED,
        ASSERT = CUDA_ERROR_ASSERT,
        HARDWARE_STACK_ERROR = CUDA_ERROR_HARDWARE_STACK_ERROR,
        ILLEGAL_INSTRUCTION = CUDA_ERROR_ILLEGAL_INSTRUCTION,
        MISALIGNED_ADDRESS = CUDA_ERROR_MISALIGNED_ADDRESS,
        INVALID_ADDRESS_SPACE = CUDA_ERROR_INVALID_ADDRESS_SPACE,
        INVALID_PC = CUDA_ERROR_INVALID_PC,
        LAUNCH_FAILED = CUDA_ERROR_LAUNCH_FAILED,
        TENSOR_MEMORY_LEAK = CUDA_ERROR_TENSOR_MEMORY_LEAK,
        NOT_SUPPORTED = CUDA_ERROR_NOT_SUPPORTED,
        SYSTEM_NOT_READY = CUDA_ERROR_SYSTEM_NOT_READY,
        SYSTEM_DRIVER_MISMATCH = CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
        COMPAT_NOT_SUPPORTED_ON_DEVICE = CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
        MPS_CLIENT_TERMINATED = CUDA_ERROR_MPS_CLIENT_TERMINATED,
        STREAM_CAPTURE_UNSUPPORTED = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        STREAM_CAPTURE_INVALIDATED = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        STREAM_CAPTURE_MERGE = CUDA_ERROR_STREAM_CAPTURE_MERGE,
        STREAM_CAPTURE_UNMATCHED = CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
        STREAM_CAPTURE_UNJOINED = CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
        STREAM_CAPTURE_ISOLATION = CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        STREAM_CAPTURE_IMPLICIT = CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
        CAPTURED_EVENT = CUDA_ERROR_CAPTURED_EVENT,
        STREAM_CAPTURE_WRONG_THREAD = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
        GRAPH_EXEC_UPDATE_FAILURE = CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE,
        EXTERNAL_DEVICE = CUDA_ERROR_EXTERNAL_DEVICE,
        INVALID_RESOURCE_CONFIGURATION = CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION,
        DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z = DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT =
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING =
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
        DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN =
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED =
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR =
            DeviceAttribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        DEVICE_ATTRIBUTE_CLUSTER_LAUNCH = DeviceAttribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
        JIT_ERROR_LOG_BUFFER = cu::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        JIT_ERROR_LOG_BUFFER_SIZE_BYTES = cu::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
        FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED =
            FunctionAttribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
        // A macro in `cuda.h`, of which cudarc has no binding. Its `per_thread_stream` uses 2 too.
        STREAM_PER_THREAD = 2,
        STREAM_NON_BLOCKING = cu::CUstream_flags::CU_STREAM_NON_BLOCKING,
        STREAM_WAIT_VALUE_GEQ = cu::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ,
        EVENT_BLOCKING_SYNC = cu::CUevent_flags::CU_EVENT_BLOCKING_SYNC,
        EVENT_RECORD_EXTERNAL = cu::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL,
        EVENT_DISABLE_TIMING = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING,
        MEMHOSTALLOC_PORTABLE = cu::CU_MEMHOSTALLOC_PORTABLE,
        MEMHOSTALLOC_DEVICEMAP = cu::CU_MEMHOSTALLOC_DEVICEMAP,
        MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES =
            PoolAttribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
        MEMPOOL_ATTR_RELEASE_THRESHOLD = PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        MEMPOOL_ATTR_RESERVED_MEM_CURRENT = PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        MEMPOOL_ATTR_USED_MEM_CURRENT = PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        POINTER_ATTRIBUTE_MEMORY_TYPE = cu::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        MEMORYTYPE_HOST = cu::CUmemorytype::CU_MEMORYTYPE_HOST,
        MEMORYTYPE_UNIFIED = cu::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        MEM_ALLOCATION_TYPE_PINNED = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        MEM_HANDLE_TYPE_NONE = cu::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE.0,
        MEM_LOCATION_TYPE_DEVICE = cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        STREAM_CAPTURE_MODE_GLOBAL = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        STREAM_CAPTURE_MODE_THREAD_LOCAL =
            cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        STREAM_CAPTURE_MODE_RELAXED = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        STREAM_CAPTURE_STATUS_NONE = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        STREAM_CAPTURE_STATUS_ACTIVE = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
        GRAPH_NODE_TYPE_KERNEL = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
        GRAPH_NODE_TYPE_MEMCPY = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
        GRAPH_NODE_TYPE_EVENT_RECORD = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EVENT_RECORD,
        GRAPH_NODE_TYPE_MEM_ALLOC = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        GRAPH_NODE_TYPE_MEM_FREE = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE,
        GRAPH_NODE_TYPE_CONDITIONAL = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
        GRAPH_NODE_TYPE_GRAPH = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH,
        GRAPH_NODE_TYPE_EMPTY = cu::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY,
        GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = cu::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
        GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC =
            cu::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
        GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH =
            cu::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH.0,
        GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY =
            cu::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0,
        KERNEL_NODE_ATTRIBUTE_COOPERATIVE = cu::CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
        KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION =
            cu::CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        KERNEL_NODE_ATTRIBUTE_MEM_SYNC_DOMAIN =
            cu::CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
        KERNEL_NODE_ATTRIBUTE_PRIORITY = cu::CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_PRIORITY,
        USER_OBJECT_NO_DESTRUCTOR_SYNC = cu::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
        GRAPH_USER_OBJECT_MOVE = cu::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE,
        DEV_RESOURCE_TYPE_SM = cu::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM,
        GREEN_CTX_DEFAULT_STREAM = cu::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM,
    };
    assert_eq!(BTreeSet::from(checked), declared("const"), "each constant needs a line above");
}

/// Asserts that a structure has the size and the alignment of cudarc's, and each listed field the
/// offset of its counterpart. A structure with spare room names the field where that starts.
macro_rules! same_layout {
    ($ours:ident $(up to $spare:ident)? = $theirs:ty {
        $($($field:ident).+ = $($path:ident).+,)*
    }) => {{
        let size = [$(offset_of!($ours, $spare),)? size_of::<$ours>()][0];
        assert_eq!(size, size_of::<$theirs>(), stringify!($ours));
        assert_eq!(align_of::<$ours>(), align_of::<$theirs>(), stringify!($ours));
        $(assert_eq!(
            offset_of!($ours, $($field).+),
            offset_of!($theirs, $($path).+),
            stringify!($($field).+)
        );)*
        stringify!($ours)
    }};
}

#[test]
fn every_structure_is_laid_out_as_cudarcs() {
    let checked = [
        same_layout!(MemPoolProps = cu::CUmemPoolProps {
            allocation_type = allocType,
            handle_types = handleTypes,
            location_type = location.type_,
            location_id = location.__bindgen_anon_1.id,
            tail = win32SecurityAttributes,
        }),
        same_layout!(KernelNodeAttrValue = cu::CUkernelNodeAttrValue {
            priority = priority,
        }),
        same_layout!(LaunchAttribute = cu::CUlaunchAttribute {
            id = id,
            value = value,
        }),
        same_layout!(LaunchConfig = cu::CUlaunchConfig {
            blocks = gridDimX,
            threads = blockDimX,
            shared_memory = sharedMemBytes,
            stream = hStream,
            attributes = attrs,
            attribute_count = numAttrs,
        }),
        same_layout!(KernelNodeParams = cu::CUDA_KERNEL_NODE_PARAMS_v2 {
            function = func,
            blocks = gridDimX,
            threads = blockDimX,
            shared_memory = sharedMemBytes,
            arguments = kernelParams,
            extra = extra,
            kernel = kern,
            context = ctx,
        }),
        same_layout!(Memcpy2D = cu::CUDA_MEMCPY2D_v2 {
            from.memory_type = srcMemoryType,
            from.address = srcDevice,
            from.pitch = srcPitch,
            to.memory_type = dstMemoryType,
            to.address = dstDevice,
            to.pitch = dstPitch,
            width = WidthInBytes,
            height = Height,
        }),
        // Its fields are checked as those of `Memcpy2D`.
        stringify!(Memcpy2DSide),
        same_layout!(Memcpy3D = cu::CUDA_MEMCPY3D_v2 {
            from = srcXInBytes,
            to = dstXInBytes,
            from.memory_type = srcMemoryType,
            from.host = srcHost,
            from.address = srcDevice,
            to.memory_type = dstMemoryType,
            to.address = dstDevice,
            from.pitch = srcPitch,
            from.height = srcHeight,
            to.pitch = dstPitch,
            to.height = dstHeight,
            width = WidthInBytes,
            height = Height,
            depth = Depth,
        }),
        // Its fields are checked as those of `Memcpy3D`.
        stringify!(Memcpy3DSide),
        same_layout!(MemAllocNodeParams = cu::CUDA_MEM_ALLOC_NODE_PARAMS_v1 {
            bytes = bytesize,
            address = dptr,
        }),
        same_layout!(MemsetNodeParams = cu::CUDA_MEMSET_NODE_PARAMS_v1 {
            address = dst,
            pitch = pitch,
            value = value,
            element_size = elementSize,
            width = width,
            height = height,
        }),
        same_layout!(HostNodeParams = cu::CUDA_HOST_NODE_PARAMS_v1 {
            function = fn_,
            data = userData,
        }),
        same_layout!(GraphEdgeData = cu::CUgraphEdgeData {
            from_port = from_port,
            to_port = to_port,
            edge_type = type_,
        }),
        same_layout!(GraphExecUpdateResultInfo = cu::CUgraphExecUpdateResultInfo {
            result = result,
            error_node = errorNode,
            error_from_node = errorFromNode,
        }),
        same_layout!(DevResource up to spare = cu::CUdevResource {
            resource_type = type_,
            sm_count = __bindgen_anon_1.sm.smCount,
        }),
    ];
    assert_eq!(BTreeSet::from(checked), declared("struct"), "each structure needs a layout above");
}
