//! The limits on what a caller or a peer may ask for.
//!
//! A call that goes over one fails with [`ErrorKind::Limit`]. A peer that sends a name or a shape
//! over its limit loses its connection, and no memory is set aside for what it has claimed. So does
//! one that sends a frame of more than 66 KiB, or of more than 1 MiB of a tensor's bytes.

use crate::ErrorKind;

/// Dimensions in a shape.
pub const DIMENSIONS: usize = 32;
/// Bytes in a tensor: 16 TiB.
pub const TENSOR_BYTES: usize = 1 << 44;
/// Bytes in the name of a key, a publication or a paired buffer.
pub const NAME_BYTES: usize = 1024;
/// Bytes in a notice.
pub const NOTICE_BYTES: usize = 4096;
/// Notices that a node holds until they are taken.
pub const QUEUED_NOTICES: usize = 16 * 1024;
/// Operations that a node has started and whose results have not been taken.
pub const PENDING_OPERATIONS: usize = 1 << 20;
/// Callers that a node holds until they prove the key. It holds fewer if they would take more than
/// a quarter of the free descriptors. Further callers wait, and then push the oldest out.
pub const UNAUTHENTICATED_CALLERS: usize = 256;

pub(crate) fn check(what: &'static str, value: usize, limit: usize) -> Result<(), ErrorKind> {
    (value <= limit)
        .then_some(())
        .ok_or(ErrorKind::Limit { what, value, limit })
}

pub(crate) fn check_notice(bytes: &[u8]) -> Result<(), ErrorKind> {
    check("a notice's length in bytes", bytes.len(), NOTICE_BYTES)
}

pub(crate) fn check_name(name: &[u8]) -> Result<(), ErrorKind> {
    check("a name's length in bytes", name.len(), NAME_BYTES)
}

pub(crate) fn check_dimensions(count: usize) -> Result<(), ErrorKind> {
    check("the number of dimensions", count, DIMENSIONS)
}
