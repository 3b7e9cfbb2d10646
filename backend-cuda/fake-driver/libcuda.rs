//! A fake CUDA driver with two devices, an sm_90 and an sm_80. It runs no work: it logs each call
//! with the context that was current, and fails the calls that a test tells it to.
//!
//! It is a crate of its own, and these `--cfg` flags make its variants: `stub`, `old`, `mismatch`,
//! `no_device`, `zero_devices`, `no_required` and `cuda_12_0`, which lacks the functions that came
//! later.
//!
//! Device `d` has the primary context `0x100 + d`. Any other `0x?00 + d` is some other context on
//! it. A stream's handle is its context's, shifted left by 16 bits, plus a serial number.
//! A green context `g`, a multiple of 8, is the context `g << 8`. As in CUDA 12, calls on one are
//! not synchronised, and those that overlap fail.

#![allow(non_snake_case, unused)]

use std::alloc::{Layout, alloc};
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard};

type HostFn = unsafe extern "C" fn(*mut c_void);

/// `CUdevResource`: its type is word 0 and its multiprocessor count is word 24.
type Resource = [u32; 36];

struct State {
    log: Vec<String>,
    failures: Vec<(String, i32)>,
    strict: bool,
    active: [bool; 2],
    serial: usize,
    capturing: Option<usize>,
    user_object: Option<(HostFn, usize)>,
}

static STATE: Mutex<State> = Mutex::new(State {
    log: Vec::new(),
    failures: Vec::new(),
    strict: false,
    active: [false; 2],
    serial: 0,
    capturing: None,
    user_object: None,
});

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static MODE: Cell<u32> = const { Cell::new(0) };
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap()
}

fn serial() -> usize {
    let mut state = state();
    state.serial += 1;
    state.serial
}

fn multiprocessors(count: u32) -> Resource {
    let mut resource = [0; 36];
    (resource[0], resource[24]) = (u32::from(count > 0), count);
    resource
}

/// A stream's green context, or 0.
fn green_of(stream: usize) -> usize {
    Some(stream >> 24).filter(|green| green % 8 == 0).unwrap_or(0)
}

