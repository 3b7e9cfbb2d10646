//! The kernels in a folder, each with its cases.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use stream_core_ptx::Module;

use crate::case::Case;
use crate::cases;

/// Which kernels to take.
#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The folder with a folder of PTX and cubins for each source.
    #[arg(long, value_name = "DIR")]
    pub(crate) kernels: PathBuf,
    /// Takes the cubins in which ptxas fused no product and sum, and so allows no error for that.
    #[arg(long)]
    pub(crate) unfused: bool,
    /// Takes only the kernels with this in their SOURCE/MODULE/NAME.
    #[arg(default_value = "")]
    pub(crate) filter: String,
}

/// A file `SOURCE/MODULE.ptx`.
pub(crate) struct File {
    /// What ptxas made of it.
    pub(crate) cubin: PathBuf,
    pub(crate) source: String,
    pub(crate) module: Module,
    pub(crate) kernels: Vec<Kernel>,
}

pub(crate) struct Kernel {
    /// The kernel's name in its module.
    pub(crate) symbol: String,
    /// `SOURCE/MODULE/SYMBOL`.
    pub(crate) name: String,
    pub(crate) cases: Vec<Case>,
    /// Whether ptxas was allowed to fuse a product and a sum.
    pub(crate) may_fuse: bool,
}

impl Kernel {
    /// Whether only the mock runs it. The debug build of the solver's `sum_over_grid` hangs a GPU when a
    /// kernel calls it twice. It does so in a plain program from CUDA 13.0's `nvcc -G` too.
    pub(crate) fn hangs_on_gpu(&self) -> bool {
        self.name == "debug/solver/advance"
    }

    /// What saved outputs know one of its cases by.
    pub(crate) fn key(&self, case: &Case) -> String {
        let build = if self.may_fuse { "fused" } else { "unfused" };
        format!("{}/{build}/{:016x}", self.name, case.fingerprint())
    }
}

pub(crate) fn read(selection: &Selection) -> Result<Vec<File>> {
    let Selection { kernels: folder, filter, .. } = selection;
    let mut files = Vec::new();
    for source in sorted_entries(folder)? {
        for path in sorted_entries(&source)? {
            if path.extension().is_some_and(|extension| extension == "ptx") {
                let file = read_file(&path, &stem(&source), selection);
                files.push(file.with_context(|| format!("{} is not valid", path.display()))?);
            }
        }
    }
    files.retain(|file| !file.kernels.is_empty());
    ensure!(!files.is_empty(), "no kernel in {} has {filter:?} in its name", folder.display());
    Ok(files)
}

fn read_file(path: &Path, source: &str, selection: &Selection) -> Result<File> {
    let module = Module::parse(&fs::read_to_string(path)?)?;
    let mut kernels = Vec::new();
    for id in module.kernels() {
        let symbol = module[id].name.clone();
        let name = format!("{source}/{}/{symbol}", stem(path));
        if name.contains(&selection.filter) {
            let cases = cases::of(source, &stem(path), &symbol);
            kernels.push(Kernel { symbol, name, cases, may_fuse: !selection.unfused });
        }
    }
    let cubin = path.with_extension(if selection.unfused { "unfused.cubin" } else { "cubin" });
    Ok(File { cubin, source: source.to_owned(), module, kernels })
}

fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
