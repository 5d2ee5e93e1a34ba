//! Simultaneous connect: counts dials and connections by peer, so that two dials that cross make
//! one connection.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use self::SlotKind::{Admitted, Dialing};
use crate::{Error, Incarnation, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SlotKind {
    Dialing,
    Admitted,
}

type SlotCounts = HashMap<(Incarnation, SlotKind), usize>;

#[derive(Clone, Default)]
pub(crate) struct DialTable(Arc<Mutex<SlotCounts>>);

impl DialTable {
    /// Before a dialer asks for its only connection with `peer`.
    pub fn dial(&self, peer: Incarnation) -> Result<PeerSlot> {
        self.take_slot(peer, Dialing, &[Admitted, Dialing])
    }

    /// Counts a connection. Of two `exclusive` ones that cross, the lower incarnation's dial wins.
    pub fn admit(&self, own: Incarnation, peer: Incarnation, exclusive: bool) -> Result<PeerSlot> {
        match (exclusive, own < peer) {
            (false, _) => self.take_slot(peer, Admitted, &[]),
            (true, false) => self.take_slot(peer, Admitted, &[Admitted]),
            (true, true) => self.take_slot(peer, Admitted, &[Admitted, Dialing]),
        }
    }

    fn take_slot(
        &self,
        peer: Incarnation,
        kind: SlotKind,
        rivals: &[SlotKind],
    ) -> Result<PeerSlot> {
        let mut counts = self.0.lock();
        if rivals.iter().any(|&it| counts.contains_key(&(peer, it))) {
            return Err(Error::Duplicate(peer));
        }
        *counts.entry((peer, kind)).or_default() += 1;
        Ok(PeerSlot(self.clone(), (peer, kind)))
    }
}

/// Counts as a dial to a peer, or a connection with it, while it lives.
pub(crate) struct PeerSlot(DialTable, (Incarnation, SlotKind));

impl Drop for PeerSlot {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}
