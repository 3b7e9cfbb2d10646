//! `cargo xtask replay`: checks the mock against recordings of the real driver.
//!
//! The format is described in `backend-mock/traces/README.md`.

mod graphs;
mod machine;
mod trace;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

/// Run recordings of the CUDA driver on the mock, and compare every answer
#[derive(clap::Args)]
pub(crate) struct Replay {
    /// Trace files, such as those in backend-mock/traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// The first call of a case to which the mock gave another answer than the driver did.
struct Disagreement {
    line: usize,
    case: String,
    call: String,
    driver: String,
    mock: String,
}

impl Replay {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let mut out = io::stdout().lock();
        let (mut agreeing, mut total) = (0, 0);
        for path in &self.files {
            let file = path.display().to_string();
            let bytes = fs::read(path).with_context(|| format!("cannot read {file}"))?;
            let outcomes = if bytes.starts_with(graphs::FORMAT.as_bytes()) {
                graphs::replay(&file, str::from_utf8(&bytes).context(file.clone())?)?
            } else {
                replay_captures(&file, &bytes)?
            };
            total += outcomes.len();
            agreeing += outcomes.iter().filter(|outcome| outcome.is_none()).count();
            for Disagreement { line, case, call, driver, mock } in outcomes.into_iter().flatten() {
                writeln!(out, "{file}:{line}: case {case}: {call}")?;
                writeln!(out, "    driver: {driver}")?;
                writeln!(out, "    mock:   {mock}")?;
            }
        }
        writeln!(out, "{agreeing} of {total} cases agree")?;
        Ok(if agreeing == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// The first disagreement of each case in a recording of streams and captures.
fn replay_captures(file: &str, bytes: &[u8]) -> Result<Vec<Option<Disagreement>>> {
    let replay = |case: &trace::Case| {
        Ok(machine::first_disagreement(case)?.map(|(step, mock)| Disagreement {
            line: step.line,
            case: case.name.clone(),
            call: step.text.clone(),
            driver: step.answer.clone(),
            mock,
        }))
    };
    trace::parse(file, bytes)?.iter().map(replay).collect()
}
