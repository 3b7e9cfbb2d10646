//! The arguments of a launch, each of which also declares how the kernel uses it.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::Pod;

use crate::{AsRegion, Region};

/// Memory that the kernel only reads. The parameter receives its address.
#[derive(Debug)]
pub struct In<'a, M: ?Sized>(pub &'a M);

/// Memory that the kernel writes without reading. The checker counts all of it as written.
#[derive(Debug)]
pub struct Out<'a, M: ?Sized>(pub &'a M);

/// Memory that the kernel reads and writes.
#[derive(Debug)]
pub struct InOut<'a, M: ?Sized>(pub &'a M);

/// Declares memory that the kernel reaches through a table of pointers, as in `Indirect(In(&x))`.
/// It fills no parameter, so put it after the arguments that do.
#[derive(Clone, Copy, Debug)]
pub struct Indirect<A>(pub A);

/// One argument of a launch: [`In`], [`Out`], [`InOut`], [`Indirect`] or a [`Pod`] value. It is
/// sealed.
pub trait Argument: sealed::One {}

/// All the arguments of a launch: a tuple of up to 16 [`Argument`]s, or an
/// [`&ArgumentList`](ArgumentList). It is sealed.
pub trait Arguments: sealed::Many {}

pub(crate) mod sealed {
    use super::{Cow, Region};

    /// An argument with its type erased.
    #[derive(Debug)]
    pub enum Erased<'a> {
        Value(&'a [u8]),
        Memory(Cow<'a, Region>, Role),
    }

    /// How a kernel uses a memory argument.
    #[derive(Clone, Copy, Debug)]
    pub struct Role {
        pub(crate) read: bool,
        pub(crate) write: bool,
        pub(crate) is_parameter: bool,
    }

    pub trait One {
        fn erase(&self) -> Erased<'_>;
    }

    pub trait Many {
        fn for_each<'a>(&'a self, visit: impl FnMut(Erased<'a>));
    }
}

use sealed::{Erased, Many, One, Role};

impl<T: One> Argument for T {}
impl<T: Many> Arguments for T {}

impl<T: Pod> One for T {
    #[inline]
    fn erase(&self) -> Erased<'_> {
        Erased::Value(bytemuck::bytes_of(self))
    }
}

macro_rules! memory_argument {
    ($name:ident, read: $read:literal, write: $write:literal) => {
        impl<M: AsRegion + ?Sized> One for $name<'_, M> {
            #[inline]
            fn erase(&self) -> Erased<'_> {
                let role = Role { read: $read, write: $write, is_parameter: true };
                Erased::Memory(self.0.borrow_region(), role)
            }
        }

        impl<M: AsRegion + ?Sized> One for Indirect<$name<'_, M>> {
            #[inline]
            fn erase(&self) -> Erased<'_> {
                let role = Role { read: $read, write: $write, is_parameter: false };
                Erased::Memory(self.0.0.borrow_region(), role)
            }
        }

        impl<M: ?Sized> Copy for $name<'_, M> {}

        impl<M: ?Sized> Clone for $name<'_, M> {
            fn clone(&self) -> Self {
                *self
            }
        }
    };
}

memory_argument!(In, read: true, write: false);
memory_argument!(Out, read: false, write: true);
memory_argument!(InOut, read: true, write: true);

impl Many for () {
    fn for_each<'a>(&'a self, _: impl FnMut(Erased<'a>)) {}
}

/// Implements [`Many`] for the tuple of all these types, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Argument, $($rest: Argument),*> Many for ($first, $($rest),*) {
            #[inline]
            #[allow(non_snake_case, reason = "each value is named after its type")]
            fn for_each<'a>(&'a self, mut visit: impl FnMut(Erased<'a>)) {
                let ($first, $($rest),*) = self;
                visit($first.erase());
                $(visit($rest.erase());)*
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);

/// Arguments put together at run time, for generated code or a varying number of [`Indirect`]s.
///
/// It keeps its buffers alive, and can be launched any number of times.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
/// use stream_core::{ArgumentList, AsRegion, In, Indirect, Out};
///
/// let rows = [stream.upload(&[1.0f32, 2.0])?, stream.upload(&[3.0f32, 4.0])?];
/// let table = stream.upload(&rows.each_ref().map(|row| row.addresses().start))?;
/// let sums = stream.alloc::<f32>(2)?;
///
/// let mut arguments = ArgumentList::new();
/// arguments.push(Out(&sums)).push(In(&table)).push(2u32);
/// for row in &rows {
///     arguments.push(Indirect(In(row)));
/// }
/// // Then `kernel.launch(&stream, grid, &arguments)`.
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ArgumentList {
    items: Vec<Item>,
    /// The bytes of all the values.
    values: Vec<u8>,
}

#[derive(Clone, Debug)]
enum Item {
    Value(Range<usize>),
    Memory(Region, Role),
}

impl ArgumentList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an argument.
    pub fn push(&mut self, argument: impl Argument) -> &mut Self {
        match argument.erase() {
            Erased::Value(bytes) => self.push_bytes(bytes),
            Erased::Memory(region, role) => {
                self.items.push(Item::Memory(region.into_owned(), role));
                self
            }
        }
    }

    /// Adds one value whose size is known only at run time, such as a generated struct.
    pub fn push_bytes(&mut self, value: &[u8]) -> &mut Self {
        let start = self.values.len();
        self.values.extend_from_slice(value);
        self.items.push(Item::Value(start..self.values.len()));
        self
    }

    /// Empties the list, and keeps its room for the next launch's arguments.
    pub fn clear(&mut self) {
        self.items.clear();
        self.values.clear();
    }
}

impl Many for &ArgumentList {
    fn for_each<'a>(&'a self, visit: impl FnMut(Erased<'a>)) {
        let erase = |item: &'a Item| match item {
            Item::Value(range) => Erased::Value(&self.values[range.clone()]),
            Item::Memory(region, role) => Erased::Memory(Cow::Borrowed(region), *role),
        };
        self.items.iter().map(erase).for_each(visit);
    }
}
