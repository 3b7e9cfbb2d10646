//! Decodes the instructions that the lanes of a warp run together.

use super::operands::Operands;
use super::{allow_only, exactly, form};
use crate::run::code::{Action, Collective, CollectiveWork, Link, MatrixRows, Portable, Tile};
use crate::run::compute::{self, Decoded, Fragment, Members, Operation, Slots, refuse};
use crate::run::registers::{Predicate, Slot, rows_of};
use crate::syntax::{Instruction, Operand, Register, Type};

/// The action of an operation on registers, which may have to gather lanes first.
pub(super) fn computation(
    instruction: &Instruction<'_>,
    operation: Operation,
    operands: &mut Operands<'_>,
) -> Decoded<Action> {
    let Some(members) = operation.members else { return Ok(Action::Compute(operation)) };
    let mut linker = Linker { operands, rows: Vec::new(), predicates: Vec::new() };
    let Some(linked) = compute::decode(instruction, &mut linker)? else {
        return refuse("it is not implemented");
    };
    let Linker { rows, predicates, .. } = linker;
    let portable = Portable { form: form(instruction), operation: linked, rows, predicates };
    Ok(Collective { members, work: CollectiveWork::Compute { operation, portable } }.into())
}

/// Gives each operand a place of its own, and notes the place that the function has for it.
struct Linker<'o, 'a> {
    operands: &'o mut Operands<'a>,
    rows: Vec<Link<Slot>>,
    predicates: Vec<Link<Predicate>>,
}

impl Linker<'_, '_> {
    fn link_rows(&mut self, first: Slot, value_type: Type, is_result: bool) -> Slot {
        let own = Slot(self.rows.len() as u32);
        for row in 0..rows_of(value_type) {
            self.rows.push(Link { place: first.plus(row), is_result });
        }
        own
    }

    fn link_predicate(&mut self, place: Predicate, is_result: bool) -> Predicate {
        self.predicates.push(Link { place, is_result });
        Predicate(self.predicates.len() as u32 - 1)
    }
}

impl Slots for Linker<'_, '_> {
    fn type_of(&self, register: Register) -> Type {
        self.operands.type_of(register)
    }

    fn source(&mut self, operand: &Operand<'_>, wanted: Type) -> Decoded<Slot> {
        let slot = self.operands.source(operand, wanted)?;
        Ok(self.link_rows(slot, wanted, false))
    }

    fn destination(&mut self, operand: &Operand<'_>, written: Type) -> Decoded<Slot> {
        let slot = self.operands.destination(operand, written)?;
        Ok(self.link_rows(slot, written, true))
    }

    fn source_predicate(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        let predicate = self.operands.source_predicate(operand)?;
        Ok(self.link_predicate(predicate, false))
    }

    fn destination_predicate(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        let predicate = self.operands.destination_predicate(operand)?;
        Ok(self.link_predicate(predicate, true))
    }
}

/// The rows of the registers in a vector that is loaded or stored.
fn rows_of_vector(
    vector: &Operand<'_>,
    element: Type,
    is_store: bool,
    operands: &mut Operands<'_>,
) -> Decoded<Vec<Slot>> {
    let mut rows = Vec::new();
    for register in vector.elements() {
        let slot = if is_store {
            operands.source(register, element)?
        } else {
            operands.destination(register, element)?
        };
        rows.extend((0..rows_of(element)).map(|row| slot.plus(row)));
    }
    Ok(rows)
}

/// Decodes `ldmatrix` or `stmatrix`.
pub(super) fn matrix_rows(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Action> {
    let counts = [".x1", ".x2", ".x4"];
    allow_only(instruction, &[&[".sync", ".aligned", ".m8n8", ".trans"], &counts])?;
    let is_store = instruction.opcode == "stmatrix";
    let [first, second] = exactly(instruction)?;
    let (address, vector) = if is_store { (first, second) } else { (second, first) };
    let registers = rows_of_vector(vector, Type::B32, is_store, operands)?;
    let count = counts.iter().position(|count| instruction.has(count));
    if count.map(|position| 1 << position) != Some(registers.len()) {
        return refuse("it needs one register for each matrix");
    }
    let address = operands.pointer(address, instruction.spaces().next())?;
    let is_transposed = instruction.has(".trans");
    let work = CollectiveWork::Rows(MatrixRows { address, registers, is_transposed, is_store });
    Ok(Collective { members: Members::WholeWarp, work }.into())
}

/// Decodes `wmma.load` or `wmma.store`.
pub(super) fn tile(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Action> {
    let is_store = instruction.has(".store");
    let fragment = Fragment::decode(instruction)?;
    let [first, second, rest @ ..] = &instruction.operands[..] else {
        return refuse("it needs a fragment and an address");
    };
    let (address, vector) = if is_store { (first, second) } else { (second, first) };
    if vector.elements().len() != fragment.registers {
        return refuse(format!("its fragment needs {} registers", fragment.registers));
    }
    let is_row_major = instruction.has(".row");
    let dense_stride = if is_row_major { fragment.columns } else { fragment.rows };
    let stride = match rest.first() {
        Some(stride) => operands.source(stride, Type::U32)?,
        None => operands.constant(dense_stride as u128, 1),
    };
    let element = if fragment.element_bits == 64 { Type::B64 } else { Type::B32 };
    let tile = Tile {
        address: operands.pointer(address, instruction.spaces().next())?,
        stride,
        fragment,
        rows: rows_of_vector(vector, element, is_store, operands)?,
        is_row_major,
        is_store,
    };
    Ok(Collective { members: Members::WholeWarp, work: CollectiveWork::Tile(tile) }.into())
}
