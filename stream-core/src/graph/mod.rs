//! Captures, the graphs that they become, and the graphs of a cache's steps.

pub(crate) mod capture;
mod captured_step;
mod early;
mod executable;
mod mistakes;
mod pieces;
mod planned_graph;
mod planned_step;
mod record_nodes;
mod slot;
mod step;
mod step_memory;
mod timing;
mod trial;
mod variant;

pub use capture::CaptureOptions;
pub(crate) use early::EarlyLaunches;
pub use executable::Graph;
pub(crate) use mistakes::Strictness;
pub(crate) use slot::GraphSlot;
pub(crate) use step::{Built, StepGraph};
pub(crate) use step_memory::{StepMemory, declined};

/// An executable graph, which outlives its launches.
type Exec = crate::queue::InUse<crate::driver::ExecHandle>;
