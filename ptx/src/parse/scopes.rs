//! What the names in a function's body stand for.

use std::collections::HashMap;

use super::cursor::{MAX_NESTING, Parsed, SyntaxError};
use super::declaration::Head;
use super::lexer::Token;
use crate::syntax::{Label, Operand, Register, Type};

/// A declaration such as `.reg .b32 %r<100>`. Its registers are made as they are first used, so a
/// large count costs nothing.
#[derive(Clone, Copy, Debug)]
struct Family {
    head: Head,
    count: u64,
}

/// The names that one pair of braces declares.
#[derive(Debug, Default)]
struct Scope<'a> {
    meanings: HashMap<&'a str, Operand<'a>>,
    /// The families, by what their names start with.
    families: HashMap<&'a str, Family>,
    /// The index of the instruction that follows each label.
    labels: HashMap<&'a str, usize>,
    /// The branches, in it or in the blocks that it holds, whose labels have not been looked for.
    branches: Vec<(Label, Token<'a>)>,
}

/// The blocks that enclose the statement being read, from the outermost.
#[derive(Debug, Default)]
pub(super) struct Scopes<'a> {
    open: Vec<Scope<'a>>,
    /// The type of each register that was made.
    pub(super) registers: Vec<Type>,
    /// Where each branch goes, once its label is found.
    pub(super) labels: Vec<usize>,
}

impl<'a> Scopes<'a> {
    /// Enters a block. Returns `false` if that is nested too deeply.
    #[must_use]
    pub(super) fn open(&mut self) -> bool {
        self.open.push(Scope::default());
        self.open.len() <= MAX_NESTING
    }

    /// Leaves a block. Its labels are all known now, so its branches can be resolved.
    pub(super) fn close(&mut self) -> Parsed<()> {
        let Some(scope) = self.open.pop() else { return Ok(()) };
        for (label, name) in scope.branches {
            match (scope.labels.get(name.text), self.open.last_mut()) {
                (Some(&instruction), _) => self.labels[label.0] = instruction,
                (None, Some(outer)) => outer.branches.push((label, name)),
                (None, None) => {
                    let problem = format!("there is no label {}", name.text);
                    return Err(SyntaxError::new(name.line, problem));
                }
            }
        }
        Ok(())
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.open.last_mut().expect("a body's braces match, so its outermost block is open")
    }

    pub(super) fn declare(&mut self, name: &'a str, meaning: Operand<'a>) {
        self.innermost().meanings.insert(name, meaning);
    }

    pub(super) fn declare_family(&mut self, prefix: &'a str, head: Head, count: u64) {
        self.innermost().families.insert(prefix, Family { head, count });
    }

    pub(super) fn declare_label(&mut self, name: &'a str, instruction: usize) {
        self.innermost().labels.insert(name, instruction);
    }

    /// Makes a scalar register, or the components of a vector register.
    pub(super) fn new_registers(&mut self, element: Type, components: u64) -> Operand<'a> {
        let first = self.registers.len();
        self.registers.resize(first + components as usize, element);
        let registers = (first..self.registers.len()).map(Register).map(Operand::Register);
        match components {
            1 => Operand::Register(Register(first)),
            _ => Operand::Vector(registers.collect()),
        }
    }

    /// The label that a branch names, which may be declared further on.
    pub(super) fn branch_to(&mut self, name: Token<'a>) -> Label {
        let label = Label(self.labels.len());
        self.labels.push(usize::MAX);
        self.innermost().branches.push((label, name));
        label
    }

    pub(super) fn lookup(&mut self, name: &'a str) -> Option<Operand<'a>> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number: Option<u64> = name[prefix.len()..].parse().ok();
        for depth in (0..self.open.len()).rev() {
            let scope = &self.open[depth];
            if let Some(meaning) = scope.meanings.get(name) {
                return Some(meaning.clone());
            }
            if let Some(&family) = scope.families.get(prefix)
                && number.is_some_and(|number| number < family.count)
            {
                let meaning = self.new_registers(family.head.element, family.head.components);
                self.open[depth].meanings.insert(name, meaning.clone());
                return Some(meaning);
            }
        }
        None
    }
}
