//! Decodes branches, calls and barriers.

use std::sync::Arc;

use super::operands::Operands;
use super::{allow_only, exactly};
use crate::reach;
use crate::run::code::{
    Action, Barrier, Call, Callee, Collective, CollectiveWork, Control, Effect, Reduced, Reduction,
};
use crate::run::compute::{Decoded, Members, Slots, refuse};
use crate::syntax::{Instruction, Operand, Type};

pub(super) fn jump(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Action> {
    allow_only(instruction, &[&[".uni", ".idx"]])?;
    let control = match (instruction.opcode, &instruction.operands[..]) {
        ("bra", [Operand::Label(label)]) => return Ok(Action::Branch(label.0)),
        ("brx", [index, Operand::Targets(list)]) => Control::BranchByIndex {
            index: operands.source(index, Type::U32)?,
            targets: Arc::new([*list]),
        },
        ("call", _) => Control::Call(call(instruction, operands)?),
        ("ret", []) => Control::Return,
        ("exit", []) => Control::Exit,
        _ => return refuse("its operands are malformed"),
    };
    Ok(control.into())
}

fn call(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Call> {
    let Some(reach::Call { results, callee, arguments }) = reach::Call::of(instruction) else {
        return refuse("its operands are malformed");
    };
    let pointer = instruction.operands.iter().find(|it| matches!(it, Operand::Register(_)));
    let callee = match (callee, pointer) {
        (Some(function), _) => Callee::Direct(function),
        (None, Some(pointer)) => Callee::Indirect(operands.source(pointer, Type::U64)?),
        (None, None) => return refuse("it needs a function to call"),
    };
    let mut call = Call { callee, arguments: Vec::new(), results: Vec::new() };
    for argument in arguments {
        call.arguments.push(operands.passed(argument, false)?);
    }
    for result in results {
        call.results.push(operands.passed(result, true)?);
    }
    Ok(call)
}

pub(super) fn barrier(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Action> {
    if instruction.has(".warp") {
        let [members] = exactly(instruction)?;
        let members = Members::InRow(operands.source(members, Type::B32)?);
        return Ok(Collective { members, work: CollectiveWork::Meet }.into());
    }
    if instruction.has(".cluster") {
        let known =
            [".cluster", ".arrive", ".wait", ".aligned", ".release", ".acquire", ".relaxed"];
        allow_only(instruction, &[&known])?;
        let waits = instruction.has(".wait");
        return Ok(if waits {
            Control::WaitForCluster.into()
        } else {
            Effect::ArriveInCluster.into()
        });
    }
    let known = [".cta", ".sync", ".arrive", ".red", ".aligned", ".popc", ".and", ".or"];
    allow_only(instruction, &[&known])?;
    let (reduction, rest) = match &instruction.operands[..] {
        [result, rest @ .., vote] if instruction.has(".red") => {
            let result = if instruction.has(".popc") {
                Reduced::Count(operands.destination(result, Type::U32)?)
            } else if instruction.has(".and") {
                Reduced::All(operands.destination_predicate(result)?)
            } else {
                Reduced::Any(operands.destination_predicate(result)?)
            };
            (Some(Reduction { vote: operands.condition(vote)?, result }), rest)
        }
        all => (None, all),
    };
    let (number, threads) = match rest {
        [number] => (number, None),
        [number, threads] => (number, Some(operands.source(threads, Type::U32)?)),
        _ => return refuse("it needs a barrier's number, and may have a count of threads"),
    };
    let number = operands.source(number, Type::U32)?;
    let waits = !instruction.has(".arrive");
    Ok(Control::Barrier(Barrier { number, threads, waits, reduction }).into())
}
