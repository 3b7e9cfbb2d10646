//! The arguments of a launch.

mod list;

use std::any::TypeId;
use std::borrow::Cow;
use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::Pod;
use stream_core_ptx::effects::Access;

pub use list::ArgumentList;

use crate::backend::{ArgumentKind, RawArgument};
use crate::memory::Use;
use crate::op::Reach;
use crate::{AsRegion, Buffer, PinnedBuffer, Region, Strided};

/// Declares that the kernel only reads some memory. The parameter receives its address.
///
/// A kernel from PTX needs no declaration: give it `&buffer`. If its code may do more than is
/// declared, a planned step counts that too, so a false declaration never changes a result.
#[derive(Debug)]
pub struct In<'a, M: ?Sized>(pub &'a M);

/// Declares that the kernel writes some memory without reading it. The checker counts all of it as
/// written. See [`In`].
#[derive(Debug)]
pub struct Out<'a, M: ?Sized>(pub &'a M);

/// Declares that the kernel reads and writes some memory. See [`In`].
#[derive(Debug)]
pub struct InOut<'a, M: ?Sized>(pub &'a M);

/// A pointer that may be null, as in `Nullable(bias.as_ref())` or `Nullable(Some(In(&bias)))`.
#[derive(Clone, Copy, Debug)]
pub struct Nullable<A>(pub Option<A>);

/// Declares memory that the kernel reaches through a table of pointers, as in `Indirect(In(&x))`.
/// It fills no parameter, so put it after the arguments that do.
///
/// It is also the way to declare memory whose address is passed as a number, or in a struct. A launch
/// does not keep undeclared memory alive, and the checker misses the races on it.
#[derive(Clone, Copy, Debug)]
pub struct Indirect<A>(pub A);

/// One argument of a launch. It is sealed.
///
/// | Argument | The parameter receives |
/// |---|---|
/// | A [`Pod`] value | Its bytes |
/// | A reference to a [`Buffer`], a [`PinnedBuffer`], a [`Strided`] view or a [`Region`] | Its address. For another type that is [`AsRegion`], pass `&*x.as_region()`. |
/// | [`In`], [`Out`] or [`InOut`] | The address of what it declares |
/// | [`Nullable`] | An address, or null |
/// | [`Indirect`] | Nothing, as it fills no parameter |
pub trait Argument: sealed::One {}

/// All the arguments of a launch: a tuple of up to 16 [`Argument`]s, or an
/// [`&ArgumentList`](ArgumentList). It is sealed.
pub trait Arguments: sealed::Many {}

pub(crate) mod sealed {
    use super::{Access, ArgumentKind, ArgumentList, Cow, Range, RawArgument, Reach, Region, Use};

    /// An argument with its type erased.
    #[derive(Debug)]
    pub enum Erased<'a> {
        Value(&'a [u8]),
        Memory(Cow<'a, Region>, Role),
    }

    /// How a kernel uses a memory argument.
    #[derive(Clone, Copy, Debug)]
    pub struct Role {
        /// What the user says that the kernel does, which is nothing for a bare buffer.
        pub(crate) declared: Option<Access>,
        pub(crate) is_parameter: bool,
    }

    /// What the kernel's code may do, which gives each memory argument its use.
    #[derive(Clone, Copy)]
    pub struct Sorter<'a>(pub(crate) &'a Reach);

    /// A launch's arguments, sorted into what the driver gets and what the library tracks.
    pub struct Sorted<'a> {
        pub(crate) parameters: &'a [RawArgument<'a>],
        /// The kind of each of `parameters`.
        pub(crate) kinds: &'a [ArgumentKind],
        /// The addresses of the memory that fills no parameter.
        pub(crate) indirect: &'a [Range<u64>],
        pub(crate) uses: &'a [Use<'a>],
        /// One bit for each of the first parameters that is given memory.
        pub(crate) buffers: u16,
    }

    opaque_debug!(Sorted<'_>, Sorter<'_>);

    pub trait One {
        fn erase(&self) -> Erased<'_>;

        #[inline]
        fn kind() -> ArgumentKind {
            ArgumentKind::Pointer
        }
    }

    /// An argument that gives a parameter the address of some memory.
    pub trait Pointer {
        const ROLE: Role;

        fn region(&self) -> Cow<'_, Region>;
    }

    pub trait Many {
        /// The arguments in their order, for a twin or an audit.
        fn to_list(&self) -> ArgumentList;

        /// Lends `take` the arguments, sorted on the stack.
        fn sort<R>(&self, sorter: Sorter<'_>, take: impl FnOnce(Sorted<'_>) -> R) -> R;
    }
}

