//! The owner's side of an exported tensor. Its state is all in the export's operation, which also
//! has the exposures that were made through its grants.

use cm_endpoint::{Purpose, Span};

use crate::ErrorKind;
use crate::engine::message::{Ask, Grant, Message};
use crate::engine::operations::Operations;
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

pub(crate) fn check_running(export: Id, ops: &Operations) -> Result<(), ErrorKind> {
    let is_running = ops.get(export).is_some_and(Op::is_running);
    is_running.then_some(()).ok_or(ErrorKind::LeaseEnded)
}

pub(crate) fn check_grantable(export: Id, ops: &Operations) -> Result<(), ErrorKind> {
    check_running(export, ops)?;
    let is_shared = ops.get(export).is_some_and(is_shared);
    is_shared.then_some(()).ok_or(ErrorKind::NotShared)
}

/// The export that a descriptor leads to, and the grant on the way, while both stand.
pub(crate) fn find(id: Id, ops: &mut Operations) -> Option<(&mut Op, Option<Id>)> {
    match ops.running(id)?.kind {
        Kind::Grant(export) => Some((ops.running(export)?, Some(id))),
        _ => Some((ops.running(id)?, None)),
    }
}

/// The memory that a lease would open, and what for.
pub(crate) fn memory(export: &Op, ask: &Ask) -> Option<(Span, Purpose)> {
    let writable = terms_of(export)?.writable && ask.is_lasting;
    Some((export.span(), Purpose::Lease(writable)))
}

/// `registered` is its memory, if a registration has been made for this lease.
pub(crate) fn lend(
    (export, grant): (&mut Op, Option<Id>),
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
    (permission.is_lasting, permission.grant) = (ask.is_lasting, grant);
    let layout = tensor.layout.clone();
    // Each request has a grant, and must not pay for registering the whole cache again.
    if let Some(span) = registered
        .as_ref()
        .filter(|_| grant.is_some() && ask.is_lasting)
    {
        export.keep_registered(span);
    }
    let span = registered.unwrap_or_else(|| export.span());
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
