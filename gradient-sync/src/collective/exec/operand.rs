//! The buffers of a collective, and what peers may do with them.

use std::ops::Range;

use mr_registry::{Buffer, Region, Subregion};
use tensor_transport::communicator::{Access, KeepAlive, Span, span_of};
use tensor_transport::{ErrorKind, Location, Node, Result, Tensor};

use crate::collective::schedule::{BufferId, Slice};
use crate::collective::{Plan, chunks};

/// While a copy stays in cache, it costs less than registering the memory or serving it to each peer.
pub(super) const CACHED_BYTES: usize = 4 << 20;

pub(crate) enum Operand<'a> {
    /// The caller has it back whatever happens, so no peer may write to it directly.
    Borrowed(&'a mut [u8]),
    ReadOnly(&'a [u8]),
    /// These bytes of a tensor. Whoever passes this drops it if the collective fails.
    Owned(&'a mut Tensor, Range<usize>),
}

impl<'a> Operand<'a> {
    #[inline]
    pub fn of(tensor: &'a mut Tensor) -> Self {
        let len = tensor.byte_len();
        Self::Owned(tensor, 0..len)
    }

    /// An empty one if there is none.
    #[inline]
    pub(super) fn first_of(list: &'a mut [Operand<'_>]) -> Self {
        (list.first_mut()).map_or(Self::Borrowed(&mut []), |it| it.part(0..it.len()))
    }

    #[inline]
    pub(super) fn part(&mut self, bytes: Range<usize>) -> Operand<'_> {
        match self {
            Self::Borrowed(all) => Operand::Borrowed(&mut all[bytes]),
            Self::ReadOnly(all) => Operand::ReadOnly(&all[bytes]),
            Self::Owned(tensor, all) => {
                Operand::Owned(tensor, all.start + bytes.start..all.start + bytes.end)
            }
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::ReadOnly(bytes) => bytes.len(),
            Self::Owned(_, bytes) => bytes.len(),
        }
    }

    #[inline]
    pub(super) fn location(&self) -> Location {
        match self {
            Self::Owned(tensor, _) => tensor.location(),
            _ => Location::Host,
        }
    }

    /// Whether a peer could reach it only if it were registered for this one call.
    pub(super) fn is_foreign(&self, node: &Node) -> bool {
        let is_listed =
            |bytes: &[u8]| (node.pool().registry().find(bytes.as_ptr(), bytes.len())).is_some();
        match self {
            Self::Owned(..) => self.is_transient(),
            _ => !self.bytes().is_ok_and(is_listed),
        }
    }

    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::Owned(tensor, _) if tensor.is_transient())
    }

    #[inline]
    pub(super) fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Borrowed(bytes) => Ok(bytes),
            Self::ReadOnly(bytes) => Ok(bytes),
            Self::Owned(tensor, bytes) => Ok(&tensor.as_bytes()?[bytes.clone()]),
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        match self {
            Self::Borrowed(bytes) => Ok(bytes),
            Self::ReadOnly(_) => Err(ErrorKind::ReadOnly.into()),
            Self::Owned(tensor, bytes) => Ok(&mut tensor.as_bytes_mut()?[bytes.clone()]),
        }
    }

    pub(super) fn span(&mut self, node: &Node, is_written: bool) -> Result<Span> {
        if let Self::Owned(tensor, bytes) = self
            && tensor.location() != Location::Host
        {
            let span = span_of(tensor).part(bytes.start, bytes.len());
            let span = span.filter(|_| tensor.is_writable() || !is_written);
            return span.ok_or_else(|| ErrorKind::ReadOnly.into());
        }
        let start = match is_written {
            true => self.bytes_mut()?.as_mut_ptr(),
            false => self.bytes()?.as_ptr(),
        };
        Ok(Span::find(start, self.len(), node.pool().registry()))
    }
}

pub(crate) struct Operands<'a> {
    /// If there is none, the output is the input too, or a `part` of it is.
    pub(super) input: Option<Operand<'a>>,
    pub(super) output: Operand<'a>,
    pub(super) part: Option<Range<usize>>,
    pub(super) writes_output: bool,
    /// Bytes of the output that hold their result already.
    known: Range<usize>,
}

impl<'a> Operands<'a> {
    #[inline]
    pub fn new(input: Option<Operand<'a>>, output: Operand<'a>) -> Self {
        Self {
            input,
            output,
            part: None,
            writes_output: true,
            known: 0..0,
        }
    }

    /// Spares these bytes of the output, which are right already. A read that fails could spoil them.
    pub fn knowing(self, known: Range<usize>) -> Self {
        Self { known, ..self }
    }

    pub(super) fn has(&self, slice: Slice) -> bool {
        let Range { start, end } = self.known;
        slice.buffer == BufferId::Output && start <= slice.start && slice.start + slice.len <= end
    }

    #[inline]
    pub(super) fn of(plan: &Plan, input: Operand<'a>, output: Operand<'a>) -> Self {
        Self::new((!plan.is_in_place).then_some(input), output)
    }

    /// The input's memory and the output's.
    pub(super) fn spans(&mut self, node: &Node, has_rdma: bool) -> Result<[Span; 2]> {
        let span = |operand: &mut Operand<'_>, is_written| {
            let span = operand.span(node, is_written)?;
            match has_rdma && span.len() > CACHED_BYTES && operand.is_foreign(node) {
                true => in_one_region(&span, is_written),
                false => Ok(span),
            }
        };
        let output = span(&mut self.output, self.writes_output)?;
        let part = self.part.clone().unwrap_or(0..output.len());
        let input = match &mut self.input {
            Some(input) => span(input, false)?,
            None => (output.part(part.start, part.len())).expect("the plan has checked the part"),
        };
        Ok([input, output])
    }

    /// The most that a peer may be allowed to do with a buffer.
    pub(super) fn access(&mut self, buffer: BufferId) -> Access {
        let input = self.input.as_mut().filter(|_| buffer == BufferId::Input);
        match input.unwrap_or(&mut self.output) {
            Operand::Borrowed(_) => Access::WriteIfRevocable,
            // A framework has its memory back whatever happens, as with a slice.
            Operand::Owned(tensor, _) if tensor.is_writable() && tensor.is_transient() => {
                Access::WriteIfRevocable
            }
            Operand::Owned(tensor, _) if tensor.is_writable() => {
                Access::Write(KeepAlive::of(tensor))
            }
            Operand::ReadOnly(_) | Operand::Owned(..) => Access::Read,
        }
    }

    /// Where the arithmetic runs.
    pub(super) fn location(&self) -> Location {
        self.input.as_ref().unwrap_or(&self.output).location()
    }
}

/// Gives foreign memory a region, so that a call registers it once, and not for each peer and chunk.
fn in_one_region(span: &Span, is_written: bool) -> Result<Span> {
    let access = mr_registry::Access::RemoteRead;
    // SAFETY: the operand is borrowed for the call. A revoked lease may keep the registration for
    // longer, but that only pins pages, whose bytes the peer then discards.
    let buffer = unsafe {
        let region = Region::from_raw(span.as_ptr(), span.len(), access, is_written);
        Buffer::from_subregion(&Subregion::new(region, 0..span.len())?, ())
    };
    Ok(Span::of(&buffer))
}

/// Cuts `span` into pieces of `len`, of which the last may be shorter.
pub(super) fn pieces(span: &Span, len: usize) -> impl Iterator<Item = Span> {
    chunks(0..span.len(), len).filter_map(|bytes| span.part(bytes.start, bytes.len()))
}
