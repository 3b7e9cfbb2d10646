//! Tests that run themselves again in a process of their own.

use std::process::Command;

const ROLE: &str = "STREAM_CORE_TEST_CHILD";
const DONE: &str = "the child did its part";
/// A child that hangs is ended by `SIGALRM` after this many seconds.
const PATIENCE: u32 = 100;

/// In a child, starts its watchdog and returns `true`.
pub(crate) fn enter() -> bool {
    let is_child = std::env::var_os(ROLE).is_some();
    if is_child {
        // SAFETY: it only sets this process's timer.
        unsafe { libc::alarm(PATIENCE) };
    }
    is_child
}

/// Tells the parent that the right test ran, and got this far.
pub(crate) fn done() {
    println!("{DONE}");
}

/// A command that runs only the test `name` of `module`, which is a `module_path!()`.
pub(crate) fn command(module: &str, name: &str) -> Command {
    let (_crate, module) = module.split_once("::").expect("the test is in a module");
    let mut command = Command::new(std::env::current_exe().expect("the test has a path"));
    command.env(ROLE, "1").arg(format!("{module}::{name}"));
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command
}

/// Runs a child, which must call [`done`], end with status 0 and write nothing to standard error.
pub(crate) fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|error| format!("the child did not start: {error}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    if output.status.success() && stdout.contains(DONE) && stderr.is_empty() {
        return Ok(());
    }
    Err(format!("the child ended with {}\nstdout: {stdout}\nstderr: {stderr}", output.status))
}
