//! What only OpenCL has: platforms, OpenCL C, and other libraries' queues, events and kernels.

mod arguments;
#[cfg(target_os = "linux")]
mod contexts;
#[cfg(target_os = "linux")]
mod specification;
#[cfg(target_os = "linux")]
mod spy;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytemuck::bytes_of;
use cl3::command_queue::{self as queue, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE};
use cl3::event;
use integration_tests::kernels::OPENCL;
use integration_tests::raw_opencl::{Handle, RawOpenCl, checked};
use integration_tests::{child, on_opencl};
use stream_core::{Grid, InOut, Out, Source};

use crate::prelude::*;

on_opencl!(
    it_opens,
    a_platform_is_chosen_by_name,
    what_it_lacks_is_refused_or_has_one_level,
    code_that_does_not_compile_is_refused_with_the_log,
    code_is_built_as_the_newest_language_in_which_it_compiles,
    parameters_that_cannot_be_given_are_refused,
    a_local_parameter_gets_the_shared_memory,
    a_pointer_can_be_given_as_a_number,
    threads_that_share_a_kernel_keep_their_own_arguments,
    another_librarys_kernel_is_adopted,
    another_librarys_queue_is_borrowed_or_adopted,
    a_queue_that_cannot_serve_is_refused,
    a_new_queue_is_never_taken_for_a_released_one,
    events_pass_to_and_from_another_library,
    a_query_sees_work_that_was_queued_through_a_handle,
    a_buffer_can_be_nearly_as_large_as_the_driver_allows,
    alone_no_more_memory_is_kept_than_the_device_has,
    alone_freed_blocks_of_many_sizes_are_given_back,
    alone_no_block_is_given_back_while_a_callback_blocks,
    a_stream_is_done_only_when_its_records_are,
    a_callback_that_blocks_holds_only_its_stream,
    another_threads_work_never_runs_during_a_callback,
    a_planned_step_keeps_a_closure_in_order,
);

/// It needs no OpenCL: with a loader or without, there is no driver.
#[test]
#[cfg(target_os = "linux")]
fn with_no_driver_the_error_says_what_to_install() -> Result<()> {
    child::serve(|_| {
        refused(Runtime::opencl(), ErrorKind::DriverNotFound, "pocl-opencl-icd");
        Ok(())
    });
    let empty = tempfile::tempdir()?;
    let mut command = child::command("no driver");
    command.env("OCL_ICD_VENDORS", empty.path()).env_remove("OCL_ICD_FILENAMES");
    child::run(&mut command).quiet_success()
}

#[test]
#[cfg(target_os = "linux")]
fn with_no_loader_the_error_says_what_to_install() -> Result<()> {
    child::serve(|_| {
        for words in ["no OpenCL loader", "pocl-opencl-icd"] {
            refused(Runtime::opencl(), ErrorKind::DriverNotFound, words);
        }
        Ok(())
    });
    // The system finds this empty file before any real loader, and gives up.
    let first = tempfile::tempdir()?;
    std::fs::write(first.path().join("libOpenCL.so.1"), "")?;
    let mut command = child::command("no loader");
    command.env("LD_LIBRARY_PATH", first.path()).env_remove("OPENCL_DYLIB_PATH");
    child::run(&mut command).quiet_success()
}

/// `test-opencl` runs this first, and prints its line.
fn it_opens(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    println!("OpenCL on {}", device.name());
    assert_eq!((runtime.backend_name(), runtime.is_simulated()), ("opencl", false));
    assert_usable(&stream)
}

fn a_platform_is_chosen_by_name(runtime: &Runtime) -> Result<()> {
    let raw = RawOpenCl::of(&runtime.device(0)?.stream()?)?;
    let platform =
        checked(cl3::device::get_device_info(raw.device, cl3::device::CL_DEVICE_PLATFORM))?;
    let name =
        cl3::platform::get_platform_info(platform.to_ptr() as _, cl3::platform::CL_PLATFORM_NAME);
    let name = String::from(checked(name)?);
    assert_eq!(&Runtime::opencl_platform(&name[1..].to_uppercase())?, runtime);
    refused(Runtime::opencl_platform("no such vendor"), ErrorKind::NoDevice, &name);
    Ok(())
}

