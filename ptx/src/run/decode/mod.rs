//! Turns the body of a function into [`Code`].
//!
//! Decoding an instruction never fails. One that is malformed or not implemented becomes a step
//! that faults when a thread reaches it.

mod access;
mod collective;
mod control;
mod operands;
mod order;
mod padding;
mod speculation;

use std::sync::Arc;

use self::operands::Operands;
use super::code::{Action, Code, Control, Effect, Passed, Step};
use super::compute::{self, Decoded, Slots, Unsupported, refuse};
use super::registers::{ALL_LANES, Condition};
use crate::syntax::{FunctionId, Instruction, Module, Operand, Space, Type};

/// The most bytes of an instruction's name that a message quotes.
const QUOTED: usize = 120;

/// Decodes one function.
///
/// # Errors
///
/// If its body is not PTX, or it takes a parameter of a kind that cannot be passed.
pub(super) fn function(module: &Module, function: FunctionId) -> Result<Code, String> {
    let mut body = module.body(function).map_err(|error| error.to_string())?;
    speculation::guard_hoisted_loads(&mut body);
    let mut operands = Operands::new(module, function, &body);
    let mut steps = Vec::new();
    let mut sources = Vec::new();
    // The index of each instruction's first step.
    let mut starts = Vec::new();
    for instruction in &body.instructions {
        starts.push(steps.len());
        let line = instruction.line;
        let (guard, action) = guarded_action(instruction, &mut operands);
        for effect in operands.preparations.drain(..) {
            steps.push(Step { action: effect.into(), guard: Condition::TRUE, rank: 0, line });
        }
        steps.push(Step { action, guard, rank: 0, line });
        sources.extend(instruction.source.map(|source| (line, source)));
    }
    starts.push(steps.len());
    let line = steps.last().map_or(0, |step| step.line);
    steps.push(Step { action: Control::Return.into(), guard: Condition::TRUE, rank: 0, line });
    resolve_branches(&mut steps, &operands, &starts);
    order::assign_ranks(&mut steps);

    let mut passed = |list: &[Operand<'_>]| -> Result<Vec<Passed>, String> {
        let all: Decoded<_> = list.iter().map(|each| operands.passed(each, true)).collect();
        all.map_err(|_| "a predicate cannot be passed to it or from it".to_owned())
    };
    let is_kernel = module[function].is_kernel;
    let parameters = if is_kernel { Vec::new() } else { passed(&body.parameters)? };
    let results = passed(&body.results)?;
    let layout = operands.layout;
    Ok(Code {
        function,
        steps,
        sources,
        layout,
        parameters,
        results,
        inlined_calls: body.inlined_calls,
        variables: body.variables,
    })
}

/// Until now a branch holds its label, and a `brx` the index of its list. Gives them their steps.
fn resolve_branches(steps: &mut [Step], operands: &Operands<'_>, starts: &[usize]) {
    let step_of = |label: usize| starts[operands.body.labels[label]];
    let mut lists: Vec<Arc<[usize]>> = Vec::new();
    for labels in &operands.body.targets {
        lists.push(labels.iter().map(|label| step_of(label.0)).collect());
    }
    for step in steps {
        match &mut step.action {
            Action::Branch(target) => *target = step_of(*target),
            Action::Control(control) => {
                if let Control::BranchByIndex { targets, .. } = &mut **control {
                    *targets = lists[targets[0]].clone();
                }
            }
            _ => {}
        }
    }
}

fn guarded_action(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> (Condition, Action) {
    let guard = match instruction.guard {
        None => Ok(Condition::TRUE),
        Some(guard) => operands.predicate(guard.register).map(|predicate| Condition {
            predicate,
            flip: if guard.runs_if { 0 } else { ALL_LANES },
        }),
    };
    let action = guard.clone().and_then(|_| action(instruction, operands));
    let action = action.unwrap_or_else(|Unsupported(reason)| {
        let name: String = form(instruction).chars().take(QUOTED).collect();
        let text = format!("`{name}` cannot be interpreted, as {reason}; give the kernel a twin");
        Effect::Unsupported(text).into()
    });
    (guard.unwrap_or(Condition::TRUE), action)
}

/// An instruction's opcode and modifiers, as they are written.
fn form(instruction: &Instruction<'_>) -> String {
    instruction.opcode.to_owned() + &instruction.modifiers.concat()
}

fn action(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Action> {
    if let Some(operation) = compute::decode(instruction, operands)? {
        return collective::computation(instruction, operation, operands);
    }
    let effect = match instruction.opcode {
        "bra" | "brx" | "call" | "ret" | "exit" => return control::jump(instruction, operands),
        "bar" | "barrier" => return control::barrier(instruction, operands),
        "ldmatrix" | "stmatrix" => return collective::matrix_rows(instruction, operands),
        "wmma" => return collective::tile(instruction, operands),
        "ld" | "ldu" => access::load(instruction, operands)?,
        "st" => access::store(instruction, operands)?,
        "atom" | "red" => access::atomic(instruction, operands)?,
        "cvta" => access::convert_address(instruction, operands)?,
        "isspacep" => access::is_in_space(instruction, operands)?,
        "alloca" | "stacksave" | "stackrestore" => access::stack(instruction, operands)?,
        "cp" => access::copy(instruction, operands)?,
        "mbarrier" => access::mbarrier(instruction, operands)?,
        "membar" | "fence" => Effect::Fence,
        "trap" | "brkpt" => Effect::Trap,
        "nanosleep" => {
            let [time] = exactly(instruction)?;
            Effect::Sleep { nanoseconds: operands.source(time, Type::U32)? }
        }
        // A cache policy is only ever a hint, so any value will do.
        "createpolicy" => Effect::Nothing,
        // These change when things happen, but not what happens.
        "prefetch" | "prefetchu" | "applypriority" | "discard" | "griddepcontrol" | "pmevent"
        | "setmaxnreg" => Effect::Nothing,
        _ => return refuse("it is not implemented"),
    };
    Ok(effect.into())
}

/// The operands of an instruction that has a fixed number of them.
fn exactly<'i, 'a, const N: usize>(
    instruction: &'i Instruction<'a>,
) -> Decoded<&'i [Operand<'a>; N]> {
    instruction.operands[..].try_into().or_else(|_| refuse(format!("it needs {N} operands")))
}

/// Refuses a modifier that is not one of `known`, nor the start of one of those that end in `::`.
/// A state space and a type are always allowed, but for the shared memory of a cluster.
fn allow_only(instruction: &Instruction<'_>, known: &[&[&str]]) -> Decoded<()> {
    for &modifier in &instruction.modifiers {
        if modifier == ".shared::cluster" {
            return refuse("the shared memory of a cluster is not implemented");
        }
        let matches =
            |&name: &&str| name == modifier || (name.ends_with("::") && modifier.starts_with(name));
        let is_known = known.iter().any(|list| list.iter().any(matches))
            || Type::from_name(modifier).is_some()
            || Space::from_name(modifier).is_some();
        if !is_known {
            let modifier: String = modifier.chars().take(QUOTED).collect();
            return refuse(format!("its modifier {modifier} is not implemented"));
        }
    }
    Ok(())
}
