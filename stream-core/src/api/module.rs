//! Loading modules, and finding their kernels and variables.

use std::fmt;
use std::sync::OnceLock;

use bytemuck::Pod;
use stream_core_ptx::effects::Effects;
use stream_core_ptx::names::{full_name, matching_symbols};
use stream_core_ptx::syntax::{self, FunctionId, Space};

use crate::backend::RawKernel;
use crate::base::{Arc, log};
use crate::driver::ModuleHandle;
use crate::memory::VariableKind;
use crate::op::{Code, Described, Function};
use crate::{Buffer, Device, Error, Kernel, Result, Source};

/// How many names an error lists.
const LISTED: usize = 100;

/// Kernels that are loaded on a device, for it and its partitions.
///
/// It is a cheap handle. The code stays loaded for as long as a [`Kernel`], a variable, a pending
/// launch or a graph needs it. Unloading may wait for the whole device, so it is put off until nothing is
/// capturing, and mostly until [`Device::synchronize`] or [`Device::trim`].
#[derive(Clone)]
pub struct Module {
    code: Arc<Code>,
    /// The code, if it is PTX that the library can read.
    ptx: Option<Arc<Ptx>>,
}

/// PTX that was parsed.
struct Ptx {
    syntax: syntax::Module,
    /// The effects of each function, once it is used as a kernel.
    effects: Vec<OnceLock<Arc<Effects>>>,
}

impl Ptx {
    fn new(syntax: syntax::Module) -> Self {
        Self { effects: vec![OnceLock::new(); syntax.functions.len()], syntax }
    }

    /// The kernel that has this symbol, or else this name in C++.
    fn kernel(&self, op: &'static str, name: &str) -> Result<FunctionId> {
        if let Some(id) = self.syntax.kernel(name) {
            return Ok(id);
        }
        let ids = Vec::from_iter(self.syntax.kernels());
        let symbols = Vec::from_iter(ids.iter().map(|&id| &self.syntax[id].name[..]));
        find_by_cpp_name(op, "kernel", name, &symbols).map(|index| ids[index])
    }

    fn describe(&self, kernel: FunctionId) -> Described<'_> {
        let effects =
            self.effects[kernel.0].get_or_init(|| Arc::new(Effects::of(&self.syntax, kernel)));
        Described { header: &self.syntax[kernel], effects: effects.clone() }
    }
}

impl Device {
    /// Loads kernels.
    ///
    /// # Errors
    ///
    /// If the code is damaged or is for another architecture. If it does not compile, the error
    /// has the compiler's log. The mock compiles nothing, and refuses only PTX that it cannot parse.
    pub fn module(&self, source: Source) -> Result<Module> {
        const OP: &str = "module";
        self.driver().check_callable(OP)?;
        // If the parser fails, the driver says better what is wrong, or knows a newer PTX.
        let unread = |error: &_| log::debug(format_args!("the PTX is loaded unread: {error}"));
        let syntax = source.parse().and_then(|parsed| parsed.inspect_err(unread).ok());
        let handle = ModuleHandle::load(OP, self.context(), &source, syntax.as_ref())?;
        Ok(Module {
            code: Code::new(self.shared(), handle),
            ptx: syntax.map(Ptx::new).map(Arc::new),
        })
    }

    /// Uses a kernel that another library loaded, a `CUfunction` or a `cl_kernel`. `owner` (or `()`) is
    /// dropped once no [`Kernel`], pending launch or graph needs it. `name` is for messages.
    ///
    /// The kernel's limits on dynamic shared memory and on clusters are raised to the device's. Unless
    /// it is [given its PTX](Kernel::with_ptx), its arguments are
    /// checked only with a driver for CUDA 12.4 or later. If it is not loaded in this device's
    /// context, the driver refuses its launches. A `cl_kernel`'s arguments are checked only if its
    /// program was built with `-cl-kernel-arg-info`, and its structs and typedefs only if that
    /// program has its source.
    ///
    /// # Safety
    ///
    /// `raw` is a kernel's handle, and it stays loaded until `owner` is dropped. Nobody else sets a
    /// `cl_kernel`'s arguments during a launch.
    pub unsafe fn adopt_kernel(
        &self,
        name: &str,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Kernel> {
        const OP: &str = "adopt_kernel";
        self.driver().check_callable(OP)?;
        if raw == 0 {
            return Err(Error::invalid(OP, "the kernel's handle is null"));
        }
        let code = Code::new(self.shared(), ModuleHandle::foreign(self.context(), Box::new(owner)));
        // SAFETY: the caller vouches for the kernel, and `code` keeps its owner.
        unsafe { Function::new(name, RawKernel(raw), code, None) }.map(Kernel::new)
    }
}

impl Kernel {
    /// Gives an [adopted](Device::adopt_kernel) kernel the PTX that it was compiled from, so that its
    /// [`effects`](Self::effects) are known. The kernel is found there by the name that it was adopted
    /// with. A launch of it that uses one of its module's variables is a barrier in a planned step.
    ///
    /// # Errors
    ///
    /// If the kernel was not adopted, if the PTX cannot be read or has no such kernel, or if the
    /// driver says that the kernel has other parameters.
    ///
    /// # Safety
    ///
    /// The kernel does no more than that PTX does.
    pub unsafe fn with_ptx(mut self, ptx: impl Into<String>) -> Result<Self> {
        const OP: &str = "with_ptx";
        let Function { symbol, raw, code, .. } = &*self.function;
        code.module.context.driver.check_callable(OP)?;
        let parsed = Source::ptx(ptx).parse().filter(|_| code.module.raw.is_none());
        let parsed = parsed.ok_or_else(|| Error::invalid(OP, "the kernel was not adopted"))?;
        let ptx = Ptx::new(parsed.map_err(|error| Error::invalid(OP, error.to_string()))?);
        let described = ptx.describe(ptx.kernel(OP, symbol)?);
        // SAFETY: the kernel is one that `code` keeps loaded.
        let function =
            unsafe { Function::new(&described.header.name, *raw, code.clone(), Some(described)) }?;
        if let (Some(loaded), Some(read)) =
            (self.function.parameter_sizes(), function.parameter_sizes())
            && loaded != read
        {
            let message = format!(
                "kernel {:?} has parameters of {loaded:?} bytes, and in the PTX of {read:?}",
                self.name()
            );
            return Err(Error::invalid(OP, message));
        }
        self.function = Arc::new(function);
        Ok(self)
    }
}

impl Module {
    /// The kernel of this name.
    ///
    /// A C++ kernel is found by its mangled symbol, or by as much of its name as tells it from the
    /// others: `fill`, `ops::fill<float>` or `ops::fill<float>(float*, int)`.
    ///
    /// # Errors
    ///
    /// If there is none, or more than one. The error lists the names to choose from.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        const OP: &str = "kernel";
        let module = &self.code.module;
        module.context.driver.check_callable(OP)?;
        let described = match &self.ptx {
            Some(ptx) => Some(ptx.describe(ptx.kernel(OP, name)?)),
            None => None,
        };
        let mut symbol = described.as_ref().map_or(name, |it| &it.header.name).to_owned();
        let mut raw = module.find_kernel(&symbol)?;
        if raw.is_none()
            && let Some(symbols) = module.kernel_names()?
        {
            let symbols = Vec::from_iter(symbols.iter().map(String::as_str));
            symbol = symbols[find_by_cpp_name(OP, "kernel", name, &symbols)?].to_owned();
            raw = module.find_kernel(&symbol)?;
        }
        let raw = raw.ok_or_else(|| missing(OP, "kernel", name))?;
        // SAFETY: the kernel is of the module that `code` keeps loaded.
        unsafe { Function::new(&symbol, raw, self.code.clone(), described) }.map(Kernel::new)
    }

