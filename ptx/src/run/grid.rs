//! Chooses which block and which warp runs next.
//!
//! Blocks start a cluster at a time, and a launch without clusters has clusters of one block. One
//! cluster usually runs to its end before the next starts, in a seeded order. Another starts beside
//! it only when its threads keep polling memory, as they may be waiting for a different block.

use fastrand::Rng;

use super::block::{Block, ClusterBarrier};
use super::execute::{Executor, Turn};
use super::launch::{Launch, Memory, coordinates};
use super::machine::{Machine, launch_problem};
use super::outcome::{Fault, Faulting, Outcome, Problem, ProblemKind};
use super::program::Program;
use super::registers::LANES;
use super::special::WARPS_IN_MULTIPROCESSOR;
use super::warp::{PathState, Warp};

/// Clusters are shuffled within waves of this many. The waves are in order, as on a GPU.
const WAVE: u64 = 256;

const BLOCKS_IN_MULTIPROCESSOR: usize = 32;

/// For how many rounds the running clusters may poll before another one starts.
const ROUNDS_BEFORE_START: u64 = 4;

/// For how many rounds they may poll before they see what the host has written meanwhile.
const ROUNDS_BEFORE_REFRESH: u64 = 256;

/// The size of the memory that a driver gives a cooperative grid for `grid.sync()`.
const WORKSPACE_BYTES: usize = 32;

struct RunningBlock<'a> {
    block: Block,
    warps: Vec<Warp<'a>>,
}

#[derive(Default)]
struct Cluster<'a> {
    blocks: Vec<RunningBlock<'a>>,
    barrier: ClusterBarrier,
}

struct Grid<'a> {
    machine: Machine<'a>,
    random: Rng,
    /// How many clusters the launch has.
    count: u64,
    /// The numbers of the present wave's clusters that have not started.
    wave: Vec<u64>,
    next_wave: u64,
    running: Vec<Cluster<'a>>,
    /// Clusters that have finished, whose memory is used again.
    spare: Vec<Cluster<'a>>,
    /// Each warp of a cluster, as the indices of its block and of itself.
    warp_order: Vec<(usize, usize)>,
}

impl Program {
    /// Runs a launch until it ends or faults. What the kernel wrote before a fault stays written.
    ///
    /// # Panics
    ///
    /// If the launch's kernel is not one of this module's functions.
    pub fn run(&self, launch: &Launch<'_>, memory: &mut dyn Memory) -> Outcome {
        let machine = match Machine::new(self, launch, memory) {
            Ok(machine) => machine,
            Err(fault) => {
                let fault = Some(launch_problem(self, launch, &fault));
                return Outcome { fault, ..Outcome::default() };
            }
        };
        let mut grid = Grid::new(machine);
        let result = grid.run_all();
        let cleaned = grid.clean_up().map_err(|fault| grid.problem(&fault));
        Outcome { fault: result.and(cleaned).err(), ..grid.machine.outcome }
    }
}

impl<'a> Grid<'a> {
    fn new(machine: Machine<'a>) -> Self {
        let launch = machine.launch;
        let blocks = launch.cluster_shape().iter().product::<u32>() as usize;
        let warps = warps_in_block(launch);
        Self {
            machine,
            random: Rng::with_seed(launch.seed),
            count: launch.clusters().map(u64::from).iter().product(),
            wave: Vec::new(),
            next_wave: 0,
            running: Vec::new(),
            spare: Vec::new(),
            warp_order: (0..blocks * warps).map(|index| (index / warps, index % warps)).collect(),
        }
    }

    fn problem(&self, fault: &Fault) -> Problem {
        launch_problem(self.machine.program, self.machine.launch, fault)
    }

    /// The most clusters that the device could hold at once.
    fn capacity(&self) -> usize {
        let launch = self.machine.launch;
        let warps = warps_in_block(launch);
        let blocks = BLOCKS_IN_MULTIPROCESSOR.min(WARPS_IN_MULTIPROCESSOR as usize / warps);
        let blocks_in_cluster = self.warp_order.len() / warps;
        (blocks * launch.multiprocessors as usize / blocks_in_cluster).max(1)
    }

