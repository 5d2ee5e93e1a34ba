//! The part of the protocol that needs no device. The staging of device memory is built on it.

use super::backlog::Backlog;
use super::in_flight::InFlightBuffers;
use super::served::ServedTransfers;
use crate::frame::{Kind, NO_BODY};
use crate::lease::{AccessPath, LeaseTable, Lender};
use crate::link::Transport;
use crate::{ConnectionStats, Event, Lease, Outcome, Rights, Span, Transfer};

pub(super) type EventHandler<'a> = &'a mut dyn FnMut(Event<'_>);

pub(super) struct ProtocolState {
    pub leases: LeaseTable,
    pub buffers: InFlightBuffers,
    pub backlog: Backlog,
    pub served: ServedTransfers,
    pub stats: ConnectionStats,
}

impl ProtocolState {
    pub fn new(link: &dyn Transport) -> Self {
        Self {
            leases: LeaseTable::new(link.generations()),
            buffers: InFlightBuffers::default(),
            backlog: Backlog::new(),
            served: ServedTransfers::default(),
            stats: ConnectionStats::default(),
        }
    }

    /// As [`Connection::lend`](crate::Connection::lend), whose contract the caller keeps.
    pub fn lend(
        &mut self,
        link: &mut dyn Transport,
        lender: Lender,
        mut span: Span,
        rights: Rights,
    ) -> Lease {
        let path = match self.leases.has_direct_slot() {
            true => link.export(&mut span, rights == Rights::ReadWrite),
            false => AccessPath::Served,
        };
        let writable = match rights {
            Rights::Read => false,
            Rights::ReadWrite => true,
            Rights::ReadWriteIfRevocable => path == AccessPath::Served,
        };
        self.leases.open(lender, span, writable, path)
    }

    pub fn release(&mut self, link: &mut dyn Transport, lease: &Lease, succeeded: bool) {
        if let Some(header) = self.buffers.release(lease, succeeded) {
            self.backlog.send(link, header, NO_BODY);
        }
    }

    /// Starts a checked transfer on the link or in frames, or gives it back if it must be staged.
    #[inline]
    pub fn start(&mut self, link: &mut dyn Transport, transfer: Transfer) -> Option<Transfer> {
        // A lease can be revoked at once, and a NIC cannot be stopped from filling it at once.
        let transfer = match transfer.fills.is_some() && transfer.local.device().is_some() {
            true => transfer,
            false => link.start(transfer)?,
        };
        let unserved = self.serve(transfer);
        self.backlog.flush(link);
        unserved
    }

    /// Starts a transfer in frames, or gives it back if the host cannot address an end of it.
    #[inline]
    pub fn serve(&mut self, transfer: Transfer) -> Option<Transfer> {
        if transfer.involves_device() {
            return Some(transfer);
        }
        self.served.start(transfer, &mut self.backlog);
        None
    }

    /// Reports the end of one of the user's transfers.
    pub fn report(&mut self, transfer: Transfer, outcome: Outcome, handler: EventHandler<'_>) {
        if let (Outcome::Done, Some(notice)) = (outcome, transfer.notice) {
            self.backlog.signal(Kind::Notice, notice.into());
        }
        let (token, lease, held) = (transfer.token, transfer.lease.id(), transfer.held);
        // A registration made for this transfer ends before its memory is handed back.
        drop(transfer);
        let Some(slot) = held else {
            return handler(Event::Finished { token, outcome });
        };
        let (buffer, release) = self.buffers.finish(slot, lease);
        if let Some(header) = release {
            self.backlog.queue(header, |_| ());
        }
        handler(Event::Transferred {
            token,
            outcome,
            buffer,
        });
    }
}
