//! Compiles each library's `tests/compile_fail/ownership.rs`, and requires exactly the errors that
//! its lines name after `//~`.
//!
//! Stable rustdoc ignores the code of a `compile_fail` example, and `trybuild` would build every
//! dependency again. This uses the libraries that the other stages have built.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{cargo, process};

const CASES: &str = "tests/compile_fail/ownership.rs";

/// Line numbers, each with an error's code.
type Errors = BTreeSet<(usize, String)>;

#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
    target: Target,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Diagnostic {
    level: String,
    code: Option<Code>,
    spans: Vec<Span>,
    rendered: String,
}

#[derive(Deserialize)]
struct Code {
    code: String,
}

#[derive(Deserialize)]
struct Span {
    is_primary: bool,
    line_start: usize,
}

impl Artifact {
    fn library(&self) -> Option<&PathBuf> {
        let is_library = |file: &&PathBuf| file.extension().is_some_and(|it| it == "rlib");
        let is_ours = self.manifest_path.parent()?.parent()? == cargo::workspace_root();
        self.filenames.iter().find(is_library).filter(|_| is_ours)
    }
}

/// `build` is a Cargo command that builds the libraries.
pub fn check(mut build: Command) -> Result<String> {
    let messages = process::read(build.arg("--message-format=json-render-diagnostics"))?;
    let artifacts = messages.lines().flat_map(serde_json::from_str::<Artifact>);
    let libraries = Vec::from_iter(artifacts.filter(|it| it.library().is_some()));
    let files = (libraries.iter()).map(|it| it.manifest_path.with_file_name(CASES));
    let files = BTreeSet::from_iter(files.filter(|file| file.exists()));
    let mut errors = 0;
    for file in &files {
        errors += check_file(file, &libraries).with_context(|| file.display().to_string())?;
    }
    ensure!(errors > 0, "no case was found");
    Ok(format!("{errors} errors in {} crates", files.len()))
}

fn check_file(file: &Path, libraries: &[Artifact]) -> Result<usize> {
    let output = tempfile::tempdir()?;
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata"]);
    rustc.args(["--error-format=json", "--allow=warnings", "--out-dir"]);
    rustc.arg(output.path()).arg(file);
    for (artifact, path) in libraries.iter().filter_map(|it| Some((it, it.library()?))) {
        rustc.arg(format!(
            "--extern={}={}",
            artifact.target.name,
            path.display()
        ));
        rustc.arg("-L").arg(path.with_file_name(""));
    }
    let report = rustc.output().context("cannot start rustc")?.stderr;
    let report = String::from_utf8_lossy(&report);

    let (expected, mut found) = (expected_in(&fs::read_to_string(file)?), Errors::new());
    for diagnostic in report.lines().flat_map(serde_json::from_str::<Diagnostic>) {
        let place = diagnostic.spans.iter().find(|span| span.is_primary);
        let Some(place) = place.filter(|_| diagnostic.level == "error") else {
            continue;
        };
        let code = diagnostic.code.map(|it| it.code).unwrap_or_default();
        let error = (place.line_start, code);
        if !expected.contains(&error) {
            println!("{}", diagnostic.rendered);
        }
        found.insert(error);
    }
    ensure!(
        found == expected,
        "by line, these errors are missing: {:?}, and these are unexpected: {:?}",
        &expected - &found,
        &found - &expected
    );
    Ok(found.len())
}

fn expected_in(source: &str) -> Errors {
    let on_line = |(number, line): (usize, &str)| {
        let (_, codes) = line.split_once("//~").unwrap_or_default();
        Vec::from_iter((codes.split_whitespace()).map(|code| (number, code.to_owned())))
    };
    (1..).zip(source.lines()).flat_map(on_line).collect()
}
