//! References that cost nothing where the target lives for ever.
//!
//! CUDA's runtime is one per process, so its handles need no count, and threads that clone them
//! share no cache line. A mock's runtime must die with its last handle, so there they count.

use std::ops::Deref;
use std::sync::{Arc, Weak};

/// An `Arc`, or a plain reference to something immortal.
pub(crate) enum Ref<T: 'static> {
    Immortal(&'static T),
    Counted(Arc<T>),
}

impl<T> Ref<T> {
    pub(crate) fn new(value: T, immortal: bool) -> Self {
        if immortal {
            Self::Immortal(Box::leak(Box::new(value)))
        } else {
            Self::Counted(Arc::new(value))
        }
    }

    pub(crate) fn is_immortal(&self) -> bool {
        matches!(self, Self::Immortal(_))
    }

    #[inline]
    pub(crate) fn is(&self, other: &T) -> bool {
        std::ptr::eq(&**self, other)
    }

    pub(crate) fn downgrade(&self) -> WeakRef<T> {
        match self {
            Self::Immortal(value) => WeakRef::Immortal(value),
            Self::Counted(value) => WeakRef::Counted(Arc::downgrade(value)),
        }
    }
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Self::Immortal(value) => Self::Immortal(value),
            Self::Counted(value) => Self::Counted(value.clone()),
        }
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::Immortal(value) => value,
            Self::Counted(value) => value,
        }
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
            Self::Immortal(value) => Some(Ref::Immortal(value)),
            Self::Counted(value) => value.upgrade().map(Ref::Counted),
        }
    }
}
