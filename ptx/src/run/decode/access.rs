//! Decodes the instructions that touch memory, or that work on addresses.

use super::operands::Operands;
use super::{allow_only, exactly};
use crate::run::address::Storage;
use crate::run::code::{
    AsyncCopy, Atomic, AtomicElement, Effect, MAX_ACCESS, MbarrierOperation, Pointer, Transfer,
};
use crate::run::compute::{Combine, Decoded, Slots, refuse};
use crate::run::registers::Condition;
use crate::syntax::{Instruction, Operand, Space, Type};

/// The modifiers that let threads communicate through an access.
const STRONG: &[&str] = &[".volatile", ".relaxed", ".acquire", ".release", ".acq_rel", ".mmio"];
const SCOPES: &[&str] = &[".weak", ".cta", ".cluster", ".gpu", ".sys"];
const CACHE_HINTS: &[&str] =
    &[".nc", ".ca", ".cg", ".cs", ".lu", ".cv", ".wb", ".wt", ".L1::", ".L2::"];
const VECTORS: &[&str] = &[".v2", ".v4", ".v8"];

fn data_type(instruction: &Instruction<'_>) -> Decoded<Type> {
    match instruction.types().next() {
        None | Some(Type::Pred | Type::Opaque) => refuse("it needs a type of data"),
        Some(found) => Ok(found),
    }
}

/// The elements of an operand, of which there must be as many as the modifiers say.
fn elements<'o, 'a>(
    instruction: &Instruction<'_>,
    operand: &'o Operand<'a>,
    element: Type,
) -> Decoded<&'o [Operand<'a>]> {
    let vector = VECTORS.iter().position(|vector| instruction.has(vector));
    let count = vector.map_or(1, |position| 2 << position);
    if operand.elements().len() != count {
        return refuse(format!("it needs {count} elements in an operand"));
    }
    if count * element.size() as usize > MAX_ACCESS {
        return refuse("its vector is too large");
    }
    Ok(operand.elements())
}

