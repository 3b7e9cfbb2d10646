//! Which context a call runs in, and that the thread's own is left as it was found.

use stream_core_backend_cuda::Driver;
use stream_core_types::{
    CaptureMode, Captures as _, Devices as _, ErrorKind, EventFlags, Events as _, GraphPriority,
    Memory as _, RawStream, StreamInfo, Streams as _,
};

use crate::fake::Fake;

#[test]
fn every_call_leaves_the_context_as_it_was_found() {
    for found in [0, 0x100, 0x101, 0x200] {
        let fake = Fake::new();
        fake.be_strict();
        fake.set_current(found);
        let (driver, stream) = (fake.driver, fake.stream(1));
        let context = stream.context;
        // A change that was not undone would last, since later calls put back what they find.
        // SAFETY: the fake runs no work, and each object is used only while it is live.
        unsafe {
            let event = driver.create_event(context, EventFlags::default()).unwrap();
            driver.record_event(event, RawStream { context, handle: 0 }).unwrap();
            driver.wait_event(stream, event).unwrap();
            driver.synchronize_event(context, event).unwrap();
            let address = driver.alloc(stream, 8).unwrap();
            driver.fill(stream, address, &[0], 1, 8).unwrap();
            driver.free(stream, address).unwrap();
            driver.free_pinned(context, driver.alloc_pinned(context, 8).unwrap(), 8).unwrap();
            driver.open_gate(driver.close_gate(stream, false).unwrap());
            driver.begin_capture(stream, CaptureMode::Global).unwrap();
            let graph = driver.end_capture(stream).unwrap();
            let exec = driver.instantiate(context, graph, GraphPriority::OfLaunch).unwrap();
            driver.launch(exec, stream).unwrap();
            driver.destroy_exec(exec).unwrap();
            driver.describe_stream(0x201 << 16).unwrap();
            driver.split(context, 8).unwrap();
            driver.synchronize_device(context).unwrap();
            fake.fail_once("cuMemcpyAsync", 1);
            driver.copy(stream, 8, 16, 8).unwrap_err();
            driver.destroy_stream(stream).unwrap();
        }
        assert_eq!(fake.current(), found);
    }
}

#[test]
fn a_default_stream_is_its_own_devices_whatever_is_current() {
    let fake = Fake::new();
    let context = fake.context(1);
    fake.set_current(0x100);
    for handle in 0..=2 {
        // SAFETY: default streams are always live.
        let query = || unsafe { fake.driver.query_stream(RawStream { context, handle }) }.unwrap();
        assert_eq!(
            fake.calls("", query),
            [
                "cuCtxSetCurrent(101) in 100",
                "cuStreamQuery() in 101",
                "cuCtxSetCurrent(100) in 101"
            ]
        );
    }
}

#[test]
fn a_created_stream_costs_one_call_unless_the_driver_wants_a_context() {
    let fake = Fake::new();
    let stream = fake.stream(1);
    // SAFETY: the stream is live.
    let query = || assert!(unsafe { fake.driver.query_stream(stream) }.unwrap());
    assert_eq!(fake.calls("", query), ["cuStreamQuery() in 0"]);

    fake.be_strict();
    assert_eq!(fake.calls("cuStream", query), ["cuStreamQuery() in 0", "cuStreamQuery() in 101"]);
    assert_eq!(fake.current(), 0);
}

#[test]
fn the_capture_mode_changes_on_a_thread_with_no_context() {
    let fake = Fake::new();
    fake.context(0);
    fake.be_strict();
    let exchange = |mode| fake.driver.exchange_capture_mode(mode);
    assert_eq!(exchange(CaptureMode::Relaxed), CaptureMode::Global);
    assert_eq!(exchange(CaptureMode::Global), CaptureMode::Relaxed);
}

#[test]
fn a_copy_runs_in_its_streams_context_which_is_set_only_if_it_differs() {
    let fake = Fake::new();
    let stream = fake.stream(1);
    // SAFETY: the fake touches no memory.
    let copy = || unsafe { fake.driver.copy(stream, 1, 2, 3) }.unwrap();
    fake.set_current(0x100);
    assert_eq!(fake.calls("cuMem", copy), ["cuMemcpyAsync(2, 1, 3) in 101"]);
    fake.set_current(0x101);
    assert_eq!(fake.calls("", copy), ["cuMemcpyAsync(2, 1, 3) in 101"]);
}

