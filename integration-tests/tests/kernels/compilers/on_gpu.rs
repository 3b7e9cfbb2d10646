//! The output of the GPU host's own compilers, held to what its driver reports. The samples are
//! compiled for Hopper.

use std::ffi::CString;
use std::fs;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use backend_cuda::Driver;
use stream_core::backend::{Devices as _, ModuleCode};
use stream_core::{Grid, In, InOut, Module, Runtime, Source, Stream};
use tempfile::TempDir;

use super::binaries::{Format, assert_refused_when_cut_off};
use super::samples::{self, cuda_kernels, triton_kernels};
use super::signature::{Block, Signature, assert_mock_reads, listed_names, names};

/// Runs `samples/compile.py` for one compiler, and returns the folder with its output.
fn compile(compiler: &str) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for (name, text) in [
        ("compile.py", include_str!("samples/compile.py")),
        ("kernels.cu", include_str!("samples/kernels.cu")),
        ("triton_kernel.py", include_str!("samples/triton_kernel.py")),
    ] {
        fs::write(folder.path().join(name), text)?;
    }
    let mut python = Command::new("python3");
    python.args(["compile.py", compiler]).current_dir(&folder);
    let status = python.env("TRITON_CACHE_DIR", folder.path().join("cache")).status()?;
    ensure!(status.success(), "compiling with {compiler} ended with {status}");
    Ok(folder)
}

/// The kernels of `ptx` as the driver reports them, with no help from the library's reader. Each
/// block is the largest that the driver allows.
fn ask_driver(ptx: &str) -> Result<Vec<Signature>> {
    let driver = Driver::load()?;
    let context = driver.open_device(0)?.context;
    // SAFETY: a primary context stays live, and the module is never unloaded.
    unsafe {
        let module = driver.load_module(context, ModuleCode::Ptx(&CString::new(ptx)?))?;
        let describe = |name: String| {
            let function = driver.find_kernel(context, module, &CString::new(&*name)?)?;
            let function = function.with_context(|| format!("{name} is listed, but not found"))?;
            let info = driver.prepare_kernel(context, function)?;
            let parameters = driver
                .parameter_sizes(context, function)?
                .context("the driver tells no parameters")?;
            Ok(Signature { name, parameters, block: Block::AtMost(info.max_threads_per_block) })
        };
        let names = driver.kernel_names(context, module)?;
        names.context("the driver lists no kernels")?.into_iter().map(describe).collect()
    }
}

/// Asserts that the mock, the driver and the source agree about `ptx`, and loads it.
fn compare_and_load(label: &str, ptx: &str, declared: &[Signature]) -> Result<(Module, Stream)> {
    assert_mock_reads(label, ptx, declared);
    let reported = ask_driver(ptx)?;
    assert_eq!(names(&reported), names(declared), "{label}");
    for ours in declared {
        let theirs = reported.iter().find(|theirs| theirs.name == ours.name).unwrap();
        assert_eq!(theirs.parameters, ours.parameters, "{label}: {}", ours.name);
        // With no bound in the source, the driver's limit depends on the registers used.
        if let Block::AtMost(_) = ours.block {
            assert_eq!(theirs.block, ours.block, "{label}: {}", ours.name);
        }
    }
    let device = Runtime::cuda()?.device(0)?;
    Ok((device.module(Source::ptx(ptx))?, device.stream()?))
}

/// Runs two kernels of `samples/kernels.cu`: one takes numbers, and the other structs.
fn run_cuda_kernels(module: &Module, stream: &Stream) -> Result<()> {
    let (x, y) = (stream.upload(&[1.0f32, 2.0, 3.0])?, stream.upload(&[10.0f32; 3])?);
    let (axpy, by_value) = (module.kernel("axpy")?, module.kernel("by_value")?);
    // SAFETY: both buffers hold the 3 values that the kernel touches.
    unsafe { axpy.launch(stream, Grid::new(1, 32), (InOut(&y), In(&x), 2.0f32, 3u32)) }?;
    assert_eq!(stream.download(&y)?, [12.0, 14.0, 16.0]);

    // The second is a `Padded` whose tag is 7 and whose count is 10.
    let arguments = ([0u8, 0, 2], [7u64, 0, 10], [3u64; 16], InOut(&y));
    // SAFETY: the kernel writes the first value of `y`.
    unsafe { by_value.launch(stream, Grid::new(1, 1), arguments) }?;
    assert_eq!(stream.download(&y)?, [(2.0 + 3.0) * 10.0 + 7.0, 14.0, 16.0]);
    Ok(())
}

