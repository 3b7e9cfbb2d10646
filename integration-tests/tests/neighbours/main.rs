//! The library beside others in one process, under load, at exit, after a fault and on a timeline.
#![cfg(target_os = "linux")]

mod context;
mod cublas;
mod cudarc_streams;
mod exit;
mod like_candle;
mod load;
mod nccl;
#[cfg(feature = "nvtx")]
mod nvtx;
mod pytorch;
mod soak;
mod timeline;
mod trap;
