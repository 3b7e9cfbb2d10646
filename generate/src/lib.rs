//! Reading a Llama checkpoint as transformers saves it, and completing a prompt with it.

mod checkpoint;
mod completion;
mod config;
mod files;
mod hub;
mod tensors;

pub use checkpoint::Checkpoint;
pub use completion::Completion;
