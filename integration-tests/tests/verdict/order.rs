//! Every source of order satisfies the checker, and no accident does.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use futures_lite::future::block_on;
use integration_tests::checks::findings;
use stream_core::{
    AsRegion, Buffer, Device, FindingKind, GraphCache, Runtime, Stream, StreamOptions,
};

integration_tests::on_both!(
    checked:
    every_source_of_order_is_known,
    the_default_stream_orders_blocking_streams,
    launches_of_one_graph_are_ordered_and_those_of_two_are_not,
    near_misses_order_nothing,
    a_recycled_stream_orders_nothing,
    a_free_or_a_reused_allocation_orders_nothing,
    a_reused_allocation_is_unwritten_and_has_no_past,
);

/// What a program does between a write on its first stream and a read on its second.
type Between = fn(&Stream, &Stream) -> Result<()>;

fn ready_buffer(device: &Device) -> Result<Buffer<u32>> {
    let stream = device.stream()?;
    let buffer = stream.upload(&[0; 4])?;
    stream.synchronize()?;
    Ok(buffer)
}

/// The findings, and the values that the reader got.
fn write_then_read(runtime: &Runtime, between: Between) -> Result<(Vec<FindingKind>, Vec<u32>)> {
    let device = runtime.device(0)?;
    let (a, b, x) = (device.stream()?, device.stream()?, ready_buffer(&device)?);
    a.fill(&x, 1)?;
    between(&a, &b)?;
    let values = b.download(&x)?;
    device.synchronize()?;
    Ok((findings(runtime), values))
}

fn until(done: impl Fn() -> stream_core::Result<bool>) -> Result<()> {
    while !done()? {}
    Ok(())
}

fn pinned_copy(stream: &Stream) -> Result<stream_core::PinnedBuffer<u32>> {
    let host = stream.device().pinned(1)?;
    stream.copy(&stream.upload(&[1])?, &host)?;
    Ok(host)
}

fn every_source_of_order_is_known(runtime: &Runtime) -> Result<()> {
    const LONG: Duration = Duration::from_secs(60);
    let sources: [(&str, Between); 23] = [
        ("event", |a, b| Ok(b.wait(&a.record()?)?)),
        ("timed event", |a, b| Ok(b.wait(a.record_timed()?.event())?)),
        ("wait_stream", |a, b| Ok(b.wait_stream(a)?)),
        ("signal", |a, b| Ok(a.signal(b)?)),
        ("third stream", |a, b| {
            let relay = a.device().stream()?;
            a.signal(&relay)?;
            Ok(relay.signal(b)?)
        }),
        ("fork", |a, b| Ok(a.fork(2, |lanes| lanes.get(1)?.signal(b))?)),
        ("join", |a, b| Ok(b.fork(2, |lanes| lanes.get(1)?.wait_stream(a))?)),
        ("stream wait", |a, _| Ok(a.synchronize()?)),
        ("stream wait with a timeout", |a, _| Ok(a.synchronize_timeout(LONG)?)),
        ("event wait", |a, _| Ok(a.record()?.synchronize()?)),
        ("event wait with a timeout", |a, _| Ok(a.record()?.synchronize_timeout(LONG)?)),
        ("elapsed time", |a, _| {
            let start = a.record_timed()?;
            Ok(a.record_timed()?.elapsed_since(&start).map(drop)?)
        }),
        ("device wait", |a, _| Ok(a.device().synchronize()?)),
        ("download", |a, _| Ok(a.download(&a.upload(&[0u8])?).map(drop)?)),
        ("stream query", |a, _| until(|| a.query())),
        ("event query", |a, _| {
            let event = a.record()?;
            until(|| event.query())
        }),
        ("stream future", |a, _| Ok(block_on(a.completion())?)),
        ("event future", |a, _| Ok(block_on(a.record()?.into_future())?)),
        ("download future", |a, _| Ok(block_on(a.download_async(&a.upload(&[0u8])?)).map(drop)?)),
        ("pinned access", |a, _| Ok(pinned_copy(a)?.read().map(drop)?)),
        ("pinned future", |a, _| Ok(block_on(pinned_copy(a)?.ready())?)),
        ("pinned access after a replay", |a, _| {
            let (x, host) = (a.upload(&[1u32])?, a.device().pinned(1)?);
            GraphCache::new().run(a, |stream| stream.copy(&x, &host))?;
            Ok(host.read().map(drop)?)
        }),
        ("callback", |a, _| {
            let (sender, receiver) = mpsc::channel();
            a.callback(move || _ = sender.send(()))?;
            // The mock moves only when it is polled. This stream's queries say nothing of `a`'s
            // work.
            let bystander = a.device().stream()?;
            until(|| {
                bystander.work("idle").submit()?;
                bystander.query().map(|_| receiver.try_recv().is_ok())
            })
        }),
    ];
    for (name, between) in sources {
        assert_eq!(write_then_read(runtime, between)?, (vec![], vec![1; 4]), "{name}");
    }
    Ok(())
}

