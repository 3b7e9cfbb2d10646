//! The checker.

/// What the checker saw.
#[derive(Debug)]
pub struct Finding;
