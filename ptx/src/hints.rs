//! What a rewritten kernel does before it waits, and the hidden argument that tells it so.

use std::ops::Range;

/// A rewritten kernel gets this as its last parameter. [`Hints::to_bytes`] gives its value.
pub(crate) const PARAMETER: &str = ".param .align 8 .b8 stream_core_hints[24]";

/// The signal comes before the wait so that launches can run several kernels ahead. The other order
/// makes a graph that was just patched a tenth slower.
///
/// The first thread of each block in the grid's first row then prefetches that block's share of the
/// input. L2 is coherent, so that cannot change a result. The other rows jump straight to the wait, as
/// all do if there is nothing to prefetch.
///
/// It has no line break, so that the driver's messages give the lines of the original.
pub(crate) const PROLOGUE: &str = "{ { \
    .reg .u32 signal, rows, total, share, place, index; .reg .u64 address, offset, end; \
    .reg .pred acts; \
    ld.param.u32 signal, [stream_core_hints+16]; setp.ne.u32 acts, signal, 0; \
    @acts griddepcontrol.launch_dependents; \
    ld.param.u32 rows, [stream_core_hints+20]; \
    mov.u32 index, %ctaid.y; setp.lt.u32 acts, index, rows; \
    @!acts bra.uni stream_core_wait; \
    ld.param.u64 address, [stream_core_hints]; \
    ld.param.u32 total, [stream_core_hints+8]; \
    ld.param.u32 share, [stream_core_hints+12]; \
    mov.u32 place, %tid.x; \
    mov.u32 index, %tid.y; or.b32 place, place, index; \
    mov.u32 index, %tid.z; or.b32 place, place, index; \
    mov.u32 index, %ctaid.z; or.b32 place, place, index; \
    setp.eq.u32 acts, place, 0; \
    mov.u32 index, %ctaid.x; mul.wide.u32 offset, index, share; \
    cvt.u64.u32 end, total; setp.lt.and.u64 acts, offset, end, acts; \
    cvt.u32.u64 place, offset; sub.u32 total, total, place; min.u32 share, share, total; \
    add.u64 address, address, offset; \
    @acts cp.async.bulk.prefetch.L2.global [address], share; \
    stream_core_wait: griddepcontrol.wait; }";

/// The most blocks of a grid that lets its dependents launch early. Each block's signal takes time,
/// which in a grid of many short blocks adds up to more than the early launch saves.
const MAX_SIGNALLING_BLOCKS: u64 = 2048;

/// The most bytes that one launch prefetches. More takes bandwidth from the kernels that still run.
const MAX_PREFETCH: u64 = 2 << 20;

/// An input with this many bytes for each block, or more, is taken to be a table, of which the kernel
/// reads a few rows.
const TABLE_SHARE: u64 = 1 << 20;

/// The address and the size of a prefetch are multiples of this.
const GRANULE: u64 = 16;

/// What a kernel that was [rewritten](crate::with_overlap) does before it waits. By default that is
/// nothing, as a dependent may be another library's, which expects no early signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// Where the bytes to prefetch begin.
    address: u64,
    /// How many bytes to prefetch.
    total: u32,
    /// How many of those bytes each block takes, for as long as they last.
    share: u32,
    /// Whether the kernel lets its dependents launch.
    signals: bool,
}

impl Hints {
    /// The hints for a grid of so many `blocks`. `has_early_dependent` is whether a kernel that waits
    /// for itself follows, and `input` is memory that the kernel will read and nothing is writing.
    pub fn new(blocks: [u32; 3], has_early_dependent: bool, input: Range<u64>) -> Self {
        let count = blocks.into_iter().map(u64::from).fold(1, u64::saturating_mul);
        let signals = has_early_dependent && count <= MAX_SIGNALLING_BLOCKS;

        let address = input.start.next_multiple_of(GRANULE);
        let bytes = input.end.saturating_sub(address) / GRANULE * GRANULE;
        let share = bytes.div_ceil(blocks[0].max(1).into()).next_multiple_of(GRANULE);
        if share >= TABLE_SHARE {
            return Self { signals, ..Self::default() };
        }
        Self { address, total: bytes.min(MAX_PREFETCH) as u32, share: share as u32, signals }
    }

    /// How many bytes the whole grid prefetches.
    pub fn prefetched_bytes(self) -> u32 {
        self.total
    }

    /// The kernel's hidden last argument.
    pub fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.total.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.share.to_le_bytes());
        bytes[16] = self.signals.into();
        // This is how many rows of the grid prefetch.
        bytes[20] = (self.total > 0).into();
        bytes
    }
}
