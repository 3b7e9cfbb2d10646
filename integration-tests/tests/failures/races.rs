//! Missing order: what the checker must find, and what it must let pass.

use anyhow::Result;
use futures_lite::future::block_on;
use integration_tests::checks::refused;
use integration_tests::lack::is_opencl;
use integration_tests::on_both;
use integration_tests::threads::on_thread;
use stream_core::FindingKind::{
    FreedInUse, HostAccess, ReadAfterWrite, Uncaptured, WriteAfterRead, WriteAfterWrite,
};
use stream_core::testing::Gate;
use stream_core::{Buffer, ErrorKind, Stream};

use crate::rig::{By, Kind, Rig, Via, foreign};

on_both!(
    checked:
    s01_a_buffer_dropped_while_another_stream_reads_it_is_not_reused,
    s01_foreign_memory_reused_while_another_stream_reads_it_is_found,
    s02_a_refill_that_does_not_wait_for_the_reader_is_found,
    s03_the_host_cannot_refill_our_pinned_memory_during_its_upload,
    s03_a_refill_of_foreign_pinned_memory_during_its_upload_is_found,
    s04_a_read_on_the_default_stream_races_only_with_non_blocking_streams,
    s05_a_write_after_the_record_is_found,
    s06_a_writer_that_waits_for_nine_of_ten_readers_is_found,
    s07_views_that_overlap_by_one_element_race_and_views_that_touch_do_not,
    s08_default_stream_work_that_conflicts_with_a_capture_is_found,
    s33_an_await_on_one_thread_orders_a_use_on_another,
);

fn s01_a_buffer_dropped_while_another_stream_reads_it_is_not_reused(rig: &Rig) -> Result<()> {
    rig.each_pair(|a, b, via| {
        let out = rig.buffer(&[0; 64])?;
        let x = a.alloc::<u32>(64)?;
        a.fill(&x, 1)?;
        b.wait_stream(a)?;
        rig.delay(b)?;
        via.queue(b, |b| b.copy(&x, &out))?;
        drop(x);
        for _ in 0..2 {
            a.fill(&a.alloc::<u32>(64)?, 2)?;
        }
        a.synchronize()?;
        assert_eq!(b.download(&out)?, [1; 64]);
        Ok(())
    })
}

fn s01_foreign_memory_reused_while_another_stream_reads_it_is_found(rig: &Rig) -> Result<()> {
    rig.each_pair(|a, b, via| {
        let share = || {
            let x = foreign(64);
            a.work("write X").writes(&x).submit()?;
            b.wait_stream(a)?;
            via.queue(b, |b| b.work("read X").reads(&x).submit()).map(|()| x)
        };
        // A caching allocator gives the block to A's next request at once.
        a.work("write Y").writes(&share()?).submit()?;
        assert_eq!(rig.expect(&[WriteAfterRead])[0].earlier().unwrap().name(), "read X");

        let x = share()?;
        a.synchronize()?;
        rig.runtime.host_frees(&x);
        assert_eq!(rig.expect(&[FreedInUse])[0].earlier().unwrap().name(), "read X");

        let x = share()?;
        b.synchronize()?;
        rig.runtime.host_frees(&x);
        Ok(a.work("write Y").writes(&x).submit()?)
    })
}

fn s02_a_refill_that_does_not_wait_for_the_reader_is_found(rig: &Rig) -> Result<()> {
    rig.each_pair(|a, b, via| {
        for waits in [true, false] {
            let (t, out) = (rig.buffer(&[0; 4])?, rig.buffer(&[0; 4])?);
            for round in 0..3 {
                via.queue(a, |a| a.fill(&t, round))?;
                b.wait_stream(a)?;
                via.queue(b, |b| b.copy(&t, &out))?;
                if waits {
                    a.wait_stream(b)?;
                }
            }
            if waits {
                assert_eq!(b.download(&out)?, [2; 4]);
                rig.expect(&[]);
            } else {
                assert_eq!(rig.expect(&[WriteAfterRead])[0].count(), 2, "one for each refill");
            }
        }
        Ok(())
    })
}

