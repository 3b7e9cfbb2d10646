//! The backend-independent suite: each test runs on the mock and, under `test-gpu`, on CUDA.
//! Those that need several devices, virtual time or injected faults run on the mock alone.

mod auto_traits;
mod callbacks;
mod capture;
mod current;
mod devices;
mod dot;
mod double_failures;
mod events;
mod foreign;
mod foreign_capture;
mod fork;
mod futures;
mod graph_cache;
mod graph_memory;
mod ids;
mod kernels;
mod limits;
mod locals;
mod memory;
mod names;
mod observers;
mod partitions;
mod pinned;
mod planned;
mod planned_closures;
mod pool;
mod pool_model;
mod prelude;
mod priorities;
mod reentry;
mod reuse;
mod streams;
mod thread_caches;
mod threads;
mod work;
