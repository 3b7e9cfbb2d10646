//! `cargo xtask replay`: checks the mock against recordings of the real driver.
//!
//! The format is described in `backend-mock/traces/README.md`.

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

impl Replay {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let mut traces = Vec::new();
        for path in &self.files {
            let file = path.display().to_string();
            let bytes = fs::read(path).with_context(|| format!("cannot read {file}"))?;
            traces.push((trace::parse(&file, &bytes)?, file));
        }

        let mut out = io::stdout().lock();
        let (mut agreeing, mut total) = (0, 0);
        for (cases, file) in &traces {
            for case in cases {
                total += 1;
                let Some((step, answer)) = machine::first_disagreement(case)? else {
                    agreeing += 1;
                    continue;
                };
                writeln!(out, "{file}:{}: case {}: {}", step.line, case.name, step.text)?;
                writeln!(out, "    driver: {}", step.answer)?;
                writeln!(out, "    mock:   {answer}")?;
            }
        }
        writeln!(out, "{agreeing} of {total} cases agree")?;
        Ok(if agreeing == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
