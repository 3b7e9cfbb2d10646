//! A count of holders on top of an `Arc`, so that a recycled stream reuses its allocation.
//!
//! # Why it is sound
//!
//! The holders of an object own one strong count of its `Arc` between them, as the strong counts
//! of an `Arc` own one weak count. Whoever takes `holders` from 0 to 1 gives that count, in
//! [`Hold::first`], and whoever takes it from 1 to 0 gets it back. Nobody else raises it from 0.
//! So the object outlives every counted `Hold`. An uncounted one comes from a counted one that is
//! never dropped. `tests/loom.rs` models this file.

use std::ops::Deref;
use std::ptr::NonNull;

use crate::sync::{Arc, AtomicUsize, Ordering, fence};

pub(crate) trait Holdable: Send + Sync + Sized {
    /// Always the same counter, which starts at 0 and which only this module changes.
    fn holders(&self) -> &AtomicUsize;

    /// The last holder has let go.
    fn vacate(this: Arc<Self>);
}

pub(crate) struct Hold<T: Holdable> {
    object: NonNull<T>,
    counted: bool,
}

// SAFETY: a `Hold` gives what an `Arc<T>` gives, and `T` is `Send + Sync`.
unsafe impl<T: Holdable> Send for Hold<T> {}
// SAFETY: as above.
unsafe impl<T: Holdable> Sync for Hold<T> {}

impl<T: Holdable> Hold<T> {
    /// Becomes the only holder of a vacant object.
    pub(crate) fn first(object: Arc<T>) -> Self {
        let before = object.holders().swap(1, Ordering::AcqRel);
        if before != 0 {
            // Two sets of holders would each give back the one strong count.
            std::process::abort();
        }
        // SAFETY: `Arc::into_raw` never returns null.
        let object = unsafe { NonNull::new_unchecked(Arc::into_raw(object).cast_mut()) };
        Self { object, counted: true }
    }

    /// Joins the object's holders, if it has any.
    pub(crate) fn join(object: &Arc<T>) -> Option<Self> {
        let more = |holders: usize| (holders > 0).then_some(holders + 1);
        object.holders().fetch_update(Ordering::Acquire, Ordering::Relaxed, more).ok()?;
        Some(Self { object: NonNull::new(Arc::as_ptr(object).cast_mut())?, counted: true })
    }

    /// Holds the object for ever, so that clones need no count.
    pub(crate) fn immortalize(&mut self) {
        self.counted = false;
    }

    #[inline]
    pub(crate) fn is_only_holder(&self) -> bool {
        self.holders().load(Ordering::Acquire) == 1
    }

    /// A reference that keeps the object allocated but does not hold it.
    pub(crate) fn to_arc(&self) -> Arc<T> {
        // SAFETY: the pointer is an `Arc`'s, and the holders' strong count keeps it live.
        unsafe {
            Arc::increment_strong_count(self.object.as_ptr());
            Arc::from_raw(self.object.as_ptr())
        }
    }
}

impl<T: Holdable> Deref for Hold<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the holders' strong count keeps the object live.
        unsafe { self.object.as_ref() }
    }
}

impl<T: Holdable> Clone for Hold<T> {
    #[inline]
    fn clone(&self) -> Self {
        if self.counted && self.holders().fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            // Forgotten clones must not wrap the count.
            std::process::abort();
        }
        Self { object: self.object, counted: self.counted }
    }
}

impl<T: Holdable> Drop for Hold<T> {
    #[inline]
    fn drop(&mut self) {
        if self.counted && self.holders().fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: this was the last holder, so the holders' strong count is ours.
            T::vacate(unsafe { Arc::from_raw(self.object.as_ptr()) });
        }
    }
}
