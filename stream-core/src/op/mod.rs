//! Operations: what a stream is asked to do, and what must stay alive while the device does it.
//!
//! An [`Op`] borrows everything from its caller. It is [validated](Op::validate), and then
//! [issued](Op::issue) as one or more commands to the driver. What it needs is kept alive in one of
//! two ways: by [`Queued`] if it runs now, and by [`Retained`] if it becomes part of a graph.
//!
//! This layer does not know where an operation goes. The `sink` layer decides that.

mod callback;
mod commands;
mod inputs;
#[cfg(feature = "mock")]
mod interpreted;
mod kernel;
mod part;
mod queued;
mod retained;
mod spans;
mod twin;
mod validate;

pub(crate) use callback::{Body, Callback};
pub(crate) use kernel::{Barrier, Code, Described, Function, Launch, Reach, Uses};
pub(crate) use part::{KeptBuffer, Part};
pub(crate) use queued::Queued;
pub(crate) use retained::Retained;
pub(crate) use spans::Spans;
pub use twin::TwinContext;
pub(crate) use twin::{Declared, Simulation, Twin};

use crate::Result;
use crate::base::Arc;
use crate::memory::{Use, VariableKind};
use crate::queue::{GraphEvent, Kept};

/// One piece of work for a stream. It borrows all that it can, so making one allocates nothing.
pub(crate) struct Op<'a> {
    /// What observers and DOT call it.
    pub(crate) name: &'a str,
    /// The memory that it touches, which is kept alive and checked.
    pub(crate) uses: &'a [Use<'a>],
    pub(crate) kind: Kind<'a>,
    /// Values that must live for as long as the device may run it, if there are any.
    pub(crate) kept: Option<&'a mut Kept>,
    /// What a simulated device does in place of a kernel or a closure.
    pub(crate) simulation: Option<&'a Simulation>,
}

pub(crate) enum Kind<'a> {
    Kernel(Launch<'a>),
    /// Copies the first of two uses to the second. If both are strided, their rows are alike. A
    /// shorter source is repeated.
    Copy,
    /// Writes a value of a few bytes all over the only use.
    Fill(&'a [u8]),
    /// Calls the host. The operation's kept values must include the callback's
    /// [keeper](Callback::keeper).
    Host(&'a Arc<Callback>),
    /// Records an event at each launch of the graph that the operation is in.
    Record(&'a Arc<GraphEvent>),
    /// Another library's calls.
    Closure {
        /// Makes the calls. Without it, the operation only declares its uses.
        run: Option<&'a mut dyn FnMut() -> Result<()>>,
        /// The closure queues the same work whenever this key and its uses are the same.
        key: Option<&'a [u8]>,
        /// In a planned step, it runs after the earlier closures for which this is set too.
        keeps_order: bool,
    },
}

impl<'a> Op<'a> {
    #[inline]
    pub(crate) fn new(name: &'a str, uses: &'a [Use<'a>], kind: Kind<'a>) -> Self {
        Self { name, uses, kind, kept: None, simulation: None }
    }

    /// Why a plan must order it with all other work, if it must.
    pub(crate) fn barrier(&self) -> Option<Barrier> {
        let launch = self.launch();
        let of_use = |used: &Use<'_>| match used.region.variable_kind()? {
            VariableKind::OfUnreadCode => Some(Barrier::VariableOfUnreadCode),
            VariableKind::Constant if used.write && launch.is_some() => {
                Some(Barrier::WritesConstant)
            }
            VariableKind::Constant | VariableKind::Global => None,
        };
        let of_launch = launch.and_then(|launch| launch.barrier);
        let of_uses = self.uses.iter().find_map(of_use);
        of_launch.or(of_uses).or(self.uses.is_empty().then_some(Barrier::DeclaresNothing))
    }

    /// The kernel's launch, if the operation is one.
    pub(crate) fn launch(&self) -> Option<&Launch<'a>> {
        if let Kind::Kernel(launch) = &self.kind { Some(launch) } else { None }
    }
}
