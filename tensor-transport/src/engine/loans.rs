//! Memory that this node has opened to peers.

use std::sync::Arc;

use cm_endpoint::{Lease, Rights, Span, Straggler};

use super::message::Message;
use super::{Chore, Engine, Id, Kind};
use crate::ErrorKind;

pub(crate) type Keep = Arc<dyn Send + Sync>;

pub(super) struct Loan {
    pub via: Id,
    pub op: Option<Id>,
    lease: Lease,
    /// So that the connection never holds the last reference to the memory's region.
    span: Span,
    /// Keeps the memory from being reused until the loan is gone.
    keep: Option<Keep>,
    /// The holder keeps it until told otherwise.
    lasting: bool,
    /// The communicator that it was made on, and the number of the call.
    pub call: Option<(u64, u64)>,
}

impl Loan {
    /// Whether the holder can still write after the lease is revoked.
    fn outlives_revocation(&self) -> bool {
        self.lease.is_writable() && self.lease.is_direct()
    }
}

/// The terms of a new loan.
pub(super) struct Terms {
    pub op: Option<Id>,
    pub rights: Rights,
    pub keep: Option<Keep>,
    pub lasting: bool,
}

impl Terms {
    pub fn read(op: Id) -> Self {
        Self {
            op: Some(op),
            rights: Rights::Read,
            keep: None,
            lasting: false,
        }
    }

    pub fn write(op: Id, keep: Keep) -> Self {
        Self {
            rights: Rights::ReadWrite,
            keep: Some(keep),
            ..Self::read(op)
        }
    }
}

impl Engine {
    /// Opens `span` to the peer on `via`, unless that link is not connected.
    ///
    /// # Safety
    /// `span` is valid until the operation in `terms` is done, or their `keep` holds it. It is
    /// the latter if they allow writing that cannot be revoked.
    pub(super) unsafe fn lend(&mut self, via: Id, span: Span, terms: Terms) -> Option<(Id, Lease)> {
        let Terms {
            op,
            rights,
            keep,
            lasting,
        } = terms;
        let token = self.loans.next_id().token();
        // SAFETY: an operation revokes its loans before it is done, and `keep` stays until the
        // holder has released the lease or left.
        let lease = unsafe {
            self.links
                .connection(via)?
                .lend(token, span.clone(), rights)
        };
        let id = self.loans.insert(Loan {
            via,
            op,
            lease,
            span,
            keep,
            lasting,
            call: None,
        });
        if let Some(op) = op.and_then(|op| self.ops.get_mut(op)) {
            op.loans.push(id);
        }
        Some((id, lease))
    }

    /// Revokes the operation's loans, and leaves it waiting for those that may still be written.
    pub(super) fn recall_loans(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let gives_tensor_back = op.memory.tensor().is_some();
        op.loans.retain(|&mut grant| {
            let Some(loan) = self.loans.get(grant) else {
                return false;
            };
            if let Some(connection) = self.links.connection(loan.via) {
                connection.revoke(&loan.lease);
            }
            if loan.lasting {
                self.links.send(loan.via, &Message::Recall { grant }, &[]);
            }
            gives_tensor_back && loan.outlives_revocation()
        });
    }

    pub(super) fn loan_released(&mut self, loan: Id, succeeded: bool) {
        let Some(Loan {
            op,
            span,
            keep,
            call,
            ..
        }) = self.loans.remove(loan)
        else {
            return;
        };
        self.signals.chores.push(Chore::DropLoan(span, keep));
        let Some(id) = op else { return };
        let Some(op) = self.ops.get_mut(id).filter(|op| !op.done) else {
            // A call that has failed may be waiting to give its tensors back.
            return call
                .into_iter()
                .for_each(|(it, _)| self.communicator_changed(it));
        };
        op.loans.retain(|other| *other != loan);
        match (&op.kind, succeeded) {
            (Kind::Export { shared: true, .. }, _) => {}
            (Kind::Recv { .. }, true) if op.moving => {}
            (Kind::Pair { .. }, _) | (_, false) => self.end(id, Err(ErrorKind::LeaseEnded)),
            (_, true) => self.end(id, Ok(())),
        }
        self.settle(id);
    }

    /// Whether a member can still write memory that it was lent in this call.
    pub fn is_still_written(&self, communicator: u64, call: u64) -> bool {
        (self.loans.iter())
            .any(|(_, it)| it.call == Some((communicator, call)) && it.outlives_revocation())
    }

    pub(super) fn loans_lost(&mut self, via: Id, kind: &ErrorKind, straggler: Option<Straggler>) {
        let straggler = straggler.filter(|it| !it.has_left()).map(Arc::new);
        for id in self.loans.select(|loan| loan.via == via) {
            let Some(loan) = self.loans.get(id) else {
                continue;
            };
            let still_written = straggler.clone().filter(|_| loan.outlives_revocation());
            let is_shared = |op| {
                self.ops
                    .get(op)
                    .is_some_and(|op| matches!(op.kind, Kind::Export { shared: true, .. }))
            };
            if let Some(op) = loan.op.filter(|&op| !is_shared(op)) {
                self.end(op, Err(kind.clone()));
            }
            match still_written {
                Some(straggler) => self.stragglers.push((id, straggler)),
                None => self.loan_released(id, false),
            }
        }
    }

    pub(super) fn collect_stragglers(&mut self) {
        let left: Vec<_> = self
            .stragglers
            .extract_if(.., |(_, straggler)| straggler.has_left())
            .collect();
        left.into_iter()
            .for_each(|(loan, _)| self.loan_released(loan, false));
    }

    /// This node will not be here to see these peers leave.
    pub(super) fn strand_stragglers(&mut self) {
        self.collect_stragglers();
        for (loan, straggler) in self.stragglers.drain(..) {
            straggler.strand(self.loans.remove(loan));
        }
    }
}
