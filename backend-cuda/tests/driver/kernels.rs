//! Modules, their functions, and launches.

use std::ffi::CString;

use stream_core_types::{
    Devices as _, ErrorKind, Grid, KernelLaunch, ModuleCode, RawArgument, RawContext, RawKernel,
    RawModule, Result, Streams as _,
};

use crate::fake::Fake;

fn load(fake: &Fake, context: RawContext) -> Result<RawModule> {
    // SAFETY: primary contexts stay live.
    unsafe { fake.driver.load_module(context, ModuleCode::Ptx(c"any text")) }
}

/// The function `axpy` of a new module.
fn axpy(fake: &Fake, context: RawContext) -> (RawModule, RawKernel) {
    let module = load(fake, context).unwrap();
    // SAFETY: the module is live.
    (module, unsafe { fake.driver.find_kernel(context, module, c"axpy") }.unwrap().unwrap())
}

/// A launch of `axpy`.
pub(crate) fn launch(kernel: RawKernel) -> KernelLaunch<'static> {
    const ARGUMENTS: &[RawArgument<'_>] =
        &[RawArgument::Address(0xa), RawArgument::Value(&0xbu32.to_ne_bytes())];
    let grid = Grid::new([1, 2, 3], [4, 5, 6]).shared_memory(7);
    KernelLaunch { kernel, grid, arguments: ARGUMENTS, indirect: &[] }
}

#[test]
fn each_call_runs_in_the_modules_context_and_leaves_the_threads_as_it_was() {
    for found in [0, 0x100, 0x101, 0x200] {
        let fake = Fake::new();
        let (driver, stream) = (fake.driver, fake.stream(1));
        let context = stream.context;
        fake.set_current(found);
        // SAFETY: each object is used only while it is live, and the fake runs no kernel.
        let calls = fake.calls("", || unsafe {
            let (module, function) = axpy(&fake, context);
            driver.kernel_names(context, module).unwrap();
            driver.prepare_kernel(context, function).unwrap();
            driver.parameter_sizes(context, function).unwrap();
            driver.launch_kernel(stream, &launch(function)).unwrap();

            fake.fail_once("cuModuleLoadDataEx", 2);
            load(&fake, context).unwrap_err();
            fake.fail_once("cuFuncGetName", 400);
            driver.kernel_names(context, module).unwrap_err();
            fake.fail_once("cuFuncGetParamInfo", 400);
            driver.parameter_sizes(context, function).unwrap_err();
            fake.fail_once("cuLaunchKernel", 1);
            driver.launch_kernel(stream, &launch(function)).unwrap_err();
            driver.unload_module(context, module).unwrap();
        });
        let misplaced = |call: &&String| !call.starts_with("cuCtx") && !call.ends_with(" in 101");
        assert_eq!(calls.iter().find(misplaced), None);
        assert_eq!(fake.current(), found);
    }
}

#[test]
fn text_that_does_not_compile_gives_the_compilers_log() {
    let fake = Fake::new();
    let refusal = |image: &str| {
        let text = CString::new(image).unwrap();
        // SAFETY: primary contexts stay live.
        unsafe { fake.driver.load_module(fake.context(0), ModuleCode::Ptx(&text)) }.unwrap_err()
    };
    let error = refusal("error: line 3 is wrong\n");
    assert_eq!((error.kind(), error.code()), (ErrorKind::InvalidArgument, Some(218)));
    assert!(error.message().ends_with("\nerror: line 3 is wrong"), "{error}");

    // This log fills all the room that the driver is offered, and has no zero of its own.
    let error = refusal(&"error".repeat(10_000));
    assert_eq!(error.message().lines().last().unwrap().len(), (16 << 10) - 1);

    fake.fail_once("cuModuleLoadDataEx", 209);
    let error = refusal("for another GPU");
    assert_eq!((error.kind(), error.message().lines().count()), (ErrorKind::Unsupported, 1));
}

