//! The traits of a backend, and the plain types that stream-core shares with its backends and its checker.
//!
//! Applications depend on `stream-core`, which re-exports what they need from here.

mod backend;
mod device;
mod error;
mod graph;
mod grid;
mod handles;
mod id;
mod kernel;
mod priority;
mod thread;
mod work;

pub use backend::{Backend, Captures, Devices, Events, Memory, Streams};
pub use device::{DeviceInfo, EventFlags, MemoryUsage, StreamInfo};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use graph::{CaptureMode, CaptureStatus, GraphMemory, GraphPriority, NodeEdge, NodeWork};
pub use grid::{Dimensions, Grid};
pub use handles::{
    RawContext, RawEvent, RawExec, RawGate, RawGraph, RawKernel, RawModule, RawNode, RawStream,
};
pub use id::{EventId, GraphId, MemoryId, StreamId, StreamKind};
pub use kernel::{ArgumentKind, KernelInfo, KernelLaunch, ModuleCode, RawArgument};
pub use priority::Priority;
pub use thread::thread_token;
pub use work::{Copy2d, HostFn, SimulatedBody, SimulatedMemory, SimulatedWork};
