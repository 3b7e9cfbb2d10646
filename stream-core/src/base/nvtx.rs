//! Ranges for NVIDIA's profilers. Without the feature `nvtx` they compile to nothing.

#[cfg(not(feature = "nvtx"))]
pub(crate) fn range(_name: &str) -> impl Sized + use<> {}

/// Begins a named stretch of this thread's time, which ends when the result is dropped.
#[cfg(feature = "nvtx")]
pub(crate) fn range(name: &str) -> impl Sized + use<> {
    // A push allocates, so it is skipped unless a profiler has set this variable to its library.
    static IS_PROFILED: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| super::env::setting("NVTX_INJECTION64_PATH").is_some());
    IS_PROFILED.then(|| {
        // NVTX takes a C string, which cannot hold a zero.
        nvtx::range_push!("{}", name.replace('\0', "\\0"));
        scopeguard::guard((), |()| _ = nvtx::range_pop!())
    })
}
