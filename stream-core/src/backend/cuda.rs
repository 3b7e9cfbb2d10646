//! The binding to `backend-cuda`.
