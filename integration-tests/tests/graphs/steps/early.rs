//! Steps that are launched in pieces while they are recorded.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use integration_tests::other_library::Other;
use stream_core::{Error, Priority};

use crate::prelude::*;

on_both!(
    pieces_are_launched_as_the_step_passes_their_cuts,
    a_step_that_departs_after_a_piece_was_launched_is_right,
    a_step_that_fails_says_whether_some_of_it_ran,
    a_step_that_panics_leaves_the_cache_usable,
    a_callback_holds_back_its_piece_and_all_later_ones,
    a_failed_step_keeps_what_its_pieces_use_alive,
    a_piece_waits_if_the_host_is_using_its_pinned_buffer,
    replays_on_two_streams_run_one_after_another,
);

/// A cut falls after this many operations, and the next after twice as many.
const FIRST_CUT: usize = 12;

/// Fills the first value of `x`, and then hands that value along, in `count` operations all told.
fn relay(stream: &Stream, x: &Buffer<u32>, count: usize, value: u32) -> stream_core::Result<()> {
    stream.fill(&x.slice(..1), value)?;
    (1..count).try_for_each(|to| stream.copy(&x.slice(to - 1..to), &x.slice(to..=to)))
}

/// A cache that has run a relay through all of a new buffer.
fn warm(runtime: &Runtime, count: usize) -> Result<(Stream, Buffer<u32>, GraphCache)> {
    Lack::Graphs.skip_on(runtime);
    let (_, stream) = open(runtime)?;
    let (x, mut cache) = (stream.alloc_zeroed(count)?, planned());
    cache.run_early(&stream, |stream| relay(stream, &x, count, 1))?;
    assert_eq!(cache.stats().early_launches, 0);
    Ok((stream, x, cache))
}

fn gave_up() -> stream_core::Result<()> {
    Err(Error::other("the step gave up"))
}

fn pieces_are_launched_as_the_step_passes_their_cuts(runtime: &Runtime) -> Result<()> {
    for (count, pieces) in [(1, 0), (12, 0), (13, 1), (24, 1), (25, 2), (200, 6), (1000, 18)] {
        let (stream, x, mut cache) = warm(runtime, count)?;
        cache.run_early(&stream, |stream| relay(stream, &x, count, 2))?;
        assert_eq!(stream.download(&x)?, vec![2; count]);
        let stats = cache.stats();
        assert_eq!((stats.early_launches, stats.updates, stats.patched_nodes), (pieces, 1, 1));

        stream.fill(&x, 0)?;
        cache.replay(&stream)?;
        assert_eq!(stream.download(&x)?, vec![2; count], "a replay has every piece");
    }
    Ok(())
}

fn a_step_that_departs_after_a_piece_was_launched_is_right(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 60)?;
    let mut expected = vec![1; 60];
    for (value, count) in (2..).zip([30, 60, 13, 12, 49, 48, 60]) {
        cache.run_early(&stream, |stream| relay(stream, &x, count, value))?;
        expected[..count].fill(value);
        assert_eq!(stream.download(&x)?, expected, "with {count} operations");
    }
    let before = cache.stats().early_launches;
    cache.run_early(&stream, |stream| {
        relay(stream, &x, 20, 20)?;
        relay(stream, &x.slice(20..), 40, 21)
    })?;
    assert_eq!(stream.download(&x)?, [vec![20; 20], vec![21; 40]].concat());
    assert_eq!(cache.stats().early_launches, before + 1, "the second piece has a new shape");
    Ok(())
}

fn a_step_that_fails_says_whether_some_of_it_ran(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 40)?;
    let mut fail_after = |count| {
        let step = |stream: &Stream| relay(stream, &x, count, 2).and_then(|()| gave_up());
        cache.run_early(&stream, step).unwrap_err()
    };
    let error = fail_after(FIRST_CUT);
    assert!(!error.has_partly_run() && !error.to_string().contains("partly run"), "{error}");
    assert_eq!(stream.download(&x)?, [1; 40]);

    let error = fail_after(FIRST_CUT + 1);
    assert!(error.has_partly_run());
    let message = error.to_string();
    assert!(message.contains("gave up") && message.contains("has partly run"), "{message}");
    assert_eq!(stream.download(&x)?, [vec![2; FIRST_CUT], vec![1; 40 - FIRST_CUT]].concat());

    assert!(!cache.try_replay(&stream)?, "the graphs were half of one step and half of another");
    cache.run_early(&stream, |stream| relay(stream, &x, 40, 3))?;
    assert_eq!(stream.download(&x)?, [3; 40]);
    Ok(())
}

fn a_step_that_panics_leaves_the_cache_usable(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 40)?;
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        cache.run_early(&stream, |stream| -> stream_core::Result<()> {
            relay(stream, &x, 20, 2)?;
            panic!("the step panicked")
        })
    }));
    assert!(panicked.is_err() && !cache.try_replay(&stream)?);
    assert_eq!(stream.download(&x.slice(FIRST_CUT - 1..=FIRST_CUT))?, [2, 1]);
    cache.run_early(&stream, |stream| relay(stream, &x, 40, 3))?;
    assert_eq!(stream.download(&x)?, [3; 40]);
    Ok(())
}

fn a_callback_holds_back_its_piece_and_all_later_ones(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 200)?;
    let calls = Arc::new(AtomicUsize::new(0));
    for value in 2..5 {
        let calls = calls.clone();
        cache.run_early(&stream, |stream| {
            relay(stream, &x, 20, value)?;
            stream.repeating_callback(move || _ = calls.fetch_add(1, Ordering::SeqCst))?;
            relay(stream, &x, 200, value)
        })?;
    }
    assert_eq!(stream.download(&x)?, [4; 200]);
    assert_eq!((calls.load(Ordering::SeqCst), cache.stats().early_launches), (3, 3));
    Ok(())
}

