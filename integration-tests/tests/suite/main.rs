//! The backend-independent suite: each test runs on the mock and, under `test-gpu`, on CUDA.
