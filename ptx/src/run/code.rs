//! A function as the interpreter runs it: steps whose operands are places in its registers.

use std::sync::Arc;

use super::address::Storage;
use super::compute::{Combine, Fragment, Members, Operation};
use super::registers::{Condition, Mask, Predicate, Slot};
use super::special::Special;
use crate::syntax::{FunctionId, SourceLine, Space, Variable, VariableId};

/// The predicate that is true in every lane.
pub(super) const ALWAYS: Predicate = Predicate(0);

/// The most bytes that one lane moves in one access.
pub(super) const MAX_ACCESS: usize = 32;

/// A decoded function.
#[derive(Debug)]
pub(super) struct Code {
    pub(super) function: FunctionId,
    /// Its steps. The last one returns.
    pub(super) steps: Vec<Step>,
    /// The source lines of its instructions, each after its line in the PTX.
    pub(super) sources: Vec<(u32, SourceLine)>,
    /// The calls that those source lines were inlined into.
    pub(super) inlined_calls: Vec<SourceLine>,
    pub(super) layout: Layout,
    /// Where a caller's arguments go. A kernel has none here.
    pub(super) parameters: Vec<Passed>,
    pub(super) results: Vec<Passed>,
    /// The variables of its body, which [`SharedVariable::InBody`] names.
    pub(super) variables: Vec<Variable>,
}

/// What one activation of a function needs.
#[derive(Debug, Default)]
pub(super) struct Layout {
    pub(super) rows: u32,
    pub(super) predicates: u32,
    /// The rows that hold constants. No step writes them.
    pub(super) constants: Vec<(Slot, u32)>,
    /// The pairs of rows that are filled when a warp enters the function.
    pub(super) inputs: Vec<(Slot, Input)>,
    /// The bytes of its variables on each thread's stack.
    pub(super) stack_bytes: u64,
    pub(super) stack_align: u64,
}

/// A value that is known only once a warp enters a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Input {
    Special(Special),
    /// The address of a `.global` or a `.const` variable.
    Global(VariableId),
    /// The address of a `.shared` variable.
    Shared(SharedVariable),
    /// The address of the function's first byte on the stack.
    Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SharedVariable {
    InModule(VariableId),
    InBody { function: FunctionId, index: usize },
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) action: Action,
    pub(super) guard: Condition,
    /// Of a warp's diverged lanes, those at the step with the lowest rank run first.
    pub(super) rank: u32,
    /// Its line in the PTX.
    pub(super) line: u32,
}

#[derive(Debug)]
pub(super) enum Action {
    Compute(Operation),
    /// Goes to the step with this index.
    Branch(usize),
    /// Something that the lanes do without waiting and without leaving the function.
    Effect(Box<Effect>),
    /// Something after which the warp chooses again which lanes run.
    Control(Box<Control>),
    Collective(Box<Collective>),
}

#[derive(Debug)]
pub(super) enum Effect {
    Nothing,
    /// Adds a constant to an address.
    Offset {
        result: Value,
        base: Pointer,
    },
    /// Loads one number from a fixed place among the kernel's parameters.
    LoadParameter {
        result: Value,
        offset: usize,
    },
    Load(Transfer),
    Store(Transfer),
    Atomic(Atomic),
    IsInSpace {
        result: Predicate,
        address: Pointer,
        space: Space,
    },
    Fence,
    Sleep {
        nanoseconds: Slot,
    },
    ReadClock {
        result: Slot,
        shift: u32,
    },
    /// Tells whether the launch has clusters.
    HasClusters {
        result: Predicate,
    },
    Alloca {
        result: Value,
        bytes: Pointer,
        align: u64,
    },
    SaveStack {
        result: Value,
    },
    RestoreStack {
        top: Slot,
    },
    CopyAsync(AsyncCopy),
    CommitCopies,
    /// Completes the committed copies but for the latest groups, or with `None` every copy.
    AwaitCopies {
        groups_left: Option<u64>,
    },
    Mbarrier {
        address: Pointer,
        operation: MbarrierOperation,
    },
    ArriveInCluster,
    Trap,
    /// Faults with this text.
    Unsupported(String),
}

#[derive(Debug)]
pub(super) enum Control {
    BranchByIndex { index: Slot, targets: Arc<[usize]> },
    Call(Call),
    Return,
    Exit,
    Barrier(Barrier),
    WaitForCluster,
}

/// The rows of one register or constant.
#[derive(Clone, Copy, Debug)]
pub(super) struct Value {
    pub(super) slot: Slot,
    pub(super) rows: u32,
}

/// An address in each lane: a register's value and a constant.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    /// One row or two.
    pub(super) base: Value,
    pub(super) offset: u64,
    /// Where it points, unless it is generic.
    pub(super) storage: Option<Storage>,
}

/// A load or a store.
#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) address: Pointer,
    /// One register for each element. A store skips an element that has none.
    pub(super) values: Vec<Option<Value>>,
    pub(super) element_bytes: usize,
    /// Whether a load extends the sign of an element into a wider register.
    pub(super) is_signed: bool,
    /// Whether it is volatile or has a memory order, so that threads may communicate through it.
    pub(super) is_strong: bool,
    /// Whether it is a load that may be copying the padding of a struct.
    pub(super) may_be_padding: bool,
}

/// An `atom` or a `red`.
#[derive(Debug)]
pub(super) struct Atomic {
    pub(super) address: Pointer,
    pub(super) combine: Combine,
    pub(super) elements: Vec<AtomicElement>,
    /// Whether it can pass a lock or a flag between threads with no fence beside it.
    pub(super) synchronizes: bool,
    /// Whether it is an exchange, which may be the first write of its memory.
    pub(super) overwrites: bool,
}

