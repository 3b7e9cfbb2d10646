//! Fails each driver call of a planned step in turn. The step must launch all of its work or none,
//! and the cache must go on working, with no graph that is half old and half new. A step that
//! launches early may also stop between two pieces, and its error must then say so.

use anyhow::{Result, ensure};
use fastrand::Rng;
use integration_tests::harness::{Checker, Fixture, with_one_mock};
use stream_core::mock::{Call, Config, Mock};
use stream_core::{GraphCache, Runtime, Stream};

use super::Rig;
use super::program::{Program, Round, Step};
use super::run::{Bytes, Mode, Runner};

const SETTINGS: Program = Program {
    rounds: vec![],
    capacity: 1,
    eager_first: false,
    urgent: false,
    exposed: false,
    holds_outputs: false,
    lead: 0,
};

/// Runs steps and ignores their outputs, so that a replay does just what another run would.
fn run<const N: usize>(
    runner: &mut Runner<'_>,
    steps: [Option<&Step>; N],
) -> stream_core::Result<()> {
    for step in steps.into_iter().flatten() {
        let carried = runner.memory.carried.clone();
        runner.play(&Round::Run { key: 0, step: step.clone() })?;
        runner.memory.carried = carried;
    }
    Ok(())
}

/// The step `new` is the one to fail. Then come a replay, `new` again, and `old` again.
struct Case {
    old: Option<Step>,
    new: Step,
}

impl Case {
    /// The bytes of a plain run in which the failing step and the replay launch these.
    fn plain(&self, rig: &Rig, launched: Option<&Step>, replayed: Option<&Step>) -> Result<Bytes> {
        let mut runner = Runner::new(rig, &SETTINGS, Mode::Plain)?;
        run(&mut runner, [self.old.as_ref(), launched])?;
        runner.snapshot()?;
        run(&mut runner, [replayed, Some(&self.new), self.old.as_ref()])?;
        Ok(runner.finish()?)
    }

    /// Fails the `n`th call of the step, and returns that call if there were so many.
    fn trial(&self, rig: &Rig, mock: &Mock, n: u64, plain: &Expected) -> Result<Option<Call>> {
        let mut runner = Runner::new(rig, &SETTINGS, Mode::Planned)?;
        run(&mut runner, [self.old.as_ref()])?;
        let injection = mock.fail_nth_of_any(n);
        let outcome = run(&mut runner, [Some(&self.new)]);
        mock.clear_injections();
        let failed = injection.fired();
        if let Err(error) = &outcome {
            ensure!(error.to_string().contains("injected failure"), "{failed:?} gave {error:?}");
        }
        ensure!(mock.live().captures == 0, "a capture is open after {failed:?} failed");
        runner.snapshot()?;
        let replayed = runner.play(&Round::Replay { key: 0 })?;
        run(&mut runner, [Some(&self.new), self.old.as_ref()])?;
        let bytes = runner.finish()?;

        let is_right = match (&outcome, replayed) {
            (Ok(()), _) => bytes == plain.succeeded,
            (Err(_), true) => bytes == plain.succeeded || plain.replayed.contains(&bytes),
            (Err(_), false) => bytes == plain.forgotten,
        };
        ensure!(is_right, "wrong bytes after call {n}, {failed:?}, failed and gave {outcome:?}");
        Ok(failed)
    }
}

/// What a [`Case`] may give.
struct Expected {
    /// The step was launched, though a call after that may have failed.
    succeeded: Bytes,
    /// It was not, and the replay launched the whole of the new step or of the old one.
    replayed: Vec<Bytes>,
    /// It was not, and the key was left with no graph.
    forgotten: Bytes,
}

impl Expected {
    fn of(case: &Case) -> Result<Self> {
        let (runtime, mock) = stream_core::mock::runtime(&Config::new())?;
        let (rig, new) = (&Rig::new(&runtime, Some(&mock))?, Some(&case.new));
        let steps = case.old.iter().chain(new);
        Ok(Self {
            succeeded: case.plain(rig, new, new)?,
            replayed: steps.map(|step| case.plain(rig, None, Some(step))).collect::<Result<_>>()?,
            forgotten: case.plain(rig, None, None)?,
        })
    }
}

/// Sweeps a few random steps, each after the one that `before` gives. They must reach `calls`.
fn sweep(before: fn(&Step, &mut Rng) -> Option<Step>, calls: &[Call]) {
    let mut swept = Vec::new();
    for seed in 0..4 {
        let rng = &mut Rng::with_seed(seed);
        let new = Step::random(rng);
        let case = Case { old: before(&new, rng), new };
        let expected = Expected::of(&case).unwrap();
        let checker = if seed % 2 == 0 { Checker::On } else { Checker::Off };
        for n in 1.. {
            let mut failed = None;
            with_one_mock(&Config::new().seed(n), checker, |runtime, mock| {
                failed = case.trial(&Rig::new(runtime, Some(mock))?, mock, n, &expected)?;
                Ok(())
            });
            let Some(call) = failed else { break };
            swept.push(call);
        }
    }
    for call in calls {
        assert!(swept.contains(call), "no {call:?} among {swept:?}");
    }
}

