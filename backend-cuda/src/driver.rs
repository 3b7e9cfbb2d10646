//! Finding, checking and loading the driver.

use std::error::Error as _;
use std::ffi::OsStr;
use std::fmt;
use std::path::Path;

use libloading::Library;
use stream_core_types::{Error, ErrorKind, Result};

use crate::error::{FIND_DEVICE, UPDATE_DRIVER, from_status};
use crate::gate_slots::GatePages;
use crate::handles::{Device, Registry};
use crate::sys::code;
use crate::sys::table::{
    EdgeData, ErrorTexts, GreenContexts, Missing, Optional, Reflection, Required, Startup, Status,
};

/// The unversioned name comes last, because it is often the toolkit's stub.
const LIBRARY_NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

const MINIMUM_VERSION: i32 = 12_000;

const LOAD: &str = "load the CUDA driver";

/// An initialised CUDA driver with at least one device.
///
/// Its library, contexts and pools last as long as the process: the driver's threads and exit
/// handlers would not survive an unload.
pub struct Driver {
    pub(crate) api: Required,
    pub(crate) edge_data: Optional<EdgeData>,
    pub(crate) green_contexts: Optional<GreenContexts>,
    pub(crate) reflection: Optional<Reflection>,
    texts: Optional<ErrorTexts>,
    version: u32,
    pub(crate) devices: &'static [Device],
    pub(crate) contexts: Registry,
    pub(crate) gates: GatePages,
}

impl Driver {
    /// The system's driver. Each call gives one with memory pools of its own.
    ///
    /// # Errors
    ///
    /// If there is no library, it is a stub, it is too old, it lacks a required function, or it
    /// finds no device. The error says which, and what to do.
    pub fn load() -> Result<Self> {
        // SAFETY: a library with one of these names is the driver, or its stub.
        unsafe { Self::start(open(LIBRARY_NAMES)?) }
    }

    /// The driver in the library at `path`.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    ///
    /// # Safety
    ///
    /// The library is sound to load, and those of its functions that bear the CUDA driver's names
    /// behave as the driver's do.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller vouches for the library.
        unsafe { Self::start(open(&[path.as_ref()])?) }
    }

    /// The latest CUDA version that the driver supports, as `1000 * major + 10 * minor`.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// # Safety
    ///
    /// The library has the CUDA driver's ABI.
    unsafe fn start(library: &'static Library) -> Result<Self> {
        // SAFETY: the caller vouches for the ABI, and these calls take only local variables.
        unsafe {
            let texts = ErrorTexts::resolve(library);
            let check = |status: Status| match status.code {
                code::SUCCESS => Ok(()),
                _ => Err(from_status(status, &texts)),
            };

            // The likeliest cause is reported first: a stub has no true version, and an old driver
            // lacks functions.
            let startup = Startup::resolve(library).map_err(missing_symbol)?;
            let init = startup.cuInit(0);
            if init.code == code::STUB_LIBRARY {
                check(init)?;
            }
            let mut version = 0;
            check(startup.cuDriverGetVersion(&mut version))?;
            if version < MINIMUM_VERSION {
                return Err(too_old(version));
            }
            check(init)?;
            let api = Required::resolve(library).map_err(missing_symbol)?;

            let mut count = 0;
            check(api.cuDeviceGetCount(&mut count))?;
            if count <= 0 {
                let error = Error::new(ErrorKind::NoDevice, LOAD, "the driver finds no device");
                return Err(error.with_help(FIND_DEVICE));
            }
            let mut devices = Vec::new();
            for ordinal in 0..count {
                let mut handle = 0;
                check(api.cuDeviceGet(&mut handle, ordinal))?;
                devices.push(Device::new(devices.len(), handle));
            }

            Ok(Self {
                api,
                edge_data: EdgeData::resolve(library),
                green_contexts: GreenContexts::resolve(library),
                reflection: Reflection::resolve(library),
                texts,
                version: version.unsigned_abs(),
                devices: devices.leak(),
                contexts: Registry::default(),
                gates: GatePages::default(),
            })
        }
    }

    #[inline]
    pub(crate) fn check(&self, status: Status) -> Result<()> {
        match status.code {
            code::SUCCESS => Ok(()),
            _ => Err(from_status(status, &self.texts)),
        }
    }

    /// Reads the answer of a query: whether the work is done.
    #[inline]
    pub(crate) fn check_done(&self, status: Status) -> Result<bool> {
        match status.code {
            code::NOT_READY => Ok(false),
            _ => self.check(status).map(|()| true),
        }
    }

    /// Reads the answer to a change of an executable graph: whether the driver made it.
    #[inline]
    pub(crate) fn check_accepted(&self, status: Status) -> Result<bool> {
        match status.code {
            code::GRAPH_EXEC_UPDATE_FAILURE | code::NOT_SUPPORTED | code::INVALID_VALUE => {
                Ok(false)
            }
            _ => self.check(status).map(|()| true),
        }
    }

    /// Makes a call that has one output, and returns that.
    #[inline]
    pub(crate) fn output<T: Default>(&self, call: impl FnOnce(&mut T) -> Status) -> Result<T> {
        let mut output = T::default();
        self.check(call(&mut output))?;
        Ok(output)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("version", &self.version)
            .field("devices", &self.devices.len())
            .finish_non_exhaustive()
    }
}

/// Opens the first of `names` that can be opened. It is never closed.
///
/// # Safety
///
/// That library is sound to load.
unsafe fn open(names: &[impl AsRef<OsStr>]) -> Result<&'static Library> {
    let mut failures = Vec::new();
    for name in names.iter().map(AsRef::as_ref) {
        // SAFETY: the caller vouches for the library.
        match unsafe { Library::new(name) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(error) => {
                let name = name.to_string_lossy();
                let why = error.source().map_or_else(|| error.to_string(), ToString::to_string);
                failures.push(if why.contains(&*name) { why } else { format!("{name}: {why}") });
            }
        }
    }
    let message = format!("its library was not found ({})", failures.join("; "));
    Err(Error::new(ErrorKind::DriverNotFound, LOAD, message).with_help(
        "install the NVIDIA driver, or start the container with access to a GPU (`--gpus all`)",
    ))
}

fn too_old(version: i32) -> Error {
    let dotted = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
    let found = dotted(version);
    let needed = dotted(MINIMUM_VERSION);
    let message = format!("the driver is for CUDA {found}, and {needed} or later is needed");
    Error::new(ErrorKind::DriverTooOld, LOAD, message).with_help(UPDATE_DRIVER)
}

fn missing_symbol(Missing { ability, symbol }: Missing) -> Error {
    let message = format!("its library lacks `{symbol}`, needed for {ability}");
    Error::new(ErrorKind::DriverTooOld, LOAD, message).with_help(
        "reinstall the NVIDIA driver, and check that no other library of its name comes first on \
         the search path",
    )
}