#[derive(Debug)]
pub(super) struct AtomicElement {
    pub(super) result: Option<Value>,
    pub(super) first: Value,
    pub(super) second: Option<Value>,
}

/// A `cp.async` from global to shared memory.
#[derive(Debug)]
pub(super) struct AsyncCopy {
    pub(super) to: Pointer,
    pub(super) from: Pointer,
    pub(super) bytes: usize,
    /// How many of the bytes are read. The others are zero.
    pub(super) bytes_read: Slot,
    /// The lanes that read nothing.
    pub(super) ignores_source: Condition,
}

#[derive(Debug)]
pub(super) enum MbarrierOperation {
    Initialize {
        count: Slot,
    },
    Invalidate,
    Arrive {
        state: Slot,
        count: Slot,
        drops_out: bool,
    },
    /// Arrives once the thread's asynchronous copies are complete.
    ArriveAfterCopies {
        counts: bool,
    },
    /// Tells whether a phase is over. The lowest bit of `phase` is that phase's parity.
    Test {
        result: Predicate,
        phase: Slot,
    },
}

#[derive(Debug)]
pub(super) struct Call {
    pub(super) callee: Callee,
    pub(super) arguments: Vec<Passed>,
    pub(super) results: Vec<Passed>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Callee {
    Direct(FunctionId),
    /// The function that each lane's 64-bit register points to.
    Indirect(Slot),
}

/// Where an argument or a result of a call is.
#[derive(Debug)]
pub(super) enum Passed {
    /// In the function's frame on the stack.
    OnStack { offset: u64, bytes: u64 },
    /// In these rows, which are those of one register or of a vector.
    InRegisters(Vec<Slot>),
}

/// A barrier among the warps of a block.
#[derive(Debug)]
pub(super) struct Barrier {
    pub(super) number: Slot,
    /// How many threads take part, unless all do.
    pub(super) threads: Option<Slot>,
    /// It is false for `bar.arrive`.
    pub(super) waits: bool,
    pub(super) reduction: Option<Reduction>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reduction {
    pub(super) vote: Condition,
    pub(super) result: Reduced,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Reduced {
    Count(Slot),
    All(Predicate),
    Any(Predicate),
}

/// An instruction that lanes of a warp run together, once all of them have reached it.
#[derive(Debug)]
pub(super) struct Collective {
    pub(super) members: Members,
    pub(super) work: CollectiveWork,
}

#[derive(Debug)]
pub(super) enum CollectiveWork {
    /// `bar.warp.sync`.
    Meet,
    Compute {
        operation: Operation,
        portable: Portable,
    },
    Rows(MatrixRows),
    Tile(Tile),
}

/// A collective that is decoded for registers of its own. Lanes that reach the same kind of
/// instruction at different places in the code copy their operands there to meet.
#[derive(Debug)]
pub(super) struct Portable {
    /// The opcode and the modifiers. Only instructions of one form meet.
    pub(super) form: String,
    pub(super) operation: Operation,
    /// For each of its own rows, the function's row that it stands for.
    pub(super) rows: Vec<Link<Slot>>,
    /// The same for its predicates.
    pub(super) predicates: Vec<Link<Predicate>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Link<T> {
    pub(super) place: T,
    pub(super) is_result: bool,
}

/// An `ldmatrix` or an `stmatrix`.
#[derive(Debug)]
pub(super) struct MatrixRows {
    pub(super) address: Pointer,
    /// One for each matrix.
    pub(super) registers: Vec<Slot>,
    pub(super) is_transposed: bool,
    pub(super) is_store: bool,
}

/// A `wmma.load` or a `wmma.store`.
#[derive(Debug)]
pub(super) struct Tile {
    pub(super) address: Pointer,
    /// The elements from the start of one row or column to that of the next.
    pub(super) stride: Slot,
    pub(super) fragment: Fragment,
    /// The rows of the fragment's registers, in order.
    pub(super) rows: Vec<Slot>,
    pub(super) is_row_major: bool,
    pub(super) is_store: bool,
}

impl From<Effect> for Action {
    fn from(effect: Effect) -> Self {
        Self::Effect(Box::new(effect))
    }
}

impl From<Control> for Action {
    fn from(control: Control) -> Self {
        Self::Control(Box::new(control))
    }
}

impl From<Collective> for Action {
    fn from(collective: Collective) -> Self {
        Self::Collective(Box::new(collective))
    }
}

impl Condition {
    pub(super) const TRUE: Self = Self { predicate: ALWAYS, flip: 0 };
    pub(super) const FALSE: Self = Self { predicate: ALWAYS, flip: Mask::MAX };
}

/// The offset of each of a kernel's parameters, and then the end of the last.
pub(super) fn parameter_offsets(parameters: &[Variable]) -> Vec<u64> {
    let mut offsets = Vec::new();
    let mut end = 0;
    for parameter in parameters {
        let start = align_up(end, parameter.align);
        offsets.push(start);
        end = start.saturating_add(parameter.size);
    }
    offsets.push(end);
    offsets
}

/// Rounds up to a multiple of `align`. It saturates, so that a check of the size still fails.
pub(super) fn align_up(offset: u64, align: u64) -> u64 {
    offset.checked_next_multiple_of(align.max(1)).unwrap_or(u64::MAX)
}