/// Spends a moment in a green context, if there is one, and fails if another thread is in it.
fn use_green(green: usize) -> i32 {
    static IN_USE: [Mutex<()>; 8] = [const { Mutex::new(()) }; 8];
    if green != 0 {
        let Ok(_alone) = IN_USE[green / 8].try_lock() else { return 216 };
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
    0
}

/// Logs a call, and returns its code.
fn called(name: &str, arguments: &[String], needs_context: bool) -> i32 {
    let mut state = state();
    state.log.push(format!("{name}({}) in {:x}", arguments.join(", "), CURRENT.get()));
    if let Some(index) = state.failures.iter().position(|(failing, _)| failing == name) {
        return state.failures.remove(index).1;
    }
    if needs_context && state.strict && CURRENT.get() == 0 { 201 } else { 0 }
}

/// Defines driver functions. Each logs the values in brackets, in hexadecimal, and runs its body
/// unless it fails.
macro_rules! functions {
    (needs_context: $needs:literal; $(
        $(#[$meta:meta])* $name:ident($($arg:tt: $type:ty),*) [$($shown:expr),*] $body:block
    )*) => {$(
        $(#[$meta])*
        #[no_mangle]
        unsafe extern "system" fn $name($($arg: $type),*) -> i32 {
            let code = called(stringify!($name), &[$(format!("{:x}", $shown)),*], $needs);
            if code == 0 $body
            code
        }
    )*};
}

#[no_mangle]
extern "C" fn fake_fail_once(name: *const u8, length: usize, code: i32) {
    let name = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(name, length) });
    state().failures.push((name.into_owned(), code));
}

/// From now on, calls on streams and events want a current context.
#[no_mangle]
extern "C" fn fake_be_strict() {
    state().strict = true;
}

#[no_mangle]
unsafe extern "C" fn fake_take_log(buffer: *mut u8, capacity: usize) -> usize {
    let log = std::mem::take(&mut state().log).join("\n");
    assert!(log.len() <= capacity);
    buffer.copy_from(log.as_ptr(), log.len());
    log.len()
}

#[no_mangle]
extern "system" fn cuInit(_flags: u32) -> i32 {
    let variants = [(cfg!(stub), 34), (cfg!(mismatch), 803), (cfg!(no_device), 100)];
    variants.iter().find(|variant| variant.0).map_or(0, |variant| variant.1)
}

#[no_mangle]
extern "system" fn cuDriverGetVersion(version: &mut i32) -> i32 {
    if cfg!(stub) {
        return 34;
    }
    *version = if cfg!(old) { 11_080 } else if cfg!(cuda_12_0) { 12_000 } else { 13_000 };
    0
}

#[no_mangle]
extern "system" fn cuGetErrorName(code: i32, text: &mut *const c_char) -> i32 {
    *text = if code == 700 { c"CUDA_ERROR_ILLEGAL_ADDRESS".as_ptr() } else { std::ptr::null() };
    i32::from(text.is_null())
}

#[no_mangle]
extern "system" fn cuGetErrorString(code: i32, text: &mut *const c_char) -> i32 {
    *text = if code == 700 { c"a bad address".as_ptr() } else { std::ptr::null() };
    i32::from(text.is_null())
}

#[no_mangle]
extern "system" fn cuCtxGetCurrent(context: &mut usize) -> i32 {
    *context = CURRENT.get();
    0
}

functions! {
    needs_context: false;

    cuCtxSetCurrent(context: usize) [context] { CURRENT.set(context) }
    cuDeviceGetCount(count: &mut i32) [] { *count = if cfg!(zero_devices) { 0 } else { 2 } }
    cuDeviceGet(device: &mut i32, ordinal: i32) [] { *device = ordinal }
    cuDeviceGetName(name: *mut c_char, _: i32, _: i32) [] { name.copy_from(c"Fake".as_ptr(), 5) }
    cuDeviceTotalMem_v2(bytes: &mut usize, _: i32) [] { *bytes = 1 << 30 }
    cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) [] {
        *value = match attribute {
            2..=7 => 10 * attribute as i32, // The limits of a block and of a grid.
            16 => 32,                       // Multiprocessors.
            75 => 9 - device,               // The major compute capability.
            97 => 0x10000,                  // Shared memory.
            _ => 1,
        }
    }
    cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) [device] {
        state().active[device as usize] = true;
        *context = 0x100 + device as usize
    }
    cuDevicePrimaryCtxGetState(device: i32, _: &mut u32, active: &mut i32) [] {
        *active = state().active[device as usize].into()
    }
}

