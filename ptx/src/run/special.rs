//! The special registers whose values stay the same for as long as a thread runs.

use super::address::RESERVED_SHARED;
use super::launch::{Launch, coordinates};
use super::registers::{LANES, Row};

/// The most warps that a multiprocessor holds.
pub(super) const WARPS_IN_MULTIPROCESSOR: u32 = 64;

/// A special register. A number beside one is its axis: 0 for x, 1 for y and 2 for z.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    BlocksInCluster(usize),
    RankInCluster,
    RanksInCluster,
    Lane,
    /// The lanes below, at and above a thread's own, as far as each is chosen.
    LaneMask {
        below: bool,
        own: bool,
        above: bool,
    },
    Warp,
    Multiprocessor,
    Multiprocessors,
    DynamicSharedBytes,
    /// The halves of the address of the memory that a cooperative grid synchronizes through.
    WorkspaceHigh,
    WorkspaceLow,
    Fixed(u32),
}

impl Special {
    pub(super) fn from_name(name: &str, component: Option<&str>) -> Option<Self> {
        if let Some(component) = component {
            let axis = [".x", ".y", ".z"].iter().position(|&axis| axis == component)?;
            return Some(match name {
                "%tid" => Self::Thread(axis),
                "%ntid" => Self::Threads(axis),
                "%ctaid" => Self::Block(axis),
                "%nctaid" => Self::Blocks(axis),
                "%clusterid" => Self::Cluster(axis),
                "%nclusterid" => Self::Clusters(axis),
                "%cluster_ctaid" => Self::BlockInCluster(axis),
                "%cluster_nctaid" => Self::BlocksInCluster(axis),
                _ => return None,
            });
        }
        let is_numbered = |prefix: &str, count: u32| {
            let number = name.strip_prefix(prefix).and_then(|rest| rest.parse::<u32>().ok());
            number.is_some_and(|number| number < count)
        };
        Some(match name {
            "%cluster_ctarank" => Self::RankInCluster,
            "%cluster_nctarank" => Self::RanksInCluster,
            "%laneid" => Self::Lane,
            "%lanemask_lt" => Self::LaneMask { below: true, own: false, above: false },
            "%lanemask_le" => Self::LaneMask { below: true, own: true, above: false },
            "%lanemask_eq" => Self::LaneMask { below: false, own: true, above: false },
            "%lanemask_ge" => Self::LaneMask { below: false, own: true, above: true },
            "%lanemask_gt" => Self::LaneMask { below: false, own: false, above: true },
            "%warpid" => Self::Warp,
            "%nwarpid" => Self::Fixed(WARPS_IN_MULTIPROCESSOR),
            "%smid" => Self::Multiprocessor,
            "%nsmid" => Self::Multiprocessors,
            "%gridid" => Self::Fixed(1),
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            "%reserved_smem_offset_begin"
            | "%reserved_smem_offset_0"
            | "%reserved_smem_offset_1" => Self::Fixed(RESERVED_SHARED.start),
            "%reserved_smem_offset_end" | "%reserved_smem_offset_cap" => {
                Self::Fixed(RESERVED_SHARED.end)
            }
            "%envreg1" => Self::WorkspaceHigh,
            "%envreg2" => Self::WorkspaceLow,
            _ if is_numbered("%envreg", 32) || is_numbered("%pm", 8) => Self::Fixed(0),
            _ => return None,
        })
    }

    /// Its value in each lane of a warp. `workspace` is the address of a cooperative grid's, or zero.
    pub(super) fn values(
        self,
        launch: &Launch<'_>,
        block: [u32; 3],
        warp: usize,
        workspace: u64,
    ) -> Row {
        let cluster = launch.cluster_shape();
        let same_in_all_lanes = match self {
            Self::Thread(axis) => return thread_indices(launch.threads, warp, axis),
            Self::Lane => return std::array::from_fn(|lane| lane as u32),
            Self::LaneMask { below, own, above } => {
                return std::array::from_fn(|lane| {
                    let bit = 1u32 << lane;
                    let part = |is_chosen: bool, lanes: u32| if is_chosen { lanes } else { 0 };
                    part(below, bit - 1) | part(own, bit) | part(above, !(bit | (bit - 1)))
                });
            }
            Self::Threads(axis) => launch.threads[axis],
            Self::Block(axis) => block[axis],
            Self::Blocks(axis) => launch.blocks[axis],
            Self::Cluster(axis) => block[axis] / cluster[axis],
            Self::Clusters(axis) => launch.clusters()[axis],
            Self::BlockInCluster(axis) => block[axis] % cluster[axis],
            Self::BlocksInCluster(axis) => cluster[axis],
            Self::RankInCluster => {
                number_of([0, 1, 2].map(|axis| block[axis] % cluster[axis]), cluster) as u32
            }
            Self::RanksInCluster => cluster.iter().product(),
            Self::Warp => warp as u32,
            Self::Multiprocessor => {
                (number_of(block, launch.blocks) % u64::from(launch.multiprocessors)) as u32
            }
            Self::Multiprocessors => launch.multiprocessors,
            Self::DynamicSharedBytes => launch.shared_bytes,
            Self::WorkspaceHigh => (workspace >> 32) as u32,
            Self::WorkspaceLow => workspace as u32,
            Self::Fixed(value) => value,
        };
        [same_in_all_lanes; LANES]
    }
}

/// One coordinate of each thread of a warp. It counts up from the first, to save divisions.
fn thread_indices(shape: [u32; 3], warp: usize, axis: usize) -> Row {
    let mut at = coordinates((warp * LANES) as u64, shape);
    std::array::from_fn(|_| {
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
