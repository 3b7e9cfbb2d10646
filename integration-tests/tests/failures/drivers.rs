//! What `Runtime::cuda` says of a driver that it cannot use. A process loads only one driver, so
//! each test has a child, which finds a fake as `libcuda.so.1`.
#![cfg(target_os = "linux")]

use anyhow::Result;
use integration_tests::checks::fails;
use integration_tests::child;
use stream_core::{ErrorKind, Runtime};

fn with_driver(variants: &[&str], test: impl FnOnce() -> Result<()>) -> Result<()> {
    child::serve(|_| test());
    for variant in variants {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        fake_driver::build(variant, &folder.path().join("libcuda.so.1"));
        child::run(child::command(variant).env("LD_LIBRARY_PATH", folder.path()))
            .quiet_success()?;
    }
    Ok(())
}

fn assert_refused(variants: &[&str], kind: ErrorKind, words: &[&str]) -> Result<()> {
    with_driver(variants, || {
        // A failed attempt leaves nothing behind that changes the next one's answer.
        for _ in 0..2 {
            let message = fails(Runtime::cuda(), kind).to_string();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
        Ok(())
    })
}

#[test]
fn a_complete_driver_gives_one_runtime() -> Result<()> {
    with_driver(&["complete"], || {
        let runtime = Runtime::cuda()?;
        assert_eq!((runtime.device_count(), runtime.device(1)?.name()), (2, "Fake"));
        assert_eq!(Runtime::cuda()?, runtime);
        Ok(())
    })
}

#[test]
fn a_stub() -> Result<()> {
    assert_refused(&["stub"], ErrorKind::DriverStub, &["driver code 34", "`stubs`"])
}

#[test]
fn an_old_driver() -> Result<()> {
    assert_refused(&["old"], ErrorKind::DriverTooOld, &["CUDA 11.8, and 12.0", "install a newer"])
}

#[test]
fn no_device() -> Result<()> {
    assert_refused(&["no_device", "zero_devices"], ErrorKind::NoDevice, &["CUDA_VISIBLE_DEVICES"])
}