functions! {
    needs_context: true;

    cuCtxGetDevice(device: &mut i32) [] { *device = (CURRENT.get() & 0xff) as i32 }
    cuCtxGetStreamPriorityRange(least: &mut i32, most: &mut i32) [] { (*least, *most) = (0, -5) }
    cuCtxSynchronize() [] {}

    cuStreamCreateWithPriority(stream: &mut usize, flags: u32, _: i32) [flags] {
        *stream = CURRENT.get() << 16 | serial()
    }
    cuStreamDestroy_v2(stream: usize) [] { return use_green(green_of(stream)) }
    cuStreamQuery(_: usize) [] {}
    cuStreamSynchronize(_: usize) [] {}
    cuStreamGetCtx(stream: usize, context: &mut usize) [] {
        if green_of(stream) != 0 {
            return 801;
        }
        *context = stream >> 16
    }
    cuStreamGetPriority(_: usize, priority: &mut i32) [] { *priority = -2 }
    cuStreamGetFlags(stream: usize, flags: &mut u32) [] { *flags = u32::from(stream > 2) }
    #[cfg(not(any(no_required, old)))]
    cuStreamWaitEvent(_: usize, _: usize, _: u32) [] {}

    cuEventCreate(event: &mut usize, flags: u32) [flags] { *event = serial() }
    cuEventDestroy_v2(_: usize) [] {}
    cuEventRecord(_: usize, _: usize) [] {}
    cuEventQuery(_: usize) [] {}
    cuEventSynchronize(_: usize) [] {}

    cuMemAlloc_v2(address: &mut u64, bytes: usize) [bytes] { *address = 0x1000 }
    cuMemFree_v2(address: u64) [address] {}
    // Dirty, off a page boundary, and never freed.
    cuMemHostAlloc(memory: &mut *mut u8, bytes: usize, flags: u32) [flags] {
        *memory = alloc(Layout::from_size_align(bytes + 512, 4096).unwrap()).add(512);
        memory.write_bytes(0xaa, bytes)
    }
    cuMemFreeHost(memory: usize) [memory] {}
    cuMemcpyAsync(to: u64, from: u64, bytes: usize, _: usize) [to, from, bytes] {}
    cuMemsetD8Async(_: u64, value: u8, count: usize, _: usize) [value, count] {}
    cuMemsetD16Async(_: u64, value: u16, count: usize, _: usize) [value, count] {}
    cuMemsetD32Async(_: u64, value: u32, count: usize, _: usize) [value, count] {}
    cuMemsetD2D8Async(_: u64, p: usize, v: u8, w: usize, h: usize, _: usize) [p, v, w, h] {}
    cuMemsetD2D16Async(_: u64, p: usize, v: u16, w: usize, h: usize, _: usize) [p, v, w, h] {}
    cuMemsetD2D32Async(_: u64, p: usize, v: u32, w: usize, h: usize, _: usize) [p, v, w, h] {}

    cuThreadExchangeStreamCaptureMode(mode: &mut u32) [*mode] { *mode = MODE.replace(*mode) }
    cuStreamGetCaptureInfo_v2(
        stream: usize, status: &mut u32, id: Option<&mut u64>, graph: Option<&mut usize>,
        _: usize, _: usize
    ) [] {
        *status = u32::from(state().capturing == Some(stream));
        id.into_iter().for_each(|id| *id = 7);
        graph.into_iter().for_each(|graph| *graph = 0xa)
    }
}

/// The type and the address of each side. Types 1, 2 and 4 are host, device and unified. The driver
/// knows 0xd0 as device memory and 0xb0 as pinned, and no other address.
const COPIES: [[(u64, u64); 2]; 6] = [
    [(1, 0xb0), (2, 0xd0)],
    [(4, 0xd0), (4, 0x1008)],
    [(2, 0x1000), (2, 0x3000)],
    [(1, 0x70), (2, 0xd0)],
    [(2, 0xd0), (1, 0x70)],
    [(4, 0x70), (4, 0xd0)],
];

