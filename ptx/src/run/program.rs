//! A module's functions, each of which is decoded when it is first needed.

use std::iter::successors;
use std::sync::{Arc, OnceLock};

use super::code::Code;
use super::decode;
use super::outcome::{Fault, Faulting, ProblemKind};
use crate::names::readable_name;
use crate::syntax::{FunctionId, Module, SourceLine};

/// The most calls around an instruction that a message names.
pub(super) const MAX_CALLS: usize = 12;

/// A module that is ready to run. Any number of threads may run its kernels at once.
#[derive(Debug)]
pub struct Program {
    module: Arc<Module>,
    decoded: Vec<OnceLock<Result<Box<Code>, String>>>,
}

impl Program {
    /// Wraps a module. This decodes nothing yet.
    pub fn new(module: Arc<Module>) -> Self {
        Self { decoded: module.functions.iter().map(|_| OnceLock::new()).collect(), module }
    }

    /// The module that it runs.
    pub fn module(&self) -> &Module {
        &self.module
    }

    pub(super) fn code(&self, id: FunctionId) -> Faulting<&Code> {
        let function = &self.module[id];
        let decoded = self.decoded[id.0].get_or_init(|| {
            if !function.is_defined() {
                return Err("the module does not define it".to_owned());
            }
            decode::function(&self.module, id).map(Box::new)
        });
        decoded.as_deref().map_err(|reason| {
            let name = readable_name(&function.name);
            let text = format!("`{name}` cannot be interpreted ({reason}); give the kernel a twin");
            Fault::new(ProblemKind::Unsupported, text)
        })
    }

    /// Names a line of the PTX that has run, by its source line too if the PTX gives that.
    pub(super) fn describe_line(&self, line: u32) -> String {
        for code in self.decoded.iter().filter_map(|decoded| decoded.get()?.as_ref().ok()) {
            if let Some(&(_, source)) = code.sources.iter().find(|(at, _)| *at == line)
                && let Some(source) = self.describe_source(code, source)
            {
                return format!("{source} (line {line} of the PTX)");
            }
        }
        format!("line {line} of the PTX")
    }

    /// Names a source line and the calls that it was inlined into. The line itself is often in one
    /// of CUDA's headers, as that of an `atomicAdd` is.
    fn describe_source(&self, code: &Code, source: SourceLine) -> Option<String> {
        let call_of = |source: &SourceLine| Some(code.inlined_calls[source.inlined_at?]);
        let mut lines = Vec::new();
        for SourceLine { file, line, .. } in successors(Some(source), call_of).take(MAX_CALLS) {
            lines.push(format!("{}:{line}", self.module.files.get(&file)?));
        }
        Some(lines.join(", inlined at "))
    }
}
