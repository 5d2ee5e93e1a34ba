//! The owner's side of an exported tensor. Its state is all in the export's operation.

use cm_endpoint::{Purpose, Span};

use crate::ErrorKind;
use crate::engine::message::{Ask, Grant, Message};
use crate::engine::resources::{Permission, Resources};
use crate::engine::{ExportTerms, Id, Kind, Op};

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

/// The memory that a grant would open, and what for.
pub(crate) fn memory(export: &Op, ask: &Ask) -> Option<(Span, Purpose)> {
    let writable = terms_of(export)?.writable && ask.is_lasting;
    Some((export.span(), Purpose::Lease(writable)))
}

/// `registered` is its memory, if a registration has been made for this grant.
pub(crate) fn grant(
    export: &mut Op,
    via: Id,
    ask: &Ask,
    registered: Option<Span>,
    res: &mut Resources,
) -> Result<(), ErrorKind> {
    let terms = terms_of(export).filter(|terms| terms.shared || export.peer.is_none());
    let terms = terms.ok_or(ErrorKind::LeaseEnded)?;
    export.peer = res.links.peer(via).filter(|_| !terms.shared);
    let tensor = export.memory.tensor().ok_or(ErrorKind::LeaseEnded)?;
    let mut permission = match terms.writable && ask.is_lasting {
        true => Permission::write(tensor.storage.keep_alive()),
        false => Permission::READ,
    };
    permission.is_lasting = ask.is_lasting;
    let span = registered.unwrap_or_else(|| tensor.storage.span());
    let layout = tensor.layout.clone();
    // SAFETY: the span is the operation's memory, which is kept alive if the peer may write.
    if let Some((exposure, lease)) = unsafe { export.expose(via, span, permission, res) } {
        let grant = Grant {
            op: ask.op,
            exposure,
            version: 0,
            layout,
            checksum: export.checksum,
            lease,
        };
        res.links.send(via, &Message::Grant(grant), &[]);
    }
    Ok(())
}
