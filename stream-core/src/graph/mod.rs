//! Captures, the graphs that they become, and the graphs of a cache's steps.

pub(crate) mod capture;
mod executable;
mod mistakes;
mod planned;
mod record_nodes;
mod steps;
mod timing;

pub use capture::CaptureOptions;
pub(crate) use capture::Captured;
pub use executable::Graph;
pub(crate) use steps::{Built, StepGraph, StepMemory};
