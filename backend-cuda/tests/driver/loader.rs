//! Each way in which loading can fail says which it is and what to do.

use stream_core_backend_cuda::Driver;
use stream_core_types::{Devices as _, Error, ErrorKind};

use crate::fake::Fake;

fn failure(variant: &'static str) -> Error {
    Fake::load(variant).err().expect("loading fails")
}

#[test]
fn a_complete_driver_describes_its_devices() {
    let fake = Fake::new();
    assert_eq!((fake.driver.version(), fake.driver.device_count()), (13_000, 2));
    let info = fake.driver.open_device(1).unwrap();
    assert_eq!((&*info.name, info.memory, info.multiprocessors), ("Fake", 1 << 30, 32));
    assert_eq!(info.priorities, 0..=5);
    assert_eq!(info.context, fake.context(1));
    assert_ne!(info.context, fake.context(0));
    assert_eq!(fake.driver.open_device(2).unwrap_err().kind(), ErrorKind::NoDevice);
}

#[test]
fn no_library() {
    let directory = tempfile::tempdir().unwrap();
    // SAFETY: there is nothing to load.
    let error = unsafe { Driver::load_from(directory.path().join("absent")) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DriverNotFound);
    assert!(error.message().contains("absent"), "{error}");
    assert!(error.help().unwrap().contains("install"));
}

#[test]
fn a_stub() {
    let error = failure("stub");
    assert_eq!((error.kind(), error.code()), (ErrorKind::DriverStub, Some(34)));
    assert!(error.help().unwrap().contains("`stubs`"));
}

#[test]
fn an_old_driver_is_reported_by_its_version_rather_than_by_what_it_lacks() {
    let error = failure("old");
    assert_eq!(error.kind(), ErrorKind::DriverTooOld);
    assert!(error.message().contains("CUDA 11.8, and 12.0"), "{error}");
}

#[test]
fn a_library_that_does_not_match_the_kernel_module() {
    let error = failure("mismatch");
    assert_eq!((error.kind(), error.code()), (ErrorKind::DriverTooOld, Some(803)));
    assert!(error.help().unwrap().contains("reboot"));
}

#[test]
fn a_missing_required_symbol() {
    let error = failure("no_required");
    assert_eq!(error.kind(), ErrorKind::DriverTooOld);
    assert!(error.message().contains("cuStreamWaitEvent"), "{error}");
}

#[test]
fn no_device() {
    for error in [failure("no_device"), failure("zero_devices")] {
        assert_eq!(error.kind(), ErrorKind::NoDevice);
        assert!(error.help().unwrap().contains("CUDA_VISIBLE_DEVICES"));
    }
}

#[test]
fn a_driver_for_12_0_has_no_partitions() {
    let fake = Fake::load("cuda_12_0").unwrap();
    // SAFETY: primary contexts stay live.
    let error = unsafe { fake.driver.split(fake.context(0), 8) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.message().contains("CUDA 12.5"), "{error}");
}
