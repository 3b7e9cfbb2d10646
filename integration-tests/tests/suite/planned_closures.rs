//! Other libraries' work in a planned step: closures, their keys, and stray launches.

use std::cell::Cell;

use integration_tests::on_drivers;
use integration_tests::other_library::Other;

use crate::planned::{counts, planned};
use crate::prelude::*;

on_both!(
    a_closure_with_no_key_is_captured_at_every_step,
    a_keyed_closure_is_captured_when_its_key_or_memory_changes,
    a_kept_value_lives_as_long_as_its_child_graph,
    a_keyed_closure_is_not_reused_with_a_local_value_that_was_replaced,
    a_keyed_closure_is_not_reused_with_the_local_value_of_a_recycled_stream,
    a_keyed_closure_is_not_reused_once_the_step_takes_another_local_value,
    a_stray_launch_fails_the_step,
    a_stray_launch_through_an_earlier_steps_handle_fails_the_step,
);

/// The mock calls no device closure.
mod device_closures {
    use super::*;

    on_drivers!(
        one_that_panics_leaves_the_cache_usable,
        one_cannot_queue_more_work_or_allocate,
        a_keyed_one_sets_its_local_value_up_once
    );

    fn one_that_panics_leaves_the_cache_usable(runtime: &Runtime, other: &Other) -> Result<()> {
        let (_, stream) = open(runtime)?;
        let (x, mut cache) = (stream.alloc::<u32>(1)?, planned());
        panics("gave up", || {
            cache.run(&stream, |s| s.work("w").device(|_| panic!("gave up")).submit())
        });
        cache.run(&stream, |s| fill(s, other, &x, 1, &Cell::new(0)).submit())?;
        assert_eq!(stream.download(&x)?, [1]);
        Ok(())
    }

    fn one_cannot_queue_more_work_or_allocate(runtime: &Runtime) -> Result<()> {
        let (_, stream) = open(runtime)?;
        let x = stream.alloc::<u32>(1)?;
        planned().run(&stream, |s| {
            let work = s.work("w").device(|_| {
                refused(s.fill(&x, 1), ErrorKind::Capture, "inside a device closure");
                refused(s.alloc::<u32>(1), ErrorKind::Capture, "inside a device closure");
                Ok(())
            });
            work.submit()
        })?;
        Ok(())
    }

    fn a_keyed_one_sets_its_local_value_up_once(runtime: &Runtime, other: &Other) -> Result<()> {
        let (_, stream) = open(runtime)?;
        let (x, mut cache) = (stream.alloc::<u32>(1)?, planned());
        for expected in [7, 0, 0] {
            stream.fill(&x, 0)?;
            cache.run(&stream, |s| {
                let work = s.work("w").writes(&x).key(()).device(|gpu| {
                    Ok(gpu.local(|| Ok(other.fill(gpu.raw_stream(), &x, 7)?)).map(drop)?)
                });
                work.submit()
            })?;
            assert_eq!(stream.download(&x)?, [expected]);
        }
        Ok(())
    }
}

type Outcome = Result<(), stream_core::BoxError>;

/// The other library's fill of `x`. `calls` counts how often the device closure runs.
fn fill<'a>(
    stream: &'a Stream,
    other: &'a Other,
    x: &'a Buffer<u32>,
    value: u32,
    calls: &'a Cell<u32>,
) -> stream_core::Work<'a, impl FnOnce(&stream_core::DeviceContext<'_>) -> Outcome> {
    stream.work("fill").writes(x).twin(move |host| host.write(0, &[value])).device(move |gpu| {
        calls.set(calls.get() + 1);
        Ok(other.fill(gpu.raw_stream(), x, value)?)
    })
}

fn a_closure_with_no_key_is_captured_at_every_step(runtime: &Runtime, other: &Other) -> Result<()> {
    let (_, stream) = open(runtime)?;
    let (x, y, mut cache) = (stream.alloc::<u32>(1)?, stream.alloc::<u32>(1)?, planned());
    for value in 0..3 {
        cache.run(&stream, |s| {
            fill(s, other, &x, value, &Cell::new(0)).submit()?;
            s.copy(&x, &y)
        })?;
        assert_eq!(stream.download(&y)?, [value]);
    }
    assert_eq!(counts(&cache), with_graphs(runtime, [1, 2, 2]));
    Ok(())
}

fn a_keyed_closure_is_captured_when_its_key_or_memory_changes(
    runtime: &Runtime,
    other: &Other,
) -> Result<()> {
    Lack::Graphs.skip_on(runtime);
    let (_, stream) = open(runtime)?;
    let (x, calls, mut cache) = (stream.alloc::<u32>(2)?, Cell::new(0), planned());
    for (value, at, changes) in [(1, 0, 0), (1, 0, 0), (2, 0, 1), (2, 1, 2), (2, 1, 2)] {
        let x = x.slice(at..=at);
        stream.fill(&x, 0)?;
        cache.run(&stream, |s| fill(s, other, &x, value, &calls).key(value).submit())?;
        assert_eq!((stream.download(&x)?, cache.stats().patched_nodes), (vec![value], changes));
    }
    assert_eq!(calls.get(), if matches!(other, Other::Cuda(_)) { 3 } else { 0 });
    Ok(())
}

