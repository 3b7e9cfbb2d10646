//! Finding the installed platforms and their devices, and choosing among them.

use opencl_sys::*;
use stream_core_types::{Error, ErrorKind, Result};

use crate::error::check;

const OP: &str = "Runtime::opencl";
const INSTALL_DRIVER: &str = "install your device's OpenCL driver, or PoCL to run on the CPU \
    (`pocl-opencl-icd` on Debian and Ubuntu); `clinfo` lists what is installed";
/// What a loader answers when it knows no driver.
const CL_PLATFORM_NOT_FOUND_KHR: cl_int = -1001;
/// NVIDIA's `CL_DEVICE_VENDOR_ID`.
const NVIDIA: u32 = 0x10de;

/// A description of a device.
#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub(crate) id: usize,
    /// Its `cl_context`, once its platform is open.
    pub(crate) context: usize,
    /// The product's name.
    pub(crate) name: String,
    /// Its memory, in bytes.
    pub(crate) memory: u64,
    /// How many compute units it has.
    pub(crate) compute_units: u32,
    is_cpu: bool,
    /// Its `CL_DEVICE_SVM_CAPABILITIES`.
    pub(crate) sharing: cl_device_svm_capabilities,
    /// Its `CL_DEVICE_MAX_MEM_ALLOC_SIZE`.
    largest_buffer: u64,
    /// The newest OpenCL C that it takes, if its driver tells.
    pub(crate) language: Option<Version>,
    /// Whether a marker's time is known to be the end of the work before it. Intel's GPU driver
    /// stamps a marker earlier, so by default a timed event is a tiny fill instead. NVIDIA's driver
    /// times markers well, and is spared a command that would compete with kernels.
    pub(crate) times_markers: bool,
    /// Whether its driver may be told of an address that is perhaps not shared virtual memory.
    /// NVIDIA's crashes on one, and its kernels reach all of the device's memory without being told.
    pub(crate) checks_indirect_memory: bool,
}

/// A version of OpenCL C.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

/// A platform that is installed.
#[derive(Debug)]
pub struct Installed {
    /// Its `cl_platform_id`.
    pub id: usize,
    name: String,
    vendor: String,
    pub(crate) devices: Vec<Device>,
}

impl Installed {
    /// The first platform that has a usable device, and each word of `name` in its own name or its
    /// vendor's, in any case. One with only CPUs comes last.
    ///
    /// # Errors
    ///
    /// If there is none. The error says what there is, and what to install.
    pub fn find(name: &str) -> Result<Self> {
        choose(installed()?, name)
    }

    /// Whether each word of `wanted` is a part of its name or its vendor's, in any case.
    fn matches(&self, wanted: &str) -> bool {
        let names = format!("{} {}", self.name, self.vendor).to_lowercase();
        wanted.to_lowercase().split_whitespace().all(|word| names.contains(word))
    }
}

/// Sorts the devices, by their places, into the groups that share a context.
///
/// A buffer can be no larger than every device of its context allows. So devices share one only if
/// their limits are about equal, as those of two cards of one model are.
pub(crate) fn context_groups(devices: &[Device]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (place, device) in devices.iter().enumerate() {
        let limit = device.largest_buffer;
        let suits = |first: &Device| first.largest_buffer.abs_diff(limit) <= limit / 32;
        match groups.iter_mut().find(|group| suits(&devices[group[0]])) {
            Some(group) => group.push(place),
            None => groups.push(vec![place]),
        }
    }
    groups
}

