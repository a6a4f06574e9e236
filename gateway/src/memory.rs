//! The process's allocator.

/// A request makes hundreds of small allocations, which this allocator serves from lists of its thread's own.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs `load`, and returns to the system what it has freed. Parsing a tokenizer takes several times what is
/// kept of it, and the allocator would still hold that while the weights and the KV come on top.
pub fn with_memory_returned<T>(load: impl FnOnce() -> T) -> T {
    let loaded = load();
    // SAFETY: it takes no pointer, and frees only what is not in use.
    #[allow(unsafe_code)]
    unsafe {
        libmimalloc_sys::mi_collect(true);
    }
    loaded
}
