//! What the kernel says of this host and this process.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::cli::doctor::report::{Clues, Host, NumaNode};

const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";

pub fn survey() -> Host {
    let limit = getrlimit(Resource::Memlock);
    let is_nvidia_card = |card: &PathBuf| {
        text_of(card.join("vendor")).is_some_and(|vendor| vendor == NVIDIA)
            && text_of(card.join("class")).is_some_and(|class| class.starts_with(DISPLAY_CLASS))
    };
    Host {
        name: rustix::system::uname().nodename().to_string_lossy().into(),
        numa_nodes: numa_nodes(),
        locked_memory_limit: limit.current,
        clues: Clues {
            kernel_has_rdma_devices: !entries_of("/sys/class/infiniband").is_empty(),
            kernel_has_verbs: Path::new("/sys/class/infiniband_verbs").exists(),
            has_device_files: !entries_of("/dev/infiniband").is_empty(),
            has_nvidia_card: entries_of("/sys/bus/pci/devices")
                .iter()
                .any(is_nvidia_card),
            has_apt: Path::new("/etc/debian_version").exists(),
            may_lift_memory_limit: limit.maximum.is_none(),
            is_exempt_from_memory_limit: is_exempt_from_memory_limit(),
            ..Clues::default()
        },
        ..Host::default()
    }
}

pub fn text_of(file: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().into())
}

pub fn entries_of(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    Vec::from_iter(entries.map(|entry| entry.path()))
}

fn numa_nodes() -> Vec<NumaNode> {
    let node = |folder: PathBuf| {
        let name = folder.file_name()?.to_str()?;
        Some(NumaNode {
            number: name.strip_prefix("node")?.parse().ok()?,
            cpus: text_of(folder.join("cpulist"))?,
        })
    };
    let folders = entries_of("/sys/devices/system/node");
    let mut nodes = Vec::from_iter(folders.into_iter().filter_map(node));
    nodes.sort_by_key(|node| node.number);
    nodes
}

/// The capability counts only in the first user namespace, which maps every id.
fn is_exempt_from_memory_limit() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && text_of("/proc/self/uid_map").is_none_or(|map| map.ends_with(&u32::MAX.to_string()))
}
