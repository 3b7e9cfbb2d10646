//! The code that a module is loaded from.

use std::collections::BTreeSet;
use std::ffi::CString;

use stream_core_ptx::binary::{ELF_MAGIC, FATBIN_MAGIC, elf_length, fatbin_length};
use stream_core_ptx::{Module, Rewritten, SyntaxError, with_overlap};

use crate::backend::ModuleCode;
use crate::base::log;
use crate::{Error, Result};

/// Kernels, for [`Device::module`](crate::Device::module).
///
/// The library compiles no CUDA C++; what nvcc, NVRTC, Triton, Numba, LLVM or rustc emits is a
/// `Source`. Prefer PTX, from which it works out [what each kernel does](crate::Kernel::effects).
/// The mock reads neither a binary nor OpenCL C, so for those it accepts any name and any arguments.
#[derive(Clone)]
pub struct Source {
    kind: Kind,
    overlap: bool,
}

#[derive(Clone)]
enum Kind {
    Ptx(String),
    Cubin(Vec<u8>),
    Fatbin(Vec<u8>),
    OpenCl(String),
}

impl Source {
    /// PTX, which the driver compiles for the device.
    pub fn ptx(text: impl Into<String>) -> Self {
        Self { kind: Kind::Ptx(text.into()), overlap: false }
    }

    /// Machine code for one architecture, as from `nvcc -cubin`.
    pub fn cubin(bytes: impl Into<Vec<u8>>) -> Self {
        Self { kind: Kind::Cubin(bytes.into()), overlap: false }
    }

    /// Code for several architectures, as from `nvcc -fatbin`.
    pub fn fatbin(bytes: impl Into<Vec<u8>>) -> Self {
        Self { kind: Kind::Fatbin(bytes.into()), overlap: false }
    }

    /// OpenCL C, which the driver builds for the device.
    ///
    /// A [`Grid`](crate::Grid)'s blocks are work-groups, and its threads are their work-items. A
    /// kernel's last parameter may be a `local` pointer. That takes no argument, and gets the grid's
    /// dynamic shared memory.
    pub fn opencl(text: impl Into<String>) -> Self {
        Self { kind: Kind::OpenCl(text.into()), overlap: false }
    }

    /// Lets a planned step launch each of these kernels while the one that it depends on is still
    /// running, which hides the time between them. Results do not change. Default: `false`.
    ///
    /// The PTX is rewritten as it is loaded. Each kernel starts with `griddepcontrol.wait`. Before
    /// that it runs `griddepcontrol.launch_dependents`, and prefetches up to 2 MiB of an input that
    /// the step does not write. It does those two only where a planned step asks for them, through a
    /// hidden last parameter. Non-coherent loads become plain ones, and the version and target are
    /// raised to at least 8.0 and `sm_90`.
    ///
    /// Overlap can slow a long kernel, so a cache tries each graph without it too, and keeps the faster
    /// way. A trial takes 12 launches, and begins at a graph's 5th launch, at its 1,024th, and each time
    /// that the count has doubled since. It builds a second graph, which
    /// [`CacheStats`](crate::CacheStats) does not count, and logs both times to `tracing` at the debug
    /// level. The choice is for a whole graph or, in a step that launches early, for each piece. The host
    /// never waits for a trial, so the steps that it queues before the device has finished the first
    /// trial have no overlap.
    ///
    /// This does nothing for a binary or OpenCL C, on a device before `sm_90`, or with a driver before CUDA
    /// 12.3. A kernel does not overlap if it, or a function that it calls, has any of these:
    ///
    /// - an instruction that the library does not know, or a `griddepcontrol` of its own;
    /// - textures, surfaces, or a `.const` pointer;
    /// - dynamic parallelism, calls through pointers, or external functions other than those
    ///   behind `printf`, `assert`, `malloc` and `free`.
    ///
    /// Nor does a launch that is cooperative, or a barrier. The whole module is loaded as it is if the
    /// library cannot read it, if the driver refuses the rewritten text, or if it shows signs of counting
    /// on a warp running in lockstep: `shfl` or `vote` without `.sync`, or volatile accesses with a
    /// target before `sm_70`.
    #[must_use]
    pub fn overlap(self, overlap: bool) -> Self {
        Self { overlap, ..self }
    }

