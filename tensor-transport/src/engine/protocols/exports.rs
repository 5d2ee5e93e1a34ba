//! The owner's side of an exported tensor. Its state is all in the export's operation.

use cm_endpoint::Span;

use crate::ErrorKind;
use crate::engine::message::{Grant, Message, Request};
use crate::engine::resources::{Permission, Resources};
use crate::engine::{ExportTerms, Kind, Op};

fn terms_of(op: &Op) -> Option<ExportTerms> {
    let Kind::Export(terms) = op.kind else {
        return None;
    };
    Some(terms)
}

/// Whether it is an export that outlasts any one holder.
pub(crate) fn is_shared(op: &Op) -> bool {
    terms_of(op).is_some_and(|terms| terms.shared)
}

/// The memory that a grant would open, and whether for writing.
pub(crate) fn memory(export: &Op, request: &Request) -> Option<(Span, bool)> {
    terms_of(export).map(|terms| (export.span(), terms.writable && request.is_lasting))
}

/// `registered` is its memory, if a registration has been made for this grant.
pub(crate) fn grant(
    export: &mut Op,
    request: &Request,
    registered: Option<Span>,
    res: &mut Resources,
) -> Result<(), ErrorKind> {
    let terms = terms_of(export).filter(|terms| terms.shared || export.peer.is_none());
    let terms = terms.ok_or(ErrorKind::LeaseEnded)?;
    export.peer = (!terms.shared).then_some(request.from);
    let tensor = export.memory.tensor().ok_or(ErrorKind::LeaseEnded)?;
    let mut permission = match terms.writable && request.is_lasting {
        true => Permission::write(tensor.storage.keep_alive()),
        false => Permission::READ,
    };
    permission.is_lasting = request.is_lasting;
    let span = registered.unwrap_or_else(|| tensor.storage.span());
    let layout = tensor.layout.clone();
    // SAFETY: the span is the operation's memory, which is kept alive if the peer may write.
    if let Some((exposure, lease)) = unsafe { export.expose(request.via, span, permission, res) } {
        let grant = Grant {
            op: request.op,
            exposure,
            version: 0,
            layout,
            checksum: export.checksum,
            lease,
        };
        res.links.send(request.via, &Message::Grant(grant), &[]);
    }
    Ok(())
}
