//! Documents the published crates as docs.rs does.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::published::Crate;
use crate::{cargo, process};

/// Runs rustdoc with `options` and with warnings denied, and returns the folder of its output.
pub fn run(crates: &[Crate], options: &str) -> Result<PathBuf> {
    let mut doc = cargo::checking("doc --lib --no-deps --no-default-features");
    for package in crates {
        let expected = Vec::from_iter(package.features());
        ensure!(
            package.documented_features().eq(expected.iter().copied()),
            "[package.metadata.docs.rs] of {} should have features = {expected:?}",
            package.name
        );
        doc.args(["--package", &package.name]);
        doc.args((expected.iter()).map(|it| format!("--features={}/{it}", package.name)));
    }
    doc.env("RUSTDOC", cargo::workspace_root().join("xtask/rustdoc.sh"))
        .env(
            "RUSTDOCFLAGS",
            format!("--cfg docsrs --deny warnings {options}"),
        );
    process::run(&mut doc)?;
    Ok(cargo::checks_folder().join("doc"))
}
