//! Keeps the memory of the process near what it uses. glibc otherwise keeps each list of files that a thread has freed,
//! once for each of up to eight heaps a core.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn limit_heaps() {
    use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};

    /// Above a transfer's buffers, which are used again, and below the list of 10,000 files.
    const RETURNED_AT_ONCE_BYTES: i32 = 768 * 1024;
    /// Setting the above would otherwise fix this at 128 KiB, and each buffer would be given back and asked for again.
    const SPARE_BYTES: i32 = 4 * 1024 * 1024;

    for (option, value) in
        [(M_ARENA_MAX, 2), (M_MMAP_THRESHOLD, RETURNED_AT_ONCE_BYTES), (M_TRIM_THRESHOLD, SPARE_BYTES)]
    {
        // SAFETY: nix lacks mallopt. It takes plain integers, and a refusal leaves the default.
        unsafe { mallopt(option, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn limit_heaps() {}
