//! The limits on what a caller or a peer may ask for. Going over one is
//! [`ErrorKind::Limit`].

use crate::ErrorKind;

/// Dimensions in a shape.
pub const DIMENSIONS: usize = 32;
/// Bytes in the name of a key, a publication or a paired buffer.
pub const NAME_BYTES: usize = 1024;
/// Bytes in a notice.
pub const NOTICE_BYTES: usize = 4096;
/// Notices that a node holds until they are taken.
pub const QUEUED_NOTICES: usize = 16 * 1024;
/// Operations that a node has started and whose results have not been taken.
pub const PENDING_OPERATIONS: usize = 1 << 20;

pub(crate) fn check(what: &'static str, value: usize, limit: usize) -> Result<(), ErrorKind> {
    (value <= limit)
        .then_some(())
        .ok_or(ErrorKind::Limit { what, value, limit })
}

pub(crate) fn check_notice(bytes: &[u8]) -> Result<(), ErrorKind> {
    check("a notice's length in bytes", bytes.len(), NOTICE_BYTES)
}
