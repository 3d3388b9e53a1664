//! Sets how the shared library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libgpuferry.so.0");
    // The library's threads can outlive a plug-in that loaded it, so dlclose must not unmap its code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
