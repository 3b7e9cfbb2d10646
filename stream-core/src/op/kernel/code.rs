//! Loaded code, and its variables.

use std::panic::Location;

use stream_core_ptx::names::readable_name;

use crate::Result;
use crate::base::{Arc, AtomicU64};
use crate::driver::ModuleHandle;
use crate::memory::{Allocation, Block, Region, VariableKind};
use crate::queue::{Deferred, InUse, RuntimeShared};

/// Loaded code, which outlives the launches of its kernels and the uses of its variables.
pub(crate) struct Code {
    pub(crate) module: InUse<ModuleHandle>,
    /// The id of a capture that already keeps it alive.
    pub(crate) kept_by: AtomicU64,
}

impl Code {
    pub(crate) fn new(runtime: &Arc<RuntimeShared>, module: ModuleHandle) -> Arc<Self> {
        Arc::new(Self { module: InUse::new(runtime, module), kept_by: AtomicU64::new(0) })
    }

    /// The memory of its variable `symbol`, if the driver finds one. That memory keeps the code loaded.
    ///
    /// As with adopted memory, plans and observers know it by its address. So each call may make a
    /// region of its own.
    #[track_caller]
    pub(crate) fn variable(
        self: &Arc<Self>,
        symbol: &str,
        kind: VariableKind,
    ) -> Result<Option<Region>> {
        let Some(addresses) = self.module.find_variable(symbol)? else { return Ok(None) };
        let (address, bytes) = (addresses.start, (addresses.end - addresses.start) as usize);
        let release = Some(Deferred::value(self.clone()));
        let mut block = Block::with_release(
            &self.module.runtime,
            &self.module.context,
            address,
            bytes,
            release,
        );
        block.variable = Some(kind);
        let mut region = Region::whole(Allocation::new(Arc::new(block), Location::caller()));
        region.name = Some(readable_name(symbol).into());
        Ok(Some(region))
    }
}