/// The mock fails a test whose work touches freed memory.
fn a_failed_step_keeps_what_its_pieces_use_alive(runtime: &Runtime) -> Result<()> {
    let (stream, out, mut cache) = warm(runtime, 1)?;
    let other = stream.device().stream()?;
    for (value, fails) in [(2, false), (3, true)] {
        let input = other.upload(&[value])?;
        other.synchronize()?;
        let outcome = cache.run_early(&stream, |stream| {
            let temporary = stream.alloc::<u32>(1)?;
            stream.copy(&input, &temporary)?;
            drop(input);
            (0..20).try_for_each(|_| stream.copy(&temporary, &out))?;
            if fails { gave_up() } else { Ok(()) }
        });
        assert_eq!(outcome.is_err_and(|error| error.has_partly_run()), fails);
    }
    drop(cache);
    let _reused = other.upload(&[9u32])?;
    other.synchronize()?;
    assert_eq!(stream.download(&out)?, [3]);
    Ok(())
}

fn a_piece_waits_if_the_host_is_using_its_pinned_buffer(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 40)?;
    let (pinned, out) = (stream.device().pinned::<u32>(2)?, stream.alloc::<u32>(1)?);
    let (input, note) = (pinned.slice(..1), pinned.slice(1..));
    for value in 2..5 {
        input.write()?[0] = value;
        cache.run_early(&stream, |stream| {
            stream.copy(&input, &out)?;
            let mut note = note.write()?;
            note[0] = value;
            relay(stream, &x, 40, value)
        })?;
        assert_eq!((stream.download(&out)?, stream.download(&x)?), (vec![value], vec![value; 40]));
    }
    assert_eq!(cache.stats().early_launches, 0);
    Ok(())
}

fn replays_on_two_streams_run_one_after_another(runtime: &Runtime) -> Result<()> {
    let (stream, x, mut cache) = warm(runtime, 60)?;
    let (other, seen) = (stream.device().stream()?, stream.alloc::<u32>(1)?);
    // The first piece reads what the last piece of the launch before it wrote.
    cache.run_early(&stream, |stream| {
        stream.copy(&x.slice(59..), &seen)?;
        relay(stream, &x, 60, 2)
    })?;
    stream.fill(&x, 0)?;
    let gate = Gate::close(&stream)?;
    cache.replay(&stream)?;
    cache.replay(&other)?;
    gate.open();
    assert_eq!(other.download(&seen)?, [2]);
    Ok(())
}

#[test]
fn what_a_failed_step_wrote_counts_as_written() {
    with_mock(&Config::new(), |runtime, _| {
        let (stream, _, mut cache) = warm(runtime, 40)?;
        let x = stream.alloc::<u32>(40)?;
        let step = |stream: &Stream| relay(stream, &x, 20, 2).and_then(|()| gave_up());
        assert!(cache.run_early(&stream, step).unwrap_err().has_partly_run());
        assert_eq!(stream.download(&x.slice(..FIRST_CUT))?, [2; FIRST_CUT]);
        Ok(())
    });
}

#[test]
fn what_a_failed_step_wrote_with_no_graphs_counts_as_written() {
    with_mock(&Config::new().graphs(false), |runtime, _| {
        let (_, stream) = open(runtime)?;
        let x = stream.alloc::<u32>(2)?;
        let outcome = planned().run_early(&stream, |stream| {
            relay(stream, &x, 2, 7)?;
            stream.work("closure").reads(&x).device(|_| Ok(())).submit()?;
            gave_up()
        });
        assert!(outcome.unwrap_err().has_partly_run());
        assert_eq!(stream.download(&x)?, [7; 2]);
        Ok(())
    });
}

#[test]
fn no_piece_is_launched_once_the_step_has_lost_work() {
    with_mock(&Config::new(), |runtime, mock| {
        let (stream, x, mut cache) = warm(runtime, 40)?;
        let (other, raw) = (Other::on_mock(mock, 0)?, stream.raw());
        let outcome = cache.run_early(&stream, |stream| {
            other.fill(raw, &x, 5)?;
            anyhow::Ok(relay(stream, &x, 40, 2)?)
        });
        assert!(!outcome.unwrap_err().has_partly_run());
        assert_eq!(stream.download(&x)?, [1; 40]);
        Ok(())
    });
}

#[test]
fn a_later_copy_or_an_urgent_lane_holds_back_no_piece() {
    with_mock(&Config::new(), |runtime, _| {
        let (device, stream) = open(runtime)?;
        let (x, input) = (stream.alloc::<u32>(40)?, device.pinned::<u32>(1)?);
        let (urgent, mut cache) = (device.stream_with(Priority::HIGH)?, planned());
        for value in 0..3 {
            cache.run_early(&stream, |stream| {
                stream.copy(&input, &x.slice(..1))?;
                relay(stream, &x, 40, value)?;
                stream.copy(&input, &x.slice(..1))?;
                urgent.wait_stream(stream)?;
                urgent.fill(&x.slice(1..2), 9)?;
                stream.wait_stream(&urgent)
            })?;
        }
        assert_eq!(stream.download(&x.slice(..3))?, [0, 9, 2]);
        assert_eq!((cache.stats().early_launches, cache.stats().instantiations), (4, 1));
        Ok(())
    });
}
