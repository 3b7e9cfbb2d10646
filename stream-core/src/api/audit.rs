//! Checking that a kernel leaves its `In` arguments as they were. See
//! [`GraphCache::audit`](crate::GraphCache::audit).

use std::ops::Range;

use super::arguments::sealed::Erased;
use super::transfer::zeroed_vec;
use crate::base::Call;
use crate::op::Op;
use crate::{Error, Kernel, Region, Result, Stream};

impl Kernel {
    /// Submits a launch between two downloads of each of its `In` arguments.
    #[cold]
    pub(super) fn submit_audited(
        &self,
        call: Call,
        stream: &Stream,
        arguments: &[Erased<'_>],
        op: &mut Op<'_>,
    ) -> Result<()> {
        let submit = |op: &mut Op<'_>| stream.target().enter(call)?.submit(op);
        if stream.target().member(call)?.is_some() {
            // The kernel does not run now.
            return submit(op);
        }
        let (mut inputs, mut written) = (Vec::new(), Vec::new());
        for (index, argument) in arguments.iter().enumerate() {
            match argument {
                Erased::Memory(region, role) if role.write => written.push(region),
                Erased::Memory(region, _) => {
                    inputs.extend(region.runs().map(|run| (index, region, run)))
                }
                Erased::Value(_) => {}
            }
        }
        let download = |region: &Region, run: &Range<u64>| {
            let [start, end] =
                [run.start, run.end].map(|at| (at - region.addresses.start) as usize);
            let mut bytes = zeroed_vec::<u8>(call.op, end - start)?;
            stream.download_bytes(call, &region.part(start..end), &mut bytes).map(|()| bytes)
        };
        let before = inputs
            .iter()
            .map(|(_, region, run)| download(region, run))
            .collect::<Result<Vec<_>>>()?;
        submit(op)?;
        stream.synchronize_for(call)?;
        for ((index, region, run), before) in inputs.into_iter().zip(before) {
            let after = download(region, &run)?;
            let mut changed =
                run.zip(before.iter().zip(&after)).filter(|(_, (old, new))| old != new);
            // A kernel that works in place is given the same bytes as an `Out` too.
            let is_declared = |at: u64| written.iter().any(|other| other.has_run(&(at..at + 1)));
            if let Some((address, _)) = changed.find(|(at, _)| !is_declared(*at)) {
                let offset = address - region.addresses.start;
                let (kernel, argument) =
                    (self.name(), region.describe(&format!("argument {index}")));
                let message = format!(
                    "kernel {kernel:?} changed byte {offset} of its {argument}, which is declared as `In`"
                );
                return Err(
                    Error::invalid(call.op, message).with_help("declare it as `InOut` or `Out`")
                );
            }
        }
        Ok(())
    }
}
