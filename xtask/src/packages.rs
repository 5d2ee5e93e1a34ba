//! The system packages that some commands need, and their installation on Debian.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fmt, fs};

use anyhow::{Context, Result};

use crate::process::{self, find_program};

/// The error of a command that could not run on this machine, as opposed to one that ran and failed.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

/// A Debian package's name, and a test for what it provides that works on other systems too.
pub type Package = (&'static str, fn() -> bool);

/// For linting shell scripts.
pub const SHELLCHECK: &[Package] = &[
    ("git", || has_program("git")),
    ("shellcheck", || has_program("shellcheck")),
];

/// For building the test double of the CUDA driver, and DeepSpeed's op.
pub const CXX: &[Package] = &[("g++", || has_program("c++"))];

/// For checking Python scripts.
pub const PYTHON: &[Package] = &[
    ("git", || has_program("git")),
    ("mypy", || has_program("mypy")),
    ("pyflakes3", || has_program("pyflakes3")),
];

/// For making hosts out of network namespaces.
pub const NAMESPACES: &[Package] = &[
    ("iproute2", || has_program("ip")),
    ("util-linux", || has_program("unshare")),
];

/// For the private Slurm cluster, and for giving its jobs a terminal.
pub const SLURM: &[Package] = &[
    ("slurmctld", || has_program("slurmctld")),
    ("slurmd", || has_program("slurmd")),
    ("slurm-client", || has_program("srun")),
    ("munge", || has_program("munged")),
    ("bsdutils", || has_program("script")),
];

/// For using an RDMA device.
pub const RDMA: &[Package] = &[
    ("ibverbs-providers", || exists("/etc/libibverbs.d")),
    ("librdmacm1", || has_library("librdmacm.so.1")),
    ("iproute2", || has_program("rdma")),
];

/// For measuring an RDMA device by itself.
pub const PERFTEST: &[Package] = &[("perftest", || has_program("ib_read_bw"))];

/// For Mooncake, whose wheel links to these even when it uses TCP.
pub const MOONCAKE: &[Package] = &[
    ("libibverbs1", || has_library("libibverbs.so.1")),
    ("libnuma1", || has_library("libnuma.so.1")),
    ("libcurl4", || has_library("libcurl.so.4")),
];

/// For building and booting the Soft-RoCE guest.
pub const GUEST: &[Package] = &[
    ("qemu-system-x86", || has_program("qemu-system-x86_64")),
    ("busybox-static", || is_installed("busybox-static")),
    ("kmod", || has_program("depmod")),
    ("cpio", || has_program("cpio")),
];

/// For building the `rdma-sys` crate.
pub const RDMA_SYS: &[Package] = &[
    ("libibverbs-dev", || has_header("infiniband/verbs.h")),
    ("librdmacm-dev", || has_header("rdma/rdma_cma.h")),
    ("pkg-config", || has_program("pkg-config")),
    ("libclang-14-dev", || old_libclang().is_some()),
];

/// The folder of a libclang that the bindgen of `rdma-sys` can use, which is one before version 16.
pub fn old_libclang() -> Option<PathBuf> {
    env::var_os("LIBCLANG_PATH").map(PathBuf::from).or_else(|| {
        (11..16)
            .map(|version| PathBuf::from(format!("/usr/lib/llvm-{version}/lib")))
            .find(|folder| folder.join("libclang.so").exists())
    })
}

/// Installs what is missing when run as root on Debian. Otherwise the error has the install line.
pub fn require(groups: &[&[Package]]) -> Result<()> {
    let missing = groups.concat().into_iter().filter(|(_, found)| !found());
    let missing = Vec::from_iter(missing.map(|(name, _)| name));
    if missing.is_empty() {
        return Ok(());
    }
    let remedy = Unavailable(format!(
        "packages are missing; on Debian: sudo apt-get install --no-install-recommends {}",
        missing.join(" ")
    ));
    if !may_install() {
        return Err(remedy.into());
    }
    // Stages run side by side, and apt-get does not.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    println!("installing {}", missing.join(" "));
    let mut install = apt_get("install");
    install.args(["--yes", "--no-install-recommends"]);
    update_lists()
        .and_then(|()| process::run(install.args(missing)))
        .map_err(|error| error.context(remedy))
}

/// Where what is downloaded is kept.
pub fn cache_folder() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = (chosen.filter(|folder| folder.is_absolute()))
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no cache folder; set XDG_CACHE_HOME")?;
    Ok(base.join("tensorverbs"))
}

/// Runs `install`, unless `home` has what `wanted` describes from an earlier run.
pub fn install_once(home: &Path, wanted: &str, install: impl FnOnce() -> Result<()>) -> Result<()> {
    let stamp = home.join("installed");
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    println!("installing into {}", home.display());
    install()?;
    Ok(fs::write(stamp, wanted)?)
}

/// Makes an environment of these space-separated packages in `folder`.
pub fn from_conda_forge(folder: &Path, names: &str) -> Result<()> {
    let remedy = format!("micromamba is not on PATH, and is needed for {names}");
    let mut create = Command::new(find_program("micromamba").ok_or(Unavailable(remedy))?);
    create.args("create --yes --quiet --channel conda-forge --prefix".split(' '));
    process::run(create.arg(folder).args(names.split(' ')))
}

/// Refreshes the package lists, at most once, and only where we may install.
pub fn update_lists() -> Result<()> {
    static UPDATED: AtomicBool = AtomicBool::new(false);
    if may_install() && !UPDATED.load(Ordering::Relaxed) {
        process::run(&mut apt_get("update"))?;
        UPDATED.store(true, Ordering::Relaxed);
    }
    Ok(())
}

/// A quiet `apt-get` that asks no questions.
pub fn apt_get(action: &str) -> Command {
    let mut command = Command::new("apt-get");
    command.env("DEBIAN_FRONTEND", "noninteractive").args([
        "-qq",
        "-o",
        "DPkg::Lock::Timeout=300",
        action,
    ]);
    command
}

fn may_install() -> bool {
    rustix::process::geteuid().is_root() && exists("/etc/debian_version")
}

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

fn has_program(name: &str) -> bool {
    find_program(name).is_some()
}

fn has_header(name: &str) -> bool {
    exists(&format!("/usr/include/{name}"))
}

fn has_library(name: &str) -> bool {
    process::read(process::system_tool("ldconfig").arg("-p")).is_ok_and(|all| all.contains(name))
}

fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}", package]);
    query.output().is_ok_and(|out| out.stdout == b"installed")
}