    /// Calls `load` with the code rewritten for overlap, where that is asked for and possible, and
    /// with the code as it is otherwise or if that fails. Also names the kernels that overlap. `ptx`
    /// is the code as it was parsed.
    pub(crate) fn load_with<T>(
        &self,
        op: &'static str,
        ptx: Option<&Module>,
        device_overlaps: bool,
        load: impl Fn(ModuleCode<'_>) -> Result<T>,
    ) -> Result<(T, BTreeSet<String>)> {
        if self.overlap
            && device_overlaps
            && let Some(ptx) = ptx
        {
            let load_rewritten = |Rewritten { text, kernels }| {
                Self::ptx(text).with_code(op, &load).map(|loaded| (loaded, kernels))
            };
            match with_overlap(ptx).map(load_rewritten) {
                Some(Ok(loaded)) => return Ok(loaded),
                Some(Err(error)) => {
                    log::debug(format_args!("PTX rewritten for overlap was refused: {error}"));
                }
                None => log::debug("the PTX cannot be rewritten for overlap"),
            }
        }
        Ok((self.with_code(op, load)?, BTreeSet::new()))
    }

    /// The code as PTX, unless it is of another kind.
    pub(crate) fn parse(&self) -> Option<Result<Module, SyntaxError>> {
        let Kind::Ptx(text) = &self.kind else { return None };
        Some(Module::parse(trimmed(text)))
    }

    /// Calls `load` with the code in the form that a backend takes.
    ///
    /// The driver is told no length, so a binary that was cut off is refused here.
    fn with_code<T>(
        &self,
        op: &'static str,
        load: impl FnOnce(ModuleCode<'_>) -> Result<T>,
    ) -> Result<T> {
        let terminated = |text| {
            CString::new(trimmed(text)).map_err(|error| {
                Error::invalid(op, format!("the text has a zero at byte {}", error.nul_position()))
                    .with_help("save it as UTF-8, or load a binary with `Source::cubin`")
            })
        };
        let (bytes, what, length) = match &self.kind {
            Kind::Ptx(text) => return load(ModuleCode::Ptx(&terminated(text)?)),
            Kind::OpenCl(text) => return load(ModuleCode::OpenCl(&terminated(text)?)),
            Kind::Cubin(bytes) if bytes.starts_with(ELF_MAGIC) => {
                (bytes, "cubin", elf_length(bytes))
            }
            Kind::Fatbin(bytes) if bytes.starts_with(FATBIN_MAGIC) => {
                (bytes, "fatbin", fatbin_length(bytes))
            }
            Kind::Cubin(_) | Kind::Fatbin(_) => {
                return Err(Error::invalid(
                    op,
                    "the bytes are not the kind of binary that was named",
                )
                .with_help("`Source::cubin`, `fatbin` and `ptx` each take that output of nvcc"));
            }
        };
        if length.is_none_or(|length| length > bytes.len() as u64) {
            let message = format!("the {what} is cut off after {} bytes", bytes.len());
            return Err(Error::invalid(op, message));
        }
        let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(bytes);
        load(ModuleCode::CudaBinary(bytemuck::cast_slice(&aligned)))
    }
}

opaque_debug!(Source);

/// The text without an editor's byte-order mark, or the zero that NVRTC and Numba put at its end.
fn trimmed(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}');
    text.trim_end_matches(|c: char| c == '\0' || c.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = ".version 8.0 .target sm_80 .address_size 64 .entry k { ret; }";

    /// Whether the text that a driver took was rewritten, and whether that was reported.
    fn load(source: &Source, device_overlaps: bool, refuses_rewritten: bool) -> (bool, bool) {
        let driver = |code: ModuleCode<'_>| {
            let ModuleCode::Ptx(text) = code else { panic!("the source is PTX") };
            let rewritten = text.to_string_lossy().contains("griddepcontrol");
            if rewritten && refuses_rewritten {
                return Err(Error::invalid("load", "it does not compile"));
            }
            Ok(rewritten)
        };
        let ptx = source.parse().unwrap().ok();
        let (rewritten, kernels) =
            source.load_with("load", ptx.as_ref(), device_overlaps, driver).unwrap();
        (rewritten, kernels.contains("k"))
    }

    #[test]
    fn kernels_overlap_only_if_the_source_the_device_and_the_driver_all_allow_it() {
        let asked = Source::ptx(format!("\u{feff}{PTX}\0")).overlap(true);
        assert_eq!(load(&asked, true, false), (true, true));
        assert_eq!(load(&asked, false, false), (false, false));
        assert_eq!(load(&asked, true, true), (false, false));
        assert_eq!(load(&Source::ptx(PTX), true, false), (false, false));
        let unknown = Source::ptx(PTX.replace("ret", "frobnicate")).overlap(true);
        assert_eq!(load(&unknown, true, false), (false, false));
    }
}
