//! Each way in which loading can fail says which it is and what to do.

use stream_core_backend_cuda::{CaptureMode, Driver, Error, ErrorKind, Exec, Graph};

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
    assert_eq!((info.least_urgent, info.most_urgent), (0, -5));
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
    assert_eq!(error.kind(), ErrorKind::MissingSymbol);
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
fn missing_optional_symbols_cost_only_their_abilities() {
    extern "C" fn nothing(_: *mut std::ffi::c_void) {}

    let fake = Fake::load("no_optional").unwrap();
    let (driver, stream) = (fake.driver, fake.stream(0));
    // SAFETY: the fake runs no work, and its objects stay live.
    unsafe {
        for error in [
            driver.begin_capture(stream, CaptureMode::Global).unwrap_err(),
            driver.retain_in_capture(stream, Box::new(())).unwrap_err(),
            driver.launch_host(stream, nothing, std::ptr::null_mut()).unwrap_err(),
            driver.close_gate(stream).unwrap_err(),
            driver.split(stream.context, 8).unwrap_err(),
            driver.copy_peer(stream, (stream.context, 1), (stream.context, 2), 1).unwrap_err(),
            driver.create_event(stream.context, true, false).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.operation().starts_with("cu"), "{error}");
        }
        assert!(!driver.update(stream.context, Exec(1), Graph(1)).unwrap());

        let info = driver.describe_stream(stream.handle).unwrap().unwrap();
        assert_eq!((info.unique_id, info.blocking), (None, Some(false)));
        let event = driver.create_event(stream.context, false, false).unwrap();
        driver.record_event(event, stream).unwrap();

        let address = driver.alloc(stream, 16).unwrap();
        fake.set_current(0x100);
        assert_eq!(
            fake.calls("", || driver.free(stream, address).unwrap()),
            ["cuStreamSynchronize() in 100", "cuMemFree_v2(1000) in 100"]
        );
    }
}
