//! The driver's functions, in one table for each version of CUDA that added some.
//!
//! A symbol's ABI never changes; a new one gets a new suffix. The suffixes here are those of CUDA
//! 12.0, or of the version that a table names, which later drivers still export. No symbol is a
//! `_ptsz` one, so the null stream is the legacy default stream.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use libloading::Library;

use super::{
    DevResource, GraphEdgeData, GraphExecUpdateResultInfo, Handle, HostFn, HostNodeParams,
    KernelNodeAttrValue, KernelNodeParams, LaunchConfig, MemAllocNodeParams, MemPoolProps,
    Memcpy2D, Memcpy3D, MemsetNodeParams,
};

/// What a driver function returned.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct Status {
    /// Behind a second reference, so that a status fits in two registers.
    pub(crate) function: &'static &'static str,
    pub(crate) code: i32,
}

/// Why a table could not be filled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Missing {
    pub(crate) ability: &'static str,
    pub(crate) symbol: &'static str,
}

/// A table that the driver may lack.
pub(crate) type Optional<T> = Result<T, Missing>;

/// Declares tables. Each function becomes a method, whose safety conditions are those in `cuda.h`.
macro_rules! tables {
    ($($table:ident for $ability:literal {
        $(fn $name:ident $($suffix:literal)? ($($argument:ident: $type:ty),*);)*
    })*) => {$(
        pub(crate) struct $table {
            $($name: unsafe extern "system" fn($($type),*) -> i32,)*
        }

        impl $table {
            /// # Safety
            ///
            /// The library has the CUDA driver's ABI.
            pub(crate) unsafe fn resolve(library: &'static Library) -> Optional<Self> {
                Ok(Self {$($name: {
                    let symbol = concat!(stringify!($name) $(, $suffix)?);
                    // SAFETY: the field has the symbol's type, and the library is never unloaded.
                    let found = unsafe { library.get(symbol) };
                    *found.map_err(|_| Missing { ability: $ability, symbol })?
                },)*})
            }

            $(#[inline]
            #[allow(clippy::too_many_arguments, reason = "the signatures are the driver's")]
            pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Status {
                // SAFETY: the caller meets the function's own duties.
                let code = unsafe { (self.$name)($($argument),*) };
                Status { function: &stringify!($name), code }
            })*
        }
    )*};
}

