//! PTX as data: a [`Module`] of variables and functions, and the [`Body`] of each function.
//!
//! Names are resolved, and constant expressions are evaluated. Instructions are not interpreted, so
//! one that is newer than this crate is kept like any other.

mod body;
mod module;
mod symbol;
mod variable;

pub use body::{Address, Base, Body, Guard, Instruction, Label, Operand, Register, SourceLine};
pub use module::{Function, LaunchBounds, Module, Target, Version};
pub(crate) use module::{ParameterList, Span};
pub use symbol::{FunctionId, Symbol, VariableId};
pub use variable::{Constant, InitialAddress, InitialBytes, InitialValue, Space, Type, Variable};
