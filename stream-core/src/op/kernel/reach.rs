//! What a launch counts as touching, from its arguments and from its kernel's code.
//!
//! | The launch has | It counts as |
//! |---|---|
//! | A bare buffer | What the code may do with it. With no code to read, a read and a write. |
//! | `In`, `Out` or `InOut` | That, and whatever more the code may do |
//! | `Indirect` memory | That, and whatever the code may do at addresses of unknown origin |
//! | A variable that the code names | What the code may do with it |
//! | An address in a number or a struct | An access to the declared memory that holds it |
//!
//! A launch that may touch anything else is a [`Barrier`].

use std::ops::Range;

use smallvec::SmallVec;
use stream_core_ptx::effects::{Access, AddressUse, Effects, Undeclared, VariableUse};

use super::Code;
use crate::Result;
use crate::backend::{INLINE_ARGUMENTS, KernelInfo, RawArgument};
use crate::base::Arc;
use crate::memory::{Region, Use, VariableKind};

/// The uses of one launch.
pub(crate) type Uses<'a> = SmallVec<[Use<'a>; INLINE_ARGUMENTS]>;

/// Why a node of a plan runs after all earlier nodes, and before all later ones.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Barrier {
    DeclaresNothing,
    /// It builds a stream's value, which closures use without declaring its memory.
    SetsUp,
    /// The kernel has an access that cannot be named, and the launch declares no indirect memory.
    UnknownAccess,
    /// This argument holds an address that is in none of the declared memory.
    UndeclaredAddress {
        argument: usize,
    },
    /// This argument is an offset from an address of unknown origin.
    OffsetOfUnknown {
        argument: usize,
    },
    /// The kernel uses a variable whose address the driver does not tell.
    UnnamedVariable,
    /// It uses a variable of a module whose code was not read.
    VariableOfUnreadCode,
    /// A kernel that started early could read the constant before this one has written it.
    WritesConstant,
}

impl Barrier {
    /// The reason in words. `effects` are those of the node's kernel.
    pub(crate) fn explain(self, effects: Option<&Effects>) -> String {
        match (self, effects.and_then(|effects| effects.unknown.as_ref())) {
            (Self::DeclaresNothing, _) => "it declares no memory".to_owned(),
            (Self::SetsUp, _) => "it sets up a value of its stream".to_owned(),
            (Self::UnknownAccess, Some(unknown)) => unknown.to_string(),
            (Self::UnknownAccess, None) => "it may touch any memory".to_owned(),
            (Self::UndeclaredAddress { argument }, _) => {
                format!("argument {argument} points to memory that it does not declare")
            }
            (Self::OffsetOfUnknown { argument }, _) => {
                format!("argument {argument} is added to an address of unknown origin")
            }
            (Self::UnnamedVariable, _) => {
                "it uses a variable whose address is not known".to_owned()
            }
            (Self::VariableOfUnreadCode, _) => {
                "it uses a variable of a module that has no PTX to read".to_owned()
            }
            (Self::WritesConstant, _) => "it writes constant memory".to_owned(),
        }
    }
}

/// The use of a bare buffer for a parameter of code that was not read.
fn unread() -> Use<'static> {
    Use::inferred(Region::null(), Access::BOTH)
}

/// What a kernel's code may touch, in the form that its launches need.
#[derive(Default)]
pub(crate) struct Reach {
    /// For each parameter, the use of a bare buffer, but for its region. Those past its end are [`unread`].
    bare: Vec<Use<'static>>,
    /// Whether `bare` comes from the kernel's code, and so is added to a declaration.
    is_read: bool,
    /// The places in the parameters from which the code may take an address.
    addresses: Vec<AddressUse>,
    variables: Vec<Variable>,
    /// What the code may do at addresses of unknown origin.
    unknown: Access,
    has_unnamed_variable: bool,
    /// One bit for each parameter that `addresses` are in. All are set if the code may reach memory in
    /// any other way.
    followed: u64,
}

struct Variable {
    region: Region,
    access: Access,
    direct_access: Access,
}

