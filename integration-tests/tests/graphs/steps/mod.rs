//! Steps that run through a `GraphCache`, captured or planned.

mod cache;
mod callers_stream;
mod early;
mod equivalence;
mod held_memory;
mod memory_bound;
mod no_graphs;
mod outer_stream;
mod overlap_trial;
mod planned;
mod planned_closures;
mod planned_edits;
mod random;
mod replay;
mod temporaries;
mod while_recording;
