//! A loaded kernel, and one launch of it.

mod checks;
mod code;
mod reach;

use std::ops::Range;

use smallvec::SmallVec;
use stream_core_ptx::Hints;
use stream_core_ptx::effects::{self, Effects, ParameterKind};
use stream_core_ptx::names::readable_name;
use stream_core_ptx::syntax::{self, LaunchBounds};

pub(crate) use code::Code;
pub(crate) use reach::{Barrier, Reach, Uses};

use crate::backend::{
    ArgumentKind, INLINE_ARGUMENTS, KernelInfo, KernelLaunch, RawArgument, RawKernel,
};
use crate::base::Arc;
use crate::{Grid, Result};

/// A kernel that is loaded, and all that is known of it.
pub(crate) struct Function {
    /// Its name as its source spells it.
    pub(crate) name: Box<str>,
    /// Its name as the driver knows it, which is mangled if it is from C++.
    pub(crate) symbol: Box<str>,
    pub(crate) code: Arc<Code>,
    pub(crate) raw: RawKernel,
    /// It was rewritten to wait for its predecessors itself, and takes [`Hints`] as a last argument.
    pub(crate) overlaps: bool,
    /// What its PTX shows that it does.
    pub(crate) effects: Option<Arc<Effects>>,
    pub(crate) reach: Reach,
    /// Its parameters, if their number is known.
    parameters: Option<Vec<Parameter>>,
    info: KernelInfo,
    /// What its PTX declares. The limits among those are in `info` too.
    bounds: LaunchBounds,
}

struct Parameter {
    /// In bytes, or 0 if it is not known.
    size: usize,
    kind: ParameterKind,
    /// Its name, unless a compiler made that up.
    name: Option<Box<str>>,
}

/// What a kernel's PTX says of it, which is more than the driver tells.
pub(crate) struct Described<'a> {
    pub(crate) header: &'a syntax::Function,
    pub(crate) effects: Arc<Effects>,
}

/// A launch that the user has vouched for: if the arguments are of the right sizes, the kernel may run
/// with them.
pub(crate) struct Launch<'a> {
    pub(crate) function: &'a Arc<Function>,
    pub(crate) grid: &'a Grid,
    pub(crate) arguments: &'a [RawArgument<'a>],
    /// The kind of each argument.
    pub(crate) kinds: &'a [ArgumentKind],
    /// The addresses of the memory that the kernel reaches through no argument of its own.
    pub(crate) indirect: &'a [Range<u64>],
    /// Why it may touch memory that is not among its operation's uses, if it may.
    pub(crate) barrier: Option<Barrier>,
}

impl Launch<'_> {
    /// Whether its grid has no blocks, so that it does nothing.
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self.grid.blocks(), [0, _, _] | [_, 0, _] | [_, _, 0])
    }

    /// Lends `take` the launch as a stream gets it, outside any plan.
    #[inline]
    pub(super) fn with_raw<T>(&self, take: impl FnOnce(KernelLaunch<'_>) -> T) -> T {
        let Self { function, grid, arguments, indirect, .. } = *self;
        let launch = KernelLaunch { kernel: function.raw, grid: *grid, arguments, indirect };
        if !function.overlaps {
            return take(launch);
        }
        let hints = Hints::default().to_bytes();
        let mut arguments = SmallVec::<[_; INLINE_ARGUMENTS]>::from_slice(arguments);
        arguments.push(RawArgument::Value(&hints));
        take(KernelLaunch { arguments: &arguments, ..launch })
    }
}

impl Function {
    /// # Safety
    ///
    /// `raw` is a kernel that `code` keeps loaded.
    pub(crate) unsafe fn new(
        symbol: &str,
        raw: RawKernel,
        code: Arc<Code>,
        described: Option<Described<'_>>,
    ) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let mut info = unsafe { code.module.prepare_kernel(raw) }?;
        let bounds = described.as_ref().map(|it| it.header.bounds).unwrap_or_default();
        narrow(&mut info, &bounds);
        let parameters = match &described {
            Some(described) => Some(described.parameters()),
            // SAFETY: as above.
            None => unsafe { code.module.parameter_sizes(raw) }?
                .map(|it| reported_parameters(&it, &info)),
        };
        let effects = described.map(|described| described.effects);
        Ok(Self {
            name: readable_name(symbol).into(),
            symbol: symbol.into(),
            overlaps: code.module.overlapping.contains(symbol),
            reach: Reach::new(&code, effects.as_deref(), &info)?,
            bounds,
            code,
            raw,
            effects,
            parameters,
            info,
        })
    }

    /// The size of each parameter, if their number is known. A size that is not known is 0.
    pub(crate) fn parameter_sizes(&self) -> Option<Vec<usize>> {
        Some(self.parameters.as_ref()?.iter().map(|parameter| parameter.size).collect())
    }

    /// The blocks in each dimension of its clusters when it is launched on `grid`, if it has any.
    pub(crate) fn cluster(&self, grid: &Grid) -> Option<[u32; 3]> {
        grid.cluster_shape().or(self.info.cluster)
    }

    /// Whether its PTX shows that it waits for its whole grid.
    #[inline]
    pub(crate) fn needs_cooperative_launch(&self) -> bool {
        self.effects.as_ref().is_some_and(|effects| effects.needs_cooperative_launch)
    }
}

impl Described<'_> {
    fn parameters(&self) -> Vec<Parameter> {
        let parameter =
            |(declared, inferred): (&syntax::Variable, &effects::Parameter)| Parameter {
                size: declared.size as usize,
                kind: inferred.kind,
                name: (!declared.name.contains("_param_")).then(|| declared.name[..].into()),
            };
        self.header.parameters.iter().zip(&self.effects.parameters).map(parameter).collect()
    }
}

/// The parameters of which the driver has told these `sizes`, and perhaps the kinds in `info`.
fn reported_parameters(sizes: &[usize], info: &KernelInfo) -> Vec<Parameter> {
    let parameter = |(index, &size): (usize, &usize)| {
        let kind = match info.parameter_kinds.get(index) {
            Some(ArgumentKind::Pointer) => ParameterKind::Pointer,
            Some(ArgumentKind::Integer) => ParameterKind::Integer,
            Some(ArgumentKind::Float) => ParameterKind::Float,
            _ => ParameterKind::Unknown,
        };
        Parameter { size, kind, name: None }
    };
    sizes.iter().enumerate().map(parameter).collect()
}

/// Narrows the limits that the driver gave to those that the kernel declares.
fn narrow(info: &mut KernelInfo, bounds: &LaunchBounds) {
    let at_most = |limit: u32, bound: Option<u32>| bound.map_or(limit, |bound| bound.min(limit));
    info.max_threads_per_block = at_most(info.max_threads_per_block, bounds.max_threads);
    info.max_cluster_blocks = at_most(info.max_cluster_blocks, bounds.max_cluster_blocks);
    info.required_threads = bounds.required_threads.or(info.required_threads);
    info.cluster = info.cluster.or(bounds.cluster);
}
