//! The linker's options for a library that stands in for NVIDIA's.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Once it is loaded, the loader takes it for every library's `libnccl.so.2`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // It is preloaded, so the symbols of its dependencies would replace those of other libraries.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
}
