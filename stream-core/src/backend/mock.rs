//! The binding to `backend-mock`.
