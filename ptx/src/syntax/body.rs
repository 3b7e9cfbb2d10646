//! The body of a function: its registers, its variables and its instructions.

use super::{Constant, Space, Symbol, Type, Variable};

/// The body of a function, with its nested blocks flattened. It borrows from the module's text.
#[derive(Clone, Debug, Default)]
pub struct Body<'a> {
    /// The type of each [`Register`]. Registers are numbered as they are first used, and a vector
    /// register is one register for each of its components.
    pub registers: Vec<Type>,
    /// Its variables in the `.param`, `.local` and `.shared` spaces, which [`Symbol::InBody`]
    /// names. Its own parameters and results are among them.
    pub variables: Vec<Variable>,
    /// What stands for each of the function's parameters: a symbol, a register or a vector.
    pub parameters: Vec<Operand<'a>>,
    /// What stands for each of the function's results.
    pub results: Vec<Operand<'a>>,
    /// Its instructions, in order.
    pub instructions: Vec<Instruction<'a>>,
    /// For each [`Label`], the index of the instruction that follows it. That may be one past the
    /// last instruction.
    pub labels: Vec<usize>,
    /// The lists that [`Operand::Targets`] names. That of a `.branchtargets` has its labels, and
    /// that of a `.calltargets` or a `.callprototype` is empty.
    pub targets: Vec<Vec<Label>>,
    /// The calls that [`SourceLine::inlined_at`] names. Each comes after the one that it is in.
    pub inlined_calls: Vec<SourceLine>,
}

/// The index of one of [`Body::registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register(pub usize);

/// The index of one of [`Body::labels`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub usize);

/// One instruction, such as `@%p ld.global.f32 %f, [%rd+4];`.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction<'a> {
    /// The predicate that it runs under.
    pub guard: Option<Guard>,
    /// Its first word, such as `ld`.
    pub opcode: &'a str,
    /// The words after that, each with its dot, such as `.global` and `.f32`.
    pub modifiers: Vec<&'a str>,
    /// Its operands, in order.
    pub operands: Vec<Operand<'a>>,
    /// Its line in the PTX, counted from 1.
    pub line: u32,
    /// The source line that it was compiled from, if a `.loc` says.
    pub source: Option<SourceLine>,
}

/// The `@%p` or `@!%p` before an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// The predicate.
    pub register: Register,
    /// The value of the predicate for which the instruction runs.
    pub runs_if: bool,
}

/// A line of one of [`Module::files`](super::Module::files).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceLine {
    /// The file's number.
    pub file: u32,
    /// The line, counted from 1.
    pub line: u32,
    /// The call that it was inlined into, as an index of [`Body::inlined_calls`].
    pub inlined_at: Option<usize>,
}

/// One operand of an instruction.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    /// `%r1`.
    Register(Register),
    /// `!%p1`.
    Not(Register),
    /// `-%r1` or `%r1.b0`, which only the video instructions take.
    Part {
        /// The register.
        register: Register,
        /// What selects its bytes or halves, such as `.b0` or `.h10`.
        selector: Option<&'a str>,
        /// Whether a minus comes before it.
        is_negated: bool,
    },
    /// `%r1+4`.
    Sum {
        /// The register.
        register: Register,
        /// What is added to it.
        offset: i64,
    },
    /// A name that starts with `%` and is not declared, such as `%tid.x` or `%clock`.
    Special {
        /// The name, with its `%`.
        name: &'a str,
        /// What follows it, such as `.x`.
        component: Option<&'a str>,
    },
    /// A number.
    Constant(Constant),
    /// The address of a variable or a function, as in `table`, `table+8` or `table[2]`.
    Symbol {
        /// What is named.
        symbol: Symbol,
        /// The bytes that are added to its address.
        offset: i64,
    },
    /// `[%rd1+4]`.
    Memory(Address),
    /// `[image, {%x, %y}]`: a texture, a surface or a tensor map, and a place in it.
    Coordinates(Vec<Operand<'a>>),
    /// `{%r1, %r2}`, or a vector register.
    Vector(Vec<Operand<'a>>),
    /// `%r1|%p1`: two destinations.
    Pair(Box<[Operand<'a>; 2]>),
    /// `(a, b)`: the arguments or the results of a call.
    List(Vec<Operand<'a>>),
    /// `_`: a result that is thrown away.
    Sink,
    /// Where a branch goes.
    Label(Label),
    /// The index of one of [`Body::targets`].
    Targets(usize),
}

/// What stands between the brackets of a memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// What the offset is added to.
    pub base: Base,
    /// The offset in bytes.
    pub offset: i64,
}

/// The part of an [`Address`] that is not a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The value of a register.
    Register(Register),
    /// The address of a variable.
    Symbol(Symbol),
    /// Nothing: the offset is the whole address.
    Zero,
}

impl Instruction<'_> {
    /// Whether it has this modifier, which is given with its dot.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// The state spaces among its modifiers, in order. A generic access has none.
    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        self.modifiers.iter().filter_map(|modifier| Space::from_name(modifier))
    }

    /// The types among its modifiers, in order.
    pub fn types(&self) -> impl Iterator<Item = Type> {
        self.modifiers.iter().filter_map(|modifier| Type::from_name(modifier))
    }

    /// The variables and the functions that its operands name.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        let operands = self.operands.iter().flat_map(Operand::elements);
        operands.filter_map(|operand| match operand.address()?.base {
            Base::Symbol(symbol) => Some(symbol),
            Base::Register(_) | Base::Zero => None,
        })
    }
}

impl Operand<'_> {
    /// The address that it gives where one is expected. `table[2]` needs no brackets around it.
    pub fn address(&self) -> Option<Address> {
        match *self {
            Self::Memory(address) => Some(address),
            Self::Symbol { symbol, offset } => Some(Address { base: Base::Symbol(symbol), offset }),
            _ => None,
        }
    }

    /// The operands that it groups, or else itself.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::Coordinates(all) | Self::Vector(all) | Self::List(all) => all,
            Self::Pair(both) => &both[..],
            _ => std::slice::from_ref(self),
        }
    }
}
