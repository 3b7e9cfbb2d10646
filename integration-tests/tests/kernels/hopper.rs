//! The launches that a Hopper GPU takes and those that it refuses, which the mock must match.
//!
//! The GPU's answers come from its driver directly, past the library's own checks.

use std::ffi::CString;

use backend_cuda::Driver;
use stream_core::backend::{
    Devices as _, KernelLaunch, ModuleCode, RawArgument, RawStream, Streams as _,
};
use stream_core::{ArgumentList, Grid, Source};

use crate::prelude::*;

on_both!(the_library_takes_exactly_the_launches_that_a_gpu_takes, blocks_fit_as_on_a_gpu);

const KIB: u32 = 1 << 10;

/// A kernel, which touches no memory when it is launched with zeros.
#[derive(Clone, Copy, Debug, Default)]
struct Code {
    directives: &'static str,
    /// The bytes of static shared memory, of local memory, and of a further parameter.
    shared: u32,
    local: u32,
    parameter: u32,
    /// Its version is older than 8.1.
    is_old: bool,
}

impl Code {
    fn ptx(&self) -> String {
        let Self { directives, shared, local, parameter, is_old } = *self;
        let version = if is_old { "8.0" } else { "8.1" };
        // The array is used at an index that is not known, so that the compiler must keep all of it.
        let array = |space: &str, bytes: u32| {
            match bytes {
            0 => String::new(),
            _ => format!(
                "{{ .{space} .b8 all[{bytes}]; mov.u64 %b, all; add.u64 %b, %b, %a;
                   st.volatile.{space}.u8 [%b], 1; ld.volatile.{space}.u8 %r, [all]; st.u32 [%a], %r; }}"
            ).replace(".volatile.local", ".local"),
        }
        };
        format!(
            ".version {version} .target sm_90 .address_size 64
             .visible .entry k(.param .u64 a, .param .b8 more[{}]) {directives} {{
                .reg .pred %p; .reg .b32 %r; .reg .b64 %a, %b;
                ld.param.u64 %a, [a]; setp.eq.u64 %p, %a, 0; @%p ret;
                {} {} ret;
             }}",
            parameter + 1,
            array("shared", shared),
            array("local", local),
        )
    }

    fn further_argument(&self) -> Vec<u8> {
        vec![0; self.parameter as usize + 1]
    }
}

/// Each launch, and whether a GPU with that many multiprocessors takes it.
fn launches(multiprocessors: u32) -> Vec<(Code, Grid, bool)> {
    let plain = Code::default();
    let with = |directives| Code { directives, ..plain };
    let (one, sixteen) = (Grid::new(1, 1), Grid::new(16, 1));
    let cooperative = |per_multiprocessor: u32, more: u32, threads: u32| {
        Grid::new(per_multiprocessor * multiprocessors + more, threads).cooperative()
    };
    vec![
        // Blocks and threads.
        (plain, Grid::new(1 << 31, 1), false),
        (plain, Grid::new([1, 65_535], 1), true),
        (plain, Grid::new([1, 65_536], 1), false),
        (plain, Grid::new([1, 1, 65_535], 1), true),
        (plain, Grid::new([1, 1, 65_536], 1), false),
        (plain, Grid::new(1, 0), false),
        (plain, Grid::new(1, 1024), true),
        (plain, Grid::new(1, 1025), false),
        (plain, Grid::new(1, [1, 1024]), true),
        (plain, Grid::new(1, [33, 32]), false),
        (plain, Grid::new(1, [16, 1, 64]), true),
        (plain, Grid::new(1, [1, 1, 65]), false),
        (with(".maxntid 8, 8"), Grid::new(1, 64), true),
        (with(".maxntid 8, 8"), Grid::new(1, [8, 9]), false),
        (with(".reqntid 8, 8"), Grid::new(1, [8, 8]), true),
        (with(".reqntid 8, 8"), Grid::new(1, 64), false),
        (with(".reqntid 8, 8"), Grid::new(1, [8, 4]), false),
        (with(".reqntid 2048"), Grid::new(1, 2048), false),
        // Memory.
        (plain, one.shared_memory(227 * KIB), true),
        (plain, one.shared_memory(227 * KIB + 1), false),
        (Code { shared: 48 * KIB, ..plain }, one.shared_memory(179 * KIB), true),
        (Code { shared: 48 * KIB, ..plain }, one.shared_memory(179 * KIB + 1), false),
        (Code { shared: 4, ..plain }, one.shared_memory(227 * KIB), false),
        (Code { shared: 48 * KIB + 1, ..plain }, one, true),
        (Code { shared: 228 * KIB + 1, ..plain }, one, false),
        (Code { local: 4 * KIB, ..plain }, one, true),
        (Code { local: 513 * KIB, ..plain }, one, false),
        (Code { parameter: 4000, is_old: true, ..plain }, one, true),
        (Code { parameter: 4400, is_old: true, ..plain }, one, false),
        (Code { parameter: 32_755, ..plain }, one, true),
        (Code { parameter: 32_756, ..plain }, one, false),
        // Clusters.
        (plain, sixteen.cluster(1), true),
        (plain, sixteen.cluster(16), true),
        (plain, Grid::new(17, 1).cluster(17), false),
        (plain, Grid::new(15, 1).cluster(3), true),
        (plain, sixteen.cluster(3), false),
        (plain, sixteen.cluster([2, 2]), false),
        (plain, sixteen.cluster([2, 0]), false),
        (plain, Grid::new([2, 2, 4], 1).cluster([2, 2, 4]), true),
        (plain, Grid::new([2, 4, 4], 1).cluster([2, 4, 4]), false),
        (plain, Grid::new(16, 1024).cluster(16).shared_memory(227 * KIB), true),
        (with(".reqnctapercluster 2"), sixteen, true),
        (with(".reqnctapercluster 2"), Grid::new(15, 1), false),
        (with(".reqnctapercluster 2"), sixteen.cluster(2), true),
        (with(".reqnctapercluster 2"), sixteen.cluster(4), false),
        (with(".reqnctapercluster 2, 2"), sixteen, false),
        (with(".reqnctapercluster 16"), sixteen, true),
        (with(".reqnctapercluster 32"), Grid::new(32, 1), false),
        (with(".explicitcluster"), sixteen, false),
        (with(".explicitcluster"), sixteen.cluster(2), true),
        (with(".maxclusterrank 4"), sixteen, true),
        (with(".maxclusterrank 4"), sixteen.cluster(4), true),
        (with(".maxclusterrank 4"), sixteen.cluster(8), false),
        // Cooperative launches.
        (plain, cooperative(32, 0, 1), true),
        (plain, cooperative(32, 1, 1), false),
        (plain, cooperative(2, 0, 1024), true),
        (plain, cooperative(2, 1, 1024), false),
        (plain, cooperative(2, 0, 1).shared_memory(113 * KIB), true),
        (plain, cooperative(1, 1, 1).shared_memory(113 * KIB + 1), false),
        (Code { shared: 48 * KIB, ..plain }, cooperative(4, 0, 1), true),
        (Code { shared: 48 * KIB, ..plain }, cooperative(4, 1, 1), false),
        (plain, sixteen.cluster(4).cooperative(), true),
        (plain, cooperative(2, 0, 1024).cluster(2), true),
        (plain, cooperative(2, 2, 1024).cluster(2), false),
    ]
}