fn a_kept_value_lives_as_long_as_its_child_graph(runtime: &Runtime) -> Result<()> {
    Lack::Graphs.skip_on(runtime);
    let (device, stream) = open(runtime)?;
    let (mut cache, (value, watch)) = (planned(), watched());
    let mut value = Some(value);
    for (key, is_alive) in [(1, true), (1, true), (1, true), (2, false)] {
        cache.run(&stream, |s| s.work("w").key(key).keep(value.take()).submit())?;
        device.synchronize()?;
        assert_eq!(watch.is_alive(), is_alive);
    }
    Ok(())
}

fn a_keyed_closure_is_not_reused_with_a_local_value_that_was_replaced(
    runtime: &Runtime,
) -> Result<()> {
    Lack::Graphs.skip_on(runtime);
    let (_, stream) = open(runtime)?;
    let (x, mut cache) = (stream.alloc::<u32>(1)?, planned());
    let step = |s: &Stream| {
        let state = s.local(|| Ok(s.upload(&[7u32])?))?;
        s.work("w").writes(&x).key(()).submit().map(|()| Arc::downgrade(&state))
    };
    // The prepared step is never launched, so its value is never set up.
    let first = cache.prepare(&stream, step)?.unwrap();
    cache.run(&stream, step)?;
    stream.device().synchronize()?;
    assert!(first.upgrade().is_none(), "the closure's graph still has the first value");
    Ok(())
}

fn a_keyed_closure_is_not_reused_with_the_local_value_of_a_recycled_stream(
    runtime: &Runtime,
    other: &Other,
) -> Result<()> {
    let (device, owner) = open(runtime)?;
    let (x, mut cache) = (owner.alloc::<u32>(1)?, planned().on_callers_stream(true));
    for value in 1..=3 {
        // The pool hands out the same stream each time, with no local values.
        let stream = device.stream()?;
        cache.run(&stream, |s| {
            let local = s.local(|| Ok(value))?;
            fill(s, other, &x, *local, &Cell::new(0)).key(()).submit()
        })?;
        assert_eq!(stream.download(&x)?, [value]);
    }
    Ok(())
}

fn a_keyed_closure_is_not_reused_once_the_step_takes_another_local_value(
    runtime: &Runtime,
    other: &Other,
) -> Result<()> {
    let (_, stream) = open(runtime)?;
    let (x, mut cache, mut held) = (stream.alloc::<u32>(1)?, planned(), Vec::new());
    for value in 1..=3 {
        cache.run(&stream, |s| {
            s.fork(2, |lanes| {
                // A lane that is held is replaced at the next fork.
                held.push(lanes.get(1)?.clone());
                let local = lanes.get(1)?.local(|| Ok(value))?;
                fill(s, other, &x, *local, &Cell::new(0)).key(()).submit()
            })
        })?;
        assert_eq!(stream.download(&x)?, [value]);
    }
    Ok(())
}

fn a_stray_launch_fails_the_step(runtime: &Runtime, other: &Other) -> Result<()> {
    let (device, stream) = open(runtime)?;
    let (x, mut cache) = (stream.alloc_zeroed::<u32>(1)?, planned());
    for lane in 0..2 {
        let stray =
            cache.run(&stream, |s| s.fork(2, |lanes| other.fill(lanes.get(lane)?.raw(), &x, 1)));
        let error = stray.unwrap_err().downcast::<stream_core::Error>()?;
        refused(Err::<(), _>(error), ErrorKind::Capture, "outside any `Work`");
    }
    if is_opencl(runtime) {
        // With no capture to catch them, the stray launches do run.
        device.synchronize()?;
    } else {
        assert_eq!(stream.download(&x)?, [0]);
    }
    cache.run(&stream, |s| s.fill(&x, 2))?;
    assert_eq!(stream.download(&x)?, [2]);
    Ok(())
}

fn a_stray_launch_through_an_earlier_steps_handle_fails_the_step(
    runtime: &Runtime,
    other: &Other,
) -> Result<()> {
    Lack::Graphs.skip_on(runtime);
    let (_, stream) = open(runtime)?;
    let (x, mut cache) = (stream.alloc_zeroed::<u32>(1)?, planned());
    let raw = cache.run(&stream, |s| anyhow::Ok(s.raw()))?;
    let error = cache.run(&stream, |_| other.fill(raw, &x, 1)).unwrap_err();
    assert!(error.to_string().contains("outside any `Work`"), "{error}");
    assert_eq!(stream.download(&x)?, [0]);
    Ok(())
}
