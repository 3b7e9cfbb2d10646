//! Futures, and waits with a timeout.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::{Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread::ThreadId;

use futures_lite::future::block_on;
use stream_core::Completion;

use crate::prelude::*;

on_both!(
    every_kind_of_future_waits_for_its_work,
    futures_run_as_tokio_tasks,
    a_future_covers_only_the_work_before_it,
    the_latest_waker_is_the_one_that_is_woken,
    every_kind_of_wait_can_time_out,
    a_timeout_spares_work_that_is_done,
    misuse_resolves_with_an_error,
    dropping_a_future_abandons_only_the_wait,
    ten_thousand_pending_futures_are_woken_by_one_thread,
    waiting_disturbs_no_global_capture,
);

/// A waker that notes the thread of each wake.
#[derive(Default)]
struct Wakes(Mutex<Vec<ThreadId>>);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().push(std::thread::current().id());
    }
}

impl Wakes {
    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Polls a future that must not be ready.
    #[track_caller]
    fn watch(self: &Arc<Self>, future: &mut (impl Future + Unpin)) {
        let waker = Waker::from(self.clone());
        assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
    }
}

fn every_kind_of_future_waits_for_its_work(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (kernels, other, host) = (Kernels::load(&device)?, device.stream()?, device.pinned(1)?);
    let x = stream.upload(&[0u32])?;
    let slow_step = || kernels.mix(&stream, &x, &x, 1, SLOW);
    block_on(async {
        slow_step()?;
        stream.record()?.await?;
        assert_eq!(other.download(&x)?, [1]);
        slow_step()?;
        stream.completion().await?;
        assert_eq!(other.download(&x)?, [4]);
        slow_step()?;
        assert_eq!(stream.download_async(&x).await?, [13]);
        slow_step()?;
        stream.copy(&x, &host)?;
        host.ready().await?;
        assert_eq!(*host.try_read()?, [40]);
        assert!(stream.download_async(&x.slice(..0)).await?.is_empty());
        Ok(())
    })
}

fn futures_run_as_tokio_tasks(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let kernels = Kernels::load(&device)?;
    let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
    let mut tasks = Vec::new();
    for value in 0..8 {
        let stream = device.stream()?;
        let x = stream.upload(&[value])?;
        kernels.mix(&stream, &x, &x, 0, SLOW)?;
        tasks.push(executor.spawn(stream.download_async(&x)));
    }
    for (value, task) in (0..).zip(tasks) {
        assert_eq!(executor.block_on(task)??, [3 * value]);
    }
    Ok(())
}

fn a_future_covers_only_the_work_before_it(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (kernels, x) = (Kernels::load(&device)?, stream.upload(&[1u32])?);
    kernels.mix(&stream, &x, &x, 0, SLOW)?;
    let (values, done) = (stream.download_async(&x), stream.completion());
    stream.fill(&x, 9)?;
    let _gate = Gate::close(&stream)?;
    block_on(done)?;
    assert_eq!(block_on(values)?, [3]);
    Ok(())
}

fn the_latest_waker_is_the_one_that_is_woken(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    let gate = Gate::close(&stream)?;
    let (mut future, [old, new]) = (stream.completion(), <[Arc<Wakes>; 2]>::default());
    old.watch(&mut future);
    new.watch(&mut future);
    gate.open();
    eventually("the task was woken", || Ok(new.count() == 1))?;
    assert_eq!(old.count(), 0);
    Ok(block_on(future)?)
}