    fn run_all(&mut self) -> Result<(), Problem> {
        if self.machine.launch.is_cooperative {
            self.start_cooperative().map_err(|fault| self.problem(&fault))?;
        }
        let mut polling_rounds = 0u64;
        loop {
            if self.running.is_empty()
                && !self.start_next().map_err(|fault| self.problem(&fault))?
            {
                return Ok(());
            }
            if self.run_round()? {
                polling_rounds = 0;
            } else {
                polling_rounds += 1;
                self.help_pollers(polling_rounds).map_err(|fault| self.problem(&fault))?;
            }
        }
    }

    fn start_cooperative(&mut self) -> Faulting<()> {
        let (count, capacity) = (self.count, self.capacity());
        if count > capacity as u64 {
            let text = format!("its cooperative grid has {count} blocks, and only {capacity} fit");
            return Err(Fault::new(ProblemKind::InvalidLaunch, text));
        }
        let Some(workspace) = self.machine.global.allocate(WORKSPACE_BYTES as u64) else {
            let text = "the device's heap has no room for a cooperative grid's workspace";
            return Err(Fault::new(ProblemKind::OutOfMemory, text));
        };
        self.machine.workspace = workspace;
        for offset in (0..WORKSPACE_BYTES as u64).step_by(8) {
            self.machine.global.write(workspace + offset, &[0; 8])?;
        }
        while self.start_next()? {}
        Ok(())
    }

    fn clean_up(&mut self) -> Faulting<()> {
        if self.machine.workspace != 0 {
            self.machine.global.free(self.machine.workspace)?;
        }
        self.machine.global.synchronize()
    }

    /// Does what may end the wait of threads that have polled for this many rounds.
    fn help_pollers(&mut self, rounds: u64) -> Faulting<()> {
        if rounds.is_multiple_of(ROUNDS_BEFORE_REFRESH) {
            self.machine.global.synchronize()?;
        }
        let has_room = self.running.len() < self.capacity()
            && !(self.spare.is_empty() && self.machine.budget.is_half_spent());
        if rounds.is_multiple_of(ROUNDS_BEFORE_START) && has_room {
            // Kernels such as CUB's scan count on a block's never starting before earlier ones.
            self.fill_wave();
            if let Some(lowest) = (0..self.wave.len()).min_by_key(|&index| self.wave[index]) {
                let number = self.wave.swap_remove(lowest);
                self.start(number)?;
            }
        }
        Ok(())
    }

    fn fill_wave(&mut self) {
        if self.wave.is_empty() {
            let end = self.count.min(self.next_wave + WAVE);
            self.wave.extend(self.next_wave..end);
            self.next_wave = end;
            self.random.shuffle(&mut self.wave);
        }
    }

    /// Starts the next cluster in the seeded order. Returns whether there was one.
    fn start_next(&mut self) -> Faulting<bool> {
        self.fill_wave();
        let Some(number) = self.wave.pop() else { return Ok(false) };
        self.start(number)?;
        Ok(true)
    }

