//! Regions with gaps: the rows of a strided view, and lists of pages.

use std::fmt;
use std::ops::Range;

use stream_core_ranges::{Area, AreaMap, Rows};

use super::Region;
use crate::base::Arc;
use crate::{Error, Result};

/// Which of a region's addresses belong to it, if not all do.
#[derive(PartialEq, Eq)]
pub(crate) enum Layout {
    Rows(Rows),
    Pages {
        /// The addresses of each page, in the user's order.
        listed: Vec<Range<u64>>,
        /// The same addresses, sorted, with neighbours and repeats joined.
        runs: Vec<Range<u64>>,
    },
}

impl Layout {
    /// The bytes of a region with these addresses, as sorted ranges. If the layout has rows, only
    /// those rows of each range belong to the region.
    pub(crate) fn spans<'a>(
        layout: Option<&'a Self>,
        addresses: &'a Range<u64>,
    ) -> (&'a [Range<u64>], Option<Rows>) {
        match layout {
            Some(Self::Pages { runs, .. }) => (runs, None),
            Some(Self::Rows(rows)) => (std::slice::from_ref(addresses), Some(*rows)),
            None if addresses.is_empty() => (&[], None),
            None => (std::slice::from_ref(addresses), None),
        }
    }

    /// The rows or pages of a region with these addresses, in the order of its values.
    pub(crate) fn pieces<'a>(
        layout: Option<&'a Self>,
        addresses: &'a Range<u64>,
    ) -> impl Iterator<Item = Range<u64>> + 'a {
        let (spans, rows) = match layout {
            Some(Self::Pages { listed, .. }) => (&listed[..], None),
            _ => Self::spans(layout, addresses),
        };
        spans.iter().flat_map(move |span| Area::new(span.clone(), rows).runs())
    }
}

impl Region {
    /// Some rows of the region, from `offset` on. The sizes are in bytes, and the caller has checked them.
    pub(crate) fn rows_at(&self, offset: usize, rows: usize, width: usize, stride: usize) -> Self {
        if rows == 0 || width == 0 {
            return self.part(offset..offset);
        }
        let mut span = self.part(offset..offset + (rows - 1) * stride + width);
        if rows > 1 && stride > width {
            let rows = Rows { width: width as u64, stride: stride as u64 };
            span.layout = Some(Arc::new(Layout::Rows(rows)));
        }
        span
    }

    /// Some pages of the `len` values that it holds.
    pub(crate) fn pages<T, I>(&self, len: usize, page_len: usize, pages: &[I]) -> Result<Self>
    where
        I: Copy + TryInto<usize> + fmt::Display,
    {
        let Some(count) = len.checked_div(page_len) else {
            let error = Error::invalid("pages", "a page cannot have 0 values");
            return Err(error.with_help("give the length of a page, and then the pages' numbers"));
        };
        let mut listed = Vec::with_capacity(pages.len());
        for (place, &page) in pages.iter().enumerate() {
            let Some(page) = page.try_into().ok().filter(|&page| page < count) else {
                let buffer = self.describe("buffer");
                let message = format!(
                    "entry {place} is page {page}, and the {buffer} has {count} whole pages of {page_len} values"
                );
                let help = "pages count from 0; leave out a table's unused entries";
                return Err(Error::invalid("pages", message).with_help(help));
            };
            let start = |page| self.addresses.start + (page * page_len * size_of::<T>()) as u64;
            listed.push(start(page)..start(page + 1));
        }
        if listed.first().is_none_or(Range::is_empty) {
            return Ok(self.part(0..0));
        }
        let mut runs = listed.clone();
        runs.sort_unstable_by_key(|page| page.start);
        runs.dedup_by(|next, run| {
            let joins = next.start <= run.end;
            if joins {
                run.end = next.end;
            }
            joins
        });
        Ok(Self { layout: Some(Arc::new(Layout::Pages { listed, runs })), ..self.clone() })
    }

    /// Its rows, if it has gaps between them.
    pub(crate) fn rows(&self) -> Option<Rows> {
        if let Some(Layout::Rows(rows)) = self.layout.as_deref() { Some(*rows) } else { None }
    }

    /// Sorted ranges that each hold some of it: all of their addresses, or its [rows](Self::rows).
    pub(crate) fn spans(&self) -> &[Range<u64>] {
        Layout::spans(self.layout.as_deref(), &self.addresses).0
    }

    /// Its runs of consecutive addresses, in order.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans().iter().flat_map(|span| Area::new(span.clone(), self.rows()).runs())
    }

    /// Whether all of `run` belongs to the region.
    pub(crate) fn has_run(&self, run: &Range<u64>) -> bool {
        let spans = self.spans();
        let span = spans.get(spans.partition_point(|span| span.end < run.end));
        let Some(span) = span.filter(|span| span.start <= run.start) else { return false };
        let Some(Rows { width, stride }) = self.rows() else { return true };
        (run.start - span.start) % stride + (run.end - run.start) <= width
    }

    /// Whether all of `other` belongs to the region.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        // A later row lies in this region's rows just as the first does, if the strides are equal.
        let repeats = self.rows().zip(other.rows()).is_some_and(|(a, b)| a.stride == b.stride);
        let mut runs = other.runs().take(if repeats { 1 } else { usize::MAX });
        self.contains(&other.addresses) && runs.all(|run| self.has_run(&run))
    }

    /// Refuses a copy from this to `to` if they share a byte. Neither is a list of pages.
    pub(crate) fn check_apart(&self, op: &'static str, to: &Self) -> Result<()> {
        if self.addresses.end <= to.addresses.start || to.addresses.end <= self.addresses.start {
            return Ok(());
        }
        let mut source = AreaMap::default();
        source.set(&Area::new(self.addresses.clone(), self.rows()), &());
        if !source.overlaps(&Area::new(to.addresses.clone(), to.rows())) {
            return Ok(());
        }
        let (from, to) = (self.describe("source"), to.describe("destination"));
        Err(Error::invalid(op, format!("the {from} and the {to} overlap"))
            .with_help("copy through a temporary buffer"))
    }
}
