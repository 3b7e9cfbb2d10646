//! The commands of this project.

mod replay;

use std::process::ExitCode;

use clap::Parser;

/// The commands of this project.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    Replay(replay::Replay),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Replay(command) => command.run(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
