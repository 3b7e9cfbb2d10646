//! Checking that a kernel leaves its `In` arguments as they were. See
//! [`GraphCache::audit`](crate::GraphCache::audit).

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
                Erased::Memory(region, role) if role.write => written.push(&region.addresses),
                Erased::Memory(region, _) => inputs.push((index, region)),
                Erased::Value(_) => {}
            }
        }
        let download = |region: &Region| {
            let mut bytes = zeroed_vec::<u8>(call.op, region.bytes())?;
            stream.download_bytes(call, region, &mut bytes).map(|()| bytes)
        };
        let before =
            inputs.iter().map(|(_, region)| download(region)).collect::<Result<Vec<_>>>()?;
        submit(op)?;
        stream.synchronize_for(call)?;
        for ((index, region), before) in inputs.iter().zip(before) {
            let after = download(region)?;
            // A kernel that works in place is given the same bytes as an `Out` too.
            let is_declared = |offset: usize| {
                written
                    .iter()
                    .any(|range| range.contains(&(region.addresses.start + offset as u64)))
            };
            if let Some(offset) =
                (0..after.len()).find(|&at| before[at] != after[at] && !is_declared(at))
            {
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
