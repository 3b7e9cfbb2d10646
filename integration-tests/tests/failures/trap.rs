//! A kernel that traps gives errors, not hangs.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_lite::future::{block_on, poll_once};
use integration_tests::child;
use integration_tests::harness::with_mock;
use integration_tests::kernels::Kernels;
use stream_core::mock::Config;
use stream_core::{Buffer, ErrorKind, GraphCache, PinnedBuffer, Runtime, Stream, TimedEvent};

fn every_wait_fails(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let kernels = Kernels::load(&device)?;
    let (stream, follower) = (device.stream()?, device.stream()?);
    let (buffer, pinned) = (stream.alloc_zeroed::<u32>(64)?, device.pinned::<u32>(64)?);
    let graph = stream.capture(|stream| stream.copy(&buffer, &pinned))?;
    let mut cache = GraphCache::new();
    cache.run(&stream, |stream| stream.fill(&buffer, 1))?;
    // The driver may wait for the device the first time that it does each of these.
    kernels.spin(&stream, Duration::ZERO)?;
    stream.launch(&graph)?;
    block_on(stream.download_async(&buffer))?;

    // The delay leaves time to queue things behind the trap.
    kernels.spin(&stream, Duration::from_secs(2))?;
    kernels.fault(&stream)?;
    stream.launch(&graph)?;
    stream.work("keeper").reads(&buffer).keep(buffer.clone()).submit()?;
    follower.wait_stream(&stream)?;
    let (event, download) = (stream.record()?, stream.download_async(&buffer));
    let (mut abandoned, watched) = (stream.completion(), follower.completion());
    let early = block_on(poll_once(&mut abandoned));
    ensure!(!matches!(early, Some(Ok(()))), "a future behind the trap succeeded");

    let outcomes = [
        ("a pending future", block_on(watched)),
        ("a pending download", block_on(download).map(drop)),
        ("a new future", block_on(stream.completion())),
        ("Stream::synchronize", stream.synchronize()),
        ("Stream::query", stream.query().map(drop)),
        ("another stream", follower.synchronize()),
        ("a wait with a timeout", stream.synchronize_timeout(Duration::from_secs(60))),
        ("Event::synchronize", event.synchronize()),
        ("Device::synchronize", device.synchronize()),
        ("download", stream.download(&buffer).map(drop)),
        ("reading pinned memory", pinned.read().map(drop)),
        ("writing pinned memory", pinned.write().map(drop)),
        ("awaiting pinned memory", block_on(pinned.ready())),
        ("allocation", stream.alloc::<u32>(1 << 26).map(drop)),
        ("pinned allocation", device.pinned::<u32>(1 << 22).map(drop)),
        ("a launch", stream.launch(&graph)),
        ("a cached step", cache.run(&stream, |stream| stream.fill(&buffer, 2))),
    ];
    let is_fault = |outcome: &stream_core::Result<()>| {
        outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceFault)
    };
    let others: Vec<_> = outcomes.iter().filter(|(_, outcome)| !is_fault(outcome)).collect();
    ensure!(others.is_empty(), "these did not report the fault: {others:#?}");

    drop((abandoned, event, cache, graph, buffer, pinned, follower, kernels));
    ensure!(is_fault(&stream.synchronize()), "the fault went away with the drops");
    Ok(())
}

#[test]
fn on_the_mock() {
    with_mock(&Config::new(), |runtime, _| every_wait_fails(runtime));
}

#[test]
fn a_fault_names_the_wait_that_found_it() {
    type Wait =
        fn(&Stream, &Buffer<u32>, &PinnedBuffer<u32>, &TimedEvent) -> stream_core::Result<()>;
    const LONG: Duration = Duration::from_secs(60);
    let waits: [(&str, Wait); 9] = [
        ("download", |stream, buffer, _, _| stream.download(buffer).map(drop)),
        ("synchronize", |stream, _, _, _| stream.synchronize()),
        ("synchronize_timeout", |stream, _, _, _| stream.synchronize_timeout(LONG)),
        ("await", |stream, _, _, _| block_on(stream.completion())),
        ("Device::synchronize", |stream, _, _, _| stream.device().synchronize()),
        ("Event::synchronize", |_, _, _, event| event.event().synchronize()),
        ("Event::synchronize_timeout", |_, _, _, event| event.event().synchronize_timeout(LONG)),
        ("elapsed_since", |_, _, _, event| event.elapsed_since(event).map(drop)),
        ("read", |_, _, pinned, _| pinned.read().map(drop)),
    ];
    for (call, wait) in waits {
        with_mock(&Config::new(), |runtime, _| {
            let device = runtime.device(0)?;
            let (kernels, stream) = (Kernels::load(&device)?, device.stream()?);
            let (buffer, pinned) = (stream.alloc_zeroed::<u32>(64)?, device.pinned::<u32>(64)?);
            // The delay leaves time to queue things behind the trap.
            kernels.spin(&stream, Duration::from_secs(2))?;
            kernels.fault(&stream)?;
            stream.copy(&buffer, &pinned)?;
            let event = stream.record_timed()?;

            let error = wait(&stream, &buffer, &pinned, &event).expect_err("the kernel trapped");
            ensure!(error.kind() == ErrorKind::DeviceFault, "{call}: {error}");
            ensure!(error.operation() == call, "{call}: {error}");
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs a GPU: cargo xtask test-gpu"]
fn in_a_child_alone() -> Result<()> {
    if child::enter().is_some() {
        return every_wait_fails(&Runtime::cuda()?).map(|()| child::done());
    }
    child::run(&mut child::command("trap")).quiet_success()
}
