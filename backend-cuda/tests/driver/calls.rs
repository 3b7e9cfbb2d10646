//! What is asked of the driver, and what is made of its answers.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use stream_core_types::{
    CaptureMode, Captures as _, ErrorKind, Events as _, GraphPriority, Memory as _, MemoryUsage,
    RawEvent, RawExec, RawGate, RawGraph, Streams as _,
};

use crate::fake::Fake;

#[test]
fn an_error_carries_the_function_the_code_and_the_drivers_words() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    let query = |code| {
        fake.fail_once("cuStreamQuery", code);
        // SAFETY: the stream is live.
        unsafe { fake.driver.query_stream(stream) }
    };
    assert!(!query(600).unwrap());

    let fault = query(700).unwrap_err();
    assert_eq!(fault.operation(), "cuStreamQuery");
    assert_eq!(fault.message(), "CUDA_ERROR_ILLEGAL_ADDRESS: a bad address");
    assert_eq!(fault.code(), Some(700));

    let unknown = query(12_345).unwrap_err();
    assert_eq!((unknown.kind(), unknown.code()), (ErrorKind::Driver, Some(12_345)));

    let is_fault = |&code: &i32| query(code).is_err_and(|e| e.kind() == ErrorKind::DeviceFault);
    assert_eq!(
        (1..1000).filter(is_fault).collect::<Vec<_>>(),
        [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810]
    );
}

#[test]
fn ending_a_capture_says_how_it_failed() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    for (code, kind) in [
        (401, ErrorKind::Capture),
        (901, ErrorKind::CaptureFailed),
        (903, ErrorKind::Capture),
        (904, ErrorKind::CaptureFailed),
        (908, ErrorKind::WrongThread),
    ] {
        fake.fail_once("cuStreamEndCapture", code);
        // SAFETY: the stream is live.
        assert_eq!(unsafe { fake.driver.end_capture(stream) }.unwrap_err().kind(), kind, "{code}");
    }
}

#[test]
fn time_that_runs_backwards_is_none() {
    let fake = Fake::new();
    // SAFETY: the fake takes any event, and reads its handle as its time in milliseconds.
    let elapsed = |a, b| unsafe { fake.driver.elapsed(fake.context(0), RawEvent(a), RawEvent(b)) };
    assert_eq!(elapsed(1, 501).unwrap(), Some(Duration::from_millis(500)));
    assert_eq!(elapsed(2, 1).unwrap(), None);
}