// Graph `a` is the captured one, whose nodes are a kernel of normal priority
// (1), an urgent kernel (2), a copy (3) and the child graph `c` (4), which has one kernel (5)
// with clusters of 2 blocks.
// Graph `d` has the nodes from 7 on: the copies of `COPIES`, the allocations of 0x1000, 0x1000
// again and 0x2000, and the frees of 0x1000, twice, and of 0x3000.
// Graph `f` has a kernel between the records (19 and 20) of the events 0x113 and 0x114.
functions! {
    needs_context: true;

    cuMemcpyPeerAsync(to: u64, target: usize, from: u64, source: usize, bytes: usize, _: usize)
        [to, target, from, source, bytes] {}
    cuMemcpy2DAsync_v2(copy: &Words<16>, _: usize) [copy_2d(copy)] {}
    cuStreamGetId(stream: usize, id: &mut u64) [] { *id = stream as u64 }
    cuEventElapsedTime(time: &mut f32, start: usize, end: usize) [] {
        *time = end as f32 - start as f32
    }
    cuLaunchHostFunc(_: usize, function: HostFn, data: *mut c_void) [] { function(data) }
    cuStreamWaitValue32_v2(_: usize, address: u64, value: u32, _: u32) [address, value] {}

    cuMemPoolCreate(pool: &mut usize, props: &[u32; 22]) [props[3]] { *pool = serial() }
    cuMemPoolDestroy(_: usize) [] {}
    cuMemPoolSetAttribute(_: usize, attribute: u32, value: &u32) [attribute, *value] {}
    // A pool has reserved 0x5000 bytes, of which 0x1000 are used.
    cuMemPoolGetAttribute(_: usize, attribute: u32, value: &mut u64) [attribute] {
        *value = if attribute == 5 { 0x5000 } else { 0x1000 }
    }
    cuMemGetInfo_v2(free: &mut usize, total: &mut usize) [] { (*free, *total) = (1 << 29, 1 << 30) }
    cuMemPoolTrimTo(_: usize, keep: usize) [keep] {}
    cuMemAllocFromPoolAsync(out: &mut u64, bytes: usize, _: usize, _: usize) [bytes] {
        *out = 0x2000 + ((CURRENT.get() as u64 & 0xff) << 32)
    }
    cuMemFreeAsync(address: u64, _: usize) [address] {}

    cuStreamBeginCapture_v2(stream: usize, mode: u32) [mode] { state().capturing = Some(stream) }
    cuStreamEndCapture(_: usize, graph: &mut usize) [] {
        state().capturing = None;
        *graph = 0xa
    }
    cuGraphDestroy(graph: usize) [graph] { release_user_object() }
    cuGraphInstantiateWithFlags(exec: &mut usize, graph: usize, flags: u64) [graph, flags] {
        *exec = 0xe
    }
    cuGraphExecUpdate_v2(_: usize, _: usize, result: &mut [u64; 3]) [] { *result = [0; 3] }
    cuGraphLaunch(_: usize, _: usize) [] {}
    cuGraphExecDestroy(_: usize) [] {}
    cuGraphGetNodes(graph: usize, out: *mut usize, count: &mut usize) [] {
        let nodes: &[usize] = match graph {
            0xc => &[5],
            0xd => &[7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18],
            0xf => &[19, 1, 20],
            _ => &[1, 2, 3, 4],
        };
        if out.is_null() { *count = nodes.len() } else { out.copy_from(nodes.as_ptr(), *count) }
    }
    cuGraphNodeGetType(node: usize, kind: &mut u32) [] {
        *kind = [0, 0, 1, 4, 0, 5, 1, 1, 1, 1, 1, 1, 10, 10, 10, 11, 11, 11, 7, 7][node - 1]
    }
    cuGraphMemcpyNodeGetParams(node: usize, out: &mut [u64; 25]) [] {
        for (side, (kind, address)) in [0, 11].into_iter().zip(COPIES[node.saturating_sub(7)]) {
            out[side + 4] = kind;
            out[side + if kind == 1 { 5 } else { 6 }] = address;
        }
    }
    cuGraphMemAllocNodeGetParams(node: usize, out: &mut [u64; 15]) [] {
        (out[13], out[14]) = (16, if node == 15 { 0x2000 } else { 0x1000 })
    }
    cuGraphMemFreeNodeGetParams(node: usize, out: &mut u64) [] {
        *out = if node == 18 { 0x3000 } else { 0x1000 }
    }
    cuPointerGetAttributes(_: u32, _: &u32, kind: &*mut u32, address: u64) [address] {
        **kind = match address { 0xd0 => 2, 0xb0 => 1, _ => 0 }
    }
    cuGraphChildGraphNodeGetGraph(_: usize, graph: &mut usize) [] { *graph = 0xc }
    cuGraphKernelNodeGetAttribute(node: usize, attribute: u32, value: &mut [i32; 16]) [] {
        match (node, attribute) {
            (2, 8) => value[0] = -5,
            (5, 4) => value[..3].copy_from_slice(&[2, 1, 1]),
            _ => {}
        }
    }
    cuGraphKernelNodeSetAttribute(node: usize, _: u32, value: &[i32; 16]) [node, -value[0]] {}

    cuUserObjectCreate(_: &mut usize, data: usize, destroy: HostFn, _: u32, _: u32) [] {
        state().user_object = Some((destroy, data))
    }
    cuUserObjectRelease(_: usize, _: u32) [] { release_user_object() }
    cuGraphRetainUserObject(_: usize, _: usize, _: u32, _: u32) [] {}

    // A descriptor, and the green context made of it, is its multiprocessor count.
    #[cfg(not(cuda_12_0))]
    cuDeviceGetDevResource(_: i32, out: &mut Resource, _: u32) [] { *out = multiprocessors(32) }
    #[cfg(not(cuda_12_0))]
    cuGreenCtxGetDevResource(green: usize, out: &mut Resource, _: u32) [] {
        *out = multiprocessors(green as u32);
        return use_green(green)
    }
    #[cfg(not(cuda_12_0))]
    cuDevSmResourceSplitByCount(
        group: &mut Resource, _: &mut u32, whole: &Resource, rest: &mut Resource, _: u32, least: u32
    ) [] {
        *group = multiprocessors(least.next_multiple_of(8));
        *rest = multiprocessors(whole[24] - group[24])
    }
    #[cfg(not(cuda_12_0))]
    cuDevResourceGenerateDesc(out: &mut usize, part: &Resource, _: u32) [] { *out = part[24] as _ }
    #[cfg(not(cuda_12_0))]
    cuGreenCtxCreate(green: &mut usize, descriptor: usize, _: i32, _: u32) [] {
        *green = descriptor
    }
    #[cfg(not(cuda_12_0))]
    cuGreenCtxDestroy(green: usize) [green] {}
    #[cfg(not(cuda_12_0))]
    cuCtxFromGreenCtx(context: &mut usize, green: usize) [] { *context = green << 8 }
    #[cfg(not(cuda_12_0))]
    cuStreamGetCtx_v2(stream: usize, context: &mut usize, green: &mut usize) [] {
        *green = green_of(stream);
        *context = if *green == 0 { stream >> 16 } else { 0x100 }
    }
    #[cfg(not(cuda_12_0))]
    cuGreenCtxRecordEvent(green: usize, _: usize) [green] { return use_green(green) }
    #[cfg(not(cuda_12_0))]
    cuGreenCtxStreamCreate(stream: &mut usize, green: usize, _: u32, _: i32) [] {
        *stream = green << 24 | serial();
        return use_green(green)
    }
}