#[test]
fn an_unknown_name_is_no_error_and_the_known_ones_are_listed() {
    let fake = Fake::new();
    let (driver, context) = (fake.driver, fake.context(0));
    let module = load(&fake, context).unwrap();
    // SAFETY: the module is live.
    unsafe {
        assert_eq!(driver.find_kernel(context, module, c"absent").unwrap(), None);
        assert_eq!(driver.kernel_names(context, module).unwrap().unwrap(), ["axpy", "idle"]);
        fake.fail_once("cuModuleGetFunction", 2);
        let error = driver.find_kernel(context, module, c"axpy").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn a_prepared_function_may_use_all_the_shared_memory_that_it_leaves_free() {
    let fake = Fake::new();
    let context = fake.context(0);
    let (_, function) = axpy(&fake, context);
    // SAFETY: the function is live.
    let prepare = || unsafe { fake.driver.prepare_kernel(context, function) }.unwrap();
    assert_eq!(
        fake.calls("cuFuncSet", prepare),
        ["cuFuncSetAttribute(8, ff00) in 100", "cuFuncSetAttribute(e, 1) in 100"]
    );

    let info = prepare();
    // SAFETY: both are live.
    let parameters = unsafe { fake.driver.parameter_sizes(context, function) }.unwrap();
    assert_eq!(parameters, Some(vec![8, 4]));
    assert_eq!(info.cluster, Some([4, 2, 1]));
    assert_eq!((info.max_threads, info.max_blocks), ([20, 30, 40], [50, 60, 70]));
    assert_eq!((info.max_threads_per_block, info.max_shared_memory), (512, 0xff00));
}

#[test]
fn a_launch_passes_on_its_grid_and_its_arguments() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    let (_, function) = axpy(&fake, stream.context);
    fake.set_current(0x100);
    // SAFETY: those are the function's parameters, and the fake runs no kernel.
    let run = || unsafe { fake.driver.launch_kernel(stream, &launch(function)) }.unwrap();
    assert_eq!(fake.calls("", run), ["cuLaunchKernel(1, 2, 3, 4, 5, 6, 7, a, b) in 100"]);
}

#[test]
fn a_cluster_shape_and_cooperation_are_attributes_of_the_launch() {
    let fake = Fake::new();
    let stream = fake.stream(0);
    let (_, function) = axpy(&fake, stream.context);
    fake.set_current(0x100);
    let plain = launch(function);
    for (grid, expected) in [
        (plain.grid.cooperative(), "cuLaunchKernelEx(2, 1, 1) in 100"),
        (plain.grid.cluster([5, 2]), "cuLaunchKernelEx(4, 5, 1) in 100"),
        (plain.grid.cluster(3).cooperative(), "cuLaunchKernelEx(4, 3, 2) in 100"),
    ] {
        let launch = KernelLaunch { grid, ..plain };
        // SAFETY: those are the function's parameters, and the fake runs no kernel.
        let run = || unsafe { fake.driver.launch_kernel(stream, &launch) }.unwrap();
        assert_eq!(fake.calls("", run), [expected]);
    }
}

#[test]
fn a_variable_that_the_module_lacks_is_no_error() {
    let fake = Fake::new();
    let context = fake.context(0);
    let (module, _) = axpy(&fake, context);
    // SAFETY: the module is live.
    let find = |name| unsafe { fake.driver.find_variable(context, module, name) }.unwrap();
    assert_eq!([find(c"total"), find(c"absent")], [Some(0x7000..0x7004), None]);
}

#[test]
fn a_driver_before_12_4_tells_neither_names_nor_parameters() {
    let fake = Fake::load("cuda_12_0").unwrap();
    let context = fake.context(0);
    let (module, function) = axpy(&fake, context);
    // SAFETY: both are live.
    unsafe {
        assert_eq!(fake.driver.kernel_names(context, module).unwrap(), None);
        let info = fake.driver.prepare_kernel(context, function).unwrap();
        let parameters = fake.driver.parameter_sizes(context, function).unwrap();
        assert_eq!((parameters, info.max_threads_per_block), (None, 512));
    }
}
