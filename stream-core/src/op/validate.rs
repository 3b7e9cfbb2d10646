//! The checks that an operation must pass before it goes anywhere.

use super::{Kind, Op};
use crate::base::Arc;
use crate::driver::Context;
use crate::memory::{Backing, Region, Uncapturable, Use};
use crate::{Error, ErrorKind, Result};

impl<'a> Op<'a> {
    /// Checks that a stream of `context` can run it. Errors name the user's `call`.
    #[inline]
    pub(crate) fn validate(&self, call: &'static str, context: &Arc<Context>) -> Result<()> {
        for Use { region, .. } in self.uses {
            if !region.is_on(context.primary()) {
                self.validate_other_memory(call, context, region)?;
            }
        }
        match (&self.kind, self.uses) {
            (Kind::Kernel(launch), _) => launch.validate(context),
            (Kind::Copy, [from, to]) => from.region.check_apart(call, to.region),
            _ => Ok(()),
        }
    }

    /// Checks a use of memory that is pinned, foreign or of another device.
    #[inline(never)]
    fn validate_other_memory(
        &self,
        call: &'static str,
        context: &Arc<Context>,
        region: &Region,
    ) -> Result<()> {
        region.check_reachable(call, context, self.peers(context).is_some())?;
        match (&self.kind, &region.backing) {
            (Kind::Kernel(_), Backing::Pinned(_)) if !context.info.kernels_reach_pinned => {
                Err(Error::unsupported(call, "kernels that reach pinned memory")
                    .with_help("copy it to a buffer of the device, and give the kernel that"))
            }
            (Kind::Kernel(_), Backing::Foreign(Some(Uncapturable { located: false, cure }))) => {
                let message = "an argument's owner could not give its address during a capture";
                Err(Error::new(ErrorKind::Capture, call, message).with_help(*cure))
            }
            _ => Ok(()),
        }
    }

    /// Each side's context and address, if this is a copy between device buffers that are not both
    /// on the device of `context`. A plain copy could not reach those.
    #[inline]
    pub(crate) fn peers(&self, context: &Context) -> Option<[(&'a Context, u64); 2]> {
        let (Kind::Copy, [from, to]) = (&self.kind, self.uses) else { return None };
        let side = |region: &'a Region| match &region.backing {
            Backing::Device(memory) => Some((&*memory.block.context, region.addresses.start)),
            _ => None,
        };
        let sides = [side(from.region)?, side(to.region)?];
        sides.iter().any(|(home, _)| home.ordinal != context.ordinal).then_some(sides)
    }
}