fn what_it_lacks_is_refused_or_has_one_level(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    assert_eq!(device.priority_range(), 0..=0);
    assert_eq!(device.stream_with(Priority::HIGHEST)?.priority(), 0);
    fails(stream.begin_capture(), ErrorKind::Unsupported);
    fails(device.split(1), ErrorKind::Unsupported);
    refused(device.current_stream(), ErrorKind::Unsupported, "`Device::stream`");
    // SAFETY: 0 is a default stream's handle.
    fails(unsafe { runtime.borrow_stream(0, ()) }, ErrorKind::Unsupported);
    refused(device.module(Source::ptx("")), ErrorKind::Unsupported, "`Source::opencl`");
    assert_usable(&stream)
}

fn code_that_does_not_compile_is_refused_with_the_log(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let broken = Source::opencl("kernel void k(global int* x) { *x = frobnicate; }");
    refused(device.module(broken), ErrorKind::InvalidArgument, "frobnicate");
    refused(device.module(Source::opencl("a\0b")), ErrorKind::InvalidArgument, "a zero at byte 1");
    device.module(Source::opencl("\u{feff}kernel void k(int n) {}\0"))?.kernel("k")?;
    Ok(())
}

fn code_is_built_as_the_newest_language_in_which_it_compiles(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let version_with = |preamble: &str| -> Result<u32> {
        let source =
            format!("{preamble}kernel void k(global uint* x) {{ *x = __OPENCL_C_VERSION__; }}");
        let (kernel, x) = (device.module(Source::opencl(source))?.kernel("k")?, stream.alloc(1)?);
        // SAFETY: the kernel writes one value.
        unsafe { kernel.launch(&stream, Grid::new(1, 1), (Out(&x),)) }?;
        Ok(stream.download(&x)?[0])
    };
    let newest = version_with("")?;
    assert!(newest >= 200, "it was built as {newest}");
    assert_eq!(version_with("#if __OPENCL_C_VERSION__ >= 200\n#error too new\n#endif\n")?, 120);
    Ok(())
}

fn parameters_that_cannot_be_given_are_refused(runtime: &Runtime) -> Result<()> {
    let source = "kernel void early(local int* scratch, int n) {} kernel void look(sampler_t s) {}";
    let module = runtime.device(0)?.module(Source::opencl(source))?;
    refused(module.kernel("early"), ErrorKind::Unsupported, "as its last parameter");
    refused(module.kernel("look"), ErrorKind::Unsupported, "an image or a sampler");
    Ok(())
}

fn a_local_parameter_gets_the_shared_memory(runtime: &Runtime) -> Result<()> {
    let source = "
        kernel void reverse(global uint* x, uint n, local uint* scratch) {
          for (uint i = get_local_id(0); i < n; i += get_local_size(0)) scratch[n - 1 - i] = x[i];
          barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
          for (uint i = get_local_id(0); i < n; i += get_local_size(0)) x[i] = scratch[i];
        }
        kernel void plain(global uint* x, uint n) {}";
    let (device, stream) = open(runtime)?;
    let module = device.module(Source::opencl(source))?;
    let x = stream.upload(&Vec::from_iter(0..4096u32))?;
    let launch = |name, n: u32, bytes| {
        let grid = Grid::new(1, 32).shared_memory(bytes);
        // SAFETY: the kernel touches `n` values of `x`, and as many of its shared memory.
        unsafe { module.kernel(name)?.launch(&stream, grid, (InOut(&x), n)) }
    };
    launch("reverse", 0, 0)?;
    launch("reverse", 4096, 4 * 4096)?;
    assert_eq!(stream.download(&x)?, Vec::from_iter((0..4096).rev()));
    refused(launch("reverse", 0, u32::MAX), ErrorKind::InvalidArgument, "shared memory");
    refused(launch("plain", 0, 4), ErrorKind::InvalidArgument, "at most 0 bytes");
    Ok(())
}

const STORE: &str = "kernel void store(global uint* x, uint value) { if (x) *x = value; }";

fn a_pointer_can_be_given_as_a_number(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (store, x) =
        (device.module(Source::opencl(STORE))?.kernel("store")?, stream.upload(&[0u32])?);
    for address in [0, x.addresses().start] {
        let arguments = (address, 7u32, stream_core::Indirect(Out(&x)));
        // SAFETY: the kernel writes one value, unless the pointer is null.
        unsafe { store.launch(&stream, Grid::new(1, 1), arguments) }?;
    }
    assert_eq!(stream.download(&x)?, [7]);
    Ok(())
}

