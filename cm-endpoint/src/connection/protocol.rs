//! The parts of a connection's protocol, and the calls that concern several. It does no I/O.

use super::served::ServedTransfers;
use super::staging::{ChunkServer, StagedTransfers, StagingCx};
use super::state::{EventHandler, ProtocolState};
use crate::link::Transport;
use crate::{Outcome, Result, Transfer};

/// Bulk bytes sent in one call, so that other peers and threads get their turn.
const SEND_BUDGET: usize = 2 << 20;

pub(super) struct Protocol {
    pub state: ProtocolState,
    pub staged: StagedTransfers,
    pub chunk_server: ChunkServer,
}

impl Protocol {
    pub fn new(link: &dyn Transport) -> Self {
        Self {
            state: ProtocolState::new(link),
            staged: StagedTransfers::default(),
            chunk_server: ChunkServer::default(),
        }
    }

    pub fn has_output(&self) -> bool {
        !self.state.backlog.is_empty() || self.state.served.has_output()
    }

    pub fn is_transferring(&self) -> bool {
        self.has_output() || self.state.served.has_reads() || self.is_staging()
    }

    fn is_staging(&self) -> bool {
        self.staged.has_work() || self.chunk_server.is_copying()
    }

    /// No descriptor tells when a device's copy is done, and none takes long.
    pub fn is_copying(&self) -> bool {
        self.staged.is_copying() || self.chunk_server.is_copying()
    }

    pub fn revoke(&mut self, link: &mut dyn Transport, lease: u64) {
        self.state.leases.revoke(lease);
        self.stop_serving(lease);
        if self.state.served.sent_last_from(lease) {
            link.detach();
        }
    }

    pub fn stop_serving(&mut self, lease: u64) {
        self.await_copies(Some(lease));
        (self.state.served).stop_answering(lease, &mut self.state.backlog);
    }

    fn await_copies(&self, lease: Option<u64>) {
        self.staged.await_copies(lease);
        self.chunk_server.await_copies(lease);
    }

    /// Starts a checked transfer.
    pub fn start(&mut self, link: &mut dyn Transport, transfer: Transfer) {
        self.staged.start(&mut self.state, link, transfer);
    }

    pub fn cancel(&mut self, link: &mut dyn Transport, token: u64) {
        for lease in self.staged.cancel(token) {
            self.revoke(link, lease);
        }
        self.state.served.cancel(token);
        link.detach();
        link.cancel(token);
    }

    pub fn finish(&mut self, transfer: Transfer, outcome: Outcome, handler: EventHandler<'_>) {
        (self.staged).finish(&mut self.state, transfer, outcome, handler);
    }

    /// Stages and sends what it can, and says whether anything happened. A device's failure ends
    /// the connection, as it does the process's use of that device.
    #[inline]
    pub fn advance(&mut self, link: &mut dyn Transport, handler: EventHandler<'_>) -> Result<bool> {
        let mut worked = false;
        if self.is_staging() {
            worked = self.chunk_server.advance(&mut self.state, link)?;
            worked |= self.staged.advance(&mut StagingCx {
                state: &mut self.state,
                link,
                handler,
            })?;
        }
        let has_work = self.has_output() || self.state.served.has_cancelled();
        Ok((has_work && self.pump(link, handler)) || worked)
    }

    fn pump(&mut self, link: &mut dyn Transport, handler: EventHandler<'_>) -> bool {
        let (mut worked, mut budget) = (self.state.served.has_cancelled(), SEND_BUDGET);
        while let Some(transfer) = self.state.served.take_cancelled() {
            self.finish(transfer, Outcome::Cancelled, handler);
        }
        loop {
            let (backlog, stats) = (&mut self.state.backlog, &mut self.state.stats);
            let (has_sent, written) = self.state.served.pump(link, backlog, stats, &mut budget);
            worked |= has_sent;
            let Some(write) = written else { return worked };
            self.finish(write, Outcome::Done, handler);
        }
    }

    /// Forgets every span.
    pub fn clear(&mut self) {
        // Lent memory must outlast the copies, and a chunk that is lent must outlast its lease.
        self.await_copies(None);
        self.state.leases.revoke_all();
        (self.staged, self.chunk_server) = Default::default();
        self.state.served = ServedTransfers::default();
        self.state.backlog.clear();
    }
}
