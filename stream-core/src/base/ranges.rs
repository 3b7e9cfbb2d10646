//! A set of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges, as the end for each start.
#[derive(Default)]
pub(crate) struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    pub(crate) fn add(&mut self, mut range: Range<u64>) {
        while let Some(met) = self.last_overlap(&range) {
            self.0.remove(&met.start);
            range = range.start.min(met.start)..range.end.max(met.end);
        }
        if !range.is_empty() {
            self.0.insert(range.start, range.end);
        }
    }

    pub(crate) fn overlaps(&self, range: &Range<u64>) -> bool {
        self.last_overlap(range).is_some()
    }

    fn last_overlap(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        (end > range.start && !range.is_empty()).then_some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_overlaps_what_any_added_range_does() {
        let all = || (0..6).flat_map(|start| (start..6).map(move |end| start..end));
        for (a, b, c) in all().flat_map(|a| all().map(move |b| (a.clone(), b, 2..3))) {
            let mut set = Ranges::default();
            [&c, &a, &b].into_iter().for_each(|range| set.add(range.clone()));
            for asked in all() {
                let expected = asked.clone().any(|at| [&a, &b, &c].iter().any(|r| r.contains(&at)));
                assert_eq!(set.overlaps(&asked), expected, "{a:?} and {b:?}, asked {asked:?}");
            }
        }
    }
}
