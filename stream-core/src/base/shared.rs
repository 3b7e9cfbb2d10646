//! References that cost nothing where the target lives for ever.
//!
//! CUDA's runtime is one per process, so its handles need no count, and threads that clone them
//! share no cache line. A mock's runtime must die with its last handle, so there they count.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

/// An `Arc`, or a plain reference to something immortal.
///
/// It is not an enum, so that following it is one load: every call follows several.
pub(crate) struct Ref<T: 'static> {
    /// The value in `owner`, or with no owner a `&'static T`.
    target: NonNull<T>,
    owner: Option<Arc<T>>,
}

// SAFETY: it gives what an `Arc<T>` or a `&'static T` gives, under the bounds of the stricter.
unsafe impl<T: Send + Sync> Send for Ref<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Ref<T> {}

impl<T> Ref<T> {
    pub(crate) fn new(value: T, immortal: bool) -> Self {
        if immortal {
            Self::immortal(Box::leak(Box::new(value)))
        } else {
            Self::counted(Arc::new(value))
        }
    }

    #[inline]
    fn immortal(value: &'static T) -> Self {
        Self { target: NonNull::from(value), owner: None }
    }

    #[inline]
    fn counted(value: Arc<T>) -> Self {
        Self { target: NonNull::from(&*value), owner: Some(value) }
    }

    pub(crate) fn is_immortal(&self) -> bool {
        self.owner.is_none()
    }

    #[inline]
    pub(crate) fn as_immortal(&self) -> Option<&'static T> {
        match self.owner {
            // SAFETY: with no owner, the target came from a `&'static T`.
            None => Some(unsafe { self.target.as_ref() }),
            Some(_) => None,
        }
    }

    #[inline]
    pub(crate) fn is(&self, other: &T) -> bool {
        std::ptr::eq(&**self, other)
    }

    pub(crate) fn downgrade(&self) -> WeakRef<T> {
        match self.as_immortal() {
            Some(value) => WeakRef::Immortal(value),
            None => WeakRef::Counted(self.owner.as_ref().map_or_else(Weak::new, Arc::downgrade)),
        }
    }
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { target: self.target, owner: self.owner.clone() }
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the target is immortal, or `owner` keeps it, and nobody has it mutably.
        unsafe { self.target.as_ref() }
    }
}

/// A [`Ref`] that keeps nothing alive.
pub(crate) enum WeakRef<T: 'static> {
    Immortal(&'static T),
    Counted(Weak<T>),
}

impl<T> WeakRef<T> {
    pub(crate) fn is_alive(&self) -> bool {
        !matches!(self, Self::Counted(value) if value.strong_count() == 0)
    }

    #[inline]
    pub(crate) fn upgrade(&self) -> Option<Ref<T>> {
        match self {
            Self::Immortal(value) => Some(Ref::immortal(value)),
            Self::Counted(value) => value.upgrade().map(Ref::counted),
        }
    }
}
