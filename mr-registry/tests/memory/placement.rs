//! Huge pages and NUMA, checked against what the kernel reports. What is on offer varies by
//! machine, so each test works out what to expect.

use std::fs;
use std::path::Path;

use mr_registry::{Buffer, HugePages};

use crate::support::*;

/// The value of a field in the `/proc/self/smaps` entry of the buffer's slab.
fn smaps_field(buffer: &Buffer, name: &str) -> String {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let header = format!("{:x}-", buffer.region().as_ptr().addr());
    let mut entry = smaps.lines().skip_while(|line| !line.starts_with(&header));
    entry
        .find_map(|line| line.strip_prefix(name))
        .unwrap()
        .trim()
        .to_owned()
}

fn has_flag(buffer: &Buffer, flag: &str) -> bool {
    smaps_field(buffer, "VmFlags:")
        .split(' ')
        .any(|word| word == flag)
}

#[test]
fn slabs_ask_for_transparent_huge_pages_unless_told_not_to() {
    let offered = Path::new("/sys/kernel/mm/transparent_hugepage").exists();
    let pool = lone_pool().build();
    let buffer = pool.alloc(4 * MIB).unwrap();
    assert!(buffer.as_ptr().addr().is_multiple_of(2 * MIB));
    assert_eq!(has_flag(&buffer, "hg"), offered);
    let mapped_kib = smaps_field(&buffer, "ShmemPmdMapped:");
    let mapped_kib: usize = mapped_kib.trim_end_matches(" kB").parse().unwrap();
    assert!(pool.stats().huge_page_bytes <= mapped_kib * KIB);

    let pool = lone_pool().huge_pages(HugePages::Off).build();
    let buffer = pool.alloc(4 * MIB).unwrap();
    assert_eq!(has_flag(&buffer, "nh"), offered);
    assert_eq!(pool.stats().huge_page_bytes, 0);
}

#[test]
fn reserved_huge_pages_are_used_if_there_are_any() {
    let count = |name: &str| -> usize {
        let text = fs::read_to_string(format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{name}"));
        text.map_or(0, |text| text.trim().parse().unwrap())
    };
    let offered =
        count("free_hugepages") + count("nr_overcommit_hugepages") > count("resv_hugepages");
    let pool = lone_pool().huge_pages(HugePages::Reserved).build();
    let mut buffer = pool.alloc(2 * MIB).unwrap();
    fill(&mut buffer, 1);
    assert!(holds(&buffer, 1));
    assert_eq!(has_flag(&buffer, "ht"), offered);
}

#[test]
fn slabs_prefer_the_chosen_node_if_the_process_may_set_policies() {
    // SAFETY: with null pointers and no flags, the call only reports whether it is allowed.
    let allowed = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            0usize,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    } == 0;
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let nodes = status
        .lines()
        .find_map(|line| line.strip_prefix("Mems_allowed_list:"));
    let node: u32 = nodes
        .unwrap_or("0")
        .trim()
        .split([',', '-'])
        .next()
        .unwrap()
        .parse()
        .unwrap();

    let pool = lone_pool().numa_node(node).build();
    let buffer = pool.alloc(1).unwrap();
    let policies = fs::read_to_string("/proc/self/numa_maps").unwrap_or_default();
    let policy = format!("{:x} prefer:{node} ", buffer.region().as_ptr().addr());
    assert_eq!(policies.contains(&policy), allowed);
    assert_eq!(pool.stats().numa_bytes, if allowed { 2 * MIB } else { 0 });
}

#[test]
fn a_node_that_does_not_exist_costs_only_the_placement() {
    for node in [1023, u32::MAX] {
        let pool = lone_pool().numa_node(node).build();
        assert_eq!(pool.alloc(1).unwrap().len(), 1);
        assert_eq!(pool.stats().numa_bytes, 0);
    }
}
