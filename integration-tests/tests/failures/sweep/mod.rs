//! Fails each driver call of a program in turn, and checks what is left.

mod programs;

use anyhow::{Result, ensure};
use integration_tests::harness::Fixture;
use integration_tests::log::logged;
use stream_core::mock::{self, Call, Config, Live, Mock};
use stream_core::{CaptureStatus, Error, Stream};

use crate::rig::{Kind, Rig};

/// It returns the numbers from 1 up. Whatever work of its takes time is on the stream, on the lanes
/// of forks, or in graphs, so a wait for the stream must cover it.
type Program = fn(&Stream) -> stream_core::Result<Vec<u32>>;

/// The calls that the library also makes for its own ends. When one of those fails, the program
/// still gets its result, and the failure goes to `tracing`.
const HOUSEKEEPING: &[Call] = &[
    // Releasing what was dropped.
    Call::DestroyContext,
    Call::DestroyEvent,
    Call::DestroyExec,
    Call::DestroyGraph,
    Call::DestroyStream,
    Call::Free,
    Call::FreePinned,
    // Making the stream on which memory is freed.
    Call::CreateStream,
    // Learning whether the device is done with something, which is tried again later.
    Call::CaptureStatus,
    Call::CreateEvent,
    Call::QueryEvent,
    Call::QueryStream,
    Call::RecordEvent,
];

const KINDS: [Kind; 5] =
    [Kind::Pooled, Kind::Unpooled, Kind::Borrowed, Kind::PerThread, Kind::Default];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The first run, which fills the pools.
    Cold,
    /// A later run, with the checker off.
    Warm,
    /// Dropping the stream and the runtime after a run.
    Teardown,
}

fn is_right(values: &[u32]) -> bool {
    !values.is_empty() && values.iter().copied().eq(1..=values.len() as u32)
}

fn run_correctly(program: Program, stream: &Stream) -> Result<()> {
    let values = program(stream)?;
    ensure!(is_right(&values), "a run with no failure gave {values:?}");
    Ok(())
}

/// Checks the outcome of a run in which `failed` failed, and what it left behind.
fn judge(
    outcome: Result<Vec<u32>, Error>,
    failed: Option<Call>,
    logged: bool,
    stream: &Stream,
    mock: &Mock,
) -> Result<()> {
    match (outcome, failed) {
        (Err(error), Some(call)) => {
            let names_it = error.to_string().contains(&format!("injected failure of {call:?}"));
            ensure!(names_it && error.code().is_some(), "the error hides the failure: {error:?}");
        }
        (Err(error), None) => return Err(error.into()),
        (Ok(values), _) => {
            ensure!(is_right(&values), "it gave {values:?}");
            if let Some(call) = failed {
                ensure!(HOUSEKEEPING.contains(&call), "the failure was swallowed");
                ensure!(logged, "the failure reached neither the caller nor `tracing`");
            }
        }
    }
    ensure!(mock.live().captures == 0, "a capture is still open");
    ensure!(stream.capture_status()? == CaptureStatus::None, "the stream is still capturing");
    stream.synchronize()?;
    let joined = mock.now();
    mock.run_until_idle();
    ensure!(mock.now() == joined, "a lane was not joined: its work outlasted the stream's");
    Ok(())
}

/// Fails the `n`th call of the phase, and returns its kind if there were that many.
fn trial(program: Program, kind: Kind, phase: Phase, n: u64) -> (Option<Call>, Result<()>) {
    let mut injection = None;
    let mut run = || {
        let (runtime, mock) = mock::runtime(&Config::new().seed(n))?;
        let rig = Rig::new(&runtime, Some(&mock))?;
        let stream = rig.stream(kind)?;
        runtime.set_checking(phase != Phase::Warm);
        if phase != Phase::Cold {
            run_correctly(program, &stream)?;
        }
        let injection = injection.insert(mock.fail_nth_of_any(n));
        if phase != Phase::Teardown {
            let (outcome, log) = logged(|| program(&stream));
            let logged = log.iter().any(|line| line.contains("injected failure"));
            mock.clear_injections();
            judge(outcome, injection.fired(), logged, &stream, &mock)?;
            run_correctly(program, &stream)?;
            // It is refused if the library believes that any stream is capturing.
            rig.device.synchronize()?;
        }
        let findings = runtime.findings();
        ensure!(findings.is_empty(), "{}", findings[0]);
        drop((stream, rig, runtime));
        ensure!(mock.dead_handle_uses() == 0, "a handle was used after it was destroyed");
        ensure!(mock.live() == Live::default(), "it leaked: {:?}", mock.live());
        Ok(())
    };
    let verdict = run();
    (injection.and_then(|injection| injection.fired()), verdict)
}

/// `reaches` is a call that the program exists to make.
fn sweep(program: Program, reaches: Call) {
    let mut faults = Vec::new();
    for kind in KINDS {
        let mut swept = Vec::new();
        for phase in [Phase::Cold, Phase::Warm, Phase::Teardown] {
            for n in 1.. {
                let (failed, verdict) = trial(program, kind, phase, n);
                if let Err(fault) = verdict {
                    faults
                        .push(format!("{kind:?} stream, {phase:?}, call {n}, {failed:?}: {fault}"));
                }
                let Some(call) = failed else { break };
                swept.push(call);
            }
        }
        assert!(swept.contains(&reaches), "no {reaches:?} among {swept:?}; {faults:#?}");
    }
    assert!(faults.is_empty(), "{} runs went wrong:\n{}", faults.len(), faults.join("\n"));
}

macro_rules! sweeps {
    ($($program:ident reaches $call:ident,)+) => {$(
        #[test]
        fn $program() {
            sweep(programs::$program, Call::$call);
        }
    )+};
}

sweeps! {
    transfers reaches Copy,
    fork reaches WaitEvent,
    nested_forks reaches LaunchKernel,
    fork_without_a_closure reaches LaunchKernel,
    capture reaches LaunchGraph,
    capture_with_urgent_lanes reaches Instantiate,
    cached_steps reaches Update,
    keyed_steps_with_an_eager_first_call reaches DestroyExec,
    pinned_copies reaches AllocPinned,
    callbacks reaches LaunchHost,
    futures reaches QueryEvent,
    side_streams reaches CreateStream,
    timed_events reaches Elapsed,
    events_in_graphs reaches PatchNode,
    partitions reaches Split,
}