fn threads_that_share_a_kernel_keep_their_own_arguments(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let store = device.module(Source::opencl(STORE))?.kernel("store")?;
    on_threads(4, |_| {
        let stream = device.stream()?;
        let x = stream.alloc::<u32>(500)?;
        for i in 0..500 {
            // SAFETY: the kernel writes one value.
            unsafe { store.launch(&stream, Grid::new(1, 1), (Out(&x.slice(i..=i)), i as u32)) }?;
        }
        assert_eq!(stream.download(&x)?, Vec::from_iter(0..500));
        Ok(())
    })?;
    Ok(())
}

fn another_librarys_kernel_is_adopted(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let raw = RawOpenCl::of(&device.stream()?)?.kernel(STORE, c"store")?;
    let x = stream.alloc::<u32>(1)?;
    // SAFETY: the kernel is never released, and writes one value.
    unsafe {
        let store = device.adopt_kernel("store", raw as usize, ())?;
        store.launch(&stream, Grid::new(1, 1), (Out(&x), 5u32))?;
    }
    assert_eq!(stream.download(&x)?, [5]);
    Ok(())
}

/// Has another library queue `x = mixed(x, add)`, slowly.
fn mix_through(queue: usize, raw: RawOpenCl, x: &Buffer<u32>, add: u32) -> Result<()> {
    let (kernel, nanos) = (raw.kernel(OPENCL, c"mix_values")?, SLOW.as_nanos() as u64);
    let values = [bytes_of(&1u32), bytes_of(&add), bytes_of(&nanos)];
    // SAFETY: the queue is live, and the caller keeps the one value that the kernel touches.
    unsafe { raw.launch(queue as Handle, kernel, 1, &[x.addresses().start; 2], &values) }
}

fn another_librarys_queue_is_borrowed_or_adopted(runtime: &Runtime) -> Result<()> {
    let (_, ours) = open(runtime)?;
    let raw = RawOpenCl::of(&ours)?;
    for adopt in [false, true] {
        let queue = raw.queue(0)? as usize;
        // SAFETY: the queue is live, and nobody else releases it.
        let theirs = unsafe {
            if adopt { runtime.adopt_stream(queue) } else { runtime.borrow_stream(queue, ()) }
        }?;
        assert_eq!((theirs.raw(), theirs.id().kind()), (queue, StreamKind::External));
        let x = theirs.upload(&[1])?;
        mix_through(queue, raw, &x, 2)?;
        ours.wait_stream(&theirs)?;
        assert_eq!(ours.download(&x)?, [mixed(1, 2)]);
        // The queue was made without profiling.
        let (start, end) = (theirs.record_timed()?, theirs.record_timed()?);
        refused(end.elapsed_since(&start), ErrorKind::Unsupported, "CL_QUEUE_PROFILING_ENABLE");
    }
    Ok(())
}

fn a_queue_that_cannot_serve_is_refused(runtime: &Runtime) -> Result<()> {
    let raw = RawOpenCl::of(&runtime.device(0)?.stream()?)?;
    let mut other = raw;
    other.context =
        checked(cl3::context::create_context(&[raw.device], std::ptr::null(), None, 0 as _))?;
    for (queue, words) in [
        (raw.queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)?, "out of order"),
        (other.queue(0)?, "CL_QUEUE_CONTEXT"),
    ] {
        // SAFETY: the queue is never released.
        let borrowed = unsafe { runtime.borrow_stream(queue as usize, ()) };
        refused(borrowed, ErrorKind::InvalidArgument, words);
    }
    let event = checked(event::create_user_event(other.context))?;
    // SAFETY: the event is never released.
    let borrowed = unsafe { runtime.device(0)?.borrow_event(event as usize, ()) };
    refused(borrowed, ErrorKind::InvalidArgument, "another OpenCL context");
    checked(event::set_user_event_status(event, event::CL_COMPLETE))
}

