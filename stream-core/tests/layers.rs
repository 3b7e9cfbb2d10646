//! The order of the core's layers: each may use only those below it.
//!
//! Every path that leaves a layer starts with `crate::`, so this reads those paths from the sources.
//! A name that `lib.rs` re-exports counts for the layer that it comes from.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. The modules of one layer do not use each other.
const LAYERS: &[&[&str]] = &[
    &["base"],
    &["backend", "hub"],
    &["driver"],
    &["queue"],
    &["memory"],
    &["op"],
    &["plan"],
    &["sink"],
    &["graph"],
    &["api"],
    &["cudarc_0_19", "mock", "observe", "testing"],
];

/// The traits through which a backend is called.
const BACKEND_TRAITS: [&str; 5] = ["Devices", "Streams", "Events", "Memory", "Captures"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// A file's text without its comments, in which docs link to every layer.
fn code_of(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Each source file but `lib.rs`, by its path within `src`, with its code.
fn sources() -> BTreeMap<String, String> {
    let (mut files, mut pending) = (BTreeMap::new(), vec![root()]);
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") && path != root().join("lib.rs") {
            let name = path.strip_prefix(root()).unwrap().to_str().unwrap().replace('\\', "/");
            files.insert(name, code_of(&path));
        }
    }
    files
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn module_of(file: &str) -> &str {
    words(file).next().unwrap()
}

fn level(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// The top-level modules that `code` refers to.
fn used_modules(code: &str, lib: &str) -> BTreeSet<String> {
    let mut homes = BTreeMap::new();
    for export in lib.split("pub use ").skip(1) {
        let mut names = words(export.split(';').next().unwrap());
        let home = names.next().unwrap();
        homes.extend(names.filter(|name| level(name).is_none()).map(|name| (name, home)));
    }
    let first_names = code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![path],
    });
    let names = first_names.filter_map(|path| words(path).next());
    let modules = names.map(|name| homes.get(name).copied().unwrap_or(name));
    modules.filter(|module| level(module).is_some()).map(str::to_owned).collect()
}

#[test]
fn paths_are_read_in_every_form() {
    let lib = "pub use api::{\n Device, Stream,\n};\npub use base::error::Error;";
    let code = "use crate::{\n Error,\n Stream,\n};\nfn f(_: crate::queue::Fence) {}";
    assert_eq!(used_modules(code, lib), ["api", "base", "queue"].map(String::from).into());
}

#[test]
fn no_layer_uses_one_above_it() {
    let (lib, mut upward) = (code_of(&root().join("lib.rs")), Vec::new());
    for (file, code) in sources() {
        let own = module_of(&file);
        assert!(level(own).is_some(), "{own} is in no layer");
        let depth = file.matches('/').count() + usize::from(!file.ends_with("mod.rs"));
        assert!(!code.contains(&"super::".repeat(depth)), "{file} leaves its layer by `super`");
        let used = used_modules(&code, &lib).into_iter();
        let above = used.filter(|module| module != own && level(module) >= level(own));
        upward.extend(above.map(|module| (file.clone(), module)));
    }
    assert!(upward.is_empty(), "these files use a layer above them: {upward:?}");
}

/// That file keeps a subscriber from running under one of the library's locks.
#[test]
fn only_one_file_calls_tracing() {
    let callers = sources().into_iter().filter(|(_, code)| code.contains("tracing::"));
    assert_eq!(callers.map(|(file, _)| file).collect::<Vec<_>>(), ["base/log.rs"]);
}

#[test]
fn only_the_driver_layer_calls_a_backend() {
    let is_caller = |code: &str| {
        let imports = code.split("backend::").skip(1).map(|path| path.split(';').next().unwrap());
        code.contains("dyn Backend")
            || imports.flat_map(words).any(|word| BACKEND_TRAITS.contains(&word))
    };
    let sources = sources();
    let callers =
        sources.iter().filter(|(_, code)| is_caller(code)).map(|(file, _)| module_of(file));
    assert_eq!(
        callers.filter(|&module| module != "backend").collect::<BTreeSet<_>>(),
        ["driver"].into()
    );
}
