//! Filling memory with a value of any size, from memsets that take 1, 2 or 4 bytes.

use std::panic::Location;

use bytemuck::Pod;

use super::{AsRegion, Buffer, HostBlock, Region, Use};
use crate::backend::Memory as _;
use crate::stream::Submission;
use crate::{Result, Stream};

const OP: &str = "fill";

/// Past this many strided memsets, copying is quicker.
const MAX_COLUMNS: usize = 8;

impl Stream {
    /// Sets every value of `buffer` to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> Result<()> {
        self.fill_bytes(buffer.region(), bytemuck::bytes_of(&value), Location::caller())
    }

    /// `region` is a whole number of `value`s, in device memory.
    pub(super) fn fill_bytes(
        &self,
        region: Region,
        value: &[u8],
        location: &'static Location<'static>,
    ) -> Result<()> {
        self.slot.admit(OP)?;
        let (address, bytes) = (region.addresses.start, region.bytes());
        let uses = [Use::owned(region, true)];
        let unit = 1 << (address | value.len() as u64 | 4).trailing_zeros();
        if bytes > 0 && value.len() / unit > MAX_COLUMNS {
            return self.fill_by_doubling(&uses, value, location);
        }
        let mut submission = Submission::begin(&self.slot, OP, location)?;
        // A graph's shape must not depend on the value, or a cached step could not be updated.
        let repeats =
            submission.entry.member.is_none() && value.chunks(unit).all(|c| c == &value[..unit]);
        let value = if repeats && bytes > 0 { &value[..unit] } else { value };
        submission.work(OP, &uses, |_, backend, stream| {
            if bytes == 0 {
                return Ok(());
            }
            let columns = (address..).step_by(unit).zip(value.chunks(unit));
            columns.into_iter().try_for_each(|(start, pattern)| {
                // SAFETY: `unit` divides the address and the stride; the last write ends within the
                // buffer, which the submission keeps.
                unsafe { backend.fill(stream, start, pattern, value.len(), bytes / value.len()) }
            })
        })
    }

    /// Uploads one value, then copies what is filled so far behind itself.
    fn fill_by_doubling(
        &self,
        uses: &[Use; 1],
        value: &[u8],
        location: &'static Location<'static>,
    ) -> Result<()> {
        let (address, bytes) = (uses[0].region.addresses.start, uses[0].region.bytes());
        let staging = HostBlock::holding(&self.slot.device, value)?;
        let from = staging.address();
        let mut submission = Submission::begin(&self.slot, OP, location)?;
        submission.keep(Box::new(staging));
        submission.work(OP, uses, |_, backend, stream| {
            let mut filled = value.len();
            // SAFETY: the submission keeps both sides, and the buffer holds at least one value.
            unsafe { backend.copy(stream, from, address, filled) }?;
            while filled < bytes {
                let more = filled.min(bytes - filled);
                // SAFETY: both ranges are in the buffer, and the first ends before the second.
                unsafe { backend.copy(stream, address, address + filled as u64, more) }?;
                filled += more;
            }
            Ok(())
        })
    }
}