/// The words of a node's parameters.
type Words<const N: usize> = [u64; N];

/// A kernel's function, grid and shared memory, and the arguments of `axpy`.
unsafe fn kernel(words: &Words<9>) -> List {
    let grid = &*words.as_ptr().add(1).cast::<[u32; 7]>();
    let [address, value] = *(words[5] as *const [*const u32; 2]);
    assert_eq!(words[6..], [0; 3], "`extra`, `kern` and `ctx` are unused");
    let rest = [*address.cast::<u64>(), (*value).into()];
    List([words[0]].into_iter().chain(grid.map(u64::from)).chain(rest).collect())
}

/// A copy's source, target and bytes and, if it has several rows, their pitches and their count.
fn copy(words: &Words<25>) -> List {
    assert_eq!([words[4] as u32, words[15] as u32], [4, 4], "both sides are unified addresses");
    let rows = words[23];
    assert!(words[24] == 1 && words[10].max(1) == rows && words[21].max(1) == rows, "it has one layer");
    let all = [words[6], words[17], words[22], words[9], words[20], rows];
    List(all[..if rows == 1 { 3 } else { 6 }].into())
}

/// The same for the parameters of a 2D copy.
fn copy_2d(words: &Words<16>) -> List {
    assert_eq!([words[2] as u32, words[9] as u32], [4, 4], "both sides are unified addresses");
    assert_eq!([words[0], words[1], words[7], words[8]], [0; 4], "both sides start at their address");
    List(vec![words[4], words[11], words[14], words[6], words[13], words[15]])
}

