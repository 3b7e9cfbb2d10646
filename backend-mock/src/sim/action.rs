//! What a queued operation does.

use std::sync::Arc;
use std::time::Duration;

use super::graph::GraphData;
use super::memory::PendingFree;
use super::scheduler::StampId;
use crate::{DeviceMemory, Error, Result};

type BodyFn = dyn Fn(&mut DeviceMemory<'_>) -> Result<(), String> + Send + Sync;

pub(crate) struct Body {
    pub(crate) name: String,
    pub(crate) function: Box<BodyFn>,
}

#[derive(Clone, Default)]
pub(crate) enum Action {
    /// Only orders other operations.
    #[default]
    Marker,
    /// A marker that notes the time.
    Stamp(StampId),
    /// A marker that keeps a graph's values alive.
    Keep(#[expect(dead_code, reason = "held only to be dropped")] Arc<GraphData>),
    Kernel {
        duration: Duration,
        body: Option<Arc<Body>>,
    },
    Host(Arc<dyn Fn() + Send + Sync>),
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    Fill(Fill),
    /// The device's side of an allocation.
    Map {
        address: u64,
        bytes: usize,
    },
    /// The device's side of a free.
    Unmap(PendingFree),
}

impl Action {
    /// Whether it is done the moment that its dependencies are, without a step.
    pub(super) fn is_marker(&self) -> bool {
        matches!(self, Self::Marker | Self::Stamp(_) | Self::Keep(_))
    }

    pub(crate) fn is_user_code(&self) -> bool {
        matches!(self, Self::Kernel { body: Some(_), .. } | Self::Host(_))
    }
}

/// `count` writes of a pattern, `stride` bytes apart.
#[derive(Clone, Copy)]
pub(crate) struct Fill {
    pub(super) address: u64,
    pub(super) value: [u8; 4],
    pub(super) width: usize,
    pub(super) stride: usize,
    pub(super) count: usize,
    /// From the first byte written to the last.
    pub(super) span: usize,
}

impl Fill {
    pub(crate) fn new(address: u64, pattern: &[u8], stride: usize, count: usize) -> Result<Self> {
        let width = pattern.len();
        if !matches!(width, 1 | 2 | 4) {
            return Err(Error::invalid(format!("a pattern has 1, 2 or 4 bytes, not {width}")));
        }
        if !address.is_multiple_of(width as u64) || !stride.is_multiple_of(width) || stride == 0 {
            return Err(Error::invalid(format!(
                "address {address:#x} and stride {stride} do not suit a pattern of {width} bytes"
            )));
        }
        let span = count.checked_sub(1).and_then(|n| n.checked_mul(stride)?.checked_add(width));
        let Some(span) = span else {
            return Err(Error::invalid(format!(
                "cannot fill {count} values, {stride} bytes apart"
            )));
        };
        let mut value = [0; 4];
        value[..width].copy_from_slice(pattern);
        Ok(Self { address, value, width, stride, count, span })
    }
}