fn check_cuda_ptx(label: &str, ptx: &str) -> Result<()> {
    let (module, stream) = compare_and_load(label, ptx, &cuda_kernels())?;
    run_cuda_kernels(&module, &stream)
}

fn check_compiled_ptx(compiler: &str, file: &str) -> Result<()> {
    check_cuda_ptx(file, &fs::read_to_string(compile(compiler)?.path().join(file))?)
}

fn check_compiled_binary(format: Format, file: &str) -> Result<()> {
    let binary = fs::read(compile("binaries")?.path().join(file))?;
    let device = Runtime::cuda()?.device(0)?;
    assert_refused_when_cut_off(&device, format, &binary);
    let (module, stream) = (device.module(format(binary))?, device.stream()?);
    assert_eq!(listed_names(&module), names(&cuda_kernels()));

    let bounded = module.kernel("bounded")?;
    // SAFETY: the launch is refused, as its argument is too small for a pointer.
    let error = unsafe { bounded.launch(&stream, Grid::new(1, 1), (0u32,)) }.unwrap_err();
    assert!(error.to_string().contains("takes 8 bytes as argument 0"), "{error}");
    run_cuda_kernels(&module, &stream)
}

#[test]
#[ignore = "needs a GPU and nvcc: cargo xtask test-gpu"]
fn nvcc_ptx_with_line_info() -> Result<()> {
    check_compiled_ptx("nvcc", "nvcc-lineinfo.ptx")
}

#[test]
#[ignore = "needs a GPU and nvcc: cargo xtask test-gpu"]
fn nvcc_ptx_for_debugging() -> Result<()> {
    check_compiled_ptx("nvcc", "nvcc-debug.ptx")
}

#[test]
#[ignore = "needs a GPU and nvcc: cargo xtask test-gpu"]
fn nvcc_cubin() -> Result<()> {
    check_compiled_binary(Source::cubin, "kernels.cubin")
}

#[test]
#[ignore = "needs a GPU and nvcc: cargo xtask test-gpu"]
fn nvcc_fatbin() -> Result<()> {
    check_compiled_binary(Source::fatbin, "kernels.fatbin")
}

#[test]
#[ignore = "needs a GPU and NVRTC: cargo xtask test-gpu"]
fn nvrtc_ptx() -> Result<()> {
    check_compiled_ptx("nvrtc", "nvrtc.ptx")
}

/// Few GPU hosts have clang, so this takes the checked-in output.
#[test]
#[ignore = "needs a GPU: cargo xtask test-gpu"]
fn llvm_ptx_with_crlf() -> Result<()> {
    check_cuda_ptx("llvm.ptx", &samples::LLVM.replace('\n', "\r\n"))
}

#[test]
#[ignore = "needs a GPU and Triton: cargo xtask test-gpu"]
fn triton_ptx() -> Result<()> {
    let ptx = fs::read_to_string(compile("triton")?.path().join("triton.ptx"))?;
    let (module, stream) = compare_and_load("triton.ptx", &ptx, &triton_kernels())?;
    let (scale, x) = (module.kernel("scale")?, stream.upload(&[1.0f32, 2.0, 3.0])?);
    let arguments = (InOut(&x), 2.0f32, 1u8, 5i16, 3i64, 0u64, 0u64);
    // SAFETY: the kernel touches the 3 values of `x`, and needs no scratch memory.
    unsafe { scale.launch(&stream, Grid::cover(3, 128), arguments) }?;
    assert_eq!(stream.download(&x)?, [-7.0, -9.0, -11.0]);
    Ok(())
}