fn every_kind_of_wait_can_time_out(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (x, host) = (stream.upload(&[5u32])?, device.pinned(1)?);
    stream.download(&x)?;
    let gate = Gate::close(&stream)?;
    stream.copy(&x, &host)?;
    let event = Arc::new(stream.record()?);
    for limit in [Duration::ZERO, SLOW] {
        for result in [
            stream.synchronize_timeout(limit),
            event.synchronize_timeout(limit),
            host.ready().timeout(limit).wait(),
            block_on(stream.completion().timeout(limit)),
            block_on(event.clone().completion().timeout(limit)),
            block_on(host.ready().timeout(limit)),
            block_on(stream.download_async(&x).timeout(limit)).map(drop),
        ] {
            refused(result, ErrorKind::Timeout, "still queued");
        }
    }
    gate.open();
    stream.synchronize_timeout(Duration::MAX)?;
    assert_eq!(*host.try_read()?, [5]);
    Ok(())
}

fn a_timeout_spares_work_that_is_done(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    let (event, first, second) = (stream.record()?, stream.completion(), stream.completion());
    stream.synchronize()?;
    event.synchronize_timeout(Duration::ZERO)?;
    first.timeout(Duration::ZERO).wait()?;
    Ok(block_on(second.timeout(Duration::ZERO))?)
}

fn misuse_resolves_with_an_error(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let x = stream.alloc_zeroed::<u32>(1)?;
    fails(block_on(device.event()?.into_future()), ErrorKind::NotRecorded);
    if !is_opencl(runtime) {
        let capture = stream.begin_capture()?;
        fails(block_on(stream.completion()), ErrorKind::Capture);
        fails(block_on(stream.record()?.into_future()), ErrorKind::Capture);
        fails(block_on(stream.download_async(&x)), ErrorKind::Capture);
        capture.end()?;
    }
    stream.callback(|| panic!("broken"))?;
    let mut future = stream.completion();
    refused(block_on(&mut future), ErrorKind::Callback, "broken");
    refused(block_on(&mut future), ErrorKind::InvalidArgument, "already resolved");
    Ok(())
}

fn dropping_a_future_abandons_only_the_wait(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    let (x, wakes) = (stream.upload(&[5u32])?, Arc::<Wakes>::default());
    stream.download(&x)?;
    let gate = Gate::close(&stream)?;
    wakes.watch(&mut stream.download_async(&x));
    wakes.watch(&mut stream.record()?.into_future());
    wakes.watch(&mut stream.completion());
    assert_eq!(Arc::strong_count(&wakes), 1, "a dropped future lets go of its waker");
    // It would get the abandoned download's staging memory, if that were released too early.
    let bystander = stream.device().pinned::<u32>(1)?;
    gate.open();
    assert_eq!(block_on(stream.download_async(&x))?, [5]);
    assert_eq!((bystander.read()?[0], wakes.count()), (0, 0));
    Ok(())
}

/// Leaves 10,000 futures pending behind a gate, then opens it.
fn wake_all(stream: &Stream, futures: impl FnOnce() -> Result<Vec<Completion>>) -> Result<()> {
    let (gate, wakes) = (Gate::close(stream)?, Arc::<Wakes>::default());
    let mut futures = futures()?;
    futures.iter_mut().for_each(|future| wakes.watch(future));
    assert_eq!(wakes.count(), 0);
    gate.open();
    eventually("every task was woken", || Ok(wakes.count() == 10_000))?;
    assert_eq!(wakes.0.lock().unwrap().iter().collect::<HashSet<_>>().len(), 1);
    Ok(futures.into_iter().try_for_each(block_on)?)
}

fn ten_thousand_pending_futures_are_woken_by_one_thread(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    // They share events, as a real stream takes only so many records before the host blocks.
    wake_all(&stream, || {
        let events = (0..50).map(|_| Ok(Arc::new(stream.record()?))).collect::<Result<Vec<_>>>()?;
        Ok(events.into_iter().cycle().take(10_000).map(|event| event.completion()).collect())
    })
}