use sealed::{Erased, Many, One, Pointer, Role, Sorted, Sorter};

// A tuple's arguments are sorted when its launch is compiled, if all of this is inlined. A planned
// step repeats hundreds of launches, each of which has only some tens of nanoseconds to spare.
impl Erased<'_> {
    #[inline(always)]
    fn parameter(&self) -> Option<RawArgument<'_>> {
        match self {
            Self::Value(bytes) => Some(RawArgument::Value(bytes)),
            Self::Memory(region, role) => role.parameter(region),
        }
    }

    /// Its use, if it is memory. It comes after `index` arguments that fill parameters.
    #[inline(always)]
    fn used(&self, sorter: Sorter<'_>, index: usize) -> Option<Use<'_>> {
        let Self::Memory(region, role) = self else { return None };
        Some(role.used(region, sorter, index))
    }

    #[inline(always)]
    fn indirect(&self) -> Option<Range<u64>> {
        match self {
            Self::Memory(region, role) if !role.is_parameter => Some(region.addresses.clone()),
            _ => None,
        }
    }

    /// Drops it. Unlike the compiler's own code for that, this is inlined, and mostly comes to nothing.
    #[inline(always)]
    fn release(self) {
        match self {
            Self::Memory(Cow::Owned(region), _) => drop(region),
            borrowed => std::mem::forget(borrowed),
        }
    }
}

impl Role {
    #[inline(always)]
    fn parameter(self, region: &Region) -> Option<RawArgument<'static>> {
        self.is_parameter.then_some(RawArgument::Address(region.addresses.start))
    }

    #[inline(always)]
    fn used<'a>(self, region: &'a Region, Sorter(reach): Sorter<'_>, index: usize) -> Use<'a> {
        match self.declared {
            Some(declared) if !self.is_parameter => {
                Use { is_indirect: true, ..Use::new(region, declared) }
            }
            declared => reach.of_argument(index, region, declared),
        }
    }
}

impl<T: One> Argument for T {}
impl<T: Many> Arguments for T {}

impl<T: Pod> One for T {
    #[inline]
    fn erase(&self) -> Erased<'_> {
        Erased::Value(bytemuck::bytes_of(self))
    }

    // An optimised build works this out when it is compiled.
    #[inline(always)]
    fn kind() -> ArgumentKind {
        macro_rules! is_made_of {
            ($($number:ty),+) => { $(is_scalar_or_vector::<T, $number>())||+ };
        }
        // An array of `u8` may hold the bytes of any value.
        let is_byte = TypeId::of::<T>() == TypeId::of::<u8>();
        if is_byte || is_made_of!(u32, u64, usize, i32, i64, isize, u16, i16, i8) {
            ArgumentKind::Integer
        } else if is_made_of!(f32, f64) {
            ArgumentKind::Float
        } else {
            ArgumentKind::Other
        }
    }
}

/// Whether `T` is `Number`, or an array of them that is as long as one of a GPU's vector types.
#[inline]
fn is_scalar_or_vector<T: 'static, Number: 'static>() -> bool {
    let expected = match size_of::<T>() / size_of::<Number>() {
        1 => TypeId::of::<Number>(),
        2 => TypeId::of::<[Number; 2]>(),
        4 => TypeId::of::<[Number; 4]>(),
        8 => TypeId::of::<[Number; 8]>(),
        16 => TypeId::of::<[Number; 16]>(),
        _ => return false,
    };
    TypeId::of::<T>() == expected
}