#[test]
fn a_device_gets_one_pool_that_keeps_memory_and_adds_no_waits() {
    let fake = Fake::new();
    let stream = fake.stream(1);
    // SAFETY: the stream is live.
    let alloc = |bytes| unsafe { fake.driver.alloc(stream, bytes) };
    assert_eq!(
        fake.calls("cuMem", || (alloc(1).unwrap(), alloc(2).unwrap())),
        [
            "cuMemPoolCreate(1) in 101",
            "cuMemPoolSetAttribute(4, ffffffff) in 101",
            "cuMemPoolSetAttribute(3, 0) in 101",
            "cuMemAllocFromPoolAsync(1) in 101",
            "cuMemAllocFromPoolAsync(2) in 101",
        ]
    );
    assert_eq!(alloc(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_device_with_no_pools_waits_for_the_stream_before_it_frees() {
    let fake = Fake::new();
    let (driver, stream) = (fake.driver, fake.stream(0));
    fake.fail_once("cuMemPoolCreate", 801);
    fake.set_current(0x100);
    // SAFETY: the stream is live, and the fake touches no memory.
    unsafe {
        let address = driver.alloc(stream, 16).unwrap();
        assert_eq!(
            fake.calls("", || driver.free(stream, address).unwrap()),
            ["cuStreamSynchronize() in 100", "cuMemFree_v2(1000) in 100"]
        );
    }
}

#[test]
fn cached_memory_is_what_the_pool_has_reserved_and_does_not_use() {
    // SAFETY: primary contexts stay live.
    let usage =
        |fake: &Fake| unsafe { fake.driver.memory_usage(fake.context(1)) }.unwrap().unwrap();
    let fake = Fake::new();
    assert_eq!(usage(&fake), MemoryUsage::new(1 << 29, 0));
    // SAFETY: the stream is live.
    unsafe { fake.driver.alloc(fake.stream(1), 1) }.unwrap();
    assert_eq!(
        fake.calls("cuMem", || assert_eq!(usage(&fake), MemoryUsage::new(1 << 29, 0x4000))),
        [
            "cuMemGetInfo_v2() in 101",
            "cuMemPoolGetAttribute(5) in 101",
            "cuMemPoolGetAttribute(7) in 101"
        ]
    );
}

#[test]
fn pinned_memory_is_aligned_and_zeroed_and_freed_by_the_drivers_address() {
    let fake = Fake::new();
    let (driver, context) = (fake.driver, fake.context(0));
    // SAFETY: the memory is read only before it is freed.
    unsafe {
        let memory = driver.alloc_pinned(context, 100).unwrap();
        assert_eq!(memory.addr() % 4096, 0);
        assert_eq!(slice::from_raw_parts(memory, 100), [0; 100]);
        assert_eq!(
            fake.calls("cuMem", || driver.free_pinned(context, memory, 100).unwrap()),
            [format!("cuMemFreeHost({:x}) in 100", memory.addr() - 4096 + 512)]
        );
        let absurd = driver.alloc_pinned(context, usize::MAX).unwrap_err();
        assert_eq!(absurd.kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_fill_is_two_dimensional_only_when_strided() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    // SAFETY: the fake touches no memory.
    let fill = |pattern: &[u8], stride| unsafe { fake.driver.fill(stream, 0, pattern, stride, 9) };
    let (short, word) = (0x1234u16.to_ne_bytes(), 0x1234_5678u32.to_ne_bytes());
    for (pattern, stride, call) in [
        (&[7u8][..], 1, "cuMemsetD8Async(7, 9) in 100"),
        (&[7], 3, "cuMemsetD2D8Async(3, 7, 1, 9) in 100"),
        (&short, 2, "cuMemsetD16Async(1234, 9) in 100"),
        (&short, 6, "cuMemsetD2D16Async(6, 1234, 1, 9) in 100"),
        (&word, 4, "cuMemsetD32Async(12345678, 9) in 100"),
        (&word, 8, "cuMemsetD2D32Async(8, 12345678, 1, 9) in 100"),
    ] {
        assert_eq!(fake.calls("cuMem", || fill(pattern, stride).unwrap()), [call]);
    }
    assert_eq!(fill(&[0; 3], 3).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_gates_word_is_reused_with_a_greater_value_once_it_opened() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    // SAFETY: the stream is live.
    let close = || unsafe { fake.driver.close_gate(stream, false) }.unwrap();
    // SAFETY: each gate is opened once.
    let open = |gate| unsafe { fake.driver.open_gate(gate) };
    let close_and_watch = || {
        let mut gate = None;
        let call = fake.calls("cuStreamWaitValue32", || gate = Some(close())).remove(0);
        let parts: Vec<_> = call.split(['(', ',', ')']).map(str::trim).collect();
        let [address, value] = [1, 2].map(|i| usize::from_str_radix(parts[i], 16).unwrap());
        // SAFETY: it is the word that the device was told to watch, which is never freed.
        (gate.unwrap(), unsafe { AtomicU32::from_ptr(address as *mut u32) }, value)
    };

    let (first, word, value) = close_and_watch();
    assert_eq!((word.load(Ordering::SeqCst), value), (0, 1));
    let others: Vec<RawGate> = (0..600).map(|_| close()).collect();
    others.into_iter().for_each(open);
    assert_eq!(word.load(Ordering::SeqCst), 0);

    assert!(fake.calls("", || open(first)).is_empty());
    let (_second, same_word, value) = close_and_watch();
    assert_eq!((same_word.as_ptr(), word.load(Ordering::SeqCst), value), (word.as_ptr(), 1, 2));
}

#[test]
fn raising_a_graph_edits_the_less_urgent_kernels_and_puts_them_back() {
    let fake = Fake::new();
    let context = fake.context(0);
    // SAFETY: the fake takes any graph.
    let make = |priority| unsafe { fake.driver.instantiate(context, RawGraph(0xa), priority) };
    let instantiated = |priority| fake.calls("cuGraphInstantiate", || make(priority).unwrap());
    assert_eq!(instantiated(GraphPriority::OfLaunch), ["cuGraphInstantiateWithFlags(a, 1) in 100"]);
    let raised = GraphPriority::AtLeast(3);
    let edits = |make: &dyn Fn()| {
        let mut calls = fake.calls("cuGraph", make);
        calls.retain(|call| !call.contains("Get"));
        calls
    };
    let expected = [
        "cuGraphKernelNodeSetAttribute(1, 3) in 100",
        "cuGraphKernelNodeSetAttribute(5, 3) in 100",
        "cuGraphInstantiateWithFlags(a, 9) in 100",
        "cuGraphKernelNodeSetAttribute(1, 0) in 100",
        "cuGraphKernelNodeSetAttribute(5, 0) in 100",
    ];
    assert_eq!(edits(&|| assert!(make(raised).is_ok())), expected);
    fake.fail_once("cuGraphInstantiateWithFlags", 2);
    assert_eq!(edits(&|| assert!(make(raised).is_err())), expected);
}

#[test]
fn a_refused_update_is_no_error_but_a_fault_is() {
    let fake = Fake::new();
    // SAFETY: the fake takes any graph.
    let update = || unsafe { fake.driver.update(fake.context(0), RawExec(0xe), RawGraph(0xa)) };
    assert!(update().unwrap());
    fake.fail_once("cuGraphExecUpdate_v2", 910);
    assert!(!update().unwrap());
    fake.fail_once("cuGraphExecUpdate_v2", 700);
    assert_eq!(update().unwrap_err().kind(), ErrorKind::DeviceFault);
}

#[test]
fn a_retained_value_lasts_as_long_as_the_graph_and_is_not_leaked_on_failure() {
    let fake = Fake::new();
    let (driver, stream, value) = (fake.driver, fake.stream(0), Arc::new(()));
    // SAFETY: the stream is live, and dropping the value makes no driver call.
    unsafe {
        let retain = || driver.retain_in_capture(stream, Box::new(Arc::clone(&value)));
        assert_eq!(retain().unwrap_err().kind(), ErrorKind::Capture);

        driver.begin_capture(stream, CaptureMode::ThreadLocal).unwrap();
        for function in ["cuUserObjectCreate", "cuGraphRetainUserObject"] {
            fake.fail_once(function, 2);
            assert_eq!(retain().unwrap_err().operation(), function);
            assert_eq!(Arc::strong_count(&value), 1);
        }

        retain().unwrap();
        let graph = driver.end_capture(stream).unwrap();
        assert_eq!(Arc::strong_count(&value), 2);
        driver.destroy_graph(graph).unwrap();
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
