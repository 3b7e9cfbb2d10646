//! What device buffers and pinned buffers have in common: each is a typed view of a [`Region`].
//!
//! [`Region`]: super::Region

/// Gives a struct with the fields `region`, `len` and `_values` the methods of a view.
macro_rules! view {
    ($name:ident) => {
        impl<T: Pod> $name<T> {
            /// A view of a `region` that has no gaps, and holds `len` values.
            pub(crate) fn new(region: Region, len: usize) -> Self {
                Self { region, len, _values: PhantomData }
            }

            /// This view with a name for findings, errors, DOT and timelines. Views that are made
            /// from it have the name too; those that were made earlier keep theirs.
            ///
            /// An out-of-memory error lists a device buffer by the first name that a view of all of
            /// it was given.
            #[must_use]
            pub fn named(mut self, name: impl Into<std::sync::Arc<str>>) -> Self {
                let name = self.region.name.insert(name.into());
                if let Backing::Device(allocation) = &self.region.backing {
                    allocation.offer_name(&self.region.addresses, name);
                }
                self
            }

            /// The name that it was given.
            pub fn name(&self) -> Option<&str> {
                self.region.name.as_deref()
            }

            /// How many values it has.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// A view of some of the values.
            ///
            /// # Panics
            ///
            /// If the range is out of bounds, as indexing a slice does. See
            /// [`try_slice`](Self::try_slice).
            #[track_caller]
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> Self {
                match self.try_slice(range) {
                    Ok(view) => view,
                    Err(error) => panic!("{error}"),
                }
            }

            /// [`slice`](Self::slice), with an error for a range that is out of bounds.
            pub fn try_slice(&self, range: impl std::ops::RangeBounds<usize>) -> Result<Self> {
                let (region, len) = self.region.slice::<T>(range, self.len)?;
                Ok(Self { region, len, _values: PhantomData })
            }

            /// A view of `rows` rows of `width` values, each of which starts `stride` values after
            /// the last. The first starts where this view does, so [`slice`](Self::slice) first to
            /// take other columns.
            ///
            /// # Errors
            ///
            /// If the last row ends past this view, or the rows overlap.
            pub fn strided(
                &self,
                rows: usize,
                width: usize,
                stride: usize,
            ) -> Result<super::Strided<T>> {
                super::Strided::new(&self.region, self.len, rows, width, stride)
            }

            /// Some of its pages of `page_len` values, by their numbers, for work to declare. They may
            /// be in any order, and repeat.
            ///
            /// A kernel's parameter, and [`DeviceContext::ptr`](crate::DeviceContext::ptr), get the
            /// address of this whole view, from which a page table counts. A twin sees the pages end
            /// to end, as they are listed. The checker and planned steps count only those as touched.
            ///
            /// That costs as much as a slice for each run of neighbouring pages. Making the list
            /// allocates, so keep those that do not change between steps.
            ///
            /// # Errors
            ///
            /// If `page_len` is 0, or a number is not that of a whole page of this view.
            pub fn pages<I>(&self, page_len: usize, pages: &[I]) -> Result<Region>
            where
                I: Copy + TryInto<usize> + std::fmt::Display,
            {
                self.region.pages::<T, I>(self.len, page_len, pages)
            }
        }

        super::region::typed_region!($name);

        impl<T> super::region::sealed::Holds<T> for $name<T> {}

        impl<T> super::Elements<T> for $name<T> {
            fn len(&self) -> usize {
                self.len
            }
        }
    };
}

pub(super) use view;
