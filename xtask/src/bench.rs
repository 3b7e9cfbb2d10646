//! `cargo xtask bench`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

/// Times this library against raw driver calls and cudarc, and the checker on the mock. With no GPU
/// it runs only the mock's benchmarks.
#[derive(clap::Args)]
pub(crate) struct Bench {
    /// Prints JSON rather than a table.
    #[arg(long)]
    json: bool,
    /// Instead of running, puts the program and a run.sh in DIR, for a host with no Rust.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
}

impl Bench {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let args: &[&str] = if self.json { &["--json"] } else { &[] };
        crate::bundle::run_or_bundle("bench", args, self.bundle.as_deref())
    }
}