fn s03_the_host_cannot_refill_our_pinned_memory_during_its_upload(rig: &Rig) -> Result<()> {
    rig.each_stream(|_, stream| {
        let (host, x) = (rig.device.pinned::<u32>(4)?, rig.buffer(&[0; 4])?);
        stream.copy(&host, &x)?;
        host.write()?.fill(1);

        let gate = Gate::close(stream)?;
        stream.copy(&host, &x)?;
        refused(host.try_write(), ErrorKind::Busy, "the device is using");
        refused(host.slice(3..).try_write(), ErrorKind::Busy, "the device is using");
        assert_eq!(*host.try_read()?, [1; 4]);
        gate.open();

        let mut refill = host.write()?;
        refill.fill(2);
        refused(stream.copy(&host, &x), ErrorKind::Busy, "the host is using");
        drop(refill);
        assert_eq!(stream.download(&x)?, [1; 4]);
        Ok(())
    })
}

fn s03_a_refill_of_foreign_pinned_memory_during_its_upload_is_found(rig: &Rig) -> Result<()> {
    rig.each_stream(|_, stream| {
        for via in rig.vias() {
            let host = foreign(16);
            via.queue(stream, |stream| stream.work("upload").reads(&host).submit())?;
            rig.runtime.host_reads(&host);
            rig.expect(&[]);
            rig.runtime.host_writes(&host);
            assert_eq!(rig.expect(&[HostAccess])[0].earlier().unwrap().name(), "upload");
            stream.synchronize()?;
            rig.runtime.host_writes(&host);
        }
        Ok(())
    })
}

fn s04_a_read_on_the_default_stream_races_only_with_non_blocking_streams(rig: &Rig) -> Result<()> {
    // SAFETY: the default stream's handles are always live.
    let by_handle = |raw| unsafe { rig.runtime.borrow_stream(raw, ()) };
    let defaults = [rig.device.default_stream()?, by_handle(0)?, by_handle(1)?];
    rig.each_stream(|kind, a| {
        for (default, via) in defaults.iter().flat_map(|default| Via::ALL.map(|via| (default, via)))
        {
            let x = rig.buffer(&[0; 4])?;
            rig.delay(a)?;
            via.queue(a, |a| a.fill(&x, 4))?;
            let seen = default.download(&x)?;
            if kind.is_blocking() {
                assert_eq!(seen, [4; 4], "{via:?}");
                rig.expect(&[]);
            } else {
                assert_eq!(rig.expect(&[ReadAfterWrite])[0].later().stream(), Some(default.id()));
            }
        }
        Ok(())
    })
}

fn s05_a_write_after_the_record_is_found(rig: &Rig) -> Result<()> {
    let scenario = |a: &Stream, b: &Stream, x: &Buffer<u32>, via: Via| -> Result<()> {
        let mut event = a.record()?;
        via.queue(a, |a| a.fill(x, 5))?;
        b.wait(&event)?;
        // Too late for the wait above.
        event.record(a)?;
        via.queue(b, |b| b.work("early").reads(x).submit())?;
        assert_eq!(rig.expect(&[ReadAfterWrite])[0].later().name(), "early");
        b.wait(&event)?;
        Ok(via.queue(b, |b| b.work("in time").reads(x).submit())?)
    };
    rig.each_pair(|a, b, via| scenario(a, b, &rig.buffer(&[0; 4])?, via))?;
    if is_opencl(&rig.runtime) {
        return Ok(());
    }

    let x = rig.buffer(&[0; 4])?;
    let inside = |a: &Stream| a.fork(2, |lanes| scenario(a, lanes.get(1)?, &x, Via::Call));
    rig.device.stream()?.capture(inside).map(drop)
}

fn s06_a_writer_that_waits_for_nine_of_ten_readers_is_found(rig: &Rig) -> Result<()> {
    let kinds = [Kind::Pooled, Kind::Urgent, Kind::Borrowed, Kind::Shared, Kind::Unpooled];
    let readers: Vec<Stream> = (0..10).map(|i| rig.stream(kinds[i % 5])).collect::<Result<_>>()?;
    rig.each_stream(|_, writer| {
        // The eleventh round forgets none.
        for forgotten in 0..=10 {
            let x = rig.buffer(&[6; 4])?;
            for (i, reader) in readers.iter().enumerate() {
                reader.work("read").reads(&x).submit()?;
                if i != forgotten {
                    writer.wait_stream(reader)?;
                }
            }
            writer.fill(&x, 0)?;
            let Some(reader) = readers.get(forgotten) else { break };
            let found = rig.expect(&[WriteAfterRead]);
            assert_eq!(found[0].earlier().unwrap().stream(), Some(reader.id()));
        }
        Ok(())
    })
}

