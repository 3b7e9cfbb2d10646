//! The backend against fake drivers, which are built with `rustc` as the tests run.

mod calls;
mod contexts;
mod copies_2d;
mod fake;
mod kernels;
mod loader;
mod nodes;
