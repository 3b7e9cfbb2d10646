//! Rewriting PTX so that a kernel may be launched before the one that it depends on has finished.
//!
//! Each entry first lets its dependents launch, and then waits for its own dependencies. That is
//! sound only if no access to memory can happen before the wait, or can be served from a cache that
//! was filled before it. So non-coherent loads become plain ones, and every other statement must be
//! of a kind that is known to be safe. The text is read once, and what is not edited is copied.

use super::tokens::Tokens;

/// Each block's signal takes time, which in a grid of many short blocks adds up to more than an early
/// launch saves. So only a grid of at most 1,024 blocks signals, and a larger one's dependents launch
/// as it ends. The count may wrap around, as the signal decides speed alone.
///
/// The signal comes before the wait so that launches can run several kernels ahead. The other order
/// makes a graph that was just patched a tenth slower.
///
/// It has no line break, so that the driver's messages give the lines of the original.
const PROLOGUE: &str = "{ { .reg .u32 blocks, more; .reg .pred few; mov.u32 blocks, %nctaid.x; \
    mov.u32 more, %nctaid.y; mul.lo.u32 blocks, blocks, more; \
    mov.u32 more, %nctaid.z; mul.lo.u32 blocks, blocks, more; setp.le.u32 few, blocks, 1024; \
    @few griddepcontrol.launch_dependents; griddepcontrol.wait; }";

/// The first version and target that have `griddepcontrol`.
const VERSION: (u32, u32) = (7, 8);
const TARGET: u32 = 90;

/// Some floating-point instructions mean something else before this version or this target.
const OLDEST_VERSION: (u32, u32) = (3, 2);
const OLDEST_TARGET: u32 = 20;

/// From this target on, the threads of a warp do not run in lockstep.
const INDEPENDENT_THREADS: u32 = 70;

/// The functions that the driver supplies and that launch nothing. Any other external function may
/// hold a non-coherent load or, as those for dynamic parallelism do, launch a kernel.
const SYSTEM_CALLS: [&str; 4] = ["vprintf", "malloc", "free", "__assertfail"];

/// The rewritten text, or `None` if it has no kernel, is not understood, or must stay as it is.
pub(crate) fn with_overlap(ptx: &str) -> Option<String> {
    let mut rewriter = Rewriter {
        ptx,
        tokens: Tokens::new(ptx),
        output: String::with_capacity(ptx.len()),
        copied: 0,
        was_lockstep: false,
        has_kernel: false,
    };
    rewriter.version()?;
    rewriter.target()?;
    rewriter.module()?;
    rewriter.has_kernel.then(|| rewriter.output + &ptx[rewriter.copied..])
}

/// Each method that reads returns `None` to give up on the whole text.
struct Rewriter<'a> {
    ptx: &'a str,
    tokens: Tokens<'a>,
    output: String,
    /// How much of `ptx` the output accounts for.
    copied: usize,
    /// Whether the original target runs a warp's threads in lockstep.
    was_lockstep: bool,
    has_kernel: bool,
}

