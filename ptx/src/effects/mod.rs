//! What a kernel may read and write, and what its parameters take.
//!
//! Each address in the kernel, and in the functions that it calls, is followed back to its origin:
//! 8 bytes of a parameter, a variable of the module, memory that ends with the launch, or something
//! unknown. The answer errs only towards more accesses. An index that is loaded from memory does not
//! change an address's origin, so it is taken to stay within the memory that it indexes.

mod graph;
mod infer;
mod registers;
mod scan;
mod scratch;

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

use self::graph::Role;
use self::infer::Inference;
use self::scan::Scan;
use crate::names::readable_name;
use crate::syntax::{FunctionId, Module, VariableId};

/// A number that is nearer to zero than this is an offset, where the code does not show whether it
/// is one. CUDA puts no allocation there.
const MIN_ADDRESS: u64 = 1 << 32;

/// The most bytes of parameters that CUDA allows a kernel.
pub(crate) const MAX_PARAMETER_BYTES: u64 = 32_764;

/// Whether memory may be read, and whether it may be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// It may be read.
    pub read: bool,
    /// It may be written.
    pub write: bool,
}

impl Access {
    /// Neither read nor written.
    pub const NONE: Self = Self { read: false, write: false };
    /// Only read.
    pub const READ: Self = Self { read: true, write: false };
    /// Only written.
    pub const WRITE: Self = Self { read: false, write: true };
    /// Read and written.
    pub const BOTH: Self = Self { read: true, write: true };

    /// Whether it allows all that `other` does.
    pub fn includes(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self { read: self.read | other.read, write: self.write | other.write }
    }
}

impl BitOrAssign for Access {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// What a kernel's code may do. `Display` gives a line for each fact.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Effects {
    /// Whether its body does anything. An empty body is a signature that stands for other code, so
    /// it tells nothing of the accesses.
    pub has_code: bool,
    /// One for each parameter.
    pub parameters: Vec<Parameter>,
    /// The places in its parameters from which it may take an address.
    pub addresses: Vec<AddressUse>,
    /// The `.global` and `.const` variables that it may touch.
    pub variables: Vec<VariableUse>,
    /// Its accesses to memory that cannot be named, if it has any.
    pub unknown: Option<Unknown>,
    /// Whether it may synchronise its whole grid, as `grid.sync()` does.
    pub needs_cooperative_launch: bool,
}

/// What a kernel does with one parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// What it takes.
    pub kind: ParameterKind,
    /// What may be done to the memory that it points to. For a struct, that is through any field.
    pub access: Access,
    /// The part of `access` whose addresses the code is seen to take from it. The rest only cannot be
    /// ruled out, as a write to `in` cannot in `out[p - in]`.
    pub direct_access: Access,
}

/// What a parameter takes, as far as the code shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParameterKind {
    /// The address of memory.
    Pointer,
    /// An integer.
    Integer,
    /// An integer, or a pointer that the code is not seen to follow.
    IntegerOrPointer,
    /// An `f32` or an `f64`.
    Float,
    /// A struct, a value of under 4 bytes, or bits whose type the code does not show.
    Unknown,
}

/// Eight bytes of a parameter that go into the address of an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressUse {
    /// The parameter, counted from 0.
    pub parameter: usize,
    /// Where the bytes are in it.
    pub offset: usize,
    /// What may be done to the memory that they point to.
    pub access: Access,
    /// The line of one such access in the PTX.
    pub line: u32,
    direct_access: Access,
    role: Role,
    /// What is done at an address of unknown origin, if these bytes are only an offset from it.
    access_if_offset: Access,
}

/// What the value of an [`AddressUse`] means, if it points to none of the memory that a launch declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undeclared {
    /// It is null, a size or an index.
    Nothing,
    /// It is an offset from an address of unknown origin, at which the kernel may do this.
    OffsetOfUnknown(Access),
    /// It is the address of other memory.
    Address,
}

impl AddressUse {
    fn new(parameter: usize, offset: usize, line: u32) -> Self {
        let none = Access::NONE;
        Self {
            parameter,
            offset,
            line,
            access: none,
            direct_access: none,
            role: Role::Index,
            access_if_offset: none,
        }
    }

    fn add(&mut self, role: Role, access: Access) {
        self.access |= access;
        self.role = self.role.max(role);
        if role.may_be_base() {
            self.direct_access |= access;
        }
        if role == Role::BaseOrOffsetOfUnknown {
            self.access_if_offset |= access;
        }
    }

