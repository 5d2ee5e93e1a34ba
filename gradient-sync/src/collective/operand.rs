//! The buffers of a collective, and what peers may do with them.

use tensor_transport::communicator::{Access, KeepAlive, Span, span_of};
use tensor_transport::{ErrorKind, Location, Node, Result, Tensor};

use super::{Destination, Job};
use crate::channel::Communicator;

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

    /// A transient tensor counts as a slice, so that no peer writes it directly.
    #[inline]
    pub fn of(tensor: Option<&'a mut Tensor>) -> Self {
        match tensor {
            None => Self::none(),
            Some(tensor) if !tensor.is_transient() || tensor.as_bytes().is_err() => {
                Self::all_of(tensor)
            }
            Some(tensor) => match tensor.is_writable() {
                true => Self::Borrowed(tensor.as_bytes_mut().unwrap_or_default()),
                false => Self::ReadOnly(tensor.as_bytes().unwrap_or_default()),
            },
        }
    }

    pub fn none() -> Self {
        Self::Borrowed(&mut [])
    }

    pub fn reborrow(&mut self) -> Operand<'_> {
        match self {
            Self::Borrowed(bytes) => Operand::Borrowed(bytes),
            Self::ReadOnly(bytes) => Operand::ReadOnly(bytes),
            Self::Owned(tensor, len) => Operand::Owned(tensor, *len),
        }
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

    pub(super) fn span(&mut self, node: &Node, is_written: bool) -> Result<Span> {
        if let Self::Owned(tensor, len) = self
            && tensor.location() != Location::Host
        {
            let span = span_of(tensor)
                .part(0, *len)
                .filter(|_| tensor.is_writable() || !is_written);
            return span.ok_or_else(|| ErrorKind::ReadOnly.into());
        }
        let start = match is_written {
            true => self.bytes_mut()?.as_mut_ptr(),
            false => self.bytes()?.as_ptr(),
        };
        Ok(node.span(start, self.len()))
    }

    /// The most that a peer may be allowed to do with the memory.
    pub(super) fn grant(&mut self) -> Access {
        match self {
            Self::Borrowed(_) => Access::WriteIfRevocable,
            Self::Owned(tensor, _) if tensor.is_writable() => Access::Write(KeepAlive::of(tensor)),
            Self::ReadOnly(_) | Self::Owned(..) => Access::Read,
        }
    }
}

/// The buffers of a [`Job`].
pub(crate) struct Operands<'a> {
    /// If there is none, the output is the input too.
    pub input: Option<Operand<'a>>,
    pub output: Operand<'a>,
}

impl<'a> From<Operand<'a>> for Operands<'a> {
    fn from(output: Operand<'a>) -> Self {
        Self {
            input: None,
            output,
        }
    }
}

impl Operands<'_> {
    /// The input's memory and the output's.
    pub(super) fn spans<S>(
        &mut self,
        communicator: &Communicator,
        job: &Job<'_, S>,
    ) -> Result<(Span, Span)> {
        let is_written =
            job.destination == Destination::Owner || job.delivers_to(communicator.rank());
        let output = self.output.span(communicator.node(), is_written)?;
        let input = match &mut self.input {
            Some(input) => input.span(communicator.node(), false)?,
            None => output.clone(),
        };
        let count = job.owners.of(communicator.size() - 1).end;
        assert_eq!(
            (input.len(), output.len()),
            (count * job.input_element(), count * job.element),
            "a job covers its operands"
        );
        Ok((input, output))
    }
}