/// A fill's address, pitch, value, element size, width and height.
fn fill(&[address, pitch, both, width, height]: &Words<5>) -> List {
    List(vec![address, pitch, both & 0xffff_ffff, both >> 32, width, height])
}

unsafe fn nodes(first: *const usize, count: usize) -> List {
    List((0..count).map(|index| *first.add(index) as u64).collect())
}

struct List(Vec<u64>);

impl std::fmt::LowerHex for List {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x?}", self.0)
    }
}

// Each graph that is built is `b`. A new node is 1 if it is a kernel, 6 if it is empty, 19 if it is a
// record, or else 3.
functions! {
    needs_context: true;

    cuGraphCreate(graph: &mut usize, flags: u32) [flags] { *graph = 0xb }
    cuGraphAddKernelNode_v2(out: &mut usize, _: usize, after: *const usize, n: usize, p: &Words<9>)
        [nodes(after, n), kernel(p)] { *out = 1 }
    cuGraphAddMemcpyNode(
        out: &mut usize, _: usize, after: *const usize, n: usize, p: &Words<25>, context: usize
    ) [nodes(after, n), copy(p), context] { *out = 3 }
    cuGraphAddMemsetNode(
        out: &mut usize, _: usize, after: *const usize, n: usize, p: &Words<5>, context: usize
    ) [nodes(after, n), fill(p), context] { *out = 3 }
    cuGraphAddHostNode(out: &mut usize, _: usize, after: *const usize, n: usize, p: &Words<2>)
        [nodes(after, n), p[1]] { *out = 3 }
    cuGraphAddChildGraphNode(out: &mut usize, _: usize, after: *const usize, n: usize, child: usize)
        [nodes(after, n), child] { *out = 3 }
    cuGraphAddEventRecordNode(out: &mut usize, _: usize, after: *const usize, n: usize, event: usize)
        [nodes(after, n), event] { *out = 19 }
    cuGraphEventRecordNodeGetEvent(node: usize, event: &mut usize) [node] { *event = 0x100 + node }
    cuEventRecordWithFlags(event: usize, _: usize, flags: u32) [event, flags] {}
    cuGraphAddEmptyNode(out: &mut usize, _: usize, after: *const usize, n: usize)
        [nodes(after, n)] { *out = 6 }
    // Node 3 follows nodes 2 and 1.
    #[cfg(not(cuda_12_0))]
    cuGraphNodeGetDependencies_v2(node: usize, out: *mut usize, _: usize, count: &mut usize) [] {
        *count = if node == 3 { 2 } else { 0 };
        if !out.is_null() { out.copy_from([2, 1].as_ptr(), *count) }
    }
    #[cfg(not(cuda_12_0))]
    cuGraphAddDependencies_v2(_: usize, from: &usize, to: &usize, data: &[u8; 8], count: usize)
        [*from, *to, List(data.map(u64::from).into()), count] {}
}

functions! {
    needs_context: true;

    cuGraphExecKernelNodeSetParams_v2(exec: usize, node: usize, p: &Words<9>)
        [exec, node, kernel(p)] {}
    cuGraphExecMemcpyNodeSetParams(exec: usize, node: usize, p: &Words<25>, context: usize)
        [exec, node, copy(p), context] {}
    cuGraphExecMemsetNodeSetParams(exec: usize, node: usize, p: &Words<5>, context: usize)
        [exec, node, fill(p), context] {}
    cuGraphExecEventRecordNodeSetEvent(exec: usize, node: usize, event: usize) [exec, node, event] {}
    cuGraphExecHostNodeSetParams(exec: usize, node: usize, p: &Words<2>) [exec, node, p[1]] {}
    cuGraphExecChildGraphNodeSetParams(exec: usize, node: usize, child: usize)
        [exec, node, child] {}
}

