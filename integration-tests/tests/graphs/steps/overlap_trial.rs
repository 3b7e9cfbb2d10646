//! A graph whose kernels overlap takes turns with one whose kernels do not, and the faster is kept.

use integration_tests::harness::{Checker, with_one_mock};
use stream_core::{Grid, Kernel, Source};

use crate::prelude::*;

on_both!(
    both_graphs_get_each_steps_arguments,
    both_graphs_free_a_pinned_input,
    replays_on_two_streams_run_one_after_another
);

/// `step(unsigned* x, const unsigned* factor, unsigned add)` sets `*x` to `*x * *factor + add`.
const PTX: &str = ".version 8.0 .target sm_90 .address_size 64
.visible .entry step(.param .u64 x, .param .u64 factor, .param .u32 add) {
    .reg .u64 %d<2>; .reg .u32 %r<3>;
    ld.param.u64 %d0, [x]; ld.param.u64 %d1, [factor]; ld.param.u32 %r2, [add];
    ld.global.u32 %r0, [%d0]; ld.global.u32 %r1, [%d1];
    mad.lo.u32 %r0, %r0, %r1, %r2; st.global.u32 [%d0], %r0; ret;
}";

const FACTOR: u32 = 3;
/// Enough for a step that launches early to have three pieces.
const KERNELS: usize = 30;

/// A chain of kernels whose result shows their order and their arguments.
struct Chain {
    stream: Stream,
    kernel: Kernel,
    x: Buffer<u32>,
    factor: Buffer<u32>,
}

impl Chain {
    fn new(runtime: &Runtime) -> Result<Self> {
        Lack::Graphs.skip_on(runtime);
        let (device, stream) = open(runtime)?;
        let kernel = device.module(Source::ptx(PTX).overlap(true))?.kernel("step")?;
        let (x, factor) = (stream.upload(&[1u32])?, stream.upload(&[FACTOR; 4])?);
        Ok(Self { stream, kernel, x, factor })
    }

    fn queue(&self, stream: &Stream, add: u32, micros: u64) -> stream_core::Result<()> {
        let kernel = self.kernel.clone().simulated_time(Duration::from_micros(micros));
        // SAFETY: the kernel touches the first value of each buffer.
        (0..KERNELS).try_for_each(|_| unsafe {
            kernel.launch(stream, Grid::new(1, 1), (&self.x, &self.factor, add))
        })
    }

    /// Checks the result of steps that had these arguments.
    fn assert_ran(&self, adds: impl IntoIterator<Item = u32>) -> Result<()> {
        let launches = adds.into_iter().flat_map(|add| [add; KERNELS]);
        let expected = launches.fold(1u32, |x, add| x.wrapping_mul(FACTOR).wrapping_add(add));
        assert_eq!(self.stream.download(&self.x)?, [expected]);
        Ok(())
    }

    /// Runs steps on the mock, whose kernels take `with` microseconds at the launches that overlap
    /// and `without` at the others. Returns which of the steps overlapped.
    fn race(
        &self,
        cache: &mut GraphCache,
        steps: u32,
        with: u64,
        without: u64,
    ) -> Result<Vec<bool>> {
        let mut all = Vec::new();
        for add in 0..steps {
            // A trial's graphs alternate, so the last two launches tell which is next.
            let expects_overlap = match all[..] {
                [.., true, true] if all.len() == 5 => false,
                [.., before, last] if before != last => before,
                [.., last] => last,
                [] => true,
            };
            let micros = if expects_overlap { with } else { without };
            cache.run(&self.stream, |stream| self.queue(stream, add, micros))?;
            self.stream.synchronize()?;
            all.push(overlapped(cache));
        }
        Ok(all)
    }
}

/// Whether the latest launch overlapped. Only then does a kernel prefetch.
fn overlapped(cache: &GraphCache) -> bool {
    cache.to_dot(&()).unwrap().contains("prefetches")
}

fn both_graphs_get_each_steps_arguments(runtime: &Runtime) -> Result<()> {
    for (early, waits) in [(false, false), (false, true), (true, false), (true, true)] {
        let (chain, mut cache) = (Chain::new(runtime)?, planned());
        for add in 0..24 {
            let step = |stream: &Stream| chain.queue(stream, add, 1);
            if early {
                cache.run_early(&chain.stream, step)
            } else {
                cache.run(&chain.stream, step)
            }?;
            if waits {
                chain.assert_ran(0..=add)?;
            }
        }
        chain.assert_ran(0..24)?;
        let stats = cache.stats();
        assert_eq!((stats.instantiations, stats.patched_nodes), (1, 23 * KERNELS as u64));
    }
    Ok(())
}

fn both_graphs_free_a_pinned_input(runtime: &Runtime) -> Result<()> {
    let (chain, mut cache) = (Chain::new(runtime)?, planned());
    let input = chain.stream.device().pinned::<u32>(1)?;
    let seen = chain.stream.alloc::<u32>(24)?;
    for add in 0..24 {
        input.write()?[0] = add;
        cache.run(&chain.stream, |stream| {
            stream.copy(&input, &seen.slice(add as usize..=add as usize))?;
            chain.queue(stream, add, 1)
        })?;
    }
    assert_eq!(chain.stream.download(&seen)?, Vec::from_iter(0..24));
    assert_eq!(cache.stats().instantiations, 1);
    chain.assert_ran(0..24)
}

