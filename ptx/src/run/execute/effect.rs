//! The steps that neither wait nor leave their function.

use super::Executor;
use super::request::sums;
use crate::run::address::{KERNEL_PARAMETERS, STACK_START, Storage};
use crate::run::code::{Effect, Pointer, Value};
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{ALL_LANES, LANES, Mask, Registers, lanes_of};
use crate::syntax::Space;

/// The nanoseconds that reading the clock takes. A kernel that waits for the clock then ends soon.
const CLOCK_READ_TIME: u64 = 1000;

/// The longest that `nanosleep` sleeps, in nanoseconds.
const MAX_SLEEP: u32 = 1_000_000;

/// Writes a number for each lane into a register, as far as that has room.
fn set_numbers(registers: &mut Registers, result: Value, lanes: Mask, numbers: &[u64; LANES]) {
    registers.set_row(result.slot, lanes, &std::array::from_fn(|lane| numbers[lane] as u32));
    if result.rows > 1 {
        let high = std::array::from_fn(|lane| (numbers[lane] >> 32) as u32);
        registers.set_row(result.slot.plus(1), lanes, &high);
    }
}

impl Executor<'_, '_> {
    pub(super) fn apply(
        &mut self,
        effect: &Effect,
        lanes: Mask,
        registers: &mut Registers,
    ) -> Faulting<()> {
        match effect {
            Effect::Nothing => {}
            Effect::Offset { result, base } => {
                let numbers = sums(registers, *base);
                set_numbers(registers, *result, lanes, &numbers);
            }
            Effect::LoadParameter { result, offset } => {
                let (words, _) = self.machine.parameters[*offset..].as_chunks();
                for (row, &word) in (0..result.rows).zip(words) {
                    let values = [u32::from_le_bytes(word); LANES];
                    registers.set_row(result.slot.plus(row), lanes, &values);
                }
            }
            Effect::Load(load) => self.load(load, lanes, registers)?,
            Effect::Store(store) => self.store(store, lanes, registers)?,
            Effect::Atomic(atomic) => self.atomic(atomic, lanes, registers)?,
            Effect::IsInSpace { result, address, space } => {
                let addresses = sums(registers, *address);
                let inside =
                    lanes_of(lanes).filter(|&lane| self.space_of(addresses[lane]) == *space);
                registers.set_predicate(*result, lanes, inside.map(|lane| 1 << lane).sum());
            }
            Effect::Fence => self.block.has_fenced = true,
            Effect::Sleep { nanoseconds } => {
                let time = registers.row(*nanoseconds)[lanes.trailing_zeros() as usize];
                self.machine.idle_time += u64::from(time.min(MAX_SLEEP));
                self.has_polled = true;
            }
            Effect::ReadClock { result, shift } => {
                self.machine.idle_time += CLOCK_READ_TIME;
                let now = self.machine.outcome.instructions + self.machine.idle_time;
                let result = Value { slot: *result, rows: 2 };
                set_numbers(registers, result, lanes, &[now >> shift; LANES]);
            }
            Effect::HasClusters { result } => {
                let values = if self.machine.launch.cluster.is_some() { ALL_LANES } else { 0 };
                registers.set_predicate(*result, lanes, values);
            }
            Effect::Alloca { result, bytes, align } => {
                self.alloca(*result, *bytes, *align, lanes, registers)?;
            }
            Effect::SaveStack { result } => {
                set_numbers(registers, *result, lanes, &self.warp.stacks.tops.map(u64::from));
            }
            Effect::RestoreStack { top } => {
                for lane in lanes_of(lanes) {
                    self.restore_stack(lane, registers.row(*top)[lane])?;
                }
            }
            Effect::CopyAsync(copy) => self.start_copies(copy, lanes, registers)?,
            Effect::CommitCopies => self.commit_copies(lanes),
            Effect::AwaitCopies { groups_left } => self.complete_copies(lanes, *groups_left)?,
            Effect::Mbarrier { address, operation } => {
                self.mbarrier(*address, operation, lanes, registers)?;
            }
            Effect::ArriveInCluster => self.arrive_in_cluster(lanes),
            Effect::Trap => return Err(Fault::new(ProblemKind::Trap, "it ran `trap`")),
            Effect::Unsupported(text) => return Err(Fault::new(ProblemKind::Unsupported, text)),
        }
        Ok(())
    }

    /// The state space that a generic address is in.
    fn space_of(&self, address: u64) -> Space {
        match Storage::of_generic(address) {
            Storage::Shared => Space::Shared,
            Storage::Private if address as u32 >= KERNEL_PARAMETERS => Space::Param,
            Storage::Private => Space::Local,
            Storage::Global => {
                let variables = &self.machine.program.module().variables;
                let mut placed = variables.iter().zip(self.machine.launch.variables);
                let is_constant = placed.any(|(variable, &start)| {
                    variable.space == Space::Const && address.wrapping_sub(start) < variable.size
                });
                if is_constant { Space::Const } else { Space::Global }
            }
        }
    }

    fn alloca(
        &mut self,
        result: Value,
        bytes: Pointer,
        align: u64,
        lanes: Mask,
        registers: &mut Registers,
    ) -> Faulting<()> {
        let limit = self.machine.launch.limits.stack_bytes;
        let sizes = sums(registers, bytes);
        let mut starts = [0; LANES];
        for lane in lanes_of(lanes) {
            let budget = &mut self.machine.budget;
            starts[lane] = self.warp.stacks.push(lane, sizes[lane], align, limit, budget)?.into();
        }
        set_numbers(registers, result, lanes, &starts);
        Ok(())
    }

    fn restore_stack(&mut self, lane: usize, top: u32) -> Faulting<()> {
        if !(STACK_START..=self.warp.stacks.tops[lane]).contains(&top) {
            let text = "it restores its stack to a place that is not on it";
            return Err(Fault::new(ProblemKind::InvalidOperand, text).in_lane(lane));
        }
        self.warp.stacks.tops[lane] = top;
        Ok(())
    }
}
