//! Copies, fills, uploads and downloads.
//!
//! Ordinary host memory never reaches the driver, which may or may not be done with it when a call
//! returns. It goes through pinned staging blocks, which the retire queue or a graph keeps.
//! A large transfer goes in pieces, so that the host copies one while the device copies another.

use std::ops::Range;

use bytemuck::Pod;

use crate::base::{Arc, Call};
use crate::memory::{Backing, HostBlock, SMALL_BLOCK, Use};
use crate::op::{Kind, Op};
use crate::sink::Entry;
use crate::{Buffer, Elements, Error, ErrorKind, Region, Result, Stream};

/// A value that would take more strided fills than this is quicker to copy.
const MAX_FILLS: usize = 8;

/// The size of a large transfer's pieces. Larger ones fall out of the processor's caches.
pub(super) const PIECE: usize = 2 << 20;

/// Splits `0..len` into pieces of `piece_len`. An empty transfer has one piece, which is empty.
fn pieces(len: usize, piece_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(piece_len).map(move |start| start..len.min(start + piece_len))
}

/// The error for a transfer from a `source` of `from` values to a `destination` of `to` values.
fn lengths_differ(
    op: &'static str,
    source: &str,
    from: usize,
    destination: &str,
    to: usize,
) -> Error {
    Error::invalid(op, format!("the {source} has {from} values, and the {destination} {to}"))
        .with_help("`slice` the longer one")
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
    /// Between two pinned buffers the driver would make it wait, so those values pass through a
    /// temporary device buffer of up to 2 MiB. Either buffer may be on another device than the
    /// stream; between such a buffer and a pinned one, the values take that way too.
    ///
    /// # Errors
    ///
    /// If the lengths differ, the two overlap, or the host is using a pinned buffer. In a capture or
    /// a planned step, also if a buffer is on another device.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &impl Elements<T>, to: &impl Elements<T>) -> Result<()> {
        let (from_len, to_len) = (from.len(), to.len());
        let (from, to) = (from.as_region(), to.as_region());
        if from_len != to_len {
            let (source, destination) = (from.describe("source"), to.describe("destination"));
            return Err(lengths_differ("copy", &source, from_len, &destination, to_len));
        }
        self.copy_regions(Call::new("copy"), &from, &to)
    }

    /// [`copy`](Self::copy), for regions of one size that have no gaps.
    pub(super) fn copy_regions(&self, call: Call, from: &Region, to: &Region) -> Result<()> {
        let is_indirect = match (&from.backing, &to.backing) {
            // Empty and overlapping copies take the usual way, which skips or refuses them.
            (Backing::Pinned(_), Backing::Pinned(_)) => {
                let distance = from.addresses.start.abs_diff(to.addresses.start);
                to.bytes() > 0 && distance >= to.bytes() as u64
            }
            // Only a copy between device buffers can reach another device.
            (Backing::Pinned(_), Backing::Device(memory))
            | (Backing::Device(memory), Backing::Pinned(_)) => {
                memory.block.context.ordinal != self.context().ordinal
            }
            _ => false,
        };
        if is_indirect {
            let parts = |bytes: Range<usize>| [from.part(bytes.clone()), to.part(bytes)];
            return self.copy_through_device(call, to.bytes(), 1, parts);
        }
        self.queue_copy(call, call.op, from, to)
    }

    /// Copies `rows` rows of `width` bytes through a device buffer, a piece at a time. `parts` gives
    /// the source and the destination of some of the rows.
    pub(super) fn copy_through_device(
        &self,
        call: Call,
        rows: usize,
        width: usize,
        parts: impl Fn(Range<usize>) -> [Region; 2],
    ) -> Result<()> {
        let at_once = PIECE / width;
        let between = self.alloc_for::<u8>(call, rows.min(at_once) * width)?;
        for piece in pieces(rows, at_once) {
            let between = between.region.part(0..piece.len() * width);
            let [from, to] = parts(piece);
            self.queue_copy(call, call.op, &from, &between)?;
            self.queue_copy(call, call.op, &between, &to)?;
        }
        Ok(())
    }

    pub(super) fn queue_copy(
        &self,
        call: Call,
        name: &str,
        from: &Region,
        to: &Region,
    ) -> Result<()> {
        let uses = [Use::read(from), Use::write(to)];
        self.target().enter(call)?.submit(&mut Op::new(name, &uses, Kind::Copy))
    }

    /// Sets every value of `buffer` to `value`.
    ///
    /// In a graph, a value of more than 4 bytes is written with 2D memsets. CUDA 12.5 and earlier
    /// cannot update those, so there a [`GraphCache`](crate::GraphCache) builds the graph anew.
    #[track_caller]
    pub fn fill<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> Result<()> {
        self.fill_bytes(Call::new("fill"), buffer, bytemuck::bytes_of(&value))
    }

    /// Fills `buffer`, whose size is a whole number of `value`s.
    pub(super) fn fill_bytes<T>(&self, call: Call, buffer: &Buffer<T>, value: &[u8]) -> Result<()> {
        let to = &buffer.region;
        if to.bytes() == 0 || value.len() / Op::fill_unit(to.addresses.start, value) <= MAX_FILLS {
            let uses = [Use::write(to)];
            let mut op = Op::new("fill", &uses, Kind::Fill(value));
            return self.target().enter(call)?.submit(&mut op);
        }
        self.state().check_usable(call.op)?;
        let from = Region::staging(self.inner.pools.pinned.stage(value)?, value.len());
        self.queue_copy(call, "fill", &from, to)
    }

    /// A new buffer with a copy of `values`, which the host may change at once. A graph keeps the
    /// values that it captured, in pinned memory.
    ///
    /// The host does not wait for the device, unless 32 MiB of the stream's uploads are pending. It
    /// then keeps pace with them, so that no more is pinned. If the stream does not move for about
    /// a tenth of a second, the rest is pinned and queued without waiting. Cached steps that upload
    /// keep pace in the same way.
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let buffer = self.alloc(values.len())?;
        self.upload_into(values, &buffer)?;
        Ok(buffer)
    }

    /// [`upload`](Self::upload), into a buffer of the same length.
    #[track_caller]
    pub fn upload_into<T: Pod>(&self, values: &[T], to: &Buffer<T>) -> Result<()> {
        let call = Call::new("upload");
        if values.len() != to.len() {
            let destination = to.region.describe("destination");
            return Err(lengths_differ(call.op, "source", values.len(), &destination, to.len()));
        }
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let to = &to.region;
        self.state().check_usable(call.op)?;
        to.check_reachable(call.op, self.context(), false)?;
        for piece in pieces(bytes.len(), PIECE).filter(|piece| !piece.is_empty()) {
            if piece.len() > SMALL_BLOCK && !self.state().is_capturing() {
                self.runtime().wait_for_staging(self.state());
            }
            let block = self.inner.pools.pinned.stage(&bytes[piece.clone()])?;
            let from = Region::staging(block, piece.len());
            self.queue_copy(call, "upload", &from, &to.part(piece))?;
        }
        Ok(())
    }

    /// Waits for the stream's work so far, and returns the values of `buffer`. They pass through two
    /// pinned pieces of at most 2 MiB each.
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
        if buffer.len() != values.len() {
            let source = buffer.region.describe("source");
            return Err(lengths_differ(
                "download",
                &source,
                buffer.len(),
                "destination",
                values.len(),
            ));
        }
        let call = Call::new("download");
        // A fault may surface in the copies too, and not only in the wait.
        self.download_bytes(call, &buffer.region, bytemuck::cast_slice_mut(values))
            .map_err(|error| error.during(call.op))
    }

    pub(super) fn download_bytes(&self, call: Call, from: &Region, bytes: &mut [u8]) -> Result<()> {
        drop(self.enter_download(call)?);
        self.runtime().captures.check_host_may_wait(call.op)?;
        from.check_reachable(call.op, self.context(), false)?;
        let stage = |piece: Range<usize>| {
            let block = self.inner.pools.pinned.take_for_staging(piece.len())?;
            self.stage_piece(call, &from.part(piece), block)
        };
        let mut pieces = pieces(bytes.len(), PIECE).filter(|piece| !piece.is_empty());
        let Some(mut piece) = pieces.next() else { return self.synchronize_for(call) };
        let mut block = stage(piece.clone())?;
        for next_piece in pieces {
            let copied = self.enter_download(call)?.record_fence()?;
            if piece.start == 0 {
                // The stream's earlier work is waited for in the way that observers see.
                self.synchronize_for(call)?;
            }
            let next_block = stage(next_piece.clone())?;
            copied.wait()?;
            // SAFETY: the fence follows the copy into the block.
            unsafe { block.read_into(&mut bytes[piece]) };
            piece = next_piece;
            block = next_block;
        }
        self.synchronize_for(call)?;
        // SAFETY: the stream has finished the copy.
        unsafe { block.read_into(&mut bytes[piece]) };
        Ok(())
    }

    fn enter_download(&self, call: Call) -> Result<Entry<'_>> {
        let entry = self.target().enter(call)?;
        let help = "`copy` into a `PinnedBuffer`, and read that after the launch";
        entry.check_uncaptured("a download").map_err(|error| error.with_help(help))?;
        Ok(entry)
    }

    /// Queues a copy of `from`, which is at most a piece, into a staging block.
    fn stage_piece(&self, call: Call, from: &Region, block: HostBlock) -> Result<Arc<HostBlock>> {
        let block = Arc::new(block);
        let to = Region::staging(block.clone(), from.bytes());
        let uses = [Use::read(from), Use::write(&to)];
        self.enter_download(call)?.submit(&mut Op::new("download", &uses, Kind::Copy))?;
        Ok(block)
    }

    /// Queues a copy of all of `from` into staging blocks, one for each piece.
    pub(super) fn stage_download(&self, call: Call, from: &Region) -> Result<Vec<Arc<HostBlock>>> {
        self.state().check_usable(call.op)?;
        let mut blocks = Vec::new();
        for piece in pieces(from.bytes(), PIECE) {
            let mut block = self.inner.pools.pinned.take_for_staging(piece.len().max(1))?;
            block.unpin_if_spare = true;
            blocks.push(self.stage_piece(call, &from.part(piece), block)?);
        }
        Ok(blocks)
    }
}