fn a_new_queue_is_never_taken_for_a_released_one(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let raw = RawOpenCl::of(&stream)?;
    let mut ids = std::collections::HashSet::new();
    for _ in 0..20 {
        let queue = raw.queue(0)?;
        // SAFETY: the queue is released after its last handle is dropped.
        unsafe {
            let id = runtime.borrow_stream(queue as usize, ())?.id();
            assert_eq!(runtime.borrow_stream(queue as usize, ())?.id(), id);
            assert!(ids.insert(id), "a new queue was taken for an earlier one");
            checked(queue::release_command_queue(queue))?;
        }
        device.synchronize()?;
    }
    Ok(())
}

fn events_pass_to_and_from_another_library(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let raw = RawOpenCl::of(&device.stream()?)?;
    let theirs = checked(event::create_user_event(raw.context))?;
    // SAFETY: the event is live until it is adopted below.
    let mut borrowed = unsafe { device.borrow_event(theirs as usize, ()) }?;
    stream.wait(&borrowed)?;
    let ours = stream.record()?;
    assert_eq!((borrowed.query()?, ours.query()?), (false, false));
    fails(borrowed.record(&stream), ErrorKind::Unsupported);
    checked(event::set_user_event_status(theirs, event::CL_COMPLETE))?;
    checked(event::wait_for_events(&[ours.raw() as Handle]))?;
    assert_eq!((borrowed.query()?, ours.query()?), (true, true));

    drop(borrowed);
    // SAFETY: the event is live, and nobody else releases it.
    let mut adopted = unsafe { device.adopt_event(theirs as usize) }?;
    assert_eq!(adopted.raw(), theirs as usize);
    adopted.record(&stream)?;
    Ok(adopted.synchronize()?)
}

fn a_query_sees_work_that_was_queued_through_a_handle(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let raw = RawOpenCl::of(&device.stream()?)?;
    for in_a_closure in [true, false] {
        let (stream, gate) = (device.stream()?, checked(event::create_user_event(raw.context))?);
        // SAFETY: the queue and the event are live.
        let hold = |queue| unsafe { queue::enqueue_barrier_with_wait_list(queue as _, 1, &gate) };
        stream.synchronize()?;
        assert!(stream.query()?);
        if in_a_closure {
            stream
                .work("hold")
                .device(|gpu| Ok(checked(hold(gpu.raw_stream())).map(drop)?))
                .submit()?;
        } else {
            checked(hold(stream.raw()))?;
        }
        assert!(!stream.query()?);
        checked(event::set_user_event_status(gate, event::CL_COMPLETE))?;
        eventually("the stream was idle", || Ok(stream.query()?))?;
    }
    Ok(())
}

