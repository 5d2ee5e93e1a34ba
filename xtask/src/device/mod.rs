//! What sysfs says about this host's RDMA devices.

mod counters;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
pub use counters::Counters;

use crate::process;

/// The variable that gives tests an IP address on an RDMA device.
pub const TEST_HOST: &str = "TENSORVERBS_TEST_HOST";
const DEVICES: &str = "/sys/class/infiniband";

/// Whether a device is up and within reach. A container often sees one in sysfs that it cannot open.
pub fn is_present() -> bool {
    Path::new("/dev/infiniband/rdma_cm").exists() && active_ports().next().is_some()
}

/// The address in [`TEST_HOST`], or else the first that an active port has.
pub fn test_address() -> Result<Option<IpAddr>> {
    if let Ok(text) = env::var(TEST_HOST) {
        let address = text.parse().map(Some);
        return address.with_context(|| format!("{TEST_HOST} is {text:?}, not an IP address"));
    }
    for interface in active_ports().flat_map(|port| port.interfaces()) {
        let mut ip = process::system_tool("ip");
        let listing = process::read(ip.args(["-brief", "address", "show", "scope", "global"]))?;
        if let Some(address) = first_address(&listing, &interface) {
            return Ok(Some(address));
        }
    }
    Ok(None)
}

/// Reads the output of `ip -brief address`, where a VLAN's name ends in `@` and its parent.
fn first_address(listing: &str, interface: &str) -> Option<IpAddr> {
    (listing.lines())
        .filter(|line| line.split([' ', '@']).next() == Some(interface))
        .flat_map(str::split_whitespace)
        .find_map(|word| word.split_once('/')?.0.parse().ok())
}

struct Port {
    device: PathBuf,
    folder: PathBuf,
}

impl Port {
    fn all(devices: &Path) -> impl Iterator<Item = Self> + use<> {
        entries(devices).into_iter().flat_map(|device| {
            let folders = entries(&device.join("ports")).into_iter();
            folders.map(move |folder| Self {
                device: device.clone(),
                folder,
            })
        })
    }

    fn name(&self) -> String {
        format!("{}/{}", file_name(&self.device), file_name(&self.folder))
    }

    fn read(&self, attribute: impl AsRef<Path>) -> Option<String> {
        let text = fs::read_to_string(self.folder.join(attribute)).ok()?;
        Some(text.trim().to_owned())
    }

    /// RoCE names an interface in each GID entry. IP over InfiniBand hangs off the PCI device.
    fn interfaces(&self) -> Vec<String> {
        let of_gids = entries(&self.folder.join("gid_attrs/ndevs"));
        let of_device = entries(&self.device.join("device/net"));
        (of_gids.iter().filter_map(|entry| self.read(entry)))
            .chain(of_device.iter().map(|entry| file_name(entry)))
            .collect()
    }
}

fn active_ports() -> impl Iterator<Item = Port> {
    Port::all(Path::new(DEVICES)).filter(|port| port.read("state").as_deref() == Some("4: ACTIVE"))
}

/// The sorted contents of a folder, or nothing if it is absent.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

#[cfg(test)]
mod tests {
    use super::first_address;

    #[test]
    fn the_address_comes_from_the_named_interface() {
        let listing = "eth1        UP\n\
                       eth10       UP  192.0.2.7/24 2001:db8::7/64\n\
                       eth1.5@eth1 UP  2001:db8::5/64\n";
        let found = |name| first_address(listing, name).map(|address| address.to_string());
        assert_eq!(found("eth1"), None);
        assert_eq!(found("eth10").as_deref(), Some("192.0.2.7"));
        assert_eq!(found("eth1.5").as_deref(), Some("2001:db8::5"));
    }
}
