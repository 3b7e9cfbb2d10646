//! What all the threads of one launch share.

use super::address::KERNEL_PARAMETERS;
use super::code::{ALWAYS, Code, parameter_offsets};
use super::launch::{Launch, Memory, coordinates};
use super::memory::{Budget, Global, SharedLayout};
use super::outcome::{Fault, Faulting, Outcome, Problem, ProblemKind};
use super::program::Program;
use super::registers::{ALL_LANES, LANES, Registers, Row};
use crate::effects::MAX_PARAMETER_BYTES;
use crate::names::readable_name;

const MAX_THREADS: u64 = 1024;
const MAX_BLOCKS: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_CLUSTER_BLOCKS: u64 = 16;

/// The most findings that one launch reports.
const MAX_FINDINGS: usize = 16;

/// The thread that a problem is about, and the instruction that it is at.
#[derive(Clone, Debug)]
pub(super) struct Site {
    pub(super) line: u32,
    /// The lines of the calls that the thread is in, from the innermost.
    pub(super) calls: Vec<u32>,
    pub(super) block: [u32; 3],
    /// The thread's number in its block.
    pub(super) thread: usize,
}

pub(super) struct Machine<'a> {
    pub(super) program: &'a Program,
    pub(super) launch: &'a Launch<'a>,
    pub(super) kernel: &'a Code,
    /// The arguments, at the offsets of the kernel's parameters.
    pub(super) parameters: Vec<u8>,
    pub(super) global: Global<'a>,
    pub(super) shared_layout: SharedLayout,
    pub(super) budget: Budget,
    /// The address of a cooperative grid's workspace, and otherwise zero.
    pub(super) workspace: u64,
    /// The nanoseconds that threads have slept or spent reading the clock.
    pub(super) idle_time: u64,
    /// The count of instructions at which the kernel is taken never to end.
    pub(super) deadline: u64,
    pub(super) outcome: Outcome,
    /// The kind and the line of each finding so far.
    reported: Vec<(ProblemKind, u32)>,
    /// The registers that no frame is using, by their function. They keep their constants.
    spare_registers: Vec<Vec<Registers>>,
}

impl<'a> Machine<'a> {
    pub(super) fn new(
        program: &'a Program,
        launch: &'a Launch<'a>,
        memory: &'a mut dyn Memory,
    ) -> Faulting<Self> {
        if program.module().address_size == Some(32) {
            let text = "PTX with 32-bit addresses cannot be interpreted; give the kernel a twin";
            return Err(Fault::new(ProblemKind::Unsupported, text));
        }
        let invalid = |text: String| Fault::new(ProblemKind::InvalidLaunch, text);
        check_shape(launch).map_err(invalid)?;
        Ok(Self {
            program,
            launch,
            parameters: pack_arguments(program, launch).map_err(invalid)?,
            kernel: program.code(launch.kernel)?,
            global: Global::new(launch, memory),
            shared_layout: SharedLayout::new(launch.shared_bytes)?,
            budget: Budget::new(launch.limits.host_bytes),
            workspace: 0,
            idle_time: 0,
            deadline: launch.limits.instructions,
            outcome: Outcome::default(),
            reported: Vec::new(),
            spare_registers: vec![Vec::new(); program.module().functions.len()],
        })
    }

    /// Registers for a new frame of a function. Those that are not constants hold anything.
    pub(super) fn take_registers(&mut self, code: &Code) -> Faulting<Registers> {
        if let Some(spare) = self.spare_registers[code.function.0].pop() {
            return Ok(spare);
        }
        let (rows, predicates) = (code.layout.rows as usize, code.layout.predicates as usize);

        self.budget.spend(rows * size_of::<Row>() + predicates * size_of::<u32>())?;
        let mut registers = Registers::new(rows, predicates);
        registers.set_predicate(ALWAYS, ALL_LANES, ALL_LANES);
        for &(slot, value) in &code.layout.constants {
            *registers.row_mut(slot) = [value; LANES];
        }
        Ok(registers)
    }

    pub(super) fn give_back(&mut self, code: &Code, registers: Registers) {
        self.spare_registers[code.function.0].push(registers);
    }

    /// Some bytes of the kernel's parameters, by their address in private memory.
    pub(super) fn parameter_bytes(&self, address: u32, len: usize) -> Option<&[u8]> {
        let offset = address.checked_sub(KERNEL_PARAMETERS)? as usize;
        self.parameters.get(offset..offset + len)
    }

