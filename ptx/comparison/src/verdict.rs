//! Compares the outputs of one case.

use crate::case::Case;
use crate::tolerance;

/// How the mock's outputs compare with a GPU's, from best to worst.
#[derive(Debug, PartialEq, PartialOrd)]
pub(crate) enum Verdict {
    Identical,
    /// `share` is the largest error divided by the tolerance.
    WithinTolerance {
        share: f64,
    },
    /// It ran on the mock, and is known to hang a GPU.
    Skipped,
    NotRun {
        reason: String,
    },
    Different {
        reason: String,
    },
}

impl Verdict {
    pub(crate) fn of(case: &Case, is_exact: bool, mock: &[Vec<u8>], gpu: &[Vec<u8>]) -> Self {
        if !mock.iter().map(Vec::len).eq(gpu.iter().map(Vec::len)) {
            return Self::NotRun { reason: "the GPU's outputs have other sizes".to_owned() };
        }
        let mut verdict = Self::Identical;
        for (number, output) in case.outputs().enumerate() {
            if mock[number] == gpu[number] {
                continue;
            }
            let element = output.element;
            let (ours, theirs) = (element.decode(&mock[number]), element.decode(&gpu[number]));
            let (index, error) = tolerance::largest_error(&ours, &theirs);
            let of_steps = case.computes_in.map_or(0.0, tolerance::relative);
            let allowed = tolerance::relative(element).max(of_steps);
            if is_exact || !element.is_float() || error > allowed {
                let (ours, theirs) = (ours[index], theirs[index]);
                let reason = format!(
                    "value {index} of output {number} is {ours} on the mock and {theirs} on the GPU"
                );
                return Self::Different { reason };
            }
            verdict = verdict.or_worse(Self::WithinTolerance { share: error / allowed });
        }
        verdict
    }

    pub(crate) fn or_worse(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}

#[test]
fn only_an_inexact_kernel_may_differ_and_only_a_little() {
    use crate::element::Element::{self, F32, U32};

    let compare = |element: Element, is_exact, theirs| {
        let case = Case::covering(1).output(element, 1);
        Verdict::of(&case, is_exact, &[element.encode(1e6)], &[element.encode(theirs)])
    };
    assert_eq!(compare(F32, true, 1e6), Verdict::Identical);
    assert!(matches!(compare(F32, false, 1e6 + 1.0), Verdict::WithinTolerance { .. }));
    for verdict in [
        compare(F32, true, 1e6 + 1.0),
        compare(F32, false, 1e6 + 2.0),
        compare(F32, false, f64::NAN),
        compare(U32, false, 1e6 + 1.0),
    ] {
        assert!(matches!(verdict, Verdict::Different { .. }), "{verdict:?}");
    }
}
