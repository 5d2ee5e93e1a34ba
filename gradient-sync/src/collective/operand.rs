//! The buffer of a collective, and what peers may do with it.

use tensor_transport::channel::{Grant, Keeper, Span};
use tensor_transport::{ErrorKind, Node, Result, Tensor};

pub(crate) enum Operand<'a> {
    /// The caller has it back whatever happens, so no peer may write to it directly.
    Borrowed(&'a mut [u8]),
    ReadOnly(&'a [u8]),
    /// So many bytes at the tensor's start. Whoever passes this drops it if the collective fails.
    Owned(&'a mut Tensor, usize),
}

impl<'a> Operand<'a> {
    pub fn all_of(tensor: &'a mut Tensor) -> Self {
        let len = tensor.byte_len();
        Self::Owned(tensor, len)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::ReadOnly(bytes) => bytes.len(),
            Self::Owned(_, len) => *len,
        }
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Borrowed(bytes) => Ok(bytes),
            Self::ReadOnly(bytes) => Ok(bytes),
            Self::Owned(tensor, len) => Ok(&tensor.as_bytes()?[..*len]),
        }
    }

    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        match self {
            Self::Borrowed(bytes) => Ok(bytes),
            Self::ReadOnly(_) => Err(ErrorKind::ReadOnly.into()),
            Self::Owned(tensor, len) => Ok(&mut tensor.as_bytes_mut()?[..*len]),
        }
    }

    /// The memory, and the most that a peer may be allowed to do with it.
    pub(super) fn offer(&mut self, node: &Node, is_written: bool) -> Result<(Span, Grant)> {
        if !is_written {
            return Ok((node.span(self.bytes()?.as_ptr(), self.len()), Grant::Read));
        }
        let span = node.span(self.bytes_mut()?.as_mut_ptr(), self.len());
        Ok(match self {
            Self::Borrowed(_) | Self::ReadOnly(_) => (span, Grant::WriteIfRevocable),
            Self::Owned(tensor, _) => (span, Grant::Write(Keeper::of(tensor))),
        })
    }
}