    /// Adds a finding, unless its line already has one of this kind.
    #[cold]
    pub(super) fn report(&mut self, kind: ProblemKind, site: Site, text: impl Fn(&Self) -> String) {
        if self.reported.len() < MAX_FINDINGS && !self.reported.contains(&(kind, site.line)) {
            self.reported.push((kind, site.line));
            let finding = self.problem(kind, &site, &text(self));
            self.outcome.findings.push(finding);
        }
    }

    pub(super) fn problem(&self, kind: ProblemKind, site: &Site, text: &str) -> Problem {
        let kernel = readable_name(&self.program.module()[self.launch.kernel].name);
        let line = self.describe_site(site);
        let (block, thread) = (triple(site.block), self.describe_thread(site.thread));
        let message = format!("kernel `{kernel}` at {line}, in block {block}, {thread}: {text}");
        Problem { kind, message }
    }

    /// Names the line that a thread is at, and the calls that led there.
    pub(super) fn describe_site(&self, site: &Site) -> String {
        let mut text = self.program.describe_line(site.line);
        for &call in &site.calls {
            text += ", called from ";
            text += &self.program.describe_line(call);
        }
        text
    }

    /// Names a thread by its coordinates in its block.
    pub(super) fn describe_thread(&self, thread: usize) -> String {
        format!("thread {}", triple(coordinates(thread as u64, self.launch.threads)))
    }
}

/// The problem that a fault is when no one thread caused it.
pub(super) fn launch_problem(program: &Program, launch: &Launch<'_>, fault: &Fault) -> Problem {
    let kernel = readable_name(&program.module()[launch.kernel].name);
    Problem { kind: fault.kind, message: format!("kernel `{kernel}`: {}", fault.text) }
}

fn triple([x, y, z]: [u32; 3]) -> String {
    format!("({x}, {y}, {z})")
}

fn check_shape(launch: &Launch<'_>) -> Result<(), String> {
    let count = |shape: [u32; 3]| shape.iter().fold(1u64, |all, &n| all.saturating_mul(n.into()));
    let (blocks, cluster) = (launch.blocks, launch.cluster_shape());
    if !(1..=MAX_THREADS).contains(&count(launch.threads)) {
        let threads = triple(launch.threads);
        return Err(format!("a block must have 1 to {MAX_THREADS} threads, and not {threads}"));
    }
    if (0..3).any(|axis| !(1..=MAX_BLOCKS[axis]).contains(&blocks[axis])) {
        let (most, blocks) = (triple(MAX_BLOCKS), triple(blocks));
        return Err(format!("a grid must have from (1, 1, 1) to {most} blocks, and not {blocks}"));
    }
    if !(1..=MAX_CLUSTER_BLOCKS).contains(&count(cluster))
        || (0..3).any(|axis| blocks[axis] % cluster[axis] != 0)
    {
        return Err(format!(
            "a cluster must have 1 to {MAX_CLUSTER_BLOCKS} blocks and divide the grid, but it is \
             {} and the grid is {}",
            triple(cluster),
            triple(blocks)
        ));
    }
    if launch.multiprocessors == 0 {
        return Err("the device must have a multiprocessor".to_owned());
    }
    Ok(())
}

fn pack_arguments(program: &Program, launch: &Launch<'_>) -> Result<Vec<u8>, String> {
    let kernel = &program.module()[launch.kernel];
    if !kernel.is_kernel {
        return Err("it is a device function, which cannot be launched".to_owned());
    }
    let (wanted, given) = (kernel.parameters.len(), launch.arguments.len());
    if wanted != given {
        return Err(format!("it takes {wanted} arguments, and was given {given}"));
    }
    let offsets = parameter_offsets(&kernel.parameters);
    if offsets[wanted] > MAX_PARAMETER_BYTES {
        return Err(format!("its parameters take more than {MAX_PARAMETER_BYTES} bytes"));
    }
    let mut packed = vec![0; offsets[wanted] as usize];
    for (index, argument) in launch.arguments.iter().enumerate() {
        let (wanted, given) = (kernel.parameters[index].size, argument.len());
        if wanted != given as u64 {
            return Err(format!("its parameter {index} has {wanted} bytes, and was given {given}"));
        }
        packed[offsets[index] as usize..][..given].copy_from_slice(argument);
    }
    Ok(packed)
}
