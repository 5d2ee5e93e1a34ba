//! The RDMA devices, with the library's own choice among their ports and GIDs.

use anyhow::Result;

use super::system::{entries_of, text_of};
use crate::Config;
use crate::cli::doctor::report::{Device, Gid, GidKind, Host, LinkLayer, Port, PortState};
use crate::cm_endpoint::Endpoint;
use crate::verbs_core::{self as verbs, Context, Unavailable};

const LEFT_OUT: &str = "the settings leave it out, or it is neither InfiniBand nor RoCE";

pub fn survey(config: &Config, host: &mut Host) {
    let describe = |device: &verbs::Device| {
        let ports = ports_of(device, config);
        Device {
            name: device.name().into(),
            numa_node: device.numa_node(),
            error: ports.as_ref().err().map(ToString::to_string),
            ports: ports.unwrap_or_default(),
        }
    };
    match verbs::devices() {
        Ok(devices) => host.devices = devices.iter().map(describe).collect(),
        Err(error) => {
            host.devices_error = Some(error.to_string());
            host.clues.lacks_rdma_library = matches!(
                error,
                verbs::Error::Unavailable(
                    Unavailable::LibraryMissing { .. } | Unavailable::LibraryTooOld { .. }
                )
            );
        }
    }
}

fn ports_of(device: &verbs::Device, config: &Config) -> Result<Vec<Port>> {
    let (context, endpoint) = (device.open()?, Endpoint::new(config.clone())?);
    (1..=context.attributes()?.port_count)
        .map(|number| port(&context, number, &endpoint))
        .collect()
}

fn port(context: &Context, number: u8, endpoint: &Endpoint) -> Result<Port> {
    let attributes = context.port(number)?;
    let choice = endpoint.gid_index_on(context.device().name(), number);
    let is_wanted = choice.is_some();
    let choice = choice.unwrap_or_else(|| Err(LEFT_OUT.into()));
    let gid = |entry: verbs::GidEntry| Gid {
        index: entry.index,
        address: entry.gid.to_ip(),
        kind: match entry.gid_type {
            verbs::GidType::RoceV1 => GidKind::RoceV1,
            verbs::GidType::RoceV2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        },
        chosen: (choice.as_ref()).is_ok_and(|&index| entry.index == u32::from(index)),
    };
    let gids = Vec::from_iter(context.gid_table(number)?.into_iter().map(gid));
    Ok(Port {
        number,
        state: match attributes.state {
            verbs::PortState::Down => PortState::Down,
            verbs::PortState::Initializing => PortState::Initializing,
            verbs::PortState::Armed => PortState::Armed,
            verbs::PortState::Active => PortState::Active,
            _ => PortState::Other,
        },
        link_layer: match attributes.link_layer {
            verbs::LinkLayer::Ethernet => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        },
        interface: interface(context.device(), number, *choice.as_ref().unwrap_or(&0)),
        mtu: attributes.active_mtu.bytes(),
        max_mtu: attributes.max_mtu.bytes(),
        gids,
        unused_because: choice.err(),
        is_wanted,
    })
}

/// The network interface of a GID, or else the only one of the device.
fn interface(device: &verbs::Device, port: u8, gid_index: u8) -> Option<String> {
    let folder = device.sysfs_path();
    text_of(folder.join(format!("ports/{port}/gid_attrs/ndevs/{gid_index}"))).or_else(|| {
        let [only] = &entries_of(folder.join("device/net"))[..] else {
            return None;
        };
        Some(only.file_name()?.to_str()?.into())
    })
}