fn near_misses_order_nothing(runtime: &Runtime) -> Result<()> {
    let misses: [(&str, Between); 9] = [
        ("nothing", |_, _| Ok(())),
        ("a wait the wrong way", |a, b| Ok(a.wait_stream(b)?)),
        ("a record with no wait", |a, _| Ok(a.record().map(drop)?)),
        ("a wait for the reader", |_, b| Ok(b.synchronize()?)),
        ("a future that is not awaited", |a, _| {
            drop(a.completion());
            Ok(())
        }),
        ("an event recorded again elsewhere", |a, b| {
            let mut event = a.record()?;
            event.record(&a.device().stream()?)?;
            Ok(b.wait(&event)?)
        }),
        ("a side stream", |a, b| Ok(b.wait_stream(&a.side(1)?)?)),
        ("the default stream", |a, _| Ok(a.device().default_stream()?.synchronize()?)),
        // The library makes `b` wait for the allocation, which comes after the write.
        ("an allocation", |a, b| Ok(b.fill(&a.alloc::<u8>(1)?, 0)?)),
    ];
    for (name, between) in misses {
        assert_eq!(write_then_read(runtime, between)?.0, [FindingKind::ReadAfterWrite], "{name}");
    }
    Ok(())
}

fn the_default_stream_orders_blocking_streams(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let (default, x) = (device.default_stream()?, ready_buffer(&device)?);
    let (a, b) =
        (device.stream_with(StreamOptions::new().blocking(true))?, device.per_thread_stream()?);
    a.fill(&x, 1)?;
    default.fill(&x.slice(1..), 2)?;
    b.fill(&x.slice(2..), 3)?;
    default.record()?;
    a.fill(&x.slice(3..), 4)?;
    default.synchronize()?;
    assert_eq!(device.stream()?.download(&x)?, [1, 2, 3, 4]);
    runtime.assert_clean();

    a.fill(&x, 5)?;
    b.fill(&x, 6)?;
    assert_eq!(findings(runtime), [FindingKind::WriteAfterWrite], "nothing came between the two");
    Ok(())
}

fn launches_of_one_graph_are_ordered_and_those_of_two_are_not(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let (a, b, x) = (device.stream()?, device.stream()?, ready_buffer(&device)?);
    let shift = |stream: &Stream| {
        (0..3).rev().try_for_each(|i| stream.copy(&x.slice(i..=i), &x.slice(i + 1..=i + 1)))
    };
    let (graph, other) = (a.capture(shift)?, a.capture(|stream| stream.fill(&x.slice(3..), 0))?);
    a.fill(&x.slice(..1), 1)?;
    a.launch(&graph)?;
    b.launch(&graph)?;
    assert_eq!(b.download(&x)?, [1, 1, 1, 0]);
    runtime.assert_clean();

    a.launch(&graph)?;
    b.launch(&other)?;
    assert_eq!(findings(runtime), [FindingKind::WriteAfterWrite]);
    Ok(())
}

fn a_recycled_stream_orders_nothing(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let (x, first) = (ready_buffer(&device)?, device.stream()?);
    device.trim()?;
    first.fill(&x, 1)?;
    let raw = first.raw();
    drop(first);
    let second = device.stream()?;
    assert_eq!(second.raw(), raw);
    assert_eq!(second.download(&x)?, [1; 4], "the accident does give the right values");
    assert_eq!(findings(runtime), [FindingKind::ReadAfterWrite]);
    Ok(())
}

fn a_free_or_a_reused_allocation_orders_nothing(runtime: &Runtime) -> Result<()> {
    let (found, _) = write_then_read(runtime, |a, b| {
        let shared = a.alloc::<u32>(2)?;
        a.fill(&shared.slice(..1), 1)?;
        b.fill(&shared.slice(1..), 1)?;
        drop(shared);
        // Once it is released, the library knows that `a` is past its write. The program does not.
        until(|| {
            b.work("idle").submit()?;
            b.query()?;
            a.device().trim().map(|()| a.device().pool_stats().retired == 0)
        })?;
        Ok(b.fill(&b.alloc::<u32>(2)?, 2)?)
    })?;
    assert_eq!(found, [FindingKind::ReadAfterWrite]);
    Ok(())
}

fn a_reused_allocation_is_unwritten_and_has_no_past(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let (a, b) = (device.stream()?, device.stream()?);
    let old = a.alloc::<u32>(64)?;
    let addresses = old.addresses();
    a.fill(&old, 1)?;
    drop(old);
    let new = a.alloc::<u32>(64)?;
    assert!(new.addresses() == addresses || !runtime.is_simulated(), "the mock reuses at once");
    b.fill(&new.slice(..32), 2)?;
    runtime.assert_clean();
    assert_eq!(b.download(&new)?[..32], [2; 32]);
    let findings = runtime.findings();
    let found: Vec<_> =
        findings.iter().map(|finding| (finding.kind(), finding.offsets())).collect();
    assert_eq!(found, [(FindingKind::UnwrittenRead, Some(128..256))]);
    Ok(())
}
