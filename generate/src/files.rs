//! Finding a checkpoint's files, wherever they are.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use serde::de::DeserializeOwned;

/// Where a checkpoint is: a folder, or the hub.
pub(crate) trait Files: Debug {
    /// One of `names`, with its path on disk.
    fn first_of<'a>(&self, names: &[&'a str]) -> Result<(&'a str, PathBuf)>;

    /// The path on disk of the file `name`, which may come from the checkpoint itself.
    fn get(&self, name: &str) -> Result<PathBuf> {
        if !is_plain_name(name) {
            bail!("the checkpoint names the file {name:?}, which is not a plain file name");
        }
        Ok(self.first_of(&[name])?.1)
    }
}

#[derive(Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

impl Files for Folder {
    fn first_of<'a>(&self, names: &[&'a str]) -> Result<(&'a str, PathBuf)> {
        let mut paths = names.iter().map(|&name| (name, self.0.join(name)));
        let found = paths.find(|(_, path)| path.is_file());
        found.with_context(|| format!("{} has no {}", self.0.display(), names.join(" or ")))
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&text).with_context(|| damaged(path))
}

pub(crate) fn damaged(path: &Path) -> String {
    format!("{} is cut off or damaged", path.display())
}

/// Whether it is safe as one component of both a path and a URL.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
