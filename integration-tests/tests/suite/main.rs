//! The backend-independent suite: each test runs on the mock and, under `test-gpu`, on CUDA.
//! Those that need several devices, virtual time or injected faults run on the mock alone.

mod capture;
mod devices;
mod events;
mod foreign;
mod foreign_capture;
mod fork;
mod memory;
mod other_library;
mod pinned;
mod prelude;
mod priorities;
mod streams;