#[test]
fn a_described_streams_context_is_the_same_value_each_time() {
    let fake = Fake::new();
    // SAFETY: the fake takes any handle.
    let describe = |handle| unsafe { fake.driver.describe_stream(handle) }.unwrap();
    assert_eq!(describe(0), None);

    let retained = fake.calls("cuDevicePrimaryCtxRetain", || describe(0x201 << 16));
    assert!(retained.is_empty(), "{retained:?}");
    let StreamInfo { device, context: foreign, .. } = describe(0x201 << 16).unwrap();
    // SAFETY: the fake destroys no context.
    assert_eq!((device, unsafe { Driver::bound_handle(foreign) }), (1, 0x201));
    assert_ne!(foreign, fake.context(1));
    fake.set_current(0x201);
    assert_eq!(describe(2).unwrap().context, foreign);

    let ours = fake.stream(0);
    assert_eq!(describe(ours.handle).unwrap().context, ours.context);
}

#[test]
fn a_capturing_stream_is_not_asked_for_its_id_or_flags() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    // SAFETY: the stream is live.
    let describe = || unsafe { fake.driver.describe_stream(stream.handle) }.unwrap().unwrap();
    assert!(describe().unique_id.is_some());

    // SAFETY: the stream is live.
    unsafe { fake.driver.begin_capture(stream, CaptureMode::Global) }.unwrap();
    let info = describe();
    assert_eq!((info.priority, info.unique_id, info.blocking), (2, None, None));
    assert!(fake.calls("cuStreamGetId", describe).is_empty());
    assert!(fake.calls("cuStreamGetFlags", describe).is_empty());
}

#[test]
fn a_partition_binds_the_primary_context_and_owns_its_streams() {
    let fake = Fake::new();
    let (driver, whole) = (fake.driver, fake.context(0));
    // SAFETY: the fake runs no work, and its objects stay live.
    unsafe {
        let [small, rest] = driver.split(whole, 5).unwrap();
        assert_eq!((small.multiprocessors, rest.multiprocessors), (8, 24));
        assert!(!small.default_streams);
        assert_eq!(driver.split(rest.context, 16).unwrap()[1].multiprocessors, 8);

        assert_eq!(driver.bind(rest.context).unwrap(), Some(0));
        assert_eq!(fake.current(), 0x100);
        assert_eq!(driver.bind(whole).unwrap(), None);

        let stream = fake.stream_in(rest.context);
        assert_eq!(driver.describe_stream(stream.handle).unwrap().unwrap().context, rest.context);
        let blocking = driver.create_stream(rest.context, 0, true).unwrap_err();
        assert_eq!(blocking.kind(), ErrorKind::Unsupported);
        assert_eq!(
            fake.calls("cuGreen", || driver.synchronize_device(small.context).unwrap()),
            ["cuGreenCtxRecordEvent(8) in 100"]
        );
    }
}

#[test]
fn a_split_that_leaves_a_part_empty_is_refused() {
    let fake = Fake::new();
    for count in [0, 25, 32, u32::MAX] {
        // SAFETY: the context is live.
        let error = unsafe { fake.driver.split(fake.context(0), count) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{count}");
    }
}

#[test]
fn a_green_contexts_stream_is_described_though_the_older_query_refuses_it() {
    let fake = Fake::new();
    // SAFETY: the fake takes any handle.
    let describe =
        |fake: &Fake, handle| unsafe { fake.driver.describe_stream(handle) }.unwrap().unwrap();
    let theirs = describe(&fake, 16 << 24);
    // SAFETY: the fake destroys no context.
    assert_eq!((theirs.device, unsafe { Driver::bound_handle(theirs.context) }), (0, 16 << 8));

    let old = Fake::load("cuda_12_0").unwrap();
    let stream = old.stream(1);
    assert_eq!(describe(&old, stream.handle).context, stream.context);
}

#[test]
fn threads_take_turns_in_a_partitions_green_context() {
    let fake = Fake::new();
    let driver = fake.driver;
    // SAFETY: the context is live.
    let partition = unsafe { driver.split(fake.context(0), 8) }.unwrap()[1].context;
    // SAFETY: the partition stays live, and each stream is destroyed once.
    let work = || unsafe {
        for _ in 0..10 {
            let handle = driver.create_stream(partition, 0, false).unwrap();
            let stream = RawStream { context: partition, handle };
            driver.synchronize_device(partition).unwrap();
            driver.split(partition, 8).unwrap();
            driver.destroy_stream(stream).unwrap();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn a_peer_copy_names_each_sides_context() {
    let fake = Fake::new();
    let (stream, from, to) = (fake.stream(1), (fake.context(0), 1), (fake.context(1), 2));
    // SAFETY: the fake touches no memory.
    let copy = || unsafe { fake.driver.copy_peer(stream, from, to, 3) }.unwrap();
    assert_eq!(fake.calls("cuMem", copy), ["cuMemcpyPeerAsync(2, 101, 1, 100, 3) in 101"]);
    assert_eq!(fake.current(), 0);
}
