//! The command line of one guest.

use std::path::Path;
use std::process::Command;
use std::thread;

use super::Guests;
use super::image::Image;

/// The Unix sockets, in the job's folder, that join two guests: one for each RDMA device, and one
/// that stays up when those are cut.
pub const NETWORKS: [&str; 3] = ["rail0", "rail1", "plain"];

/// Boots guest number `host`. It reaches only the other guest, and writes only to `job_folder`.
pub fn command(guests: &Guests, host: usize, image: &Image, job_folder: &Path) -> Command {
    let hosts = guests.hosts;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut qemu = Command::new("qemu-system-x86_64");
    // Relative paths need no escaping, and fit a socket address.
    qemu.current_dir(job_folder)
        .args(["-accel", "tcg,thread=multi", "-cpu", "max"])
        .args(["-smp", &(cores / guests.crowd).clamp(1, 4).to_string()])
        .args(["-m", &guests.memory_mib.to_string()])
        .args(["-nodefaults", "-display", "none", "-nic", "none"])
        .args(["-serial", "stdio", "-no-reboot"])
        .arg("-kernel")
        .arg(&image.kernel)
        .arg("-initrd")
        .arg(&image.initrd)
        .arg("-append")
        .arg(format!(
            "console=ttyS0 loglevel=3 panic=-1 mitigations=off HOST={host} HOSTS={hosts}"
        ))
        .arg("-virtfs")
        .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
        .arg("-virtfs")
        .arg("local,path=.,mount_tag=job,security_model=none");
    if hosts == 2 {
        let server = if host == 1 { "on" } else { "off" };
        for (index, name) in NETWORKS.iter().enumerate() {
            let mac = format!("52:54:00:00:0{index}:0{host}");
            // With event indices, the virtio NIC of QEMU 7.2 can stall under load, and a peer then
            // seems silent in the middle of a transfer.
            let options = "romfile=,host_mtu=9000,event_idx=off";
            qemu.args([
                "-netdev",
                &format!("stream,id={name},server={server},addr.type=unix,addr.path={name}"),
                "-device",
                &format!("virtio-net-pci,netdev={name},{options},mac={mac}"),
            ]);
        }
    }
    qemu
}
