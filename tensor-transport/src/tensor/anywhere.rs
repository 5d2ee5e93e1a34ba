//! Copies and checksums of memory that may be the host's or a device's. All of them block.

use cm_endpoint::Span;
use mr_registry::device::CopyKind;

use crate::ErrorKind;

/// Between two devices, this much at a time goes through the host.
const RELAYED: usize = 16 << 20;

/// Copies all of `from` to the start of `to`.
///
/// # Safety
/// Both are valid and `to` is long enough. Nothing else writes either, or reads `to`.
pub(crate) unsafe fn copy(from: &Span, to: &Span) -> Result<(), ErrorKind> {
    let (source, target, len) = (from.as_ptr(), to.as_ptr(), from.len());
    // SAFETY: passed on to the caller. The relay's parts lie within both spans.
    unsafe {
        match (from.device(), to.device()) {
            _ if len == 0 => {}
            (None, None) => cm_endpoint::copy::copy_part(source, target, len, len),
            (None, Some(device)) => device.copy(CopyKind::HostToDevice, source, target, len)?,
            (Some(device), None) => device.copy(CopyKind::DeviceToHost, source, target, len)?,
            (Some(one), Some(other)) if one.id() == other.id() => {
                one.copy(CopyKind::DeviceToDevice, source, target, len)?
            }
            (Some(one), Some(other)) => {
                let mut relay = one.staging(len.min(RELAYED))?;
                for at in (0..len).step_by(RELAYED) {
                    let len = RELAYED.min(len - at);
                    one.copy(
                        CopyKind::DeviceToHost,
                        source.wrapping_add(at),
                        relay.as_mut_ptr(),
                        len,
                    )?;
                    other.copy(
                        CopyKind::HostToDevice,
                        relay.as_ptr(),
                        target.wrapping_add(at),
                        len,
                    )?;
                }
            }
        }
    }
    Ok(())
}

/// Describes host bytes, for [`copy`].
pub(crate) fn span_of(bytes: &[u8]) -> Span {
    Span::foreign(bytes.as_ptr(), bytes.len())
}

/// # Safety
/// `span` is valid, and nothing writes it.
pub(crate) unsafe fn checksum(span: &Span) -> Result<u32, ErrorKind> {
    let (start, len) = (span.as_ptr(), span.len());
    // SAFETY: passed on to the caller.
    unsafe {
        Ok(match span.device() {
            _ if len == 0 => crc32fast::hash(&[]),
            Some(device) => device.checksum(start, len)?,
            None => crc32fast::hash(std::slice::from_raw_parts(start, len)),
        })
    }
}
