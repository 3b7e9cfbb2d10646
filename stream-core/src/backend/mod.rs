//! The interface between the shared logic and a driver, for authors of backends.
//!
//! A backend is thin and trusts its caller: the core validates once, and each method's `# Safety`
//! section lists what the core promises. Methods with a default are optional abilities, so the
//! traits can grow without breaking anyone.
//!
#![doc = include_str!("writing-a-backend.md")]

pub use stream_core_types::{
    ArgumentKind, Backend, CaptureMode, CaptureStatus, Captures, Copy2d, DeviceInfo, Devices,
    EventFlags, Events, GraphMemory, GraphPriority, HostFn, KernelInfo, KernelLaunch, Memory,
    MemoryUsage, ModuleCode, NodeEdge, NodeWork, RawArgument, RawContext, RawEvent, RawExec,
    RawGate, RawGraph, RawKernel, RawModule, RawNode, RawStream, SimulatedBody, SimulatedMemory,
    SimulatedWork, StreamInfo, Streams,
};

/// How many arguments a launch can have before it allocates.
pub(crate) const INLINE_ARGUMENTS: usize = 32;
