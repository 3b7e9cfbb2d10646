//! Arguments that are put together at run time.

use std::ops::Range;

use smallvec::SmallVec;

use super::Argument;
use super::sealed::{Erased, Many, Role, Sorted, Sorter};
use crate::Region;
use crate::backend::{ArgumentKind, INLINE_ARGUMENTS, RawArgument};
use crate::memory::Use;
use crate::op::{Declared, Uses};

/// Arguments put together at run time, for generated code or a varying number of [`Indirect`](super::Indirect)s.
///
/// It keeps its buffers alive, and can be launched any number of times.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
/// use stream_core::{ArgumentList, In, Indirect};
///
/// let rows = [stream.upload(&[1.0f32, 2.0])?, stream.upload(&[3.0f32, 4.0])?];
/// let table = stream.upload(&rows.each_ref().map(|row| row.addresses().start))?;
/// let sums = stream.alloc::<f32>(2)?;
///
/// let mut arguments = ArgumentList::new();
/// arguments.push(&sums).push(&table).push(2u32);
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
    /// The kind of each argument that fills a parameter.
    kinds: Vec<ArgumentKind>,
    /// The addresses of the memory that fills none.
    indirect: Vec<Range<u64>>,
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
    pub fn push<A: Argument>(&mut self, argument: A) -> &mut Self {
        self.push_borrowed(&argument)
    }

    pub(super) fn push_borrowed<A: Argument>(&mut self, argument: &A) -> &mut Self {
        let erased = argument.erase();
        match erased.indirect() {
            Some(addresses) => self.indirect.push(addresses),
            None => self.kinds.push(A::kind()),
        }
        match erased {
            Erased::Value(bytes) => self.push_value(bytes),
            Erased::Memory(region, role) => {
                self.items.push(Item::Memory(region.into_owned(), role));
                self
            }
        }
    }

    /// Adds one value whose size is known only at run time, such as a generated struct.
    pub fn push_bytes(&mut self, value: &[u8]) -> &mut Self {
        self.kinds.push(ArgumentKind::Other);
        self.push_value(value)
    }

    fn push_value(&mut self, value: &[u8]) -> &mut Self {
        let start = self.values.len();
        self.values.extend_from_slice(value);
        self.items.push(Item::Value(start..self.values.len()));
        self
    }

    /// Each argument that is memory, with its place in the list.
    pub(crate) fn memory(&self) -> impl Iterator<Item = (usize, &Region, Role)> {
        self.items.iter().enumerate().filter_map(|(index, item)| match item {
            Item::Value(_) => None,
            Item::Memory(region, role) => Some((index, region, *role)),
        })
    }

    /// The arguments as a twin sees them, given the `uses` that [`sort`](Many::sort) made of them.
    pub(crate) fn declared(&self, uses: &[Use<'_>]) -> Vec<Declared> {
        let mut uses = uses.iter().copied();
        let declare = |item: &Item| match item {
            Item::Value(at) => Some(Declared::Value(self.values[at.clone()].into())),
            Item::Memory(..) => uses.next().map(Declared::memory),
        };
        self.items.iter().filter_map(declare).collect()
    }

    /// Empties the list, and keeps its room for the next launch's arguments.
    pub fn clear(&mut self) {
        self.items.clear();
        self.values.clear();
        self.kinds.clear();
        self.indirect.clear();
    }
}

impl Many for &ArgumentList {
    fn to_list(&self) -> ArgumentList {
        ArgumentList::clone(self)
    }

    fn sort<R>(&self, sorter: Sorter<'_>, take: impl FnOnce(Sorted<'_>) -> R) -> R {
        let mut parameters = SmallVec::<[_; INLINE_ARGUMENTS]>::new();
        let mut uses = Uses::new();
        for item in &self.items {
            match item {
                Item::Value(at) => parameters.push(RawArgument::Value(&self.values[at.clone()])),
                Item::Memory(region, role) => {
                    uses.push(role.used(region, sorter, parameters.len()));
                    parameters.extend(role.parameter(region));
                }
            }
        }
        let (kinds, indirect) = (&self.kinds, &self.indirect);
        let bit = |(index, kind): (u16, &ArgumentKind)| {
            u16::from(*kind == ArgumentKind::Pointer) << index
        };
        let buffers = (0..16).zip(kinds).map(bit).sum();
        take(Sorted { parameters: &parameters, kinds, indirect, uses: &uses, buffers })
    }
}