/// The driver orders the launches of one graph, and the library must order those of two.
fn replays_on_two_streams_run_one_after_another(runtime: &Runtime) -> Result<()> {
    let (chain, mut cache) = (Chain::new(runtime)?, planned());
    let other = chain.stream.device().stream()?;
    cache.run(&chain.stream, |stream| chain.queue(stream, 7, 1))?;
    chain.stream.synchronize()?;
    for _ in 0..12 {
        let gate = Gate::close(&chain.stream)?;
        cache.replay(&chain.stream)?;
        cache.replay(&other)?;
        let end = other.record()?;
        assert!(end.synchronize_timeout(Duration::from_millis(2)).is_err(), "it ran too soon");
        gate.open();
        end.synchronize()?;
    }
    chain.assert_ran([7; 25])
}

fn live_graphs(chain: &Chain, mock: &Mock) -> Result<usize> {
    chain.stream.device().synchronize()?;
    Ok(mock.live().execs)
}

#[test]
fn the_faster_graph_is_kept_and_the_other_destroyed() {
    for (with, without, keeps_overlap) in [(9, 10, true), (10, 10, true), (11, 10, false)] {
        with_mock(&Config::new(), |runtime, mock| {
            let (chain, mut cache) = (Chain::new(runtime)?, planned());
            let overlapped = chain.race(&mut cache, 24, with, without)?;
            assert_eq!(overlapped[..4], [true; 4]);
            assert_eq!(overlapped[4..16], [true, false].repeat(6));
            assert_eq!(overlapped[16..], [keeps_overlap; 8]);
            assert_eq!(live_graphs(&chain, mock)?, 1);
            chain.assert_ran(0..24)
        });
    }
}

#[test]
fn a_later_trial_can_bring_overlap_back() {
    with_one_mock(&Config::new(), Checker::Off, |runtime, _| {
        let (chain, mut cache) = (Chain::new(runtime)?, planned());
        chain.race(&mut cache, 20, 50, 10)?;
        for launch in 21..1040 {
            cache.replay(&chain.stream)?;
            chain.stream.synchronize()?;
            let is_overlaps_turn = launch > 1024 && (launch % 2 == 1 || launch >= 1036);
            assert_eq!(overlapped(&cache), is_overlaps_turn, "at launch {launch}");
        }
        Ok(())
    });
}

#[test]
fn a_host_that_runs_ahead_gets_no_overlap_until_that_has_won() {
    with_one_mock(&Config::new(), Checker::Off, |runtime, mock| {
        let (chain, mut cache) = (Chain::new(runtime)?, planned());
        cache.run(&chain.stream, |stream| chain.queue(stream, 7, 1))?;
        for launch in 2..=1050 {
            // The device stays behind the host during each trial.
            if !(6..=30).contains(&launch) && launch <= 1024 {
                chain.stream.synchronize()?;
            }
            cache.replay(&chain.stream)?;
            match launch {
                17..=30 => assert!(!overlapped(&cache), "at launch {launch}"),
                31..=1024 | 1036.. => assert!(overlapped(&cache), "at launch {launch}"),
                _ => {}
            }
        }
        assert!(mock.live().events < 32, "only the turns keep their events");
        chain.assert_ran([7; 1050])
    });
}

#[test]
fn a_failure_of_the_second_graph_loses_no_step() {
    for (call, nth) in [(Call::LaunchGraph, 1), (Call::PatchNode, KERNELS as u64 + 1)] {
        with_one_mock(&Config::new(), Checker::On, |runtime, mock| {
            let (chain, mut cache) = (Chain::new(runtime)?, planned());
            for add in 0..8 {
                let injection = (add == 5).then(|| mock.fail_nth(call, nth));
                cache.run(&chain.stream, |stream| chain.queue(stream, add, 1))?;
                assert!(injection.is_none_or(|injection| injection.fired().is_some()));
            }
            assert_eq!(live_graphs(&chain, mock)?, 1, "after {call:?}");
            chain.assert_ran(0..8)
        });
    }
}

#[test]
fn a_graph_with_no_overlap_has_no_trial() {
    with_mock(&Config::new().overlap(false), |runtime, mock| {
        let chain = Chain::new(runtime)?;
        chain.race(&mut planned(), 8, 1, 1)?;
        assert_eq!(mock.calls().of(Call::Instantiate), 1);
        Ok(())
    });
}

#[test]
fn a_failure_of_the_trials_own_loses_no_step() {
    let trials_calls = [
        Call::CreateGraph,
        Call::AddNode,
        Call::Instantiate,
        Call::CreateEvent,
        Call::RecordEvent,
        Call::WaitEvent,
        Call::Elapsed,
    ];
    for call in trials_calls {
        with_one_mock(&Config::new(), Checker::On, |runtime, mock| {
            let (chain, mut cache) = (Chain::new(runtime)?, planned());
            cache.run(&chain.stream, |stream| chain.queue(stream, 7, 1))?;
            let injection = mock.fail_nth(call, 1);
            for launch in 2..=20 {
                cache.replay(&chain.stream)?;
                if launch > 6 {
                    mock.run_until_idle();
                }
            }
            assert_eq!(injection.fired(), Some(call));
            assert_eq!(live_graphs(&chain, mock)?, 1, "after {call:?}");
            chain.assert_ran([7; 20])
        });
    }
}
