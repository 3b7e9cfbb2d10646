//! The CUDA backend of stream-core.
