//! Gives the double the name of libibverbs, so that once it is loaded the loader finds it first.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libibverbs.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
