//! Joins the [`Exchange`] to the socket and the direct link.

use super::exchange::{Exchange, Handler, Outlet};
use super::staging::News;
use crate::frame::{Body, Header, Kind};
use crate::lease::Route;
use crate::link::socket::{self, Receiver, Writer};
use crate::link::{DirectLink, Sink};
use crate::transfer::Direction;
use crate::{Lease, Outcome, Result, Rights, Span, Transfer};

/// The ways out: frames take the direct link if there is one.
pub(super) struct Wires {
    pub link: Option<Box<dyn DirectLink>>,
    pub writer: Writer,
}

impl Wires {
    /// Whether frames travel on the socket just now.
    pub fn uses_socket(&self) -> bool {
        self.link.as_ref().is_none_or(|link| link.is_tunnelling())
    }

    /// How many control frames have been taken, and are not yet on their way.
    pub fn held_control_frames(&self) -> u64 {
        let in_link = self.link.as_ref().map_or(0, |it| it.held_control_frames());
        in_link + u64::from(self.writer.holds_control_frame() && self.uses_socket())
    }
}

impl Outlet for Wires {
    fn max_bulk(&self) -> usize {
        self.link
            .as_ref()
            .map_or(socket::MAX_BULK, |link| link.max_body())
    }

    fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool {
        match &mut self.link {
            Some(link) => link.try_send(header, body),
            None => self.writer.try_send(header, body),
        }
    }

    unsafe fn try_send_bulk(&mut self, header: &Header, body: &[u8]) -> bool {
        match &mut self.link {
            Some(link) => link.try_send(header, [body, &[]]),
            // SAFETY: the same contract.
            None => unsafe { self.writer.try_send_bulk(header, body) },
        }
    }

    fn is_borrowing(&self) -> bool {
        self.writer.has_tail()
    }

    fn can_send_pages(&mut self) -> bool {
        self.link.is_none() && self.writer.can_send_pages()
    }
}

pub(super) struct Inbound<'a> {
    pub exchange: &'a mut Exchange,
    pub writer: &'a mut Writer,
    pub handler: Handler<'a>,
}

impl Sink for Inbound<'_> {
    fn frame(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        self.exchange
            .receive(header, body, || self.writer.detach(), self.handler)
    }

    fn finished(&mut self, transfer: Transfer, outcome: Outcome) {
        if outcome == Outcome::Done {
            self.exchange.counters.direct_bytes += transfer.plan.bytes();
            if transfer.direction == Direction::Read && transfer.local.device().is_some() {
                return self.exchange.staging.news.push_back(News::Landed(transfer));
            }
        }
        self.exchange.finish(transfer, outcome, self.handler);
    }

    fn returned(&mut self, mut transfer: Transfer) {
        transfer.plan.rewind();
        self.exchange.serve(transfer);
    }

    fn tunnel(&mut self, header: &Header, body: Body<'_>) -> bool {
        self.writer.try_send(header, body)
    }
}

pub(super) struct FromSocket<'a> {
    pub inbound: Inbound<'a>,
    pub link: &'a mut Option<Box<dyn DirectLink>>,
}

impl Receiver for FromSocket<'_> {
    fn frame(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        match (header.kind()?, &mut self.link) {
            (Kind::Heartbeat | Kind::Tunnel, Some(link)) => {
                link.socket_frame(header, body, &mut self.inbound)
            }
            _ => self.inbound.frame(header, body),
        }
    }

    fn destination(&mut self, header: &Header) -> Result<Option<*mut u8>> {
        self.inbound.exchange.destination(header)
    }

    fn placed(&mut self, header: &Header) -> Result<()> {
        self.inbound.exchange.placed(header, self.inbound.handler)
    }
}

impl Exchange {
    /// As [`Connection::lend`](crate::Connection::lend), whose contract the caller keeps.
    pub(super) fn lend(
        &mut self,
        wires: &mut Wires,
        token: u64,
        mut span: Span,
        rights: Rights,
        is_internal: bool,
    ) -> Lease {
        let route = match &mut wires.link {
            Some(link) if self.loans.has_direct_slot() => {
                link.export(&mut span, rights == Rights::ReadWrite)
            }
            _ => Route::Served,
        };
        let writable = match rights {
            Rights::Read => false,
            Rights::ReadWrite => true,
            Rights::ReadWriteIfRevocable => route == Route::Served,
        };
        if let (true, Route::Registered { .. }, Some(device)) = (writable, route, span.device()) {
            self.staging.count_written(device, true);
        }
        self.loans.open(token, span, writable, route, is_internal)
    }

    /// Starts a checked transfer, on the link if that can carry it out.
    pub(super) fn dispatch(&mut self, wires: &mut Wires, transfer: Transfer) {
        // A loan can be revoked at once, and a NIC cannot be stopped from filling it at once.
        let is_revocable = transfer.fills.is_some() && transfer.local.device().is_some();
        let served = match &mut wires.link {
            Some(link) if !is_revocable => link.start(transfer),
            _ => Some(transfer),
        };
        if let Some(transfer) = served {
            self.serve(transfer);
            self.flush(wires);
        }
    }
}
