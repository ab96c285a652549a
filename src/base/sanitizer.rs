//! Tells ThreadSanitizer where Rust hands tensors to another thread, since it sees only the
//! kernels. In other builds these functions do nothing.

#[cfg(feature = "unstable-tsan")]
unsafe extern "C" {
    safe fn __tsan_release(address: usize);
    safe fn __tsan_acquire(address: usize);
}

pub fn release<T>(_sync_object: &T) {
    #[cfg(feature = "unstable-tsan")]
    __tsan_release(std::ptr::from_ref(_sync_object).addr());
}

pub fn acquire<T>(_sync_object: &T) {
    #[cfg(feature = "unstable-tsan")]
    __tsan_acquire(std::ptr::from_ref(_sync_object).addr());
}