tables! {
    Startup for "starting up" {
        fn cuInit(flags: u32);
        fn cuDriverGetVersion(version: &mut i32);
    }

    ErrorTexts for "error texts" {
        fn cuGetErrorName(code: i32, text: &mut *const c_char);
        fn cuGetErrorString(code: i32, text: &mut *const c_char);
    }

    Required for "CUDA 12.0" {
        fn cuDeviceGetCount(count: &mut i32);
        fn cuDeviceGet(device: &mut i32, ordinal: i32);
        fn cuDeviceGetName(name: *mut c_char, length: i32, device: i32);
        fn cuDeviceTotalMem "_v2" (bytes: &mut usize, device: i32);
        fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
        fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
        fn cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);

        fn cuCtxGetCurrent(context: &mut Handle);
        fn cuCtxSetCurrent(context: Handle);
        fn cuCtxGetDevice(device: &mut i32);
        fn cuCtxGetStreamPriorityRange(least: &mut i32, greatest: &mut i32);
        fn cuCtxSynchronize();

        fn cuStreamCreateWithPriority(stream: &mut Handle, flags: u32, priority: i32);
        fn cuStreamDestroy "_v2" (stream: Handle);
        fn cuStreamQuery(stream: Handle);
        fn cuStreamSynchronize(stream: Handle);
        fn cuStreamGetCtx(stream: Handle, context: &mut Handle);
        fn cuStreamGetPriority(stream: Handle, priority: &mut i32);
        fn cuStreamGetFlags(stream: Handle, flags: &mut u32);
        fn cuStreamGetId(stream: Handle, id: &mut u64);
        fn cuStreamWaitValue32 "_v2" (stream: Handle, address: u64, value: u32, flags: u32);
        fn cuLaunchHostFunc(stream: Handle, function: HostFn, data: *mut c_void);
        fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);

        fn cuEventCreate(event: &mut Handle, flags: u32);
        fn cuEventDestroy "_v2" (event: Handle);
        fn cuEventRecord(event: Handle, stream: Handle);
        fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
        fn cuEventQuery(event: Handle);
        fn cuEventSynchronize(event: Handle);

        fn cuMemAlloc "_v2" (address: &mut u64, bytes: usize);
        fn cuMemFree "_v2" (address: u64);
        fn cuMemHostAlloc(memory: &mut *mut u8, bytes: usize, flags: u32);
        fn cuMemFreeHost(memory: *mut u8);
        fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: Handle);
        fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle);
        fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle);
        fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle);
        fn cuMemsetD2D8Async(
            to: u64, pitch: usize, value: u8, width: usize, height: usize, stream: Handle
        );
        fn cuMemsetD2D16Async(
            to: u64, pitch: usize, value: u16, width: usize, height: usize, stream: Handle
        );
        fn cuMemsetD2D32Async(
            to: u64, pitch: usize, value: u32, width: usize, height: usize, stream: Handle
        );
        fn cuMemcpyPeerAsync(
            to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: usize,
            stream: Handle
        );
        fn cuMemcpy2DAsync "_v2" (copy: &Memcpy2D, stream: Handle);

        fn cuMemPoolCreate(pool: &mut Handle, properties: &MemPoolProps);
        fn cuMemPoolDestroy(pool: Handle);
        fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: *mut c_void);
        fn cuMemPoolTrimTo(pool: Handle, bytes_to_keep: usize);
        fn cuMemAllocFromPoolAsync(address: &mut u64, bytes: usize, pool: Handle, stream: Handle);
        fn cuMemFreeAsync(address: u64, stream: Handle);
        fn cuMemGetInfo "_v2" (free: &mut usize, total: &mut usize);
        fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: &mut u64);

        fn cuModuleLoadDataEx(
            module: &mut Handle,
            image: *const c_void,
            option_count: u32,
            options: *mut u32,
            values: *mut *mut c_void
        );
        fn cuModuleUnload(module: Handle);
        fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
        fn cuModuleGetGlobal "_v2" (
            address: &mut u64, bytes: &mut usize, module: Handle, name: *const c_char
        );
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
            blocks: &mut i32, function: Handle, threads: i32, shared_memory: usize
        );
        fn cuFuncGetAttribute(value: &mut i32, attribute: u32, function: Handle);
        fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32);
        fn cuLaunchKernel(
            function: Handle,
            blocks_x: u32, blocks_y: u32, blocks_z: u32,
            threads_x: u32, threads_y: u32, threads_z: u32,
            shared_memory: u32,
            stream: Handle,
            arguments: *const *const c_void,
            extra: *mut *mut c_void
        );
        fn cuLaunchKernelEx(
            config: &LaunchConfig,
            function: Handle,
            arguments: *const *const c_void,
            extra: *mut *mut c_void
        );

        fn cuThreadExchangeStreamCaptureMode(mode: &mut u32);
        fn cuStreamGetCaptureInfo "_v2" (
            stream: Handle,
            status: &mut u32,
            id: Option<&mut u64>,
            graph: Option<&mut Handle>,
            dependencies: Option<&mut *const Handle>,
            dependency_count: Option<&mut usize>
        );
        fn cuStreamBeginCapture "_v2" (stream: Handle, mode: u32);
        fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);
        fn cuGraphDestroy(graph: Handle);
        fn cuGraphInstantiateWithFlags(exec: &mut Handle, graph: Handle, flags: u64);
        fn cuGraphLaunch(exec: Handle, stream: Handle);
        fn cuGraphExecDestroy(exec: Handle);
        fn cuGraphExecUpdate "_v2" (
            exec: Handle, graph: Handle, result: &mut GraphExecUpdateResultInfo
        );

        fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize);
        fn cuGraphNodeGetType(node: Handle, node_type: &mut u32);
        fn cuGraphChildGraphNodeGetGraph(node: Handle, graph: &mut Handle);
        fn cuGraphKernelNodeGetAttribute(node: Handle, id: u32, value: &mut KernelNodeAttrValue);
        fn cuGraphKernelNodeSetAttribute(node: Handle, id: u32, value: &KernelNodeAttrValue);

        fn cuGraphMemcpyNodeGetParams(node: Handle, copy: &mut Memcpy3D);
        fn cuGraphMemAllocNodeGetParams(node: Handle, allocation: &mut MemAllocNodeParams);
        fn cuGraphMemFreeNodeGetParams(node: Handle, address: &mut u64);
        fn cuPointerGetAttributes(count: u32, attribute: &u32, value: &*mut c_void, address: u64);

        fn cuGraphCreate(graph: &mut Handle, flags: u32);
        fn cuGraphAddKernelNode "_v2" (
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            kernel: &KernelNodeParams
        );
        fn cuGraphAddMemcpyNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            copy: &Memcpy3D, context: Handle
        );
        fn cuGraphAddMemsetNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            fill: &MemsetNodeParams, context: Handle
        );
        fn cuGraphAddHostNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            call: &HostNodeParams
        );
        fn cuGraphAddChildGraphNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            child: Handle
        );
        fn cuGraphAddEmptyNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize
        );

        fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32);
        fn cuGraphAddEventRecordNode(
            node: &mut Handle, graph: Handle, after: *const Handle, count: usize,
            event: Handle
        );
        fn cuGraphEventRecordNodeGetEvent(node: Handle, event: &mut Handle);
        fn cuGraphExecEventRecordNodeSetEvent(exec: Handle, node: Handle, event: Handle);

        fn cuGraphExecKernelNodeSetParams "_v2" (
            exec: Handle, node: Handle, kernel: &KernelNodeParams
        );
        fn cuGraphExecMemcpyNodeSetParams(
            exec: Handle, node: Handle, copy: &Memcpy3D, context: Handle
        );
        fn cuGraphExecMemsetNodeSetParams(
            exec: Handle, node: Handle, fill: &MemsetNodeParams, context: Handle
        );
        fn cuGraphExecHostNodeSetParams(exec: Handle, node: Handle, call: &HostNodeParams);
        fn cuGraphExecChildGraphNodeSetParams(exec: Handle, node: Handle, child: Handle);

        fn cuUserObjectCreate(
            object: &mut Handle, data: *mut c_void, destroy: HostFn, references: u32, flags: u32
        );
        fn cuUserObjectRelease(object: Handle, references: u32);
        fn cuGraphRetainUserObject(graph: Handle, object: Handle, references: u32, flags: u32);
    }

    EdgeData for "overlapping kernels (CUDA 12.3 or later)" {
        fn cuGraphAddDependencies "_v2" (
            graph: Handle, from: *const Handle, to: *const Handle, data: *const GraphEdgeData,
            count: usize
        );
        fn cuGraphNodeGetDependencies "_v2" (
            node: Handle, from: *mut Handle, data: *mut GraphEdgeData, count: &mut usize
        );
    }

    Reflection for "listing kernels and their parameters (CUDA 12.4 or later)" {
        fn cuModuleGetFunctionCount(count: &mut u32, module: Handle);
        fn cuModuleEnumerateFunctions(functions: *mut Handle, count: u32, module: Handle);
        fn cuFuncGetName(name: &mut *const c_char, function: Handle);
        fn cuFuncGetParamInfo(function: Handle, index: usize, offset: &mut usize, size: &mut usize);
    }

    GreenContexts for "partitions (CUDA 12.5 or later)" {
        fn cuStreamGetCtx "_v2" (stream: Handle, context: &mut Handle, green: &mut Handle);
        fn cuDeviceGetDevResource(device: i32, resource: &mut DevResource, resource_type: u32);
        fn cuGreenCtxGetDevResource(green: Handle, resource: &mut DevResource, resource_type: u32);
        fn cuDevSmResourceSplitByCount(
            groups: &mut DevResource,
            group_count: &mut u32,
            whole: &DevResource,
            remainder: &mut DevResource,
            flags: u32,
            least: u32
        );
        fn cuDevResourceGenerateDesc(descriptor: &mut Handle, parts: &mut DevResource, count: u32);
        fn cuGreenCtxCreate(green: &mut Handle, descriptor: Handle, device: i32, flags: u32);
        fn cuGreenCtxDestroy(green: Handle);
        fn cuCtxFromGreenCtx(context: &mut Handle, green: Handle);
        fn cuGreenCtxRecordEvent(green: Handle, event: Handle);
        fn cuGreenCtxStreamCreate(stream: &mut Handle, green: Handle, flags: u32, priority: i32);
    }
}