/// A load or a store that has no registers yet.
fn transfer(
    instruction: &Instruction<'_>,
    address: &Operand<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Transfer> {
    allow_only(instruction, &[STRONG, SCOPES, CACHE_HINTS, VECTORS])?;
    let element = data_type(instruction)?;
    Ok(Transfer {
        address: operands.pointer(address, instruction.spaces().next())?,
        values: Vec::new(),
        element_bytes: element.size() as usize,
        is_signed: element.is_signed(),
        // Code from before memory orders polls with loads that skip the first cache.
        is_strong: STRONG.iter().chain(&[".cv"]).any(|modifier| instruction.has(modifier)),
        may_be_padding: false,
    })
}

pub(super) fn load(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Effect> {
    let ([results, address] | [results, address, _]) = &instruction.operands[..] else {
        return refuse("it needs a result and an address");
    };
    let mut load = transfer(instruction, address, operands)?;
    load.may_be_padding = operands.padding.may_be_read_by(instruction);
    let element = data_type(instruction)?;
    for result in elements(instruction, results, element)? {
        load.values.push(Some(operands.result(result, element)?));
    }
    if let [Some(result)] = load.values[..]
        && load.address.storage == Some(Storage::Private)
        && u64::from(result.rows) * 4 == element.size()
        && let Some(offset) = operands.kernel_parameter(address, element.size())
    {
        return Ok(Effect::LoadParameter { result, offset });
    }
    Ok(Effect::Load(load))
}

pub(super) fn store(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Effect> {
    let ([address, values] | [address, values, _]) = &instruction.operands[..] else {
        return refuse("it needs an address and a value");
    };
    let mut store = transfer(instruction, address, operands)?;
    let element = data_type(instruction)?;
    for value in elements(instruction, values, element)? {
        store.values.push(match value {
            Operand::Sink => None,
            _ => Some(operands.value(value, element)?),
        });
    }
    Ok(Effect::Store(store))
}

pub(super) fn atomic(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Effect> {
    let operators =
        [".add", ".inc", ".dec", ".min", ".max", ".and", ".or", ".xor", ".exch", ".cas", ".noftz"];
    allow_only(instruction, &[STRONG, SCOPES, CACHE_HINTS, VECTORS, &operators])?;
    let combine = Combine::decode(instruction)?;
    let element = data_type(instruction)?;
    let (results, rest) = match &instruction.operands[..] {
        [results, rest @ ..] if instruction.opcode == "atom" => (Some(results), rest),
        all => (None, all),
    };
    let [address, firsts, rest @ ..] = rest else {
        return refuse("it needs an address and a value");
    };
    let second = match rest.first() {
        _ if !combine.has_second_operand() => None,
        Some(second) => Some(operands.value(second, element)?),
        None => return refuse("it needs a value to compare and a value to store"),
    };
    let results = match results {
        None | Some(Operand::Sink) => &[],
        Some(results) => elements(instruction, results, element)?,
    };
    let mut all = Vec::new();
    for (index, first) in elements(instruction, firsts, element)?.iter().enumerate() {
        let result = results.get(index).map(|result| operands.result(result, element));
        let first = operands.value(first, element)?;
        all.push(AtomicElement { result: result.transpose()?, first, second });
    }
    let ordering = [".exch", ".cas", ".acquire", ".release", ".acq_rel"];
    Ok(Effect::Atomic(Atomic {
        address: operands.pointer(address, instruction.spaces().next())?,
        combine,
        elements: all,
        synchronizes: ordering.iter().any(|modifier| instruction.has(modifier)),
        overwrites: instruction.has(".exch"),
    }))
}

fn space(instruction: &Instruction<'_>) -> Decoded<Space> {
    instruction.spaces().next().map_or_else(|| refuse("it needs a state space"), Ok)
}

pub(super) fn convert_address(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Effect> {
    allow_only(instruction, &[&[".to"]])?;
    let [result, address] = exactly(instruction)?;
    let window = Storage::of_space(space(instruction)?).window();
    let change = if instruction.has(".to") { window.wrapping_neg() } else { window };
    let address = operands.number(address)?;
    Ok(Effect::Offset {
        result: operands.result(result, data_type(instruction)?)?,
        base: Pointer { offset: address.offset.wrapping_add(change), ..address },
    })
}

pub(super) fn is_in_space(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Effect> {
    let [result, address] = exactly(instruction)?;
    Ok(Effect::IsInSpace {
        result: operands.destination_predicate(result)?,
        address: operands.number(address)?,
        space: space(instruction)?,
    })
}

pub(super) fn stack(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Effect> {
    let width = data_type(instruction)?;
    Ok(match (instruction.opcode, &instruction.operands[..]) {
        ("alloca", [result, bytes, rest @ ..]) => Effect::Alloca {
            result: operands.result(result, width)?,
            bytes: operands.number(bytes)?,
            align: rest.first().map_or(Ok(8), integer)?,
        },
        ("stacksave", [result]) => Effect::SaveStack { result: operands.result(result, width)? },
        ("stackrestore", [top]) => Effect::RestoreStack { top: operands.source(top, width)? },
        _ => return refuse("its operands are malformed"),
    })
}

fn integer(operand: &Operand<'_>) -> Decoded<u64> {
    match operand {
        Operand::Constant(constant) => constant.integer(),
        _ => None,
    }
    .map_or_else(|| refuse("it needs an integer constant"), Ok)
}

pub(super) fn copy(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Effect> {
    match instruction.modifiers[..] {
        [".async", ".commit_group"] => Ok(Effect::CommitCopies),
        [".async", ".wait_all"] => Ok(Effect::AwaitCopies { groups_left: None }),
        [".async", ".wait_group"] => {
            let [groups] = exactly(instruction)?;
            Ok(Effect::AwaitCopies { groups_left: Some(integer(groups)?) })
        }
        [".async", ".mbarrier", ".arrive", ..] => {
            let [address] = exactly(instruction)?;
            Ok(Effect::Mbarrier {
                address: operands.pointer(address, instruction.spaces().next())?,
                operation: MbarrierOperation::ArriveAfterCopies {
                    counts: instruction.has(".noinc"),
                },
            })
        }
        [".async", ".bulk", ".prefetch", ".L2", ".global", ..] => Ok(Effect::Nothing),
        [".async", ".ca" | ".cg", ..] => async_copy(instruction, operands),
        _ => refuse("it is not implemented"),
    }
}

fn async_copy(instruction: &Instruction<'_>, operands: &mut Operands<'_>) -> Decoded<Effect> {
    allow_only(instruction, &[&[".async"], CACHE_HINTS])?;
    let [to, from, size, rest @ ..] = &instruction.operands[..] else {
        return refuse("it needs two addresses and a size");
    };
    let bytes @ (4 | 8 | 16) = integer(size)? else {
        return refuse("its size must be 4, 8 or 16");
    };
    let mut copy = AsyncCopy {
        to: operands.pointer(to, Some(Space::Shared))?,
        from: operands.pointer(from, Some(Space::Global))?,
        bytes: bytes as usize,
        bytes_read: operands.constant(bytes.into(), 1),
        ignores_source: Condition::FALSE,
    };
    // A cache policy is the last operand.
    if rest.len() > usize::from(instruction.has(".L2::cache_hint")) {
        match rest[0] {
            Operand::Register(register) | Operand::Not(register)
                if operands.type_of(register) == Type::Pred =>
            {
                copy.ignores_source = operands.condition(&rest[0])?;
            }
            _ => copy.bytes_read = operands.source(&rest[0], Type::U32)?,
        }
    }
    Ok(Effect::CopyAsync(copy))
}

pub(super) fn mbarrier(
    instruction: &Instruction<'_>,
    operands: &mut Operands<'_>,
) -> Decoded<Effect> {
    let verbs = [".init", ".inval", ".arrive", ".arrive_drop", ".test_wait", ".try_wait"];
    allow_only(instruction, &[&verbs, &[".parity", ".noComplete"], STRONG, SCOPES])?;
    let verb = instruction.modifiers.first().copied().unwrap_or_default();
    let (address, operation) = match (verb, &instruction.operands[..]) {
        (".init", [address, count]) => {
            (address, MbarrierOperation::Initialize { count: operands.source(count, Type::U32)? })
        }
        (".inval", [address]) => (address, MbarrierOperation::Invalidate),
        (".arrive" | ".arrive_drop", [state, address, rest @ ..]) => {
            let count = match rest.first() {
                Some(count) => operands.source(count, Type::U32)?,
                None => operands.constant(1, 1),
            };
            let state = operands.destination(state, Type::B64)?;
            (address, MbarrierOperation::Arrive { state, count, drops_out: verb == ".arrive_drop" })
        }
        (".test_wait" | ".try_wait", [result, address, phase, ..]) => {
            let result = operands.destination_predicate(result)?;
            (address, MbarrierOperation::Test { result, phase: operands.source(phase, Type::U32)? })
        }
        _ => return refuse("its operands are malformed"),
    };
    let address = operands.pointer(address, instruction.spaces().next())?;
    Ok(Effect::Mbarrier { address, operation })
}