impl Rewriter<'_> {
    fn version(&mut self) -> Option<()> {
        self.expect(".version")?;
        let major = self.tokens.next()?;
        let start = self.tokens.position() - major.len();
        let minor = self.tokens.next()?.strip_prefix('.')?;
        let version = (major.parse().ok()?, minor.parse().ok()?);
        if version < VERSION {
            self.replace(self.tokens.position() - start, &format!("{}.{}", VERSION.0, VERSION.1));
        }
        (version >= OLDEST_VERSION).then_some(())
    }

    fn target(&mut self) -> Option<()> {
        self.expect(".target")?;
        let name = self.tokens.next()?;
        let number = name.strip_prefix("sm_").or_else(|| name.strip_prefix("compute_"))?;
        let target: u32 = number.strip_suffix(['a', 'f']).unwrap_or(number).parse().ok()?;
        if target < TARGET {
            // A suffix ties code to its own architecture, so it cannot be moved to another.
            if target < OLDEST_TARGET || number.ends_with(['a', 'f']) {
                return None;
            }
            self.replace(name.len(), &format!("sm_{TARGET}"));
        }
        self.was_lockstep = target < INDEPENDENT_THREADS;
        while self.tokens.skip_if(",") {
            let option = self.tokens.next()?;
            matches!(option, "debug" | "texmode_unified" | "texmode_independent").then_some(())?;
        }
        Some(())
    }

    /// Reads every statement after the target.
    fn module(&mut self) -> Option<()> {
        while let Some(token) = self.tokens.next() {
            match token {
                ".visible" | ".weak" | ".common" => {}
                ".address_size" => self.expect("64")?,
                ".file" => self.file()?,
                ".section" => self.skip_past("}")?,
                ".global" | ".shared" | ".pragma" | ".alias" => self.skip_past(";")?,
                // A constant with no value is set from outside, perhaps by an earlier kernel, and
                // there is no coherent way to load it.
                ".const" => {
                    self.tokens.find(|&token| matches!(token, "=" | ";")).filter(|&t| t == "=")?;
                    self.skip_past(";")?;
                }
                ".extern" => self.external()?,
                ".entry" => self.function(true)?,
                ".func" => self.function(false)?,
                _ => return None,
            }
        }
        Some(())
    }

    /// Reads an index, a path in one or two parts, and perhaps a time and a size.
    fn file(&mut self) -> Option<()> {
        self.tokens.nth(1)?;
        if self.tokens.clone().next().is_some_and(|token| token.starts_with('"')) {
            self.tokens.next();
        }
        while self.tokens.skip_if(",") {
            self.tokens.next()?;
        }
        Some(())
    }

    fn external(&mut self) -> Option<()> {
        if !self.tokens.skip_if(".shared") {
            self.expect(".func")?;
            if self.tokens.skip_if("(") {
                self.skip_past(")")?;
            }
            self.tokens.next().filter(|name| SYSTEM_CALLS.contains(name))?;
        }
        self.skip_past(";")
    }

    fn function(&mut self, is_kernel: bool) -> Option<()> {
        loop {
            match self.tokens.next()? {
                "{" => break,
                ";" => return Some(()),
                // Its semicolon does not end the function.
                ".pragma" => self.skip_past(";")?,
                _ => {}
            }
        }
        if is_kernel {
            self.replace("{".len(), PROLOGUE);
            self.has_kernel = true;
        }
        let mut depth = 1usize;
        while depth > 0 {
            match self.tokens.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                ";" => {}
                "@" => {
                    self.tokens.skip_if("!");
                    self.tokens.next()?;
                }
                ".loc" => self.location()?,
                // `.callprototype` is absent, as such a call may reach another module's code.
                ".reg" | ".local" | ".shared" | ".param" | ".pragma" | ".branchtargets"
                | ".calltargets" => self.skip_past(";")?,
                _label if self.tokens.skip_if(":") => {}
                opcode => self.instruction(opcode)?,
            }
        }
        Some(())
    }

    /// Reads what follows `.loc`, which has no semicolon.
    fn location(&mut self) -> Option<()> {
        self.tokens.nth(2)?;
        while self.tokens.skip_if(",") {
            match self.tokens.next()? {
                "inlined_at" => self.tokens.nth(2)?,
                "function_name" => self.tokens.next()?,
                _ => return None,
            };
            if self.tokens.skip_if("+") {
                self.tokens.next()?;
            }
        }
        Some(())
    }

    fn instruction(&mut self, opcode: &str) -> Option<()> {
        // The qualifier without which the new version or target has no such instruction.
        let mut needed = match opcode {
            "shfl" | "vote" => Some(".sync"),
            "wmma" => Some(".aligned"),
            "ldu" => {
                self.replace(opcode.len(), "ld");
                None
            }
            _ if is_safe(opcode) => None,
            _ => return None,
        };
        loop {
            match self.tokens.next()? {
                ";" => return needed.is_none().then_some(()),
                token @ ".nc" if opcode == "ld" => self.replace(token.len(), ""),
                // This is how code that counts on lockstep passes values within a warp.
                ".volatile" if self.was_lockstep => return None,
                token => _ = needed.take_if(|needed| *needed == token),
            }
        }
    }

    fn expect(&mut self, wanted: &str) -> Option<()> {
        self.tokens.skip_if(wanted).then_some(())
    }

    fn skip_past(&mut self, end: &str) -> Option<()> {
        self.tokens.any(|token| token == end).then_some(())
    }

    /// Puts `text` in place of the last `length` bytes that were read.
    fn replace(&mut self, length: usize, text: &str) {
        let end = self.tokens.position();
        self.output.push_str(&self.ptx[self.copied..end - length]);
        self.output.push_str(text);
        self.copied = end;
    }
}

/// Whether an instruction keeps its meaning in an overlapped kernel. Those for textures and
/// surfaces do not, as their caches are coherent only between launches that do not overlap. Nor
/// does `griddepcontrol`: a kernel that has it makes its own choices.
#[rustfmt::skip]
fn is_safe(opcode: &str) -> bool {
    matches!(
        opcode,
        // Arithmetic and logic.
        "abs" | "add" | "addc" | "and" | "bfe" | "bfi" | "bfind" | "bmsk" | "brev" | "clz" | "cnot"
        | "copysign" | "cos" | "div" | "dp2a" | "dp4a" | "ex2" | "fma" | "fns" | "lg2" | "lop3"
        | "mad" | "mad24" | "madc" | "max" | "min" | "mul" | "mul24" | "neg" | "not" | "or" | "popc"
        | "rcp" | "rem" | "rsqrt" | "sad" | "selp" | "set" | "setp" | "shf" | "shl" | "shr" | "sin"
        | "slct" | "sqrt" | "sub" | "subc" | "szext" | "tanh" | "testp" | "xor"
        // Arithmetic on parts of a word.
        | "vabsdiff" | "vabsdiff2" | "vabsdiff4" | "vadd" | "vadd2" | "vadd4" | "vavrg2" | "vavrg4"
        | "vmad" | "vmax" | "vmax2" | "vmax4" | "vmin" | "vmin2" | "vmin4" | "vset" | "vset2"
        | "vset4" | "vshl" | "vshr" | "vsub" | "vsub2" | "vsub4"
        // Data and memory.
        | "alloca" | "applypriority" | "atom" | "cp" | "createpolicy" | "cvt" | "cvta" | "discard"
        | "getctarank" | "isspacep" | "ld" | "mapa" | "mov" | "multimem" | "prefetch" | "prefetchu"
        | "prmt" | "red" | "st" | "stackrestore" | "stacksave" | "tensormap"
        // Matrices.
        | "ldmatrix" | "mma" | "movmatrix" | "stmatrix" | "tcgen05" | "wgmma"
        // Control and synchronisation.
        | "activemask" | "bar" | "barrier" | "bra" | "brkpt" | "brx" | "call" | "elect" | "exit"
        | "fence" | "match" | "mbarrier" | "membar" | "nanosleep" | "pmevent" | "redux" | "ret"
        | "setmaxnreg" | "trap"
    )
}
