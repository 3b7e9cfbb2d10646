//! Running part of a test in a process of its own.
//!
//! The child is this binary, running the same test. So a test begins with [`serve`], which in the
//! child does the child's part and exits, and in the parent does nothing.

use std::process::Command;

const ROLE: &str = "STREAM_CORE_TEST_ROLE";
const DONE: &str = "the child did its part";

/// In a child, calls `part` with the role that [`run`] gave, and exits as returning from `main`
/// does: this thread's thread-locals are destroyed, and then the exit handlers run.
pub(crate) fn serve(part: impl FnOnce(&str) -> anyhow::Result<()>) {
    let Ok(role) = std::env::var(ROLE) else { return };
    part(&role).unwrap();
    println!("\n{DONE}");
    std::process::exit(0);
}

/// What a child printed, and how it ended.
#[derive(Debug)]
pub(crate) struct Child {
    /// It did all of its part, and its exit status was 0.
    pub(crate) succeeded: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// Runs the calling test in a child, in which only `variables` of this library's are set.
pub(crate) fn run(role: &str, variables: &[(&str, &str)]) -> Child {
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread has its name");
    let output = Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env_remove("STREAM_CORE_CHECK")
        .env_remove("STREAM_CORE_SEED")
        .env(ROLE, role)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let mut child = Child { succeeded: output.status.success(), stdout, stderr };
    child.succeeded &= child.stdout.contains(DONE);
    child.stdout += &format!("\n{}", output.status);
    child
}
