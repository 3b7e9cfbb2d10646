//! The backend against fake drivers, which are built with `rustc` as the tests run.

mod calls;
mod contexts;
mod fake;
mod kernels;
mod loader;
mod nodes;
