//! `cargo xtask test-opencl`.

use std::process::{Command, ExitCode};

use anyhow::Result;
use xshell::Shell;

use crate::bundle;

/// Runs the backend-independent suite on this machine's OpenCL, which may be PoCL on the CPU. Tests
/// that need what OpenCL lacks are listed and counted as skipped.
#[derive(clap::Args)]
pub(crate) struct TestOpencl {
    /// Runs only the tests whose names match this extended regular expression.
    filter: Option<String>,
}

impl TestOpencl {
    pub(crate) fn run(self) -> Result<ExitCode> {
        // The binaries of `cargo test --workspace --all-features`, so that nothing is built twice.
        let built = bundle::cargo(&["test", "--workspace", "--all-features", "--no-run"])?;
        let (shell, dir) = (Shell::new()?, bundle::root().join("target/test-opencl"));
        shell.remove_path(&dir)?;
        shell.change_dir(shell.create_dir(dir.join("tests"))?);
        for test in built.iter().filter(|artifact| artifact.kind == "test") {
            shell
                .hard_link(&test.path, &test.name)
                .or_else(|_| shell.copy_file(&test.path, &test.name))?;
        }
        let mut script = Command::new("bash");
        script.args(["-c", include_str!("test-gpu.sh"), "test-opencl"]).args(self.filter);
        bundle::exit_code(script.env("here", dir).env("BACKEND", "opencl"))
    }
}
