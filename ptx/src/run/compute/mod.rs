//! What each register-to-register instruction computes.
//!
//! [`decode`] reads an instruction's modifiers once, and gives an [`Operation`] that has no
//! decisions left to make. A common form is a loop over whole rows, which the compiler vectorises.
//! A rare form is a plain function of one lane's values. Both are built in [`lanes`].
//!
//! Where the ISA leaves a result open, as for NaNs and division by zero, the result is that of an
//! H200, which is of sm_90. The `ptx-recordings` package holds each form to what that GPU computes.

mod atomic;
mod bits;
mod compare;
mod convert;
mod decoder;
mod float;
mod integer;
mod lanes;
mod logic;
mod matrix;
mod moves;
mod operation;
mod video;
mod warp;

pub(crate) use atomic::Combine;
pub(crate) use decoder::{Decoded, refuse};
pub(crate) use matrix::Fragment;
pub(crate) use operation::{Members, Operation, Slots, Unsupported};

use crate::syntax::{Instruction, Type};
use decoder::Decoder;

/// Decodes an instruction that reads and writes only registers. Its guard is left to the caller.
///
/// It gives `None` for any other instruction, such as `ld`, `cvta`, `bar` or `wmma.load`, and for
/// one that it has never heard of. It then has asked for no slot.
pub(crate) fn decode(
    instruction: &Instruction<'_>,
    slots: &mut impl Slots,
) -> Decoded<Option<Operation>> {
    let Some(decode) = decoder_of(instruction) else { return Ok(None) };
    Decoder::run(instruction, slots, decode).map(Some)
}

fn decoder_of(instruction: &Instruction<'_>) -> Option<fn(&mut Decoder<'_>) -> Decoded> {
    let is_float = instruction.types().any(Type::is_float);
    Some(match instruction.opcode {
        "div" if instruction.has(".approx") || instruction.has(".full") => float::approximate,
        "rcp" | "sqrt" if instruction.has(".approx") => float::approximate,
        "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => float::approximate,
        "add" | "sub" | "mul" | "mad" | "div" if is_float => float::arithmetic,
        "fma" | "rcp" | "sqrt" => float::arithmetic,
        "min" | "max" if is_float => float::min_or_max,
        "abs" | "neg" if is_float => float::abs_or_neg,
        "copysign" => float::copysign,
        "testp" => float::testp,

        "add" | "sub" | "mad" if instruction.has(".cc") => integer::with_carry,
        "addc" | "subc" | "madc" => integer::with_carry,
        "add" | "sub" => integer::add_or_sub,
        "mul" | "mad" => integer::multiply,
        "mul24" | "mad24" => integer::multiply_24_bits,
        "div" | "rem" => integer::divide,
        "min" | "max" => integer::min_or_max,
        "abs" | "neg" => integer::abs_or_neg,
        "sad" => integer::sad,
        "dp4a" | "dp2a" => integer::dot_product,

        "and" | "or" | "xor" => logic::and_or_xor,
        "not" | "cnot" => logic::not,
        "lop3" => logic::lop3,
        "shl" | "shr" => logic::shift,
        "shf" => logic::funnel_shift,

        "popc" | "clz" => bits::count,
        "brev" => bits::brev,
        "bfind" => bits::bfind,
        "fns" => bits::fns,
        "bfe" => bits::bfe,
        "bfi" => bits::bfi,
        "bmsk" => bits::bmsk,
        "szext" => bits::szext,
        "prmt" => bits::prmt,

        "vadd" | "vsub" | "vabsdiff" | "vmin" | "vmax" | "vshl" | "vshr" | "vset" => video::scalar,
        "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" => video::packed,
        "vadd4" | "vsub4" | "vavrg4" | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => video::packed,
        "vmad" => video::vmad,

        "setp" => compare::setp,
        "set" => compare::set,
        "mov" => moves::mov,
        "selp" => moves::selp,
        "slct" => moves::slct,
        "cvt" if instruction.has(".pack") => convert::pack,
        "cvt" => convert::cvt,

        "shfl" => warp::shfl,
        "vote" => warp::vote,
        "match" => warp::match_values,
        "redux" => warp::redux,
        "elect" => warp::elect,
        "activemask" => warp::activemask,
        "movmatrix" => warp::movmatrix,
        "mma" => matrix::multiply,
        "wmma" if instruction.has(".mma") => matrix::multiply,
        _ => return None,
    })
}
