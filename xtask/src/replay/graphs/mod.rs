//! Recordings of graphs that are built, patched, updated and launched.

mod machine;
mod work;

use anyhow::{Context, Result, bail, ensure};

use super::Disagreement;
use machine::Machine;

/// The first line of such a recording.
pub(super) const FORMAT: &str = "format graphs";

/// No case has a race, so each must agree under every schedule. This many are tried.
const SEEDS: u64 = 4;

struct Step<'a> {
    line: usize,
    call: &'a str,
    answer: &'a str,
}

/// The first disagreement of each case. Every error names `file` and a line.
pub(super) fn replay(file: &str, text: &str) -> Result<Vec<Option<Disagreement>>> {
    let mut cases: Vec<(usize, &str, Vec<Step<'_>>)> = Vec::new();
    for (text, line) in text.lines().map(str::trim).zip(1..).skip(1) {
        if let Some(name) = text.strip_prefix("case ") {
            cases.push((line, name, Vec::new()));
        } else if !text.is_empty() && !text.starts_with('#') {
            let Some(((call, answer), (.., steps))) = text.split_once(" = ").zip(cases.last_mut())
            else {
                bail!("{file}:{line}: expected `case NAME`, or `CALL = RESULT` after one");
            };
            steps.push(Step { line, call, answer });
        }
    }
    ensure!(!cases.is_empty(), "{file}:1: there are no cases; each starts with `case NAME`");
    let replay_case = |(line, name, steps): &(usize, &str, Vec<Step<'_>>)| {
        ensure!(!steps.is_empty(), "{file}:{line}: case {name} has no calls");
        let under = |seed| first_disagreement(file, name, steps, seed).transpose();
        (0..SEEDS).find_map(under).transpose()
    };
    cases.iter().map(replay_case).collect()
}

fn first_disagreement(
    file: &str,
    case: &str,
    steps: &[Step<'_>],
    seed: u64,
) -> Result<Option<Disagreement>> {
    let mut machine = Machine::new(seed)?;
    for &Step { line, call, answer } in steps {
        let optional = call.strip_prefix("maybe: ");
        let mock = machine.answer(optional.unwrap_or(call));
        let mock = mock.with_context(|| format!("{file}:{line}"))?;
        if optional.is_some() && (answer, mock.as_str()) == ("ok", "refused") {
            break;
        }
        if mock != answer {
            let (case, call, driver) = (case.to_owned(), call.to_owned(), answer.to_owned());
            return Ok(Some(Disagreement { line, case, call, driver, mock }));
        }
    }
    Ok(None)
}