fn waiting_disturbs_no_global_capture(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (kernels, other) = (Kernels::load(&device)?, device.stream()?);
    let (x, y) = (stream.alloc::<u32>(2)?, other.upload(&[1u32])?);
    let capture = stream.begin_capture_with(CaptureMode::Global)?;
    fill_by_lanes(&stream, &x, 1)?;
    on_thread(|| {
        kernels.mix(&other, &y, &y, 0, SLOW)?;
        assert_eq!(block_on(other.download_async(&y))?, [3]);
        kernels.spin(&other, SLOW)?;
        other.synchronize_timeout(Duration::MAX)
    })?;
    stream.launch(&capture.end()?)?;
    assert_eq!(stream.download(&x)?, [1, 2]);
    Ok(())
}

#[test]
fn ten_thousand_futures_on_one_stream_queue_no_host_function() {
    with_mock(&Config::new(), |runtime, mock| {
        let (_, stream) = open(runtime)?;
        wake_all(&stream, || Ok((0..10_000).map(|_| stream.completion()).collect()))?;
        assert_eq!(mock.calls().of(Call::LaunchHost), 0);
        Ok(())
    });
}

#[test]
fn a_future_that_was_refused_names_the_call_that_made_it() -> Result<()> {
    let stream = Runtime::mock().device(0)?.stream()?;
    let foreign = Runtime::mock().device(0)?.stream()?.upload(&[1u32])?;
    let error = block_on(stream.download_async(&foreign)).unwrap_err();
    assert_eq!(error.operation(), "download_async", "{error}");
    Ok(())
}

#[test]
fn polling_stops_when_nothing_is_awaited() {
    with_mock(&Config::new(), |runtime, mock| {
        let (_, stream) = open(runtime)?;
        let (_gate, mut future) = (Gate::close(&stream)?, stream.completion());
        Arc::<Wakes>::default().watch(&mut future);
        eventually("polling began", || Ok(mock.calls().of(Call::QueryEvent) > 10))?;
        drop(future);
        eventually("polling stopped", || {
            let before = mock.calls();
            std::thread::sleep(SLOW * 10);
            Ok(mock.calls() == before)
        })
    });
}

#[test]
fn a_device_fault_resolves_every_pending_future() {
    with_mock(&Config::new(), |runtime, mock| {
        let (device, stream) = open(runtime)?;
        let (x, host) = (stream.upload(&[1u32])?, device.pinned(1)?);
        let (_gate, wakes) = (Gate::close(&stream)?, Arc::<Wakes>::default());
        stream.copy(&x, &host)?;
        let mut futures = [stream.completion(), stream.record()?.into_future(), host.ready()];
        let mut download = stream.download_async(&x);
        futures.iter_mut().for_each(|future| wakes.watch(future));
        wakes.watch(&mut download);
        mock.fault_device(0, "overheated");
        eventually("every task was woken", || Ok(wakes.count() == 4))?;
        for result in futures.map(block_on).into_iter().chain([block_on(download).map(drop)]) {
            refused(result, ErrorKind::DeviceFault, "overheated");
        }
        fails(block_on(stream.completion()), ErrorKind::DeviceFault);
        Ok(())
    });
}

#[test]
fn a_future_outlives_every_handle_of_its_runtime() -> Result<()> {
    let (_, stream) = open(&Runtime::mock())?;
    let x = stream.upload(&[4u32])?;
    busy(&stream, 10)?;
    let values = stream.download_async(&x);
    drop((x, stream));
    assert_eq!(block_on(values)?, [4]);
    Ok(())
}

/// A waker that holds up the polling thread until the channel's sender is dropped.
struct Stall(Counter, Mutex<mpsc::Receiver<()>>);

impl Wake for Stall {
    fn wake(self: Arc<Self>) {
        self.0.adder()();
        _ = self.1.lock().unwrap().recv();
    }
}

