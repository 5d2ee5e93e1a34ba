//! Compiles the kernels for the host.

fn main() {
    println!("cargo::rerun-if-changed=src/host.cpp");
    println!("cargo::rerun-if-changed=src/kernels.cu");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .flags(["-ffp-contract=off", "-fno-exceptions", "-fno-math-errno"])
        .opt_level(1)
        .debug(false)
        .file("src/host.cpp")
        .compile("kernels");
}