fn a_buffer_can_be_nearly_as_large_as_the_driver_allows(runtime: &Runtime) -> Result<()> {
    use cl3::device::{CL_DEVICE_MAX_MEM_ALLOC_SIZE, get_device_info};
    let (device, stream) = open(runtime)?;
    let most = get_device_info(RawOpenCl::of(&stream)?.device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    let bytes = checked(most)?.to_ulong().min(device.total_memory() / 2) as usize - 4096;
    assert_eq!(stream.alloc::<u8>(bytes)?.len(), bytes);
    Ok(())
}

fn alone_no_more_memory_is_kept_than_the_device_has(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    if device.name().starts_with("NVIDIA") {
        Lack::LazyAllocation.skip_on(runtime);
    }
    let (kernels, total) = (Kernels::load(&device)?, device.total_memory());
    // The sizes add up to twice the device's. Each block is freed behind work that is not yet done.
    for hundredths in 1..=20 {
        kernels.spin(&stream, SLOW)?;
        stream.alloc::<u8>(total as usize / 100 * hundredths)?;
        assert!(device.memory_stats()?.cached_bytes <= total);
    }
    let fifths: stream_core::Result<Vec<_>> =
        (0..6).map(|_| stream.alloc::<u8>(total as usize / 5)).collect();
    fails(fifths, ErrorKind::OutOfMemory);
    device.synchronize()?;
    Ok(device.trim()?)
}

fn alone_freed_blocks_of_many_sizes_are_given_back(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let thousandth = device.total_memory() / 1000;
    device.synchronize()?;
    device.trim()?;
    // The sizes add up to a sixth of the device's, and only one is ever live.
    for size in (1..=18).map(|count| count * thousandth) {
        stream.alloc::<u8>(size as usize)?;
        stream.synchronize()?;
        let kept = device.memory_stats()?.cached_bytes;
        assert!((size..=125 * thousandth + size * 9 / 8).contains(&kept), "{kept} after {size}");
    }
    Ok(device.trim()?)
}

fn alone_no_block_is_given_back_while_a_callback_blocks(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (held, thousandth) = (device.stream()?, device.total_memory() / 1000);
    device.synchronize()?;
    device.trim()?;
    let (go, wait) = std::sync::mpsc::channel::<()>();
    held.callback(move || _ = wait.recv())?;
    // The sizes add up to more than an eighth of the device's, and no two share a block.
    for count in [12, 14, 16, 19, 22, 25, 29, 1] {
        stream.alloc::<u8>((count * thousandth) as usize)?;
        stream.synchronize()?;
    }
    assert!(device.memory_stats()?.cached_bytes >= 138 * thousandth);

    drop(go);
    device.synchronize()?;
    stream.alloc::<u8>(2 * thousandth as usize)?;
    stream.synchronize()?;
    assert!(device.memory_stats()?.cached_bytes < 3 * thousandth);
    Ok(device.trim()?)
}

fn a_stream_is_done_only_when_its_records_are(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    for round in 0..500 {
        let events = [stream.record()?, stream.record()?];
        while !stream.query()? {
            std::thread::yield_now();
        }
        assert!(events[1].query()?, "round {round}");
    }
    Ok(())
}

/// A driver may run its own callback inside the call that sets it, if the queue is idle.
fn a_callback_that_blocks_holds_only_its_stream(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (go, wait) = std::sync::mpsc::channel::<()>();
    stream.callback(move || _ = wait.recv())?;
    assert_usable(&device.stream()?)?;
    assert!(!stream.query()?);
    drop(go);
    Ok(stream.synchronize()?)
}

fn another_threads_work_never_runs_during_a_callback(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (x, pinned) = (stream.upload(&Vec::from_iter(0..64u32))?, device.pinned::<u32>(1)?);
    let address = pinned.addresses().start as usize;
    let (overlaps, is_done) = (Arc::new(AtomicU32::new(0)), AtomicBool::new(false));
    let copy_until_done = || -> Result<()> {
        while !is_done.load(Ordering::SeqCst) {
            (0..x.len()).try_for_each(|i| stream.copy(&x.slice(i..=i), &pinned))?;
            stream.synchronize()?;
        }
        Ok(())
    };
    let watch = || -> Result<()> {
        for round in 0..4000 {
            let overlaps = overlaps.clone();
            stream.callback(move || {
                // SAFETY: the buffer outlives the callbacks, and only their stream writes it.
                let read = || unsafe { (address as *const u32).read_volatile() };
                let before = read();
                std::thread::sleep(us(100));
                overlaps.fetch_add(u32::from(read() != before), Ordering::SeqCst);
            })?;
            if round % 16 == 0 {
                stream.synchronize()?;
            }
        }
        Ok(())
    };
    on_threads(2, |thread| match thread {
        0 => copy_until_done(),
        _ => {
            let result = watch();
            is_done.store(true, Ordering::SeqCst);
            result
        }
    })?;
    stream.synchronize()?;
    assert_eq!(overlaps.load(Ordering::SeqCst), 0);
    Ok(())
}

fn a_planned_step_keeps_a_closure_in_order(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (raw, kernels) = (RawOpenCl::of(&device.stream()?)?, Kernels::load(&device)?);
    let (out, mut cache) = (stream.alloc::<u32>(1)?, GraphCache::new().planned(true));
    for value in 0..3 {
        cache.run(&stream, |stream| {
            let x = stream.upload(&[value])?;
            kernels.mix(stream, &x, &x, 1, SLOW)?;
            let work = stream.work("theirs").reads(&x).writes(&x).device(|gpu| {
                assert!(!gpu.is_captured());
                Ok(mix_through(gpu.raw_stream(), raw, &x, 2)?)
            });
            work.submit()?;
            kernels.mix(stream, &x, &out, 3, Duration::ZERO)
        })?;
        assert_eq!(stream.download(&out)?, [mixed(mixed(mixed(value, 1), 2), 3)]);
    }
    Ok(())
}
