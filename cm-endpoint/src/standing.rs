//! How far this endpoint has got with each peer, so that two dials that cross make one connection.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Incarnation, Result};

#[derive(Default)]
struct Standing {
    asking: usize,
    admitted: usize,
}

type Count = fn(&mut Standing) -> &mut usize;

#[derive(Clone)]
pub(crate) struct Standings {
    own: Incarnation,
    by_peer: Arc<Mutex<HashMap<Incarnation, Standing>>>,
}

impl Standings {
    pub fn new(own: Incarnation) -> Self {
        Self {
            own,
            by_peer: Arc::default(),
        }
    }

    /// Before a dialer asks for its only connection with `peer`.
    pub fn ask(&self, peer: Incarnation) -> Result<Claim> {
        self.claim(peer, |it| &mut it.asking, |it| it.admitted + it.asking > 0)
    }

    /// Counts a connection. Of two `exclusive` ones that cross, the lower incarnation's dial wins.
    pub fn admit(&self, peer: Incarnation, exclusive: bool) -> Result<Claim> {
        let has_rival = |it: &Standing| it.admitted > 0 || (it.asking > 0 && self.own < peer);
        self.claim(peer, |it| &mut it.admitted, |it| exclusive && has_rival(it))
    }

    fn claim(
        &self,
        peer: Incarnation,
        count: Count,
        is_taken: impl Fn(&Standing) -> bool,
    ) -> Result<Claim> {
        let mut by_peer = self.by_peer.lock();
        let standing = by_peer.entry(peer).or_default();
        if is_taken(standing) {
            return Err(Error::Duplicate(peer));
        }
        *count(standing) += 1;
        Ok(Claim {
            standings: self.clone(),
            peer,
            count,
        })
    }
}

/// Counts towards a peer's standing while it lives.
pub(crate) struct Claim {
    standings: Standings,
    peer: Incarnation,
    count: Count,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut by_peer = self.standings.by_peer.lock();
        let standing = by_peer.entry(self.peer).or_default();
        *(self.count)(standing) -= 1;
        if standing.asking + standing.admitted == 0 {
            by_peer.remove(&self.peer);
        }
    }
}
