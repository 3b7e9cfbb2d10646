//! References that cost nothing where the target lives for ever.
//!
//! CUDA's runtime is one per process, so its handles need no count, and threads that clone them
//! share no cache line. A mock's runtime must die with its last handle, so there they count.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Weak};

/// An `Arc` that is not counted if its value is immortal.
///
/// An immortal value has one strong count, which all of its `Ref`s share and none gives up.
pub(crate) struct Ref<T: 'static>(ManuallyDrop<Arc<Shared<T>>>);

pub(crate) struct Shared<T> {
    immortal: bool,
    value: T,
}

impl<T> Ref<T> {
    pub(crate) fn new(value: T, immortal: bool) -> Self {
        Self(ManuallyDrop::new(Arc::new(Shared { immortal, value })))
    }

    #[inline]
    pub(crate) fn is_immortal(&self) -> bool {
        self.0.immortal
    }

    #[inline]
    pub(crate) fn as_immortal(&self) -> Option<&'static T> {
        // SAFETY: an immortal value is never dropped, and nobody has it mutably.
        self.is_immortal().then(|| unsafe { &*std::ptr::from_ref(&self.0.value) })
    }

    #[inline]
    pub(crate) fn is(&self, other: &T) -> bool {
        std::ptr::eq(&**self, other)
    }

    pub(crate) fn downgrade(&self) -> WeakRef<T> {
        match self.is_immortal() {
            true => WeakRef::Immortal(self.clone()),
            false => WeakRef::Counted(Arc::downgrade(&self.0)),
        }
    }
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: the copy of an immortal value's `Arc` is never dropped, so it needs no count.
        Self(if self.is_immortal() { unsafe { std::ptr::read(&self.0) } } else { self.0.clone() })
    }
}

impl<T> Drop for Ref<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_immortal() {
            // SAFETY: this owns a count, and is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

/// A [`Ref`] that keeps nothing alive.
pub(crate) enum WeakRef<T: 'static> {
    Immortal(Ref<T>),
    Counted(Weak<Shared<T>>),
}

impl<T> WeakRef<T> {
    pub(crate) fn is_alive(&self) -> bool {
        !matches!(self, Self::Counted(value) if value.strong_count() == 0)
    }

    #[inline]
    pub(crate) fn upgrade(&self) -> Option<Ref<T>> {
        match self {
            Self::Immortal(value) => Some(value.clone()),
            Self::Counted(value) => value.upgrade().map(|value| Ref(ManuallyDrop::new(value))),
        }
    }
}
