//! Runs Cargo on this workspace, and finds the executables that it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::process;

/// The top folder of the workspace.
pub fn workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is a folder of the workspace")
}

/// The files of the checkout that Git does not ignore, from the top folder.
pub fn source_files() -> Result<Vec<String>> {
    let mut git = Command::new("git");
    git.args("ls-files -z --cached --others --exclude-standard".split(' '));
    let listing = process::read(git.current_dir(workspace_root()))?;
    Ok(listing.split_terminator('\0').map(String::from).collect())
}

/// `cargo` with these space-separated arguments, in the top folder.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .current_dir(workspace_root())
        .args(arguments.split_whitespace());
    command
}

/// Where [`checking`] builds.
pub fn checks_folder() -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    workspace_root().join(target).join("checks")
}

/// Like [`command`], to run beside other builds: quiet, and in a folder with a lock of its own.
pub fn checking(arguments: &str) -> Command {
    let mut command = command(arguments);
    command.env("CARGO_TERM_QUIET", "true");
    command.env("CARGO_TARGET_DIR", checks_folder());
    // Nothing that it builds runs for long.
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    command
}

/// A program, example or test binary.
pub struct Executable {
    /// The name of its Cargo target.
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package, where Cargo would run its tests.
    pub package_folder: PathBuf,
    pub is_test: bool,
}

/// Runs a Cargo command that builds. Cargo says where things are, wherever the target folder is.
pub fn build(command: &mut Command) -> Result<Vec<Executable>> {
    let messages = process::read(command.arg("--message-format=json-render-diagnostics"))?;
    Ok(messages.lines().filter_map(executable_in).collect())
}

fn executable_in(message: &str) -> Option<Executable> {
    #[derive(Deserialize)]
    struct Artifact {
        executable: PathBuf,
        manifest_path: PathBuf,
        target: Target,
        profile: Profile,
    }
    #[derive(Deserialize)]
    struct Target {
        name: String,
    }
    #[derive(Deserialize)]
    struct Profile {
        test: bool,
    }

    let artifact: Artifact = serde_json::from_str(message).ok()?;
    Some(Executable {
        name: artifact.target.name,
        path: artifact.executable,
        package_folder: artifact.manifest_path.parent()?.to_owned(),
        is_test: artifact.profile.test,
    })
}
