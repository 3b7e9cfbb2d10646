//! Copies, uploads and downloads.
//!
//! Ordinary host memory never reaches the driver, which may or may not be done with it when a call
//! returns. It goes through pinned staging blocks, which the retire queue or a graph keeps.

use std::panic::Location;

use bytemuck::Pod;

use super::{AsRegion, Buffer, Elements, HostBlock, Region, Use};
use crate::backend::Memory as _;
use crate::stream::Submission;
use crate::sync::Arc;
use crate::{Error, ErrorKind, Result, Stream};

/// Large transfers are staged in pieces of this size, so that they pin little memory.
const CHUNK: usize = 4 << 20;

/// Each side is its length, and its region unless it is a slice on the host.
fn check_lengths(
    op: &'static str,
    from: (usize, Option<&Region>),
    to: (usize, Option<&Region>),
) -> Result<()> {
    if from.0 == to.0 {
        return Ok(());
    }
    let describe =
        |region: Option<&Region>, noun: &str| region.map_or(noun.into(), |r| r.describe(noun));
    let (source, destination) = (describe(from.1, "source"), describe(to.1, "destination"));
    let message = format!("the {source} has {} values, and the {destination} {}", from.0, to.0);
    Err(Error::invalid(op, message).with_help("`slice` the longer one"))
}

/// `len` zeros, or an error where the host has no room.
pub(crate) fn zeroed_vec<T: Pod>(op: &'static str, len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        Error::new(ErrorKind::OutOfMemory, op, format!("the host has no room for {len} values"))
    })
}

impl Stream {
    /// Copies between device buffers, pinned buffers, or one of each. The host does not wait.
    ///
    /// # Errors
    ///
    /// If the lengths differ, the two overlap, or the host is using a pinned buffer.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &impl Elements<T>, to: &impl Elements<T>) -> Result<()> {
        let (source, target) = (from.region(), to.region());
        check_lengths("copy", (from.len(), Some(&source)), (to.len(), Some(&target)))?;
        self.copy_regions(source, target, Location::caller())
    }

    fn copy_regions(
        &self,
        from: Region,
        to: Region,
        location: &'static Location<'static>,
    ) -> Result<()> {
        const OP: &str = "copy";
        let (source, target, bytes) = (from.addresses.start, to.addresses.start, from.bytes());
        let uses = [Use::owned(from, false), Use::owned(to, true)];
        let mut submission = Submission::begin(&self.slot, OP, location)?;
        submission.any_device = true;
        for used in &uses {
            used.region.check_reachable(OP, &self.slot.device, true)?;
        }
        if source.abs_diff(target) < bytes as u64 {
            let (from, to) =
                (uses[0].region.describe("source"), uses[1].region.describe("destination"));
            return Err(Error::invalid(OP, format!("the {from} and the {to} overlap"))
                .with_help("copy through a temporary buffer"));
        }
        submission.work(OP, &uses, |_, backend, stream| match bytes {
            0 => Ok(()),
            // SAFETY: they do not overlap, and the submission keeps both and bars the host.
            _ => unsafe { backend.copy(stream, source, target, bytes) },
        })
    }

    /// A new buffer with a copy of `values`. The host does not wait for the device, and may change
    /// `values` at once; a graph keeps the values that it captured.
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let buffer = self.alloc(values.len())?;
        self.upload_into(values, &buffer)?;
        Ok(buffer)
    }

    /// [`upload`](Self::upload), into a buffer of the same length.
    #[track_caller]
    pub fn upload_into<T: Pod>(&self, values: &[T], to: &Buffer<T>) -> Result<()> {
        check_lengths("upload", (values.len(), None), (to.len(), Some(&to.borrow_region())))?;
        self.upload_bytes(bytemuck::cast_slice(values), &to.region(), Location::caller())
    }

    fn upload_bytes(
        &self,
        bytes: &[u8],
        to: &Region,
        location: &'static Location<'static>,
    ) -> Result<()> {
        const OP: &str = "upload";
        self.slot.admit(OP)?;
        to.check_reachable(OP, &self.slot.device, false)?;
        for (start, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            let staging = HostBlock::holding(&self.slot.device, chunk)?;
            let uses = [Use::owned(to.part(start..start + chunk.len()), true)];
            let (source, target) = (staging.address(), uses[0].region.addresses.start);
            let mut submission = Submission::begin(&self.slot, OP, location)?;
            submission.keep(Box::new(staging));
            // SAFETY: the submission keeps both sides, and the host has no way to the staging
            // block.
            submission.work(OP, &uses, |_, backend, s| unsafe {
                backend.copy(s, source, target, chunk.len())
            })?;
        }
        Ok(())
    }

    /// Waits for the stream's work so far, and returns the values of `buffer`.
    ///
    /// # Errors
    ///
    /// As [`synchronize`](Self::synchronize), so in a capture too. There, `copy` into a
    /// [`PinnedBuffer`](crate::PinnedBuffer) and read that after the launch.
    #[track_caller]
    pub fn download<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut values = zeroed_vec("download", buffer.len())?;
        self.download_into(buffer, &mut values)?;
        Ok(values)
    }

    /// [`download`](Self::download), into a slice of the same length.
    #[track_caller]
    pub fn download_into<T: Pod>(&self, buffer: &Buffer<T>, values: &mut [T]) -> Result<()> {
        check_lengths(
            "download",
            (buffer.len(), Some(&buffer.borrow_region())),
            (values.len(), None),
        )?;
        self.download_bytes(&buffer.region(), bytemuck::cast_slice_mut(values), Location::caller())
    }

    fn download_bytes(
        &self,
        from: &Region,
        bytes: &mut [u8],
        location: &'static Location<'static>,
    ) -> Result<()> {
        const OP: &str = "download";
        drop(self.enter_download(OP)?);
        self.slot.engine().check_host_may_wait(OP)?;
        from.check_reachable(OP, &self.slot.device, false)?;
        if bytes.is_empty() {
            return self.synchronize_at(OP, location);
        }
        for (start, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK)) {
            let staging =
                self.stage_download(OP, from.part(start..start + chunk.len()), location)?;
            self.synchronize_at(OP, location)?;
            // SAFETY: the stream has finished the copy.
            unsafe { staging.read_into(chunk) };
        }
        Ok(())
    }

    fn enter_download(&self, op: &'static str) -> Result<crate::stream::Entry<'_>> {
        self.slot.enter_uncaptured(op, "a download").map_err(|error| match error.kind() {
            ErrorKind::Capture if self.slot.latch.flags() != 0 && !self.slot.is_legacy() => {
                error.with_help("`copy` into a `PinnedBuffer`, and read that after the launch")
            }
            _ => error,
        })
    }

    /// Queues a copy of `from` into a new staging block.
    pub(crate) fn stage_download(
        &self,
        op: &'static str,
        from: Region,
        location: &'static Location<'static>,
    ) -> Result<Arc<HostBlock>> {
        self.slot.admit(op)?;
        let (source, bytes) = (from.addresses.start, from.bytes());
        let staging = Arc::new(HostBlock::take(&self.slot.device, bytes.max(1))?);
        let mut submission = Submission::new(&self.slot, self.enter_download(op)?, op, location);
        submission.keep(Box::new(staging.clone()));
        let uses = [Use::owned(from, false)];
        submission.work("download", &uses, |_, backend, stream| match bytes {
            0 => Ok(()),
            // SAFETY: the submission keeps both sides, and the host reads only after the copy.
            _ => unsafe { backend.copy(stream, source, staging.address(), bytes) },
        })?;
        Ok(staging)
    }
}
