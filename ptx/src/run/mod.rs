//! The interpreter, which runs a kernel's PTX on the CPU and reports the kernel's mistakes.
//!
//! A [`Program`] wraps a module, and [`Program::run`] runs one [`Launch`] on a device's [`Memory`].
//! A function is decoded when it is first called, and then runs a warp at a time, with the 32 lanes
//! in step. Lanes that diverge make progress on their own, and meet again where their paths join.
//!
//! | Files | Job |
//! |---|---|
//! | `decode/`, `code.rs` | Turn a function's body into steps |
//! | `compute/`, `registers.rs` | What the instructions that touch only registers compute |
//! | `grid.rs` | Chooses which block and which warp runs next |
//! | `execute/` | Runs one warp until it ends or has to wait |
//! | `machine.rs`, `block.rs`, `warp.rs` | The state of a launch, of a block and of a warp |
//! | `memory/` | Device, shared and local memory, and the checks on them |

mod address;
mod block;
mod code;
mod compute;
mod decode;
mod execute;
mod grid;
mod launch;
mod machine;
mod memory;
mod outcome;
mod printf;
mod program;
mod registers;
mod special;
mod warp;

pub use launch::{Allocation, Launch, Limits, Memory, Region};
pub use outcome::{Outcome, Problem, ProblemKind};
pub use program::Program;

use crate::syntax::{InitialBytes, Module, Space, Symbol, VariableId};

/// What to write into a variable when its module is loaded, in order, after filling it with zeros.
/// `variables` has the address of each of the module's variables, as in [`Launch::variables`].
pub fn initial_bytes(
    module: &Module,
    variable: VariableId,
    variables: &[u64],
) -> Vec<InitialBytes> {
    let variable = &module[variable];
    let mut parts = variable.initial.bytes.clone();
    for element in &variable.initial.addresses {
        let target = match element.symbol {
            Symbol::Function(id) => address::function_address(id),
            Symbol::Variable(id) if matches!(module[id].space, Space::Global | Space::Const) => {
                variables.get(id.0).copied().unwrap_or_default()
            }
            // PTX allows no other address in an initial value.
            Symbol::Variable(_) | Symbol::InBody(_) => 0,
        };
        let whole = target.wrapping_add_signed(element.addend).to_le_bytes();
        let bytes = match element.byte {
            Some(index) => vec![whole.get(index as usize).copied().unwrap_or_default()],
            None => whole[..whole.len().min(variable.element.size() as usize)].to_vec(),
        };
        parts.push(InitialBytes { offset: element.offset, bytes });
    }
    parts
}
