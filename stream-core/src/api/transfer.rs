//! Copies, fills, uploads and downloads.
//!
//! Ordinary host memory never reaches the driver, which may or may not be done with it when a call
//! returns. It goes through pinned staging blocks, which the retire queue or a graph keeps.

use bytemuck::Pod;

use crate::base::{Arc, Call};
use crate::memory::{HostBlock, Use};
use crate::op::{Entry, Kind, Op};
use crate::{AsRegion, Buffer, Elements, Error, ErrorKind, Region, Result, Stream};

/// A value that would take more strided fills than this is quicker to copy.
const MAX_FILLS: usize = 8;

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
pub(super) fn zeroed_vec<T: Pod>(op: &'static str, len: usize) -> Result<Vec<T>> {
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
        let uses = [Use::read(from), Use::write(to)];
        check_lengths(
            "copy",
            (from.len(), Some(&uses[0].region)),
            (to.len(), Some(&uses[1].region)),
        )?;
        self.target().enter(Call::new("copy"))?.submit(&mut Op::new("copy", &uses, Kind::Copy))
    }

    /// Sets every value of `buffer` to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> Result<()> {
        self.fill_bytes(Call::new("fill"), buffer, bytemuck::bytes_of(&value))
    }

    /// `buffer` is a whole number of `value`s.
    pub(super) fn fill_bytes<T>(&self, call: Call, buffer: &Buffer<T>, value: &[u8]) -> Result<()> {
        let to = Use::write(buffer);
        if to.region.bytes() == 0
            || value.len() / Op::fill_unit(to.region.addresses.start, value) <= MAX_FILLS
        {
            return self.target().enter(call)?.submit(&mut Op::new(
                "fill",
                &[to],
                Kind::Fill(value),
            ));
        }
        self.state().check_usable(call.op)?;
        let from = self.inner.pools.pinned.stage(value)?;
        self.target().enter(call)?.submit(&mut Op::new(
            "fill",
            &[Use::read(&from), to],
            Kind::Repeat,
        ))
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
        self.upload_bytes(Call::new("upload"), bytemuck::cast_slice(values), &to.borrow_region())
    }

    fn upload_bytes(&self, call: Call, bytes: &[u8], to: &Region) -> Result<()> {
        self.state().check_usable(call.op)?;
        to.check_reachable(call.op, self.context(), false)?;
        for (start, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            let (from, to) =
                (self.inner.pools.pinned.stage(chunk)?, to.part(start..start + chunk.len()));
            let uses = [Use::read(&from), Use::write(&to)];
            self.target().enter(call)?.submit(&mut Op::new("upload", &uses, Kind::Copy))?;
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
        self.download_bytes(
            Call::new("download"),
            &buffer.borrow_region(),
            bytemuck::cast_slice_mut(values),
        )
    }

    pub(super) fn download_bytes(&self, call: Call, from: &Region, bytes: &mut [u8]) -> Result<()> {
        drop(self.enter_download(call)?);
        self.runtime().captures.check_host_may_wait(call.op)?;
        from.check_reachable(call.op, self.context(), false)?;
        if bytes.is_empty() {
            return self.synchronize_for(call);
        }
        for (start, chunk) in (0..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK)) {
            let staging = self.stage_download(call, &from.part(start..start + chunk.len()))?;
            self.synchronize_for(call)?;
            // SAFETY: the stream has finished the copy.
            unsafe { staging.read_into(chunk) };
        }
        Ok(())
    }

    fn enter_download(&self, call: Call) -> Result<Entry<'_>> {
        let entry = self.target().enter(call)?;
        let help = "`copy` into a `PinnedBuffer`, and read that after the launch";
        entry.check_uncaptured("a download").map(|()| entry).map_err(|error| error.with_help(help))
    }

    /// Queues a copy of `from` into a new staging block.
    pub(super) fn stage_download(&self, call: Call, from: &Region) -> Result<Arc<HostBlock>> {
        self.state().check_usable(call.op)?;
        let staging = Arc::new(self.inner.pools.pinned.take(from.bytes().max(1))?);
        let to = staging.region(from.bytes());
        let uses = [Use::read(from), Use::write(&to)];
        self.enter_download(call)?.submit(&mut Op::new("download", &uses, Kind::Copy))?;
        Ok(staging)
    }
}
