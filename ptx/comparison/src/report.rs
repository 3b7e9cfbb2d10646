//! Runs every case on the mock, and counts each source's kernels by their verdicts.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use stream_core_ptx::effects::Effects;

use crate::mock::Mock;
use crate::recording::Recording;
use crate::suite::{File, Kernel};
use crate::tolerance;
use crate::verdict::Verdict;

/// The kernels of one source. Each has the verdict of its worst case.
#[derive(Default)]
struct Counts {
    kernels: usize,
    launches: usize,
    /// The kernels that are allowed no error.
    exact: usize,
    /// The kernels whose inferred effects do not bound their accesses.
    barriers: usize,
    identical: usize,
    within_tolerance: usize,
    different: usize,
    skipped: usize,
    not_run: usize,
    /// The kernels that had a finding on the mock, whatever their verdicts.
    with_findings: usize,
    /// The largest share of its tolerance that any kernel used.
    largest_share: f64,
}

impl Counts {
    /// Counts a verdict, and prints it if it is a problem.
    fn add(&mut self, name: &str, verdict: Verdict) {
        match verdict {
            Verdict::Identical => self.identical += 1,
            Verdict::WithinTolerance { share } => {
                self.within_tolerance += 1;
                self.largest_share = self.largest_share.max(share);
            }
            Verdict::Different { reason } => {
                println!("{name} differs: {reason}");
                self.different += 1;
            }
            Verdict::Skipped => {
                println!("{name} was skipped on the GPU, where it hangs");
                self.skipped += 1;
            }
            Verdict::NotRun { reason } => {
                println!("{name} did not run: {reason}");
                self.not_run += 1;
            }
        }
    }
}

/// Prints each problem, and then the counts. Returns whether there was no problem.
///
/// With no recording it only checks that the mock runs each case cleanly.
pub(crate) fn print(files: &[File], gpu: Option<&Recording>) -> Result<bool> {
    let mut sources = BTreeMap::<&str, Counts>::new();
    for file in files {
        let counts = sources.entry(&file.source).or_default();
        let mut mock = Mock::new(file.module.text())?;
        for kernel in &file.kernels {
            let id = file.module.kernel(&kernel.symbol).context("the kernel is missing")?;
            let is_exact = tolerance::is_exact(&file.module, id, kernel.may_fuse)?;
            let verdict = judge(&mock, kernel, is_exact, gpu);
            if let Some(finding) = mock.findings().first() {
                println!("{} has a finding: {finding}", kernel.name);
                counts.with_findings += 1;
            }
            let effects = Effects::of(&file.module, id);
            if kernel.cases.iter().any(|case| case.is_barrier(&effects)) {
                println!("{} is a barrier, so its effects are not checked", kernel.name);
                counts.barriers += 1;
            }
            counts.kernels += 1;
            counts.launches += kernel.cases.len();
            counts.exact += usize::from(is_exact);
            counts.add(&kernel.name, verdict);
            if mock.has_faulted() {
                mock = Mock::new(file.module.text())?;
            }
        }
    }
    print_table(&sources, gpu.is_some());
    Ok(sources.values().all(|counts| counts.different + counts.not_run + counts.with_findings == 0))
}

/// The verdict of a kernel's worst case. With no recording, the best verdict means only that it ran.
fn judge(mock: &Mock, kernel: &Kernel, is_exact: bool, gpu: Option<&Recording>) -> Verdict {
    let not_run = |reason: String| Verdict::NotRun { reason };
    if kernel.cases.is_empty() {
        return not_run("it has no case".to_owned());
    }
    let mut worst = Verdict::Identical;
    for case in &kernel.cases {
        let ours = match mock.run(&kernel.symbol, case) {
            Ok(outputs) => outputs,
            Err(error) => return worst.or_worse(not_run(format!("on the mock, {error:#}"))),
        };
        let Some(gpu) = gpu else { continue };
        worst = worst.or_worse(match gpu.get(&kernel.key(case)) {
            Some(Ok(theirs)) => Verdict::of(case, is_exact, &ours, theirs),
            Some(Err(reason)) => not_run(format!("on the GPU, {reason}")),
            None if kernel.hangs_on_gpu() => Verdict::Skipped,
            None => not_run("the GPU's outputs lack this case".to_owned()),
        });
    }
    worst
}

fn print_table(sources: &BTreeMap<&str, Counts>, has_gpu: bool) {
    let columns = |counts: &Counts| {
        let mut columns = vec![("Kernels", counts.kernels), ("Launches", counts.launches)];
        if has_gpu {
            columns.extend([
                ("Exact PTX", counts.exact),
                ("Identical", counts.identical),
                ("Within tolerance", counts.within_tolerance),
                ("Different", counts.different),
                ("Skipped", counts.skipped),
            ]);
        }
        columns.extend([
            ("Not run", counts.not_run),
            ("With findings", counts.with_findings),
            ("Barriers", counts.barriers),
        ]);
        columns
    };
    let headings = Vec::from_iter(columns(&Counts::default()).into_iter().map(|(name, _)| name));
    println!("\n| Source | {} |", headings.join(" | "));
    println!("|---|{}", "--:|".repeat(headings.len()));
    for (source, counts) in sources {
        let cells = Vec::from_iter(columns(counts).into_iter().map(|(_, count)| count.to_string()));
        println!("| {source} | {} |", cells.join(" | "));
    }
    if has_gpu {
        let share = sources.values().map(|counts| counts.largest_share).fold(0.0, f64::max);
        println!("\nThe largest error within tolerance is {:.0}% of its tolerance.", share * 100.0);
    }
}
