//! The guest's kernel and initial file system, built once from Debian's packages and cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages::{self, Unavailable};
use crate::process::{self, system_tool};

const INIT: &str = include_str!("init.sh");
const MODULES: [&str; 9] = [
    "virtio_pci",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    // rdma_rxe asks for this by name when a device is made, so no dependency list has it.
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "dummy",
    "sch_netem",
];

/// The files that QEMU boots.
pub struct Image {
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

impl Image {
    /// Takes the image from the user's cache folder, building it first if need be.
    pub fn cached() -> Result<Self> {
        let cache = packages::cache_folder()?;
        let mut recipe = DefaultHasher::new();
        (INIT, MODULES).hash(&mut recipe);
        let folder = cache.join(format!("soft-roce-{:016x}", recipe.finish()));
        if !folder.exists() {
            println!("building the guest image in {}", folder.display());
            fs::create_dir_all(&cache).with_context(|| cache.display().to_string())?;
            let scratch = tempfile::tempdir_in(&cache)?;
            let built = scratch.path().join("image");
            fs::create_dir(&built)?;
            Self::in_folder(&built).build(scratch.path())?;
            // One rename, so that the image is whole or absent. Losing to a parallel build is fine.
            fs::rename(built, &folder)
                .or_else(|e| if folder.exists() { Ok(()) } else { Err(e) })?;
        }
        Ok(Self::in_folder(&folder))
    }

    fn in_folder(folder: &Path) -> Self {
        Self {
            kernel: folder.join("vmlinuz"),
            initrd: folder.join("initrd"),
        }
    }

    fn build(&self, scratch: &Path) -> Result<()> {
        let unpacked = scratch.join("kernel");
        let version = download_kernel(scratch, &unpacked).context(Unavailable(
            "cannot download Debian's kernel, linux-image-amd64; run `apt-get update`".to_owned(),
        ))?;
        let kernel = unpacked.join(format!("boot/vmlinuz-{version}"));
        fs::copy(kernel, &self.kernel).context("the kernel package holds no kernel")?;

        let root = scratch.join("root");
        for folder in ["bin", "modules", "proc", "sys", "dev", "host"] {
            fs::create_dir_all(root.join(folder))?;
        }
        copy_modules(&unpacked, &version, &root.join("modules"))?;
        fs::copy("/bin/busybox", root.join("bin/busybox")).context("cannot copy busybox")?;
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;

        let names = scratch.join("names");
        let listing = process::read(Command::new("find").current_dir(&root))?;
        fs::write(&names, listing)?;
        process::run(
            Command::new("cpio")
                .args(["--create", "--format=newc", "--owner=0:0", "--quiet"])
                .current_dir(&root)
                .stdin(File::open(names)?)
                .stdout(File::create(&self.initrd)?),
        )
    }
}

/// Unpacks the current kernel package, without installing it, and returns the kernel's version.
fn download_kernel(scratch: &Path, unpacked: &Path) -> Result<String> {
    packages::update_lists()?;
    let mut depends = Command::new("apt-cache");
    depends.env("LC_ALL", "C");
    let depends = process::read(depends.args(["depends", "linux-image-amd64"]))?;
    let version = (depends.lines())
        .find_map(|line| line.trim().strip_prefix("Depends: linux-image-"))
        .context("the package names no kernel")?;

    let downloads = scratch.join("downloads");
    fs::create_dir(&downloads)?;
    let mut download = packages::apt_get("download");
    download.arg(format!("linux-image-{version}"));
    process::read(download.current_dir(&downloads))?;
    let archive = fs::read_dir(&downloads)?.next().context("nothing came")??;
    let mut extract = Command::new("dpkg-deb");
    process::run(extract.arg("--extract").arg(archive.path()).arg(unpacked))?;
    Ok(version.to_owned())
}

/// Copies [`MODULES`] and what they depend on, and lists them in the order in which they load.
fn copy_modules(unpacked: &Path, version: &str, destination: &Path) -> Result<()> {
    process::run(system_tool("depmod").arg("-b").arg(unpacked).arg(version))?;
    let mut modprobe = system_tool("modprobe");
    // The host's own module settings must not reach the guest.
    modprobe.args(["--config", "/dev/null", "--set-version", version]);
    modprobe.arg("--dirname").arg(unpacked);
    let steps = process::read(modprobe.args(["--show-depends", "--all"]).args(MODULES))?;

    let mut order = String::new();
    for file in steps.lines().filter_map(|l| l.strip_prefix("insmod ")) {
        let file = file.trim_end();
        let name = file.rsplit('/').next().unwrap_or(file);
        if !destination.join(name).exists() {
            fs::copy(file, destination.join(name)).with_context(|| file.to_owned())?;
            order.extend([name, "\n"]);
        }
    }
    Ok(fs::write(destination.join("order"), order)?)
}