fn s07_views_that_overlap_by_one_element_race_and_views_that_touch_do_not(rig: &Rig) -> Result<()> {
    rig.each_pair(|a, b, via| {
        let (touching, overlapping) = (rig.buffer(&[0; 4])?, rig.buffer(&[0; 4])?);
        via.queue(a, |a| a.fill(&touching.slice(..2), 1))?;
        via.queue(b, |b| b.fill(&touching.slice(2..), 2))?;
        rig.expect(&[]);
        via.queue(a, |a| a.fill(&overlapping.slice(..3), 1))?;
        via.queue(b, |b| b.fill(&overlapping.slice(2..), 2))?;
        assert_eq!(rig.expect(&[WriteAfterWrite])[0].offsets(), Some(8..12));
        a.wait_stream(b)?;
        assert_eq!(a.download(&touching)?, [1, 1, 2, 2]);
        Ok(())
    })?;
    // A planned step orders the two fills.
    if is_opencl(&rig.runtime) {
        return Ok(());
    }
    rig.each_capture(|capturer| {
        rig.runtime.set_checking(true);
        for (end, kinds) in [(2, &[][..]), (3, &[WriteAfterWrite])] {
            let x = rig.buffer(&[0; 4])?;
            capturer.run(|stream| {
                stream.fork(2, |lanes| {
                    lanes.get(0)?.fill(&x.slice(..end), 1)?;
                    Ok(lanes.get(1)?.fill(&x.slice(2..), 2)?)
                })
            })?;
            rig.expect(kinds);
        }
        Ok(())
    })
}

fn s08_default_stream_work_that_conflicts_with_a_capture_is_found(rig: &Rig) -> Result<()> {
    let default = rig.device.default_stream()?;
    rig.each_capture(|capturer| {
        // The end of another library's capture goes unseen, so nothing is known to be during it.
        if matches!(capturer.by, By::Neighbour(_)) {
            return Ok(());
        }
        rig.runtime.set_checking(true);
        let x = rig.buffer(&[0; 3])?;
        let [before, after, apart] = [0, 1, 2].map(|i| x.slice(i..=i));
        let would_break = capturer.kind.is_blocking() && capturer.by != By::Cache;
        let is_outer = capturer.kind == Kind::Default;
        capturer.run(|stream| {
            if would_break || is_outer {
                stream.fill(&x, 8)?;
                let words = if is_outer { "outer stream" } else { "blocking stream's capture" };
                refused(default.fill(&after, 1), ErrorKind::Capture, words);
                return Ok(());
            }
            default.fill(&before, 1)?;
            stream.fill(&x.slice(..2), 8)?;
            rig.expect(&[Uncaptured]);
            default.fill(&after, 1)?;
            rig.expect(&[Uncaptured]);
            default.fill(&apart, 8)?;
            Ok(on_thread(|| default.synchronize())?)
        })?;
        assert_eq!(rig.values(&x)?, [8; 3]);
        Ok(())
    })
}

fn s33_an_await_on_one_thread_orders_a_use_on_another(rig: &Rig) -> Result<()> {
    rig.each_stream(|_, a| {
        for way in ["stream", "event", "download", "pinned", "never awaited"] {
            let (x, b) = (rig.buffer(&[0; 4])?, rig.device.stream()?);
            let host = rig.device.pinned::<u32>(4)?;
            rig.delay(a)?;
            a.fill(&x, 33)?;
            let future = match way {
                "event" => a.record()?.into_future(),
                "pinned" => a.copy(&x, &host).map(|()| host.ready())?,
                _ => a.completion(),
            };
            let download = a.download_async(&x);
            on_thread(|| match way {
                "download" => block_on(download).map(drop),
                "never awaited" => Ok(()),
                _ => block_on(future),
            })?;
            let seen = on_thread(|| b.download(&x))?;
            if way == "never awaited" {
                rig.expect(&[ReadAfterWrite]);
            } else {
                assert_eq!(seen, [33; 4], "{way}");
                rig.expect(&[]);
            }
        }
        Ok(())
    })
}