impl Reach {
    pub(super) fn new(
        code: &Arc<Code>,
        effects: Option<&Effects>,
        info: &KernelInfo,
    ) -> Result<Self> {
        let mut reach = Self::default();
        let Some(effects) = effects.filter(|effects| effects.has_code) else {
            for &index in &info.const_parameters {
                reach.bare.resize(reach.bare.len().max(index + 1), unread());
                reach.bare[index] = Use::inferred(Region::null(), Access::READ);
            }
            return Ok(reach);
        };
        reach.is_read = true;
        for parameter in &effects.parameters {
            let mut used = Use::inferred(Region::null(), parameter.direct_access);
            used.widen(parameter.access);
            reach.bare.push(used);
        }
        reach.addresses.clone_from(&effects.addresses);
        reach.unknown = effects.unknown.as_ref().map_or(Access::NONE, |unknown| unknown.access);
        for variable in &effects.variables {
            reach.add_variable(code, variable)?;
        }
        for address in &effects.addresses {
            reach.followed |= 1 << address.parameter.min(63);
        }
        if !reach.variables.is_empty() || reach.has_unnamed_variable || effects.unknown.is_some() {
            reach.followed = u64::MAX;
        }
        Ok(reach)
    }

    fn add_variable(&mut self, code: &Arc<Code>, variable: &VariableUse) -> Result<()> {
        let &VariableUse { access, direct_access, .. } = variable;
        let kind = if variable.is_constant { VariableKind::Constant } else { VariableKind::Global };
        let region = if variable.is_named { code.variable(&variable.name, kind)? } else { None };
        match region {
            Some(region) => self.variables.push(Variable { region, access, direct_access }),
            // A kernel that writes such a variable is a barrier, so those that read it need not be.
            // But the owner of an adopted kernel can copy to any variable that is not the compiler's.
            None => {
                let is_compilers = variable.name.starts_with("__") || variable.name.contains('$');
                let may_be_copied_to =
                    code.module.raw.is_none() && variable.is_named && !is_compilers;
                self.has_unnamed_variable |= access.write || may_be_copied_to;
            }
        }
        Ok(())
    }

    /// The use of memory that is given as argument `index`, with or without a declaration.
    #[inline(always)]
    pub(crate) fn of_argument<'a>(
        &self,
        index: usize,
        region: &'a Region,
        declared: Option<Access>,
    ) -> Use<'a> {
        let bare = self.bare.get(index).copied().unwrap_or_else(unread);
        let Some(declared) = declared else { return Use { region, ..bare } };
        let mut used = Use::new(region, declared);
        if self.is_read {
            used.widen(Access { read: bare.read, write: bare.write });
        }
        used
    }

    /// Whether a launch touches only its arguments, if `buffers` has a bit for each that is memory. That
    /// is so for most launches.
    #[inline]
    pub(crate) fn needs_only(&self, buffers: u16) -> bool {
        self.followed & !u64::from(buffers) == 0
    }

    /// Turns the `uses` of a launch's `arguments` into those of all that it touches. Returns why that is
    /// not all, if it is not.
    pub(crate) fn complete<'a>(
        &'a self,
        arguments: &[RawArgument<'_>],
        uses: &mut Uses<'a>,
    ) -> Option<Barrier> {
        let has_indirect = |uses: &[Use<'_>]| uses.iter().any(|used| used.is_indirect);
        let mut unknown = self.unknown;
        let mut barrier =
            (unknown != Access::NONE && !has_indirect(uses)).then_some(Barrier::UnknownAccess);
        for address in &self.addresses {
            let argument = address.parameter;
            let Some(RawArgument::Value(bytes)) = arguments.get(argument) else { continue };
            let Some(value) = address.value(bytes) else { continue };
            if widen_at(uses, value, address.access) {
                continue;
            }
            match address.undeclared(value) {
                Undeclared::Nothing => {}
                Undeclared::Address => barrier = Some(Barrier::UndeclaredAddress { argument }),
                Undeclared::OffsetOfUnknown(access) if has_indirect(uses) => unknown |= access,
                Undeclared::OffsetOfUnknown(_) => {
                    barrier = Some(Barrier::OffsetOfUnknown { argument })
                }
            }
        }
        if unknown != Access::NONE {
            for used in uses.iter_mut().filter(|used| used.is_indirect) {
                used.widen(unknown);
            }
        }
        for Variable { region, access, direct_access } in &self.variables {
            let mut used = Use::inferred(region, *direct_access);
            used.widen(*access);
            uses.push(used);
        }
        barrier.or(self.has_unnamed_variable.then_some(Barrier::UnnamedVariable))
    }
}

/// Adds `access` to the uses that `address` points to, and returns whether it is inside one. A pointer to
/// the end of some memory counts for that too, though it may be one to the start of other memory.
fn widen_at(uses: &mut [Use<'_>], address: u64, access: Access) -> bool {
    let mut is_inside_one = false;
    for used in uses {
        let Range { start, end } = used.region.addresses;
        if (start..=end).contains(&address) {
            let is_inside = used.region.is_pointed_to_by(address);
            if is_inside || address == end {
                used.widen(access);
            }
            is_inside_one |= is_inside;
        }
    }
    is_inside_one
}
