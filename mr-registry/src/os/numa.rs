//! Keeping memory on the NUMA node of a NIC.

use std::ffi::c_ulong;
use std::io;

use super::mapping::AlignedMapping;

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;
const MASK_WORD_BITS: usize = c_ulong::BITS as usize;

/// Asks for the mapping's future pages to come from `node` for as long as it has any.
pub(super) fn prefer(mapping: &AlignedMapping, node: u32) -> io::Result<()> {
    let node = node as usize;
    let mut mask: [c_ulong; MAX_NODES / MASK_WORD_BITS] = [0; _];
    let word = mask
        .get_mut(node / MASK_WORD_BITS)
        .ok_or(io::ErrorKind::InvalidInput)?;
    *word = 1 << (node % MASK_WORD_BITS);
    // SAFETY: the range is a mapping of ours, whose contents a policy does not change. The
    // kernel reads one bit fewer than the count it is given, which is the whole mask.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            mapping.as_ptr(),
            mapping.len(),
            libc::MPOL_PREFERRED as c_ulong,
            mask.as_ptr(),
            MAX_NODES + 1,
            0 as c_ulong,
        )
    };
    if status == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
