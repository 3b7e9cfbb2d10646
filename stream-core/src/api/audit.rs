//! Checking that a kernel leaves its `In` arguments as they were. See
//! [`GraphCache::audit`](crate::GraphCache::audit).

use std::ops::Range;

use stream_core_ptx::effects::Access;

use super::transfer::zeroed_vec;
use crate::base::Call;
use crate::op::Op;
use crate::{ArgumentList, Error, Kernel, Region, Result, Stream};

impl Kernel {
    /// Submits a launch between two downloads of each of its `In` arguments.
    pub(super) fn submit_audited(
        &self,
        call: Call,
        stream: &Stream,
        arguments: &ArgumentList,
        op: &mut Op<'_>,
    ) -> Result<()> {
        let submit = |op: &mut Op<'_>| stream.target().enter(call)?.submit(op);
        if stream.target().member(call)?.is_some() {
            // The kernel does not run now.
            return submit(op);
        }
        let mut inputs = Vec::new();
        let mut written = Vec::new();
        for (index, region, role) in arguments.memory() {
            if role.declared != Some(Access::READ) {
                written.push(region);
                continue;
            }
            for run in region.runs() {
                let before = download(call, stream, region, &run)?;
                inputs.push(Input { index, region, run, before });
            }
        }
        submit(op)?;
        stream.synchronize_for(call)?;

        // A kernel that works in place is given the same bytes as an `Out` too.
        let is_declared = |at: u64| written.iter().any(|other| other.has_run(&(at..at + 1)));
        for Input { index, region, run, before } in inputs {
            let after = download(call, stream, region, &run)?;
            for (address, (old, new)) in run.zip(before.iter().zip(&after)) {
                if old != new && !is_declared(address) {
                    let message = format!(
                        "kernel {:?} changed byte {} of its {}, which is declared as `In`",
                        self.name(),
                        address - region.addresses.start,
                        region.describe(&format!("argument {index}")),
                    );
                    return Err(Error::invalid(call.op, message)
                        .with_help("declare it as `InOut` or `Out`"));
                }
            }
        }
        Ok(())
    }
}

/// One run of contiguous bytes of an `In` argument.
struct Input<'a> {
    /// The argument's place in the launch.
    index: usize,
    region: &'a Region,
    run: Range<u64>,
    /// The bytes before the launch.
    before: Vec<u8>,
}

/// The bytes at the addresses `run`, which lie within `region`.
fn download(call: Call, stream: &Stream, region: &Region, run: &Range<u64>) -> Result<Vec<u8>> {
    let start = (run.start - region.addresses.start) as usize;
    let end = (run.end - region.addresses.start) as usize;
    let mut bytes = zeroed_vec(call.op, end - start)?;
    stream.download_bytes(call, &region.part(start..end), &mut bytes)?;
    Ok(bytes)
}
