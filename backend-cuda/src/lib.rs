//! The CUDA backend of stream-core: libcuda, loaded at run time.
//!
//! Applications depend on `stream-core` with its `cuda` feature, not on this crate. It is a thin
//! layer that trusts its caller: `stream-core` validates, and this crate makes the driver calls.
//! It builds with no toolkit and needs a driver for CUDA 12.0 or later.
//!
//! # A function table of its own
//!
//! The driver is called through a small table rather than through cudarc. cudarc's `CUresult` is a
//! Rust enum, so a code from a newer driver would be undefined behaviour; it panics on a missing
//! symbol; and its bindings vary with a version feature that the application chooses. Here results
//! are plain integers, every symbol has an ABI that 12.x and 13.x drivers share, and a symbol that
//! came after 12.0 is needed only by the ability that uses it.
//!
//! # Layout
//!
//! `sys` is the driver's ABI; `error`, `handles` and `gate_slots` are data that needs no
//! [`Driver`]; `driver` loads the library. `device`, `stream`, `event`, `memory` and `graph`
//! each implement one of the backend traits, and the other modules have their helpers.
//!
//! # Contexts
//!
//! A context is *live* if this crate returned it and it is not destroyed. It is not a `CUcontext`.
//! Every method but `bind` leaves the thread's current context as it found it.
//!
//! | Call | Context |
//! |---|---|
//! | record, wait, query, synchronise, destroy, capture status | Whichever is current. If the driver asks for one, the object's own is bound and the call repeated. |
//! | any call on a default stream | Bound first: the handle means a stream of the current context. |
//! | creation, memory, copies, fills, kernels, host functions, gates, graphs | Bound first: the driver may check addresses against the current context, or make things in it. |
//!
//! Binding a context that is already current costs one `cuCtxGetCurrent`.
//!
//! # Priorities
//!
//! As in `stream-core`, 0 is normal and greater levels are more urgent. CUDA's have the other sign.

mod attributes;
mod capture;
mod context;
mod copy_2d;
mod device;
mod driver;
mod error;
mod event;
mod gate_slots;
mod graph;
mod handles;
mod inspect;
mod kernel;
mod memory;
mod node;
mod partition;
mod stream;
mod sys;

pub use driver::Driver;
