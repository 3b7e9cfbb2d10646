//! Shared parts of the tests, examples and benchmarks.
