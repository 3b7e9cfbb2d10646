//! `cargo xtask bench`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

/// Times this library against raw driver calls and cudarc, and planning, the checker and the
/// interpreter on the mock. With no GPU it runs only those, and OpenCL's if that is installed.
#[derive(clap::Args)]
pub(crate) struct Bench {
    /// Runs only these groups of rows.
    #[arg(value_name = "GROUP", value_parser = ["host", "steps", "latency", "transfers", "decoder", "large", "planned", "overlap", "profiling", "checker", "growth", "interpreter", "opencl"])]
    groups: Vec<String>,
    /// Prints JSON rather than a table.
    #[arg(long)]
    json: bool,
    /// Instead of running, puts the program and a run.sh in DIR, for a host with no Rust.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
}

impl Bench {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let groups = self.groups.iter().map(String::as_str);
        let args: Vec<&str> = groups.chain(self.json.then_some("--json")).collect();
        crate::bundle::run_or_bundle("benches", "bench", &args, self.bundle.as_deref())
    }
}