impl<M: AsRegion + ?Sized> Pointer for &M {
    const ROLE: Role = Role { declared: None, is_parameter: true };

    #[inline]
    fn region(&self) -> Cow<'_, Region> {
        self.as_region()
    }
}

/// Makes arguments of some [`Pointer`]s. A blanket `impl` would conflict with that for `Pod` types.
macro_rules! pointer_arguments {
    ($([$($generics:tt)*] $pointer:ty),+) => {$(
        impl<$($generics)*> One for $pointer {
            #[inline]
            fn erase(&self) -> Erased<'_> {
                Erased::Memory(Pointer::region(self), Self::ROLE)
            }
        }
    )+};
}

pointer_arguments!([T] &Buffer<T>, [T] &PinnedBuffer<T>, [T] &Strided<T>, [] &Region);

impl<A: Pointer> One for Nullable<A> {
    #[inline]
    fn erase(&self) -> Erased<'_> {
        let region = self.0.as_ref().map_or(Cow::Borrowed(Region::null()), A::region);
        Erased::Memory(region, A::ROLE)
    }
}

macro_rules! declaration {
    ($name:ident, $access:expr) => {
        impl<M: AsRegion + ?Sized> Pointer for $name<'_, M> {
            const ROLE: Role = Role { declared: Some($access), is_parameter: true };

            #[inline]
            fn region(&self) -> Cow<'_, Region> {
                self.0.as_region()
            }
        }

        pointer_arguments!([M: AsRegion + ?Sized] $name<'_, M>);

        impl<M: AsRegion + ?Sized> One for Indirect<$name<'_, M>> {
            #[inline]
            fn erase(&self) -> Erased<'_> {
                Erased::Memory(self.0.region(), Role { declared: Some($access), is_parameter: false })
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

declaration!(In, Access::READ);
declaration!(Out, Access::WRITE);
declaration!(InOut, Access::BOTH);

/// Implements [`Many`] for the tuple of all these types, and for each shorter one.
macro_rules! tuples {
    () => { tuple!(); };
    ($first:ident $($rest:ident)*) => {
        tuple!($first $($rest)*);
        tuples!($($rest)*);
    };
}

macro_rules! tuple {
    ($($type:ident)*) => {
        #[allow(non_snake_case, reason = "each value is named after its type")]
        #[allow(unused_mut, unused_variables, reason = "the empty tuple has nothing to sort")]
        impl<$($type: Argument),*> Many for ($($type,)*) {
            fn to_list(&self) -> ArgumentList {
                let ($($type,)*) = self;
                let mut list = ArgumentList::new();
                $(list.push_borrowed($type);)*
                list
            }

            // With no loop, the sorting is done when this is compiled.
            #[inline(always)]
            fn sort<R>(&self, sorter: Sorter<'_>, take: impl FnOnce(Sorted<'_>) -> R) -> R {
                let ($($type,)*) = self;
                $(let $type = $type.erase();)*
                let mut parameters = ArrayVec::<_, 16>::new();
                let mut uses = ArrayVec::<_, 16>::new();
                let mut buffers = 0;
                let mut kinds = ArrayVec::<_, 16>::new();
                let mut indirect = ArrayVec::<_, 16>::new();
                $(
                    if let Some(used) = $type.used(sorter, parameters.len()) {
                        uses.push(used);
                    }
                    if let Some(parameter) = $type.parameter() {
                        buffers |= u16::from($type::kind() == ArgumentKind::Pointer) << parameters.len();
                        parameters.push(parameter);
                        kinds.push($type::kind());
                    }
                    if let Some(addresses) = $type.indirect() {
                        indirect.push(addresses);
                    }
                )*
                let result = take(Sorted {
                    parameters: &parameters,
                    kinds: &kinds,
                    indirect: &indirect,
                    uses: &uses,
                    buffers,
                });
                drop(parameters);
                drop(uses);
                $($type.release();)*
                result
            }
        }
    };
}

tuples!(A B C D E F G H I J K L M N O P);
