//! The special registers whose values stay the same for as long as a thread runs.

use std::array::from_fn;

use super::address::RESERVED_SHARED;
use super::launch::{Launch, coordinates};
use super::registers::{ALL_LANES, LANES, Row};

/// The most warps that a multiprocessor holds.
pub(super) const WARPS_IN_MULTIPROCESSOR: u32 = 64;

/// Where a warp is in its launch.
pub(super) struct Position<'a> {
    pub(super) launch: &'a Launch<'a>,
    pub(super) block: [u32; 3],
    pub(super) warp: usize,
    /// The address of the memory that a cooperative grid synchronizes through, and otherwise zero.
    pub(super) workspace: u64,
}

/// A register's value in each lane of a warp, on one axis: 0 for x, 1 for y and 2 for z.
type ValuesOnAxis = fn(&Position<'_>, usize) -> Row;

/// A register's value in each lane of a warp.
type Values = fn(&Position<'_>) -> Row;

/// The registers that have the components `.x`, `.y` and `.z`.
const VECTORS: &[(&str, ValuesOnAxis)] = &[
    ("%tid", |at, axis| thread_indices(at.launch.threads, at.warp, axis)),
    ("%ntid", |at, axis| [at.launch.threads[axis]; LANES]),
    ("%ctaid", |at, axis| [at.block[axis]; LANES]),
    ("%nctaid", |at, axis| [at.launch.blocks[axis]; LANES]),
    ("%clusterid", |at, axis| [at.block[axis] / at.launch.cluster_shape()[axis]; LANES]),
    ("%nclusterid", |at, axis| [at.launch.clusters()[axis]; LANES]),
    ("%cluster_ctaid", |at, axis| [at.block[axis] % at.launch.cluster_shape()[axis]; LANES]),
    ("%cluster_nctaid", |at, axis| [at.launch.cluster_shape()[axis]; LANES]),
];

/// The registers that have no components.
const SCALARS: &[(&str, Values)] = &[
    ("%cluster_ctarank", |at| [rank_in_cluster(at); LANES]),
    ("%cluster_nctarank", |at| [at.launch.cluster_shape().iter().product(); LANES]),
    ("%laneid", |_| from_fn(|lane| lane as u32)),
    ("%lanemask_lt", |_| from_fn(|lane| !(ALL_LANES << lane))),
    ("%lanemask_le", |_| from_fn(|lane| !(ALL_LANES << lane << 1))),
    ("%lanemask_eq", |_| from_fn(|lane| 1 << lane)),
    ("%lanemask_ge", |_| from_fn(|lane| ALL_LANES << lane)),
    ("%lanemask_gt", |_| from_fn(|lane| ALL_LANES << lane << 1)),
    ("%warpid", |at| [at.warp as u32; LANES]),
    ("%nwarpid", |_| [WARPS_IN_MULTIPROCESSOR; LANES]),
    ("%smid", |at| [multiprocessor(at); LANES]),
    ("%nsmid", |at| [at.launch.multiprocessors; LANES]),
    ("%gridid", |_| [1; LANES]),
    ("%dynamic_smem_size", |at| [at.launch.shared_bytes; LANES]),
    ("%reserved_smem_offset_begin", |_| [RESERVED_SHARED.start; LANES]),
    ("%reserved_smem_offset_0", |_| [RESERVED_SHARED.start; LANES]),
    ("%reserved_smem_offset_1", |_| [RESERVED_SHARED.start; LANES]),
    ("%reserved_smem_offset_end", |_| [RESERVED_SHARED.end; LANES]),
    ("%reserved_smem_offset_cap", |_| [RESERVED_SHARED.end; LANES]),
    ("%envreg1", |at| [(at.workspace >> 32) as u32; LANES]),
    ("%envreg2", |at| [at.workspace as u32; LANES]),
];

/// A special register, by its index in [`VECTORS`] or in [`SCALARS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Special {
    Vector { index: usize, axis: usize },
    Scalar { index: usize },
    Zero,
}

impl Special {
    pub(super) fn from_name(name: &str, component: Option<&str>) -> Option<Self> {
        if let Some(component) = component {
            let index = VECTORS.iter().position(|&(known, _)| known == name)?;
            let axis = [".x", ".y", ".z"].iter().position(|&axis| axis == component)?;
            return Some(Self::Vector { index, axis });
        }
        if let Some(index) = SCALARS.iter().position(|&(known, _)| known == name) {
            return Some(Self::Scalar { index });
        }
        let is_numbered = |prefix: &str, count: u32| {
            let number = name.strip_prefix(prefix).and_then(|rest| rest.parse::<u32>().ok());
            number.is_some_and(|number| number < count)
        };
        (is_numbered("%envreg", 32) || is_numbered("%pm", 8)).then_some(Self::Zero)
    }

    /// Its value in each lane of a warp.
    pub(super) fn values(self, position: &Position<'_>) -> Row {
        match self {
            Self::Vector { index, axis } => VECTORS[index].1(position, axis),
            Self::Scalar { index } => SCALARS[index].1(position),
            Self::Zero => [0; LANES],
        }
    }
}

fn rank_in_cluster(at: &Position<'_>) -> u32 {
    let cluster = at.launch.cluster_shape();
    number_of([0, 1, 2].map(|axis| at.block[axis] % cluster[axis]), cluster) as u32
}

fn multiprocessor(at: &Position<'_>) -> u32 {
    (number_of(at.block, at.launch.blocks) % u64::from(at.launch.multiprocessors)) as u32
}

/// One coordinate of each thread of a warp. It counts up from the first, to save divisions.
fn thread_indices(shape: [u32; 3], warp: usize, axis: usize) -> Row {
    let mut at = coordinates((warp * LANES) as u64, shape);
    from_fn(|_| {
        let index = at[axis];
        at[0] += 1;
        if at[0] == shape[0] {
            at = [0, at[1] + 1, at[2]];
        }
        if at[1] == shape[1] {
            at = [0, 0, at[2] + 1];
        }
        index
    })
}

/// The number of the item at these coordinates, where x changes fastest.
fn number_of(at: [u32; 3], shape: [u32; 3]) -> u64 {
    let [x, y, z] = at.map(u64::from);
    x + u64::from(shape[0]) * (y + u64::from(shape[1]) * z)
}