    /// The value that a launch gives it, from the bytes of the parameter's argument.
    #[inline]
    pub fn value(&self, argument: &[u8]) -> Option<u64> {
        argument.get(self.offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// What `value` means, given that it points to no declared memory.
    pub fn undeclared(&self, value: u64) -> Undeclared {
        let is_small = value.cast_signed().unsigned_abs() < MIN_ADDRESS;
        match self.role {
            Role::Index => Undeclared::Nothing,
            _ if !is_small => Undeclared::Address,
            Role::Base if value != 0 => Undeclared::Address,
            _ if self.access_if_offset == Access::NONE => Undeclared::Nothing,
            _ => Undeclared::OffsetOfUnknown(self.access_if_offset),
        }
    }
}

/// A variable of the module that a kernel may touch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VariableUse {
    /// Which variable it is.
    pub id: VariableId,
    /// Its name in the PTX.
    pub name: String,
    /// What may be done to it.
    pub access: Access,
    /// The part of `access` that an instruction is seen to make. The rest only cannot be ruled out.
    pub direct_access: Access,
    /// Whether it is in constant memory.
    pub is_constant: bool,
    /// Whether it can be found by its name, which one that is declared inside a function cannot.
    pub is_named: bool,
}

/// A kernel's accesses to memory that cannot be named. `Display` gives the first one's cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unknown {
    /// What they may do.
    pub access: Access,
    /// The line of the first in the PTX.
    pub line: u32,
    cause: UnknownCause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum UnknownCause {
    Address,
    Instruction(String),
    /// A call of the function of this name, or through a pointer.
    Call(Option<String>),
    Unreadable(String),
}

impl Unknown {
    fn add(all: &mut Option<Self>, access: Access, line: u32, cause: UnknownCause) {
        all.get_or_insert(Self { access, line, cause }).access |= access;
    }
}

impl Effects {
    /// Works out the effects of a kernel, in time and memory that are linear in the code that it
    /// reaches. A kernel whose code cannot be read may do anything.
    pub fn of(module: &Module, kernel: FunctionId) -> Self {
        let inference = Inference::new(module, kernel);
        let sizes = module[kernel].parameters.iter().map(|parameter| parameter.size);
        if sizes.fold(0, u64::saturating_add) > MAX_PARAMETER_BYTES {
            let problem = format!("its parameters have over {MAX_PARAMETER_BYTES} bytes");
            return inference.of_unreadable(0, problem);
        }
        match module.reachable_bodies(kernel) {
            Ok(bodies) if bodies[0].1.instructions.iter().all(|it| it.opcode == "ret") => {
                inference.of_signature()
            }
            Ok(bodies) => inference.of_scan(&Scan::new(module, &bodies)),
            Err(error) => inference.of_unreadable(error.line(), error.to_string()),
        }
    }

    /// Whether the code may take a parameter's value as a pointer, and not only as an index.
    pub fn is_followed(&self, parameter: usize) -> bool {
        self.unknown.is_some()
            || self.addresses.iter().any(|it| it.parameter == parameter && it.role.may_be_base())
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.read, self.write) {
            (false, false) => "not touched",
            (true, false) => "read",
            (false, true) => "written",
            (true, true) => "read and written",
        })
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let deed = match &self.cause {
            UnknownCause::Unreadable(problem) => {
                return write!(f, "its code cannot be read: {problem}");
            }
            UnknownCause::Address => "uses an address of unknown origin".to_owned(),
            UnknownCause::Instruction(name) => format!("has `{name}`, which may touch any memory"),
            UnknownCause::Call(None) => "calls through a pointer".to_owned(),
            UnknownCause::Call(Some(name)) => {
                format!("calls `{}`, which is in another module", readable_name(name))
            }
        };
        write!(f, "line {} of its PTX {deed}", self.line)
    }
}

impl fmt::Display for Effects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Parameter { kind, access, .. }) in self.parameters.iter().enumerate() {
            let kind = match kind {
                ParameterKind::Pointer => "a pointer",
                ParameterKind::Integer => "an integer",
                ParameterKind::IntegerOrPointer => "an integer or a pointer",
                ParameterKind::Float => "a float",
                ParameterKind::Unknown => "any bytes",
            };
            write!(f, "argument {index}: {kind}")?;
            let is_number = self.parameters[index].kind == ParameterKind::Integer;
            if *access != Access::NONE && !is_number {
                write!(f, ", whose memory may be {access}")?;
            }
            writeln!(f)?;
        }
        for used in self.addresses.iter().filter(|used| used.access_if_offset != Access::NONE) {
            let AddressUse { parameter, access_if_offset: access, .. } = used;
            writeln!(
                f,
                "other memory: may be {access}, if argument {parameter} is only an offset"
            )?;
        }
        for VariableUse { name, access, .. } in &self.variables {
            writeln!(f, "variable {}: may be {access}", readable_name(name))?;
        }
        if let Some(unknown) = &self.unknown {
            writeln!(f, "other memory: may be {}, as {unknown}", unknown.access)?;
        }
        if self.needs_cooperative_launch {
            writeln!(f, "launches: cooperative")?;
        }
        if !self.has_code {
            writeln!(f, "code: none, so its accesses are not known")?;
        }
        Ok(())
    }
}
