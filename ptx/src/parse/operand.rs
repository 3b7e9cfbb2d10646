//! The operands of instructions.

use super::constant::{self, WARP_SIZE_NAME};
use super::cursor::{Cursor, Parsed};
use super::lexer::Kind;
use super::scopes::Scopes;
use crate::syntax::{Address, Base, Module, Operand, Register, Symbol, Variable};

/// Reads operands, whose names it looks up in a body and then in its module.
pub(super) struct OperandReader<'r, 'a> {
    pub(super) module: &'a Module,
    /// The body's variables so far.
    pub(super) variables: &'r [Variable],
    pub(super) scopes: &'r mut Scopes<'a>,
}

impl<'a> OperandReader<'_, 'a> {
    /// Reads one operand of a `call`, where parentheses make a list rather than an expression.
    pub(super) fn of_call(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Operand<'a>> {
        if cursor.eat("(") {
            self.list(cursor, ")").map(Operand::List)
        } else {
            self.single(cursor)
        }
    }

    pub(super) fn operand(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Operand<'a>> {
        let first = self.single(cursor)?;
        if !cursor.eat("|") {
            return Ok(first);
        }
        Ok(Operand::Pair(Box::new([first, self.single(cursor)?])))
    }

    pub(super) fn register(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Register> {
        match self.scopes.lookup(cursor.token.text) {
            Some(Operand::Register(register)) => {
                cursor.advance();
                Ok(register)
            }
            _ => Err(cursor.expected("a register that was declared")),
        }
    }

    fn single(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Operand<'a>> {
        let is_name = |kind: Kind, text: &str| kind == Kind::Name && text != WARP_SIZE_NAME;
        match cursor.token.text {
            "_" => {
                cursor.advance();
                Ok(Operand::Sink)
            }
            "{" => {
                cursor.advance();
                self.list(cursor, "}").map(Operand::Vector)
            }
            "[" => self.bracketed(cursor),
            "!" if is_name(cursor.second().kind, cursor.second().text) => {
                cursor.advance();
                self.register(cursor).map(Operand::Not)
            }
            "-" if is_name(cursor.second().kind, cursor.second().text) => {
                cursor.advance();
                let register = self.register(cursor)?;
                let selector = cursor.eat_kind(Kind::Directive).map(|token| token.text);
                Ok(Operand::Part { register, selector, is_negated: true })
            }
            text if is_name(cursor.token.kind, text) => self.named(cursor),
            _ => constant::expression(cursor).map(Operand::Constant),
        }
    }

    /// Reads operands with commas between them, and then `close`.
    fn list(&mut self, cursor: &mut Cursor<'a>, close: &str) -> Parsed<Vec<Operand<'a>>> {
        if cursor.eat(close) {
            return Ok(Vec::new());
        }
        let all = cursor.nested(|cursor| cursor.separated(|cursor| self.single(cursor)))?;
        cursor.expect(close)?;
        Ok(all)
    }

    fn bracketed(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Operand<'a>> {
        cursor.expect("[")?;
        let inside = self.list(cursor, "]")?;
        let (base, offset) = match inside[..] {
            [Operand::Register(register)] => (Base::Register(register), 0),
            [Operand::Sum { register, offset }] => (Base::Register(register), offset),
            [Operand::Symbol { symbol, offset }] => (Base::Symbol(symbol), offset),
            [Operand::Constant(constant)] if constant.integer().is_some() => {
                (Base::Zero, constant.integer().unwrap_or_default().cast_signed())
            }
            [_, _, ..] => return Ok(Operand::Coordinates(inside)),
            _ => return Err(cursor.error("expected an address between the brackets")),
        };
        // A load from a variable that several devices share is marked so.
        cursor.eat(".unified");
        Ok(Operand::Memory(Address { base, offset }))
    }

    fn named(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Operand<'a>> {
        let name = cursor.token.text;
        let in_module =
            || Some(Operand::Symbol { symbol: *self.module.symbols.get(name)?, offset: 0 });
        let meaning = self.scopes.lookup(name).or_else(in_module);
        if meaning.is_none() && !name.starts_with('%') {
            return Err(cursor.expected("a name that was declared"));
        }
        cursor.advance();
        let suffix = cursor.eat_kind(Kind::Directive).map(|token| token.text);
        let Some(meaning) = meaning else {
            return Ok(Operand::Special { name, component: suffix });
        };
        Ok(match (meaning, suffix) {
            (Operand::Register(register), None) => match constant::offset(cursor)? {
                0 => Operand::Register(register),
                offset => Operand::Sum { register, offset },
            },
            (Operand::Register(register), selector) => {
                Operand::Part { register, selector, is_negated: false }
            }
            (Operand::Symbol { symbol, .. }, None) => {
                Operand::Symbol { symbol, offset: self.symbol_offset(cursor, symbol)? }
            }
            (whole, None) => whole,
            (vector, Some(suffix)) => {
                let component = component_index(suffix).and_then(|at| vector.elements().get(at));
                let Some(&Operand::Register(register)) = component else {
                    return Err(cursor.error(format!("{name} has no component {suffix}")));
                };
                Operand::Register(register)
            }
        })
    }

    /// Reads what may follow a symbol: an index, an offset or nothing. Returns it in bytes.
    fn symbol_offset(&mut self, cursor: &mut Cursor<'a>, symbol: Symbol) -> Parsed<i64> {
        let variable = match symbol {
            Symbol::Variable(id) => &self.module[id],
            Symbol::InBody(index) => &self.variables[index],
            Symbol::Function(_) => return Ok(0),
        };
        if !cursor.eat("[") {
            return constant::offset(cursor);
        }
        let index = constant::integer(cursor)?;
        cursor.expect("]")?;
        Ok(index.wrapping_mul(variable.element.size().cast_signed()))
    }
}

fn component_index(suffix: &str) -> Option<usize> {
    [[".x", ".r"], [".y", ".g"], [".z", ".b"], [".w", ".a"]]
        .iter()
        .position(|names| names.contains(&suffix))
}
