//! `cargo xtask replay`, on the project's recordings and on bad files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Whether it succeeded, and all that it printed.
fn replay(files: &[PathBuf]) -> (bool, String) {
    let run = Command::new(env!("CARGO_BIN_EXE_xtask")).arg("replay").args(files).output().unwrap();
    (run.status.success(), String::from_utf8([run.stdout, run.stderr].concat()).unwrap())
}

fn replay_text(name: &str, text: impl AsRef<[u8]>) -> (bool, String) {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&file, text).unwrap();
    replay(&[file])
}

#[test]
fn every_recording_agrees() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../backend-mock/traces");
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.extension().is_some_and(|e| e == "txt")).collect();
    let count = |file| fs::read_to_string(file).unwrap().matches("case ").count();
    let cases: usize = files.iter().map(count).sum();
    assert_eq!(replay(&files), (true, format!("{cases} of {cases} cases agree\n")));
}

#[test]
fn the_first_disagreement_of_each_case_is_shown() {
    let (ok, output) = replay_text(
        "wrong.txt",
        "case result\nend s0 = ok [----]\nend s1 = ok [----]\n\
         case right\nsync s0 = ok [----]\n\
         case status\nbegin s0 local = ok [----]\n\
         case order\nbegin s0 local = ok [A---]\nwork s0 1 = ok [A---]\nwork s0 2 = ok [A---]\n\
         end s0 = ok work=1,2 order= [----]\n",
    );
    assert!(!ok);
    for expected in [
        "wrong.txt:2: case result: end s0\n    driver: ok [----]\n    mock:   ILLEGAL_STATE [----]",
        "wrong.txt:7: case status",
        "mock:   ok work=1,2 order=1<2 [----]",
    ] {
        assert!(output.contains(expected), "{output}");
    }
    assert!(!output.contains("end s1") && output.ends_with("\n1 of 4 cases agree\n"), "{output}");
}

#[test]
fn a_graphs_bytes_and_refusals_are_compared() {
    let start = "graph g = ok\nadd g a fill d0 255 1 1 32 = ok\ninstantiate x g = ok\ngraph h = ok";
    let filled = format!("launch x s0 = ok\nread = ok d0={}\nread = ok", "ff".repeat(32));
    let cases = [
        ("right", filled.as_str()),
        ("cautious", "maybe: update x h = ok"),
        ("bytes", "launch x s0 = ok\nread = ok"),
        ("refusal", "update x h = ok"),
        ("rash", "maybe: update x g = refused"),
    ];
    let text = cases.map(|(name, rest)| format!("case {name}\n{start}\n{rest}\n")).concat();
    let (ok, output) = replay_text("graphs.txt", format!("format graphs\n{text}"));
    for expected in [
        "graphs.txt:22: case bytes: read\n    driver: ok\n    mock:   ok d0=ffff",
        "case refusal: update x h\n    driver: ok\n    mock:   refused",
        "case rash: maybe: update x g\n    driver: refused\n    mock:   ok",
        "\n2 of 5 cases agree\n",
    ] {
        assert!(!ok && output.contains(expected), "{output}");
    }
}

#[test]
fn a_byte_order_mark_and_crlf_are_accepted() {
    let text = "\u{feff}case a\r\n# a comment\r\nother: sync s0 = ok [----]\r\n\r\n";
    assert_eq!(replay_text("windows.txt", text), (true, "1 of 1 cases agree\n".to_owned()));
}

#[test]
fn a_bad_file_is_an_error_with_its_place() {
    for (text, expected) in [
        (&b""[..], "bad.txt:1: there are no cases"),
        (b"sync s0 = ok [----]", "bad.txt:1: expected `case NAME`"),
        (b"case", "bad.txt:1: the case has no name"),
        (b"\ncase a\n", "bad.txt:2: case a has no calls"),
        (b"case a\nsync s0", "bad.txt:2: expected `CALL = RESULT"),
        (b"case a\nsync s0 = ok [--]", "bad.txt:2: expected four statuses"),
        (b"case a\nsync s9 = ok [----]", "bad.txt:2: unknown stream `s9`"),
        (b"case a\nwork s0 -1 = ok [----]", "bad.txt:2: label `-1`"),
        (b"case a\nsink s0 = ok [----]", "bad.txt:2: unknown call"),
        (b"format graphs", "bad.txt:1: there are no cases"),
        (b"format graphs\ncase a", "bad.txt:2: case a has no calls"),
        (b"format graphs\ncase a\ngraph g", "bad.txt:3: expected `case NAME`, or `CALL = RESULT`"),
        (b"format graphs\ncase a\ncount g = ok 0", "bad.txt:3: unknown graph `g`"),
        (b"format graphs\ncase a\nadd g a host d0 1 = ok", "bad.txt:3: a host function can"),
        (b"format graphs\ncase a\nadd g a host p0+29 1 = ok", "bad.txt:3: `p0+29` is past"),
        (b"case a\n\xff", "bad.txt:2: this is not UTF-8"),
    ] {
        let (ok, output) = replay_text("bad.txt", text);
        assert!(!ok && output.contains(expected), "wanted {expected:?} in {output:?}");
    }
    let (ok, output) = replay(&["no-such-file.txt".into()]);
    assert!(!ok && output.contains("cannot read no-such-file.txt"), "{output}");
    assert!(!replay(&[]).0);
}