    fn start(&mut self, number: u64) -> Faulting<()> {
        let launch = self.machine.launch;
        let (shape, threads) = (launch.cluster_shape(), launch.threads_in_block());
        let warps = warps_in_block(launch);
        let mut cluster = self.spare.pop().unwrap_or_default();
        while cluster.blocks.len() * warps < self.warp_order.len() {
            self.machine.budget.spend(size_of::<Block>() + warps * size_of::<Warp<'_>>())?;
            let all = (0..warps).map(|_| Warp::default()).collect();
            cluster.blocks.push(RunningBlock { block: Block::new(warps), warps: all });
        }
        cluster.barrier = ClusterBarrier::new(cluster.blocks.len() as u32 * threads);
        let outer = coordinates(number, launch.clusters());
        for (rank, RunningBlock { block, warps }) in cluster.blocks.iter_mut().enumerate() {
            let inner = coordinates(rank as u64, shape);
            block.reset([0, 1, 2].map(|axis| outer[axis] * shape[axis] + inner[axis]));
            for (index, warp) in warps.iter_mut().enumerate() {
                warp.reset(index, threads);
            }
        }
        self.running.push(cluster);
        Ok(())
    }

    /// Gives each running cluster a turn. Returns whether one of them finished.
    fn run_round(&mut self) -> Result<bool, Problem> {
        let mut has_finished = false;
        for index in (0..self.running.len()).rev() {
            if self.run_cluster(index)? == Turn::Finished {
                self.spare.push(self.running.swap_remove(index));
                has_finished = true;
            }
        }
        if has_finished || self.machine.launch.is_cooperative {
            return Ok(has_finished);
        }
        self.favour_first()
    }

    /// Gives the first cluster as many turns as the others have had. Returns whether it finished.
    ///
    /// Clusters may only seem to poll, as in a long loop of `atomicMax`. With equal turns, hundreds
    /// of them would together reach the limit on instructions before any one had finished.
    fn favour_first(&mut self) -> Result<bool, Problem> {
        for _ in 1..self.running.len() {
            if self.run_cluster(0)? == Turn::Finished {
                self.spare.push(self.running.swap_remove(0));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs a cluster until it finishes, or one of its warps seems to be polling.
    fn run_cluster(&mut self, index: usize) -> Result<Turn, Problem> {
        let Cluster { blocks, barrier } = &mut self.running[index];
        loop {
            let instructions_before = self.machine.outcome.instructions;
            let mut is_polling = false;
            self.random.shuffle(&mut self.warp_order);
            for &(block, warp) in &self.warp_order {
                let RunningBlock { block, warps } = &mut blocks[block];
                if warps[warp].live != 0 {
                    let executor =
                        Executor::new(&mut self.machine, barrier, block, &mut warps[warp]);
                    is_polling |= executor.run()? == Turn::Polling;
                }
            }
            if blocks.iter().all(|running| running.block.is_finished()) {
                return Ok(Turn::Finished);
            }
            if is_polling {
                return Ok(Turn::Polling);
            }
            if self.machine.outcome.instructions == instructions_before {
                return Err(deadlock(&self.machine, blocks));
            }
        }
    }
}

fn warps_in_block(launch: &Launch<'_>) -> usize {
    (launch.threads_in_block() as usize).div_ceil(LANES)
}

/// Describes a cluster in which every live thread waits.
fn deadlock(machine: &Machine<'_>, blocks: &[RunningBlock<'_>]) -> Problem {
    let mut waits = Vec::new();
    for RunningBlock { block, warps } in blocks {
        for warp in warps {
            for path in &warp.paths {
                let lane = path.lanes.trailing_zeros() as usize;
                let site = warp.site(block.index, lane, warp.step_at(path.place).line);
                waits.push((site, path.state));
            }
        }
    }
    let awaited = |state: PathState| match state {
        PathState::AtBarrier(number) => format!("at barrier {number}"),
        PathState::InCluster => "at the cluster's barrier".to_owned(),
        _ => "for other lanes of its warp".to_owned(),
    };
    let (ref site, state) = waits[0];
    let mut text = format!("it waits {}, and that wait can never end", awaited(state));
    match waits.iter().find(|(other, other_state)| (other.line, *other_state) != (site.line, state))
    {
        Some((other, other_state)) => {
            let thread = machine.describe_thread(other.thread);
            let line = machine.describe_site(other);
            text += &format!(", as {thread} waits {}, at {line}", awaited(*other_state));
        }
        None => text += ", as it expects more threads than can arrive",
    }
    machine.problem(ProblemKind::Deadlock, site, &text)
}
