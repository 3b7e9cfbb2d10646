//! A decoded instruction, and what decoding needs from the function around it.

use std::fmt;

use crate::run::registers::{Mask, Predicate, Registers, Slot};
use crate::syntax::{Operand, Register, Type};

/// Why an instruction cannot be run. It is a clause such as "it needs 3 operands", which leaves it
/// to the caller to name the instruction and its line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unsupported(pub(crate) String);

/// Gives the operands of a function's instructions their places in its [`Registers`].
///
/// Vectors, pairs, negations and selectors are taken apart before an operand gets here. A register
/// is known to be a predicate where one is asked for, and otherwise to be at least as wide as the
/// type that is asked for.
pub(crate) trait Slots {
    /// The type that a register is declared with.
    fn type_of(&self, register: Register) -> Type;

    /// The rows that hold a value when the instruction runs. The operand may be a register, a
    /// constant, a special register, a symbol's address or a sum.
    fn source(&mut self, operand: &Operand<'_>, wanted: Type) -> Result<Slot, Unsupported>;

    /// The rows that take a result. The operand is a register, or else a sink, which needs rows
    /// enough for `written` that nothing reads.
    fn destination(&mut self, operand: &Operand<'_>, written: Type) -> Result<Slot, Unsupported>;

    /// The predicate that holds a value when the instruction runs. The operand may be a register, a
    /// constant or a special register.
    fn source_predicate(&mut self, operand: &Operand<'_>) -> Result<Predicate, Unsupported>;

    /// The predicate that takes a result. The operand is a register or a sink.
    fn destination_predicate(&mut self, operand: &Operand<'_>) -> Result<Predicate, Unsupported>;
}

/// The lanes that must reach a warp-wide operation before it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Members {
    /// Those in the mask that each lane has in this row. Groups with different masks may run
    /// together or one after another.
    InRow(Slot),
    /// All 32.
    WholeWarp,
}

/// This stands in for `dyn Fn`, which would compile a second copy of each loop for `call_once`.
trait Run: Send + Sync {
    fn run(&self, registers: &mut Registers, mask: Mask);
}

impl<F: Fn(&mut Registers, Mask) + Send + Sync> Run for F {
    fn run(&self, registers: &mut Registers, mask: Mask) {
        self(registers, mask);
    }
}

/// An instruction that reads and writes only registers, ready to run.
pub(crate) struct Operation {
    code: Box<dyn Run>,
    /// The lanes to gather first, if it is a warp-wide operation.
    pub(crate) members: Option<Members>,
}

impl Operation {
    /// An operation that is compiled once, for any CPU.
    pub(super) fn new(run: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Self {
        Self { code: Box::new(run), members: None }
    }

    /// An operation that is also compiled for AVX2 and FMA, and uses them if this CPU has them.
    /// Only code that is inlined into `run` gains by that, and `run` itself must be marked
    /// `#[inline(always)]`.
    pub(super) fn vectorised(run: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: this CPU has both of the features that the function enables.
            return unsafe { Self::with_avx2(run) };
        }
        Self::new(run)
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn with_avx2(run: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Self {
        // The closure inherits this function's features.
        Self::new(move |registers, mask| run(registers, mask))
    }

    /// Makes it a warp-wide operation.
    pub(super) fn among(self, members: Members) -> Self {
        Self { members: Some(members), ..self }
    }

    /// Runs it in the lanes of `mask`, which are those that are active and pass its guard. It
    /// writes no other lane, and it cannot fail.
    #[inline]
    pub(crate) fn run(&self, registers: &mut Registers, mask: Mask) {
        self.code.run(registers, mask);
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Operation").field("members", &self.members).finish_non_exhaustive()
    }
}