/// Asserts that `try_launch` succeeds for exactly the launches that a GPU takes, and lists all others.
fn assert_matches(
    multiprocessors: u32,
    try_launch: impl Fn(&Code, Grid) -> stream_core::Result<()>,
) {
    let mut wrong = Vec::new();
    for (code, grid, is_taken) in launches(multiprocessors) {
        let outcome = try_launch(&code, grid);
        if outcome.is_ok() != is_taken {
            wrong.push(format!("{code:?} on {grid:?} gave {outcome:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn the_library_takes_exactly_the_launches_that_a_gpu_takes(runtime: &Runtime) -> Result<()> {
    Lack::Cuda.skip_on(runtime);
    let (device, stream) = open(runtime)?;
    assert_matches(device.multiprocessors(), |code, grid| {
        let kernel = device.module(Source::ptx(code.ptx()))?.kernel("k")?.twin(|_| {});
        let mut arguments = ArgumentList::new();
        arguments.push(0u64).push_bytes(&code.further_argument());
        // SAFETY: with a null pointer, the kernel touches nothing.
        unsafe { kernel.launch(&stream, grid, &arguments) }
    });
    Ok(stream.synchronize()?)
}

#[test]
#[ignore = "needs a GPU: cargo xtask test-gpu"]
fn the_driver_takes_exactly_those_launches() -> Result<()> {
    let driver = Driver::load()?;
    let info = driver.open_device(0)?;
    let context = info.context;
    // SAFETY: a primary context stays live, and no module or stream is destroyed. With a null pointer,
    // the kernel touches nothing.
    unsafe {
        let stream = RawStream { context, handle: driver.create_stream(context, 0, false)? };
        assert_matches(info.multiprocessors, |code, grid| {
            let module =
                driver.load_module(context, ModuleCode::Ptx(&CString::new(code.ptx()).unwrap()))?;
            let kernel = driver.find_kernel(context, module, c"k")?.unwrap();
            driver.prepare_kernel(context, kernel)?;
            let further = code.further_argument();
            let arguments = [RawArgument::Address(0), RawArgument::Value(&further)];
            driver.launch_kernel(
                stream,
                &KernelLaunch { kernel, grid, arguments: &arguments, indirect: &[] },
            )
        });
        Ok(driver.synchronize_stream(stream)?)
    }
}

fn blocks_fit_as_on_a_gpu(runtime: &Runtime) -> Result<()> {
    let device = runtime.device(0)?;
    let mut found = Vec::new();
    let cases = [
        (1, 0, 0),
        (65, 0, 0),
        (97, 0, 0),
        (300, 0, 0),
        (1, 6272, 0),
        (1, 6273, 0),
        (1, 20 * KIB, 100),
        (1, 0, 48 * KIB),
        (1, 227 * KIB, 0),
    ];
    for (threads, dynamic, shared) in cases {
        let kernel =
            device.module(Source::ptx(Code { shared, ..Code::default() }.ptx()))?.kernel("k")?;
        found.push(
            kernel.max_cooperative_blocks(&device, threads, dynamic)? / device.multiprocessors(),
        );
    }
    assert_eq!(found, [32, 21, 16, 6, 32, 31, 10, 4, 1]);
    Ok(())
}
