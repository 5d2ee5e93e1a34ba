use verbs_core::*;

use crate::support::*;

on_both_devices!(
    the_gid_table_skips_holes,
    an_unknown_name_lists_the_devices,
    handles_compare_by_identity_and_do_not_mix,
    an_oversized_queue_names_the_limit,
    a_refused_transition_names_the_states_and_the_gid,
);

fn sysfs(nic: &Nic, file: &str) -> String {
    let path = nic.context.device().sysfs_path().join(file);
    std::fs::read_to_string(path).unwrap().trim().to_owned()
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_the_device_and_port_agree_with_sysfs() {
    let nic = Nic::open();
    let (device, port) = (nic.context.device(), nic.context.port(nic.port).unwrap());
    assert!(device.sysfs_path().ends_with(device.name()));
    assert_eq!(device.transport(), TransportType::InfiniBand);
    assert_eq!(
        format!("{:016x}", device.guid()),
        sysfs(&nic, "node_guid").replace(':', "")
    );
    let port_file = |name| sysfs(&nic, &format!("ports/{}/{name}", nic.port));
    assert_eq!(format!("{:?}", port.link_layer), port_file("link_layer"));
    let pkeys = nic.context.pkey_table(nic.port).unwrap();
    assert_eq!(format!("{:#06x}", pkeys[0]), port_file("pkeys/0"));
    assert!(port.active_mtu <= port.max_mtu);
    assert!(port.max_message_size >= 1 << 20);
    assert!(nic.context.port(0).is_err());
    assert_ne!(fork_status().unwrap(), ForkStatus::Unknown);
}

fn the_gid_table_skips_holes() {
    let nic = Nic::open();
    let table = nic.context.gid_table(nic.port).unwrap();
    let slots = nic.context.port(nic.port).unwrap().gid_table_len;
    let hole = (0..).find(|&index| table.iter().all(|entry| entry.index != index));
    assert_eq!(nic.context.gid(nic.port, hole.unwrap()).unwrap(), None);
    assert_eq!(nic.context.gid(nic.port, slots).unwrap(), None);
    assert_eq!(
        nic.context.gid(nic.port, nic.gid.index).unwrap(),
        Some(nic.gid)
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_the_gid_table_names_the_interface() {
    let nic = Nic::open();
    let expected = (nic.gid.gid_type != GidType::InfiniBand).then(|| {
        assert_eq!(nic.gid.gid_type, GidType::RoceV2);
        let name = sysfs(
            &nic,
            &format!("ports/{}/gid_attrs/ndevs/{}", nic.port, nic.gid.index),
        );
        let index = std::fs::read_to_string(format!("/sys/class/net/{name}/ifindex"));
        index.unwrap().trim().parse().unwrap()
    });
    assert_eq!(nic.gid.interface_index, expected);
}

fn an_unknown_name_lists_the_devices() {
    let nic = Nic::open();
    let message = Context::open("absent0").unwrap_err().to_string();
    assert!(message.contains("absent0") && message.contains(nic.context.device().name()));
}

fn handles_compare_by_identity_and_do_not_mix() {
    let (nic, other) = (Nic::open(), Nic::open());
    assert_eq!(nic.domain, nic.domain.clone());
    assert_ne!(nic.domain, nic.context.create_protection_domain().unwrap());
    assert_ne!(nic.context, other.context);
    let foreign = other.context.create_completion_queue(2, None).unwrap();
    let result = nic
        .domain
        .create_queue_pair(&foreign, &foreign, Capacity::new(1, 1));
    assert!(matches!(result, Err(Error::InvalidArgument(_))));
}

fn an_oversized_queue_names_the_limit() {
    let nic = Nic::open();
    let most = nic.context.attributes().unwrap().max_completions;
    let error = nic
        .context
        .create_completion_queue(most + 1, None)
        .unwrap_err();
    assert!(matches!(error, Error::OverLimit { limit, .. } if limit == most.into()));
}

fn a_refused_transition_names_the_states_and_the_gid() {
    let nic = Nic::open();
    let queue = nic.context.create_completion_queue(2, None).unwrap();
    let queue_pair = nic
        .domain
        .create_queue_pair(&queue, &queue, Capacity::new(1, 1))
        .unwrap();
    let address = nic.address(&queue_pair);
    let message = queue_pair
        .connect(&nic.params(address, address))
        .unwrap_err()
        .to_string();
    let expected = format!("from Reset to ReadyToReceive towards GID {}", nic.gid.gid);
    assert!(message.contains(&expected), "{message}");
}
