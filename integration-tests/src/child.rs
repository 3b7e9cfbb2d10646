//! Running part of a test in a process of its own.
//!
//! The child is this binary, running the same test. So a test begins with [`serve`], which in the
//! child does the child's part and exits, and in the parent does nothing.

use std::process::{Command, ExitStatus};

use anyhow::{Result, ensure};

const ROLE: &str = "STREAM_CORE_TEST_ROLE";
const DONE: &str = "the child did its part";

/// In a child, calls `part` with the role that [`command`] gave, and exits as returning from `main`
/// does: this thread's thread-locals are destroyed, and then the exit handlers run.
pub fn serve(part: impl FnOnce(&str) -> Result<()>) {
    let Some(role) = enter() else { return };
    part(&role).unwrap();
    done();
    std::process::exit(0);
}

/// In a child, returns its role. With [`done`], it is [`serve`] for a child that ends in a way of
/// its own.
pub fn enter() -> Option<String> {
    let role = std::env::var(ROLE).ok()?;
    // SAFETY: it only sets this process's timer, so that a hang ends in `SIGALRM`.
    #[cfg(unix)]
    unsafe {
        libc::alarm(100)
    };
    Some(role)
}

/// Tells the parent that the right test ran, and got this far.
pub fn done() {
    println!("\n{DONE}");
}

/// A command that runs the calling test again, with none of this library's variables set. Call it
/// on the test's own thread, whose name is the test's.
pub fn command(role: &str) -> Command {
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread has its name");
    let mut command = Command::new(std::env::current_exe().expect("the test has a path"));
    command.args([test, "--exact", "--include-ignored", "--nocapture"]).env(ROLE, role);
    for setting in ["AUDIT", "CHECK", "NO_GRAPHS", "SEED"] {
        command.env_remove(format!("STREAM_CORE_{setting}"));
    }
    command
}

/// Runs a [`command`] to its end.
pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().expect("the child starts");
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    Outcome { status: output.status, stdout, stderr }
}

/// What a child printed, and how it ended.
#[derive(Debug)]
pub struct Outcome {
    status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Outcome {
    /// Whether it did all of its part, and its exit status was 0.
    pub fn succeeded(&self) -> bool {
        self.status.success() && self.stdout.contains(DONE)
    }

    /// An error, unless it succeeded and wrote nothing to standard error.
    pub fn quiet_success(&self) -> Result<()> {
        let Self { status, stdout, stderr } = self;
        ensure!(
            self.succeeded() && stderr.is_empty(),
            "the child ended with {status}\nstdout: {stdout}\nstderr: {stderr}"
        );
        Ok(())
    }
}
