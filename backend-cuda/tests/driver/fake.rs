//! Loads the fake driver, and steers it.

use std::collections::BTreeMap;
use std::env::consts::DLL_EXTENSION;
use std::fs;
use std::sync::Mutex;

use libloading::Library;
use stream_core_backend_cuda::Driver;
use stream_core_types::{Devices as _, RawContext, RawStream, Result, Streams as _};
use tempfile::TempDir;

/// A loaded fake. Each is a copy of the library, so tests share no state.
pub(crate) struct Fake {
    pub(crate) driver: &'static Driver,
    library: Library,
    _directory: TempDir,
}

impl Fake {
    /// A driver with every ability.
    pub(crate) fn new() -> Self {
        Self::load("complete").unwrap()
    }

    pub(crate) fn load(variant: &'static str) -> Result<Self> {
        static BUILT: Mutex<BTreeMap<&str, Vec<u8>>> = Mutex::new(BTreeMap::new());

        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = directory.path().join("fake").with_extension(DLL_EXTENSION);
        let mut built = BUILT.lock().unwrap();
        let image = built.entry(variant).or_insert_with(|| {
            fake_driver::build(variant, &path);
            fs::read(&path).unwrap()
        });
        fs::write(&path, image).unwrap();
        drop(built);

        // SAFETY: the fake has the driver's ABI, and runs nothing as it loads.
        let (driver, library) =
            unsafe { (Driver::load_from(&path)?, Library::new(&path).unwrap()) };
        Ok(Self { driver: Box::leak(Box::new(driver)), library, _directory: directory })
    }

    pub(crate) fn context(&self, ordinal: usize) -> RawContext {
        self.driver.open_device(ordinal).unwrap().context
    }

    pub(crate) fn stream(&self, ordinal: usize) -> RawStream {
        self.stream_in(self.context(ordinal))
    }

    pub(crate) fn stream_in(&self, context: RawContext) -> RawStream {
        // SAFETY: the tests destroy no context.
        let handle = unsafe { self.driver.create_stream(context, 0, false) }.unwrap();
        RawStream { context, handle }
    }

    /// The calls made during `action` whose names start with `prefix`.
    pub(crate) fn calls<T>(&self, prefix: &str, action: impl FnOnce() -> T) -> Vec<String> {
        self.take_log();
        action();
        self.take_log().lines().filter(|call| call.starts_with(prefix)).map(Into::into).collect()
    }

    pub(crate) fn fail_once(&self, function: &str, code: i32) {
        type Fail = unsafe extern "C" fn(*const u8, usize, i32);
        // SAFETY: that is its signature, and the name is as long as it is told.
        unsafe { self.get::<Fail>("fake_fail_once")(function.as_ptr(), function.len(), code) }
    }

    /// Makes calls on streams and events fail unless some context is current.
    pub(crate) fn be_strict(&self) {
        // SAFETY: that is its signature.
        unsafe { self.get::<extern "C" fn()>("fake_be_strict")() }
    }

    pub(crate) fn current(&self) -> usize {
        type Get = extern "system" fn(&mut usize) -> i32;
        let mut context = 0;
        // SAFETY: that is its signature.
        assert_eq!(unsafe { self.get::<Get>("cuCtxGetCurrent") }(&mut context), 0);
        context
    }

    pub(crate) fn set_current(&self, context: usize) {
        type Set = extern "system" fn(usize) -> i32;
        // SAFETY: that is its signature.
        assert_eq!(unsafe { self.get::<Set>("cuCtxSetCurrent") }(context), 0);
    }

    fn take_log(&self) -> String {
        type Take = unsafe extern "C" fn(*mut u8, usize) -> usize;
        let mut log = vec![0; 1 << 20];
        // SAFETY: that is its signature, and the buffer is as long as it is told.
        let length = unsafe { self.get::<Take>("fake_take_log")(log.as_mut_ptr(), log.len()) };
        log.truncate(length);
        String::from_utf8(log).unwrap()
    }

    /// `F` must be the function's type.
    unsafe fn get<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the type is right, and the driver keeps the library loaded for good.
        *unsafe { self.library.get(name) }.unwrap()
    }
}