fn installed() -> Result<Vec<Installed>> {
    if let Err(error) = cl3::load_library() {
        let message = format!("there is no OpenCL loader: {error}");
        return Err(Error::new(ErrorKind::DriverNotFound, OP, message).with_help(
            "install a loader and a driver; on Debian and Ubuntu, `pocl-opencl-icd` brings both, \
             and runs on the CPU",
        ));
    }
    let ids = match cl3::platform::get_platform_ids() {
        Err(CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        Err(status) => return check("clGetPlatformIDs", status).map(|()| Vec::new()),
        Ok(ids) => ids,
    };
    // A driver that is broken, or whose hardware is gone, must not hide the others.
    let describe = |id: cl_platform_id| {
        let devices = cl3::device::get_device_ids(id, CL_DEVICE_TYPE_ALL).unwrap_or_default();
        // SAFETY: the loader listed the platform, and the platform its devices.
        unsafe {
            let name = info!(clGetPlatformInfo(id, CL_PLATFORM_NAME) -> String).ok()?;
            let vendor = info!(clGetPlatformInfo(id, CL_PLATFORM_VENDOR) -> String).ok()?;
            let devices = devices.into_iter().filter_map(|id| describe_device(id).ok()).collect();
            Some(Installed { id: id.expose_provenance(), name, vendor, devices })
        }
    };
    Ok(ids.into_iter().filter_map(describe).collect())
}

/// # Safety
///
/// A platform listed the device.
unsafe fn describe_device(id: cl_device_id) -> Result<Device> {
    // SAFETY: the device is live, and each value has the type that the specification gives it.
    unsafe {
        Ok(Device {
            id: id.expose_provenance(),
            context: 0,
            name: info!(clGetDeviceInfo(id, CL_DEVICE_NAME) -> String)?,
            memory: info!(clGetDeviceInfo(id, CL_DEVICE_GLOBAL_MEM_SIZE) -> u64)?,
            compute_units: info!(clGetDeviceInfo(id, CL_DEVICE_MAX_COMPUTE_UNITS) -> u32)?,
            is_cpu: info!(clGetDeviceInfo(id, CL_DEVICE_TYPE) -> u64)? & CL_DEVICE_TYPE_CPU != 0,
            // A driver for OpenCL 1.2 does not know the question.
            sharing: info!(clGetDeviceInfo(id, CL_DEVICE_SVM_CAPABILITIES) -> u64).unwrap_or(0),
            largest_buffer: info!(clGetDeviceInfo(id, CL_DEVICE_MAX_MEM_ALLOC_SIZE) -> u64)?,
            language: newest_language(id),
            times_markers: info!(clGetDeviceInfo(id, CL_DEVICE_VENDOR_ID) -> u32)? == NVIDIA,
            checks_indirect_memory: info!(clGetDeviceInfo(id, CL_DEVICE_VENDOR_ID) -> u32)?
                != NVIDIA,
        })
    }
}

/// The newest OpenCL C that the device takes.
///
/// # Safety
///
/// A platform listed the device.
unsafe fn newest_language(id: cl_device_id) -> Option<Version> {
    if let Ok(all) = cl3::device::get_device_data(id, CL_DEVICE_OPENCL_C_ALL_VERSIONS) {
        // Each entry starts with a version whose top ten bits are the major number, and whose next
        // ten are the minor one.
        let entries = all.chunks_exact(size_of::<cl_name_version>());
        let newest = entries
            .filter_map(|entry| entry.first_chunk().copied())
            .map(u32::from_ne_bytes)
            .max()?;
        return Some(Version { major: newest >> 22, minor: newest >> 12 & 0x3ff });
    }
    // A driver before OpenCL 3.0 has no such list, and names its newest as in "OpenCL C 2.0 beta".
    // SAFETY: the device is live.
    let name = unsafe { info!(clGetDeviceInfo(id, CL_DEVICE_OPENCL_C_VERSION) -> String) }.ok()?;
    let (major, minor) = name.split_whitespace().nth(2)?.split_once('.')?;
    Some(Version { major: major.parse().ok()?, minor: minor.parse().ok()? })
}

/// The best platform that matches `wanted`, with only its usable devices.
fn choose(mut platforms: Vec<Installed>, wanted: &str) -> Result<Installed> {
    fn list<'a>(names: impl Iterator<Item = &'a String>) -> String {
        names.map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ")
    }
    let refuse = |kind, message: String, help| Err(Error::new(kind, OP, message).with_help(help));

    if platforms.is_empty() {
        let message = "the OpenCL loader knows no driver".into();
        return refuse(ErrorKind::DriverNotFound, message, INSTALL_DRIVER);
    }
    let all = list(platforms.iter().map(|platform| &platform.name));
    platforms.retain(|platform| platform.matches(wanted));
    if platforms.is_empty() {
        let message = format!("no OpenCL platform is named {wanted:?}; there are {all}");
        return refuse(ErrorKind::NoDevice, message, "name a part of one, or install its driver");
    }
    let devices = list(platforms.iter().flat_map(|p| &p.devices).map(|device| &device.name));
    if devices.is_empty() {
        let names = list(platforms.iter().map(|platform| &platform.name));
        return refuse(
            ErrorKind::NoDevice,
            format!("there is no device on {names}"),
            INSTALL_DRIVER,
        );
    }
    for Installed { devices, .. } in &mut platforms {
        devices.retain(|device| device.sharing & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0);
        devices.sort_by_key(|device| device.is_cpu);
    }
    platforms.retain(|platform| !platform.devices.is_empty());
    match platforms.into_iter().min_by_key(|platform| platform.devices[0].is_cpu) {
        Some(platform) => Ok(platform),
        None => refuse(
            ErrorKind::Unsupported,
            format!("there is no shared virtual memory on {devices}"),
            "install a driver for OpenCL 2.0 or later that has it, or PoCL to run on the CPU \
             (`pocl-opencl-icd` on Debian and Ubuntu)",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device's name says whether it is a CPU, and whether it is too old.
    fn platform(name: &str, devices: &[&str]) -> Installed {
        let device = |name: &&str| Device {
            id: 0,
            context: 0,
            largest_buffer: 1,
            language: None,
            times_markers: false,
            checks_indirect_memory: true,
            name: name.to_string(),
            memory: 1,
            compute_units: 1,
            is_cpu: name.contains("cpu"),
            sharing: if name.contains("old") { 0 } else { CL_DEVICE_SVM_COARSE_GRAIN_BUFFER },
        };
        let vendor = if name.starts_with("Portable") { "The pocl project" } else { "" }.into();
        Installed {
            id: 0,
            name: name.into(),
            vendor,
            devices: devices.iter().map(device).collect(),
        }
    }

    fn machine() -> Vec<Installed> {
        vec![
            platform("Empty", &[]),
            platform("Clover", &["old gpu"]),
            platform("Portable Computing Language", &["cpu"]),
            platform("Intel", &["cpu", "old gpu", "gpu"]),
        ]
    }

    #[test]
    fn a_gpu_is_preferred_unless_a_platform_is_named() {
        let chosen = choose(machine(), "").unwrap();
        assert_eq!(chosen.name, "Intel");
        assert_eq!(Vec::from_iter(chosen.devices.iter().map(|d| &*d.name)), ["gpu", "cpu"]);
        for wanted in [" portable", "PoCL", "portable  LANGUAGE\n"] {
            assert_eq!(choose(machine(), wanted).unwrap().name, "Portable Computing Language");
        }
        assert!(choose(machine(), "portable intel").is_err());
    }

    #[test]
    fn only_devices_with_about_the_same_limit_share_a_context() {
        let mut devices = platform("Four", &["gpu"; 4]).devices;
        for (device, limit) in devices.iter_mut().zip([20_000, 2_000, 19_900, 40_000]) {
            device.largest_buffer = limit;
        }
        assert_eq!(context_groups(&devices), [vec![0, 2], vec![1], vec![3]]);
    }

    #[test]
    fn each_lack_says_what_there_is_and_what_to_install() {
        for (platforms, wanted, kind, text) in [
            (vec![], "", ErrorKind::DriverNotFound, "knows no driver"),
            (machine(), "AMD", ErrorKind::NoDevice, "there are \"Empty\", \"Clover\""),
            (machine(), "empty", ErrorKind::NoDevice, "no device on \"Empty\""),
            (machine(), "clover", ErrorKind::Unsupported, "virtual memory on \"old gpu\""),
        ] {
            let error = choose(platforms, wanted).unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.message().contains(text), "{error}");
            assert!(error.help().is_some_and(|help| help.contains("install")), "{error}");
        }
    }
}