/// The names and the parameters' sizes of every module's functions. A function's handle is its
/// index here, plus one.
const FUNCTIONS: [(&CStr, &[usize]); 2] = [(c"axpy", &[8, 4]), (c"idle", &[])];

// An image that starts with "error" does not compile, and is its own log.
functions! {
    needs_context: true;

    cuModuleLoadDataEx(
        module: &mut usize, image: *const c_char, count: u32, options: &[u32; 2],
        values: &[usize; 2]
    ) [] {
        assert_eq!((count, *options), (2, [5, 6]), "the options are a log and its size");
        let image = CStr::from_ptr(image).to_bytes();
        if image.starts_with(b"error") {
            (values[0] as *mut u8).copy_from(image.as_ptr(), image.len().min(values[1]));
            return 218;
        }
        *module = serial()
    }
    cuModuleUnload(_: usize) [] {}
    cuModuleGetFunction(function: &mut usize, _: usize, name: *const c_char) [] {
        match FUNCTIONS.iter().position(|known| known.0 == CStr::from_ptr(name)) {
            Some(index) => *function = index + 1,
            None => return 500,
        }
    }
    cuModuleGetGlobal_v2(address: &mut u64, bytes: &mut usize, _: usize, name: *const c_char) [] {
        if CStr::from_ptr(name) != c"total" {
            return 500;
        }
        *address = 0x7000;
        *bytes = 4
    }
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: &mut i32, _: usize, threads: i32, shared: usize
    ) [threads, shared] { *blocks = 3 }
    // The configuration's sixth word points to the attributes, and its seventh counts them.
    cuLaunchKernelEx(config: &[usize; 7], _: usize, _: usize, _: usize)
        [*(config[5] as *const u32), *(config[5] as *const u32).add(2), config[6] as u32] {}
    // At most 512 threads, 0x100 bytes of static shared memory, and clusters of 4 by 2 blocks.
    cuFuncGetAttribute(value: &mut i32, attribute: u32, _: usize) [] {
        *value = match attribute { 0 => 512, 1 => 0x100, 11 => 4, 12 => 2, _ => 1 }
    }
    cuFuncSetAttribute(_: usize, attribute: u32, value: i32) [attribute, value] {}
    // It logs the arguments of `axpy`.
    cuLaunchKernel(
        _: usize, bx: u32, by: u32, bz: u32, tx: u32, ty: u32, tz: u32, shared: u32, _: usize,
        values: &[*const u32; 2], _: usize
    ) [bx, by, bz, tx, ty, tz, shared, *values[0].cast::<u64>(), *values[1]] {}
}

#[cfg(not(cuda_12_0))]
functions! {
    needs_context: true;

    cuModuleGetFunctionCount(count: &mut u32, _: usize) [] { *count = FUNCTIONS.len() as u32 }
    cuModuleEnumerateFunctions(out: *mut usize, count: u32, _: usize) [] {
        (0..count as usize).for_each(|index| *out.add(index) = index + 1)
    }
    cuFuncGetName(name: &mut *const c_char, function: usize) [] {
        *name = FUNCTIONS[function - 1].0.as_ptr()
    }
    cuFuncGetParamInfo(function: usize, index: usize, _: &mut usize, size: &mut usize) [] {
        match FUNCTIONS[function - 1].1.get(index) {
            Some(&found) => *size = found,
            None => return 1,
        }
    }
}

unsafe fn release_user_object() {
    let object = state().user_object.take();
    if let Some((destroy, data)) = object {
        destroy(data as *mut c_void);
    }
}