#[test]
fn a_first_step() {
    let calls =
        [Call::Alloc, Call::EndCapture, Call::AddNode, Call::Instantiate, Call::LaunchGraph];
    sweep(|_, _| None, &calls);
}

#[test]
fn a_step_with_new_arguments() {
    let resalted = |step: &Step, rng: &mut Rng| {
        let mut step = step.clone();
        step.ops().for_each(|op| op.salt = rng.u32(..));
        Some(step)
    };
    sweep(resalted, &[Call::PatchNode, Call::LaunchGraph]);
}

#[test]
fn a_step_of_a_new_shape() {
    sweep(
        |_, rng| Some(Step::random(rng)),
        &[Call::AddNode, Call::Instantiate, Call::DestroyGraph],
    );
}

/// How many values the step of [`early_trial`] writes. It has four pieces.
const VALUES: usize = 60;

/// Which launch [`early_trial`] fails.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Failing {
    FirstStep,
    LaterStep,
    /// The step's code ignores the errors of its operations.
    CarelessStep,
    Replay,
}

/// Fails the `n`th call of a launch in pieces, and returns that call if there were so many.
fn early_trial(runtime: &Runtime, mock: &Mock, failing: Failing, n: u64) -> Result<Option<Call>> {
    let device = runtime.device(0)?;
    let (earlier, stream) = (device.stream()?, device.stream()?);
    // A stream whose handle is known is watched between the pieces.
    _ = stream.raw();
    let (input, x) = (device.pinned::<u32>(1)?, earlier.alloc_zeroed::<u32>(VALUES)?);
    let mut cache = GraphCache::new().bypass(false).planned(true).eager_first(false);
    let step = |stream: &Stream| -> stream_core::Result<()> {
        let temporary = stream.alloc::<u32>(1)?;
        stream.copy(&input, &temporary)?;
        for at in 0..VALUES {
            let copied = stream.copy(&temporary, &x.slice(at..=at));
            if failing != Failing::CarelessStep {
                copied?;
            }
        }
        Ok(())
    };
    input.write()?[0] = 1;
    if failing != Failing::FirstStep {
        cache.run_early(&earlier, step)?;
    }
    input.write()?[0] = 2;
    stream.wait_stream(&earlier)?;

    let injection = mock.fail_nth_of_any(n);
    let outcome = match failing {
        Failing::Replay => cache.replay(&stream),
        _ => cache.run_early(&stream, step),
    };
    mock.clear_injections();
    let failed = injection.fired();
    ensure!(mock.live().captures == 0, "a capture is open after {failed:?} failed");

    // This must wait for the pieces that read the input.
    input.write()?[0] = 3;
    let values = stream.download(&x)?;
    let written = values.iter().take_while(|&&value| value == 2).count();
    let is_right = values[written..].iter().all(|&value| value < 2)
        && match &outcome {
            Ok(()) => written == VALUES,
            // A replay may fail after all of it was launched, as that of a whole graph may.
            Err(_) if failing == Failing::Replay && written == VALUES => true,
            Err(error) => error.has_partly_run() || written == 0,
        };
    ensure!(is_right, "{failing:?}: call {n}, {failed:?}, gave {outcome:?} and {values:?}");

    if cache.try_replay(&stream)? {
        ensure!(stream.download(&x)? == [3; VALUES], "a wrong replay after {failed:?} failed");
    }
    input.write()?[0] = 4;
    cache.run_early(&stream, step)?;
    ensure!(stream.download(&x)? == [4; VALUES], "a wrong step after {failed:?} failed");
    Ok(failed)
}

fn sweep_early(failing: Failing) {
    let mut launches = 0;
    for n in 1.. {
        let mut failed = None;
        for checker in [Checker::On, Checker::Off] {
            with_one_mock(&Config::new().seed(n), checker, |runtime, mock| {
                failed = failed.or(early_trial(runtime, mock, failing, n)?);
                Ok(())
            });
        }
        let Some(call) = failed else { break };
        launches += usize::from(call == Call::LaunchGraph);
    }
    assert!(launches >= 3, "only {launches} launches failed");
}

#[test]
fn a_first_early_step() {
    sweep_early(Failing::FirstStep);
}

#[test]
fn a_later_early_step() {
    sweep_early(Failing::LaterStep);
}

#[test]
fn an_early_step_that_ignores_errors() {
    sweep_early(Failing::CarelessStep);
}

#[test]
fn a_replay_of_an_early_step() {
    sweep_early(Failing::Replay);
}
