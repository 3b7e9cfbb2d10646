//! The end of a process, and a fork of one.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Mutex;

use anyhow::Result;
use futures_lite::future::{block_on, poll_once};
use integration_tests::checks::assert_can_fork;
use integration_tests::child;
use integration_tests::harness::Fixture;
use integration_tests::threads::on_thread;
use stream_core::{GraphCache, Runtime, Stream};

use crate::rig::{Kind, Rig};

fn mock() -> Result<Rig> {
    let (runtime, mock) = stream_core::mock::runtime(&stream_core::mock::Config::new())?;
    Rig::new(&runtime, Some(&mock))
}

fn cuda() -> Result<Rig> {
    Rig::new(&Runtime::cuda()?, None)
}

/// One of everything, with work pending and the polling thread awake.
fn everything(rig: &Rig, kind: Kind) -> Result<Box<dyn Any + Send>> {
    let stream = rig.stream(kind)?;
    let (x, host) = (stream.upload(&[1u32; 4])?, rig.device.pinned::<u32>(4)?);
    let step = |stream: &Stream| stream.fork(2, |lanes| lanes.get(1)?.copy(&x, &host));
    let (graph, mut cache) = (rig.device.stream()?.capture(step)?, GraphCache::new());
    stream.side(1)?.set_current()?;
    rig.device.cached_event(0)?.record(&stream)?;
    rig.delay(&stream)?;
    stream.launch(&graph)?;
    cache.run(&stream, step)?;
    stream.callback(|| ())?;
    let mut future = stream.completion();
    block_on(poll_once(&mut future)).transpose()?;
    let fork = stream.begin_fork(2)?;
    rig.delay(fork.get(1)?)?;
    Ok(Box::new((stream.record()?, fork, future, x, host, graph, cache, stream)))
}

fn exit_with_live_objects(open: fn() -> Result<Rig>) {
    static GLOBAL: Mutex<Vec<Box<dyn Any + Send>>> = Mutex::new(Vec::new());
    thread_local!(static LOCAL: RefCell<Vec<Box<dyn Any>>> = RefCell::default());

    child::serve(|role| {
        // Thread-locals die in reverse order of first use: try ours on both sides of the library's.
        if role.contains("early") {
            LOCAL.take();
        }
        let rig = open()?;
        let keep_locally =
            |kind| everything(&rig, kind).map(|all| LOCAL.with_borrow_mut(|l| l.push(all)));
        on_thread(|| Kind::ALL.into_iter().try_for_each(keep_locally))?;
        for kind in Kind::ALL {
            keep_locally(kind)?;
            if role.contains("statics") {
                GLOBAL.lock().unwrap().push(everything(&rig, kind)?);
            }
        }
        if role.contains("capture") {
            let capture = rig.device.stream()?.begin_capture()?;
            LOCAL.with_borrow_mut(|local| local.push(Box::new(capture)));
        }
        // Unloading the kernels now would wait for the pending work.
        LOCAL.with_borrow_mut(|local| local.push(Box::new(rig)));
        Ok(())
    });
    for role in ["early", "late", "early, statics", "late, statics", "early, statics, capture"] {
        child::run(&mut child::command(role)).quiet_success().expect(role);
    }
}

#[test]
fn s22_exit_with_objects_in_thread_locals_and_statics_on_the_mock() {
    exit_with_live_objects(mock);
}

#[test]
#[ignore = "needs a GPU: cargo xtask test-gpu"]
fn s22_exit_with_objects_in_thread_locals_and_statics_on_cuda() {
    exit_with_live_objects(cuda);
}

#[cfg(unix)]
fn use_after_fork(open: fn() -> Result<Rig>) {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use integration_tests::checks::refused;
    use stream_core::ErrorKind;

    // The fork is made in a process with no other test's threads, which could be holding any lock.
    child::serve(|_| {
        let rig = open()?;
        // A borrowed stream's drop would be the neighbour's own call into a dead driver.
        for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Borrowed) {
            let (stream, objects) = (rig.stream(kind)?, everything(&rig, kind)?);
            let (x, host) = (stream.upload(&[23u32])?, rig.device.pinned::<u32>(1)?);
            let graph = rig.device.stream()?.capture(|stream| stream.fill(&x, 0))?;
            let (mut event, future) = (stream.record()?, stream.completion());
            // SAFETY: the new process calls only the library and the allocator, and then `_exit`.
            let pid = unsafe { libc::fork() };
            if pid == 0 {
                // SAFETY: it has no preconditions. It turns a hang into a signal.
                unsafe { libc::alarm(30) };
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    for outcome in [
                        stream.fill(&x, 0),
                        stream.record().map(drop),
                        stream.wait(&event),
                        stream.synchronize(),
                        stream.download(&x).map(drop),
                        stream.fork(2, |_| Ok(())),
                        stream.launch(&graph),
                        GraphCache::new().run(&stream, |_| Ok(())),
                        event.record(&stream),
                        event.synchronize(),
                        block_on(future),
                        host.read().map(drop),
                        rig.device.stream().map(drop),
                        rig.device.synchronize(),
                    ] {
                        refused(outcome, ErrorKind::Forked, "before this process forked");
                    }
                    drop((stream, objects, x, host, graph, event));
                }));
                // SAFETY: it has no preconditions.
                unsafe { libc::_exit(i32::from(outcome.is_err())) };
            }
            let mut status = -1;
            // SAFETY: `status` is a place for it to write.
            assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
            assert_eq!(status, 0, "the wait status of the fork that used a {kind:?} stream");
            assert_eq!(stream.download(&x)?, [23]);
            assert_can_fork(&stream)?;
        }
        Ok(rig.device.synchronize()?)
    });
    child::run(&mut child::command("parent of the fork")).quiet_success().unwrap();
}

#[test]
#[cfg(unix)]
fn s23_a_forked_child_gets_errors_and_drops_harmlessly_on_the_mock() {
    use_after_fork(mock);
}

#[test]
#[cfg(unix)]
#[ignore = "needs a GPU: cargo xtask test-gpu"]
fn s23_a_forked_child_gets_errors_and_drops_harmlessly_on_cuda() {
    use_after_fork(cuda);
}