    /// The symbols of its kernels, each of which [`kernel`](Self::kernel) takes.
    ///
    /// # Errors
    ///
    /// If the code is not PTX and the driver does not tell, as neither the mock nor a driver before
    /// CUDA 12.4 does.
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        const OP: &str = "kernel_names";
        self.code.module.context.driver.check_callable(OP)?;
        if let Some(Ptx { syntax, .. }) = self.ptx.as_deref() {
            return Ok(syntax.kernels().map(|id| syntax[id].name.clone()).collect());
        }
        let names = self.code.module.kernel_names()?;
        names.ok_or_else(|| Error::unsupported(OP, "list of the kernels in such code"))
    }

    /// A `__device__` or `__constant__` variable, as a buffer that keeps the module loaded. It has
    /// the variable's name, which in PTX is found as a [`kernel`](Self::kernel)'s is.
    ///
    /// Copy to and from it as with any buffer. A planned step orders those copies with the kernels
    /// that use the variable. If the code is a binary, such a copy is a barrier.
    ///
    /// # Errors
    ///
    /// If there is no such variable, or its bytes are not whole, aligned `T`s. The mock knows only the
    /// variables of PTX.
    #[track_caller]
    pub fn global<T: Pod>(&self, name: &str) -> Result<Buffer<T>> {
        const OP: &str = "global";
        self.code.module.context.driver.check_callable(OP)?;
        let (mut symbol, mut kind) = (name, VariableKind::OfUnreadCode);
        if let Some(Ptx { syntax, .. }) = self.ptx.as_deref() {
            let variables = Vec::from_iter(syntax.named_variables());
            let symbols = Vec::from_iter(variables.iter().map(|variable| &variable.name[..]));
            let variable = variables[find_by_cpp_name(OP, "variable", name, &symbols)?];
            symbol = &variable.name;
            kind = if variable.space == Space::Const {
                VariableKind::Constant
            } else {
                VariableKind::Global
            };
        }
        let region =
            self.code.variable(symbol, kind)?.ok_or_else(|| missing(OP, "variable", name))?;
        let bytes = region.bytes();
        Buffer::<u8>::new(region, bytes).cast()
    }
}

/// The index of the one of `symbols` that is `name`, or that has that name in C++.
fn find_by_cpp_name(op: &'static str, noun: &str, name: &str, symbols: &[&str]) -> Result<usize> {
    if let Some(index) = symbols.iter().position(|&symbol| symbol == name) {
        return Ok(index);
    }
    match matching_symbols(name, symbols)[..] {
        [only] => Ok(only),
        [] if symbols.is_empty() => {
            Err(missing(op, noun, name).with_help(format!("it has no {noun}s at all")))
        }
        [] => Err(missing(op, noun, name).with_help(format!("it has {}", list(symbols)))),
        ref several => {
            let several = Vec::from_iter(several.iter().map(|&index| symbols[index]));
            let message = format!("the module has {} {noun}s named {name:?}", several.len());
            Err(Error::invalid(op, message).with_help(format!("name one of {}", list(&several))))
        }
    }
}

fn missing(op: &'static str, noun: &str, name: &str) -> Error {
    Error::invalid(op, format!("the module has no {noun} named {name:?}"))
}

fn list(symbols: &[&str]) -> String {
    let mut names = Vec::from_iter(symbols.iter().take(LISTED).map(|symbol| full_name(symbol)));
    names.sort();
    match symbols.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("device", &self.code.module.context.ordinal)
            .finish_non_exhaustive()
    }
}
