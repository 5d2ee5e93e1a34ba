//! Regenerates the checked-in bindings of `verbs-core`, or checks that they are current.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};

const HEADERS: &str = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";

/// Each architecture, with the Debian package that holds its C library headers on other hosts.
const ARCHITECTURES: [(&str, &str); 2] = [
    ("x86_64", "libc6-dev-amd64-cross"),
    ("aarch64", "libc6-dev-arm64-cross"),
];

const FUNCTIONS: [&str; 6] = [
    "ibv_(get_device_list|free_device_list|get_device_guid|open_device|close_device)",
    "ibv_query_(device|port|gid|pkey|qp)|_ibv_query_gid_ex|ibv_is_fork_initialized",
    "ibv_(alloc_pd|dealloc_pd|reg_mr|reg_mr_iova2|reg_dmabuf_mr|dereg_mr|modify_qp)",
    "ibv_(create|destroy)_(comp_channel|cq|qp)|ibv_(get|ack)_(cq_events?|async_event)",
    "rdma_(create|destroy)_(event_channel|id)|rdma_(get|ack)_cm_event|rdma_resolve_(addr|route)",
    "rdma_(bind_addr|listen|connect|establish|accept|reject|disconnect|migrate_id|set_option|init_qp_attr)",
];

/// Types that no function's signature pulls in, mostly enums that C passes as plain integers.
const TYPES: &str =
    "ibv_(access_flags|send_flags|wc_flags|qp_attr_mask|gid_type|port_attr)|pthread_(mutex|cond)_t";
const CONSTANTS: &str = "IBV_LINK_LAYER_.*|RDMA_OPTION_ID.*";

/// Runs `cargo xtask bindings [--check]`.
pub fn run(args: &[String]) -> anyhow::Result<()> {
    let check_only = match args {
        [] => false,
        [flag] if flag == "--check" => true,
        _ => bail!("usage: cargo xtask bindings [--check]"),
    };
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../verbs-core/src/raw/generated");
    for (architecture, libc_package) in ARCHITECTURES {
        let bindings = generate(architecture).with_context(|| {
            format!(
                "cannot generate the {architecture} bindings; on Debian, install libclang-dev, \
                 libibverbs-dev, librdmacm-dev and {libc_package}"
            )
        })?;
        let path = folder.join(format!("{architecture}.rs"));
        if check_only {
            let current = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
            ensure!(
                current == bindings,
                "the {architecture} bindings differ from this machine's headers; \
                 run `cargo xtask bindings`"
            );
        } else {
            fs::write(&path, bindings).with_context(|| path.display().to_string())?;
            println!("wrote the {architecture} bindings");
        }
    }
    Ok(())
}

fn generate(architecture: &str) -> anyhow::Result<String> {
    let target = format!("{architecture}-linux-gnu");
    let rust_target = bindgen::RustTarget::stable(89, 0).map_err(|e| anyhow::anyhow!("{e}"))?;
    let mut builder = bindgen::builder()
        .header_contents("rdma.h", HEADERS)
        .clang_arg(format!("--target={target}"))
        .rust_target(rust_target)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .allowlist_type(TYPES)
        .allowlist_var(CONSTANTS)
        .opaque_type("pthread_.*")
        // Integers, not Rust enums: a newer library may return a value that these headers lack.
        .default_enum_style(bindgen::EnumVariation::Consts)
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .merge_extern_blocks(true)
        .use_core();
    if architecture != std::env::consts::ARCH {
        // rdma-core's headers are the same everywhere; only the C library's differ.
        builder = builder.clang_args([
            format!("-isystem/usr/{target}/include"),
            "-idirafter/usr/include".to_owned(),
        ]);
    }
    for pattern in FUNCTIONS {
        builder = builder.allowlist_function(pattern);
    }
    Ok(builder.generate()?.to_string())
}