#[test]
fn a_future_from_before_a_trim_does_not_wait_for_one_from_after_it() {
    with_mock(&Config::new(), |runtime, _| {
        let (device, stream) = open(runtime)?;
        // The polling thread is held up, so that it meets both futures at once.
        let (stalled, (resume, resumed)) = (Counter::default(), mpsc::channel());
        let stall = Waker::from(Arc::new(Stall(stalled.clone(), Mutex::new(resumed))));
        let (gate, mut decoy) = (Gate::close(&stream)?, stream.completion());
        assert!(Pin::new(&mut decoy).poll(&mut Context::from_waker(&stall)).is_pending());
        gate.open();
        eventually("the polling thread was held up", || Ok(stalled.get() == 1))?;

        (0..1000).for_each(|_| drop(stream.completion()));
        let [early_wakes, late_wakes] = <[Arc<Wakes>; 2]>::default();
        let (gate, mut early) = (Gate::close(&stream)?, stream.completion());
        early_wakes.watch(&mut early);
        gate.open();
        stream.synchronize()?;
        device.trim()?;
        let (gate, mut late) = (Gate::close(&stream)?, stream.completion());
        late_wakes.watch(&mut late);
        drop(resume);
        eventually("the earlier task was woken", || Ok(early_wakes.count() == 1))?;
        assert_eq!(late_wakes.count(), 0);
        gate.open();
        Ok([decoy, early, late].into_iter().try_for_each(block_on)?)
    });
}

#[test]
fn the_polling_thread_keeps_neither_a_dropped_futures_event_nor_its_owner() {
    with_mock(&Config::new(), |runtime, mock| {
        let ((device, stream), (owner, watch)) = (open(runtime)?, watched());
        let (_gate, lent) = (Gate::close(&stream)?, stream.record()?);
        // SAFETY: the owner holds the event.
        let event = Arc::new(unsafe { device.borrow_event(lent.raw(), (lent, owner)) }?);
        let mut future = event.clone().completion();
        Arc::<Wakes>::default().watch(&mut future);
        eventually("polling began", || Ok(mock.calls().of(Call::QueryEvent) > 10))?;
        drop(future);
        assert_eq!(Arc::strong_count(&event), 1);
        drop(event);
        assert!(!watch.is_alive());
        Ok(())
    });
}

#[test]
fn a_future_behind_a_gate_that_stays_shut_is_a_deadlock_unless_it_has_a_timeout() {
    with_mock(&Config::new().patience(Duration::from_millis(20)), |runtime, _| {
        let (_, stream) = open(runtime)?;
        let (x, gate) = (stream.upload(&[3u8])?, Gate::close(&stream)?);
        let mut patient = stream.completion().timeout(Duration::from_secs(3600));
        Arc::new(Wakes::default()).watch(&mut patient);
        refused(block_on(stream.completion()), ErrorKind::Deadlock, "gate");
        fails(block_on(stream.download_async(&x)), ErrorKind::Deadlock);
        fails(block_on(stream.record()?.into_future()), ErrorKind::Deadlock);
        fails(stream.record()?.synchronize_timeout(Duration::MAX), ErrorKind::Deadlock);
        fails(
            block_on(stream.completion().timeout(Duration::from_millis(100))),
            ErrorKind::Timeout,
        );
        assert!(!stream.query()?);
        gate.open();
        block_on(patient)?;
        assert_eq!(block_on(stream.download_async(&x))?, [3]);
        Ok(())
    });
}

#[test]
fn a_callback_that_blocks_holds_up_neither_other_streams_nor_a_future() {
    with_mock(&Config::new().patience(Duration::from_millis(20)), |runtime, _| {
        let ((device, a), count) = (open(runtime)?, Arc::new(Mutex::new(0)));
        let (b, theirs, held) = (device.stream()?, count.clone(), count.lock().unwrap());
        a.callback(move || *theirs.lock().unwrap() += 1)?;
        let mut later = a.completion();
        Arc::new(Wakes::default()).watch(&mut later);
        for value in 0..50u8 {
            assert_eq!(b.download(&b.upload(&[value])?)?, [value]);
        }
        drop(held);
        block_on(later)?;
        assert_eq!(*count.lock().unwrap(), 1);
        Ok(())
    });
}
