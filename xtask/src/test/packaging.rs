//! Packages the crates, and then uses them from outside the checkout, as a new user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::published::{self, Crate};
use crate::soft_roce::{self, Guests};
use crate::{cargo, gpu, packages, process};

/// What an example runs on.
enum Needs {
    Nothing,
    Launcher,
    Nic,
    Gpu,
}

/// For each crate, the example that becomes a new project.
const EXAMPLES: [(&str, &str, Needs); 7] = [
    ("verbs-core", "ping_pong", Needs::Nic),
    ("mr-registry", "pool", Needs::Nothing),
    ("gpu-direct", "average", Needs::Gpu),
    ("cm-endpoint", "echo", Needs::Nic),
    ("tensor-transport", "weights_to_workers", Needs::Nothing),
    ("gradient-sync", "fit_line", Needs::Nothing),
    ("tensorverbs", "all_reduce", Needs::Launcher),
];

pub fn check() -> Result<String> {
    packages::require(&[packages::CXX])?;
    soft_roce::prepare()?;
    let (crates, folder) = (published::crates()?, tempfile::tempdir()?);
    let outside = Outside(folder.path());
    let checkout = format!("file://{}", cargo::workspace_root().display());
    outside.install("from-git", &["--git", &checkout, "tensorverbs"])?;

    outside.unpack(&crates)?;
    let program = outside.install("from-packages", &["--path", "packages/tensorverbs"])?;
    for package in &crates {
        let example = EXAMPLES.iter().find(|(name, ..)| *name == package.name);
        let (_, example, needs) = example.context(format!("{} has no example", package.name))?;
        let project = outside.build_project(package, example)?;
        run(&project, needs, &program).context(package.name.clone())?;
    }
    Ok(format!("2 installs, and {} new projects", crates.len()))
}

fn run(project: &Path, needs: &Needs, program: &Path) -> Result<()> {
    match needs {
        Needs::Nothing => process::run(&mut Command::new(project)),
        Needs::Launcher => process::run(
            Command::new(program)
                .args(["launch", "--ranks", "2", "--"])
                .arg(project),
        ),
        Needs::Nic => Guests::new(1, Duration::from_secs(300))
            .run(&soft_roce::job_folder()?, &[project.into()]),
        Needs::Gpu => {
            let built = cargo::build(&mut cargo::command("test --no-run --package cuda-double"))?;
            let double = gpu::double_beside(&built)?.context("the test double was not built")?;
            process::run(Command::new(project).env("LD_LIBRARY_PATH", double))
        }
    }
}

/// A folder that is not in the workspace.
struct Outside<'a>(&'a Path);

impl Outside<'_> {
    fn cargo(&self, arguments: &str) -> Command {
        let mut command = cargo::command(arguments);
        command
            .current_dir(self.0)
            .env("CARGO_TARGET_DIR", self.0.join("target"));
        command
    }

    /// Returns the program, once it has shown that it works.
    fn install(&self, root: &str, source: &[&str]) -> Result<PathBuf> {
        process::run(self.cargo(&format!("install --root {root}")).args(source))?;
        let program = self.0.join(root).join("bin/tensorverbs");
        process::run(Command::new(&program).arg("doctor"))?;
        let bench = "bench allreduce --ranks 2 --bytes 1MiB --runs 3 --csv";
        let rows = process::read(Command::new(&program).args(bench.split(' ')))?;
        ensure!(rows.contains(",allreduce,1048576,"), "it printed {rows:?}");
        Ok(program)
    }

    /// Builds the packages, and makes them stand for the registry's from then on.
    fn unpack(&self, crates: &[Crate]) -> Result<()> {
        let mut package = self.cargo("package --allow-dirty");
        package.args(crates.iter().flat_map(|it| ["--package", &it.name]));
        process::run(package.current_dir(cargo::workspace_root()))?;
        let mut config = "[patch.crates-io]\n".to_owned();
        for Crate { name, version, .. } in crates {
            let folder = self.0.join("packages").join(name);
            fs::create_dir_all(&folder)?;
            let archive = (self.0).join(format!("target/package/{name}-{version}.crate"));
            let mut tar = Command::new("tar");
            tar.args(["--strip-components=1", "-xzf"]).arg(archive);
            process::run(tar.current_dir(&folder))?;
            for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(folder.join(file).is_file(), "{name} lacks {file}");
            }
            config += &format!("{name} = {{ path = \"packages/{name}\" }}\n");
        }
        fs::create_dir(self.0.join(".cargo"))?;
        Ok(fs::write(self.0.join(".cargo/config.toml"), config)?)
    }

    /// Makes a project whose one dependency is `package`, and returns its program.
    fn build_project(&self, package: &Crate, example: &str) -> Result<PathBuf> {
        let Crate { name, version, .. } = package;
        let project = self.0.join(example);
        fs::create_dir_all(project.join("src"))?;
        let manifest = format!(
            "[package]\nname = \"{example}\"\nedition = \"2024\"\n\n[dependencies]\n\
             {name} = {{ version = \"{version}\", default-features = false }}\n"
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        let source = (self.0).join(format!("packages/{name}/examples/{example}.rs"));
        fs::copy(source, project.join("src/main.rs"))?;
        let mut built = cargo::build(self.cargo("build").current_dir(project))?;
        Ok(built.pop().context("Cargo built no program")?.path)
    }
}
