//! Telling threads apart.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number for the calling thread, which is never zero and which no other thread ever has. Unlike
/// `std::thread::current`, this works at every stage of a thread's exit.
#[inline]
pub fn thread_token() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static TOKEN: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
    TOKEN.with(|token| *token)
}
