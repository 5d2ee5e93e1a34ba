//! Which host a rank counts as being on.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cm_endpoint::environment::{switch, variable};
use siphasher::sip::SipHasher13;

use crate::Result;
use crate::collective::NO_HOST;
use crate::group::FLAT;

/// A number that is the same for the ranks of one host, from the builder's settings or else the
/// environment's.
pub(super) fn identify(name: Option<String>, two_level: Option<bool>) -> Result<u64> {
    let from_variable = switch("TENSORVERBS_TWO_LEVEL").map_err(tensor_transport::Error::from)?;
    let is_flat = two_level.or(from_variable) == Some(false);
    let name = name.or_else(|| variable("TENSORVERBS_HOST"));
    let name = name.unwrap_or_else(own_name).to_ascii_lowercase();
    let host = (SipHasher13::new().hash(name.as_bytes()) & !FLAT).max(NO_HOST + 1);
    Ok(if is_flat { host | FLAT } else { host })
}

/// Ranks in different network namespaces cannot share memory, so a network lies between them.
fn own_name() -> String {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let kernel = kernel.unwrap_or_else(|_| format!("{:?}", rustix::system::uname().nodename()));
    let namespace = fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    format!("{kernel} {namespace}")
}
