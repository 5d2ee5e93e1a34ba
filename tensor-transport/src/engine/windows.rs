//! Peers' memory that this node holds for longer than one operation.

use cm_endpoint::{Lease, Mapping, Transfer};

use super::{Direction, Engine, Id, Kind, Links, Map, Op, Table};
use crate::ErrorKind;

struct Window {
    via: Id,
    /// The owner's name for it, if the owner may recall it.
    grant: Option<Id>,
    /// The communicator that it was lent on, and its link's count of bytes when that last looked.
    communicator: Option<(u64, u64)>,
    /// Whether an operation on it has ended since the owner last asked.
    was_used: bool,
    /// Or why it has ended.
    lease: Result<Lease, ErrorKind>,
    unreleased: Option<Lease>,
    /// Operations on it that are not done.
    users: usize,
    /// A write to it has failed, and may have left a part of its bytes.
    spoilt: bool,
    /// Set when its handle is dropped: whether to tell the owner that all went well.
    closed: Option<bool>,
}

#[derive(Default)]
pub(super) struct Windows {
    table: Table<Window>,
    by_grant: Map<(Id, Id), Id>,
}

impl Windows {
    pub fn open(&mut self, via: Id, grant: Option<Id>, lease: Lease) -> Id {
        let id = self.table.insert(Window {
            via,
            grant,
            communicator: None,
            was_used: false,
            lease: Ok(lease),
            unreleased: Some(lease),
            users: 0,
            spoilt: false,
            closed: None,
        });
        self.by_grant.extend(grant.map(|grant| ((via, grant), id)));
        id
    }

    pub fn open_on_communicator(&mut self, via: Id, communicator: u64, lease: Lease) -> Id {
        let id = self.open(via, None, lease);
        (self.table.get_mut(id).into_iter())
            .for_each(|it| it.communicator = Some((communicator, 0)));
        id
    }

    /// Whether a transfer of this communicator has moved bytes since the last call.
    pub fn have_moved(&mut self, communicator: u64, links: &Links) -> bool {
        let mut any = false;
        for window in self.table.values_mut().filter(|it| it.users > 0) {
            if let (Some((_, seen)), Some(link)) = (
                window
                    .communicator
                    .as_mut()
                    .filter(|it| it.0 == communicator),
                links.table.get(window.via),
            ) {
                any |= std::mem::replace(seen, link.moved_bytes()) != link.moved_bytes();
            }
        }
        any
    }

    /// The owner's names for its windows that have been used since the last call.
    pub fn take_used_grants(&mut self, via: Id, has_moved: bool) -> Vec<Id> {
        let windows = self.table.values_mut().filter(|it| it.via == via);
        Vec::from_iter(windows.filter_map(|it| {
            let is_used = std::mem::take(&mut it.was_used) || it.users > 0 && has_moved;
            it.grant.filter(|_| is_used)
        }))
    }

    /// The link and the lease, if the window still stands.
    pub fn get(&self, id: Id) -> Result<(Id, Lease), ErrorKind> {
        let window = self.table.get(id).ok_or(ErrorKind::LeaseEnded)?;
        Ok((window.via, window.lease.clone()?))
    }

    fn is_recallable(&self, id: Id) -> bool {
        self.table
            .get(id)
            .is_some_and(|window| window.grant.is_some())
    }

    pub fn enter(&mut self, id: Id) {
        if let Some(window) = self.table.get_mut(id) {
            window.users += 1;
        }
    }
}

impl Engine {
    pub(super) fn move_pieces(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let (
            Kind::Move {
                direction, pieces, ..
            },
            Some(window),
        ) = (&op.kind, op.window)
        else {
            return;
        };
        match self.windows.get(window) {
            Ok((via, lease)) => {
                op.via = Some(via);
                let transfer = match direction {
                    Direction::Read => Transfer::read(id.token(), &lease, op.span(), pieces),
                    Direction::Write => {
                        let write = Transfer::write(id.token(), &lease, op.span(), pieces);
                        // A communicator's owner awaits the release, and fails by itself if it revokes.
                        if self.windows.is_recallable(window) {
                            write
                        } else {
                            write.unconfirmed()
                        }
                    }
                };
                self.start_transfer(id, transfer);
            }
            Err(kind) => self.end(id, Err(kind)),
        }
    }

    pub fn map_window(&mut self, id: Id) -> Option<Mapping> {
        let (via, lease) = self.windows.get(id).ok()?;
        self.links.connection(via)?.map(&lease)
    }

    pub(super) fn leave_window(&mut self, id: Id, spoilt: bool) {
        if let Some(window) = self.windows.table.get_mut(id) {
            window.users -= 1;
            window.spoilt |= spoilt;
            window.was_used = true;
        }
        self.tidy_window(id);
    }

    /// Its handle has gone. Operations on it go on, and then it is released.
    pub fn close_window(&mut self, id: Id, succeeded: bool) {
        if let Some(window) = self.windows.table.get_mut(id) {
            window.closed = Some(succeeded);
        }
        self.tidy_window(id);
    }

    pub(super) fn end_window(&mut self, id: Id, kind: &ErrorKind) {
        let Some(window) = self
            .windows
            .table
            .get_mut(id)
            .filter(|window| window.lease.is_ok())
        else {
            return;
        };
        window.lease = Err(kind.clone());
        if window.users > 0 {
            // A paired write that is under way may have arrived, and ends by itself.
            let may_finish = |op: &Op| op.moving && matches!(op.kind, Kind::PairWrite);
            for op in self
                .ops
                .select(|op| op.window == Some(id) && !may_finish(op))
            {
                self.end(op, Err(kind.clone()));
            }
        }
        self.tidy_window(id);
    }

    fn tidy_window(&mut self, id: Id) {
        let Some(window) = self
            .windows
            .table
            .get_mut(id)
            .filter(|window| window.users == 0)
        else {
            return;
        };
        let stands = window.lease.is_ok();
        if !stands || window.closed.is_some() {
            let succeeded = stands && !window.spoilt && window.closed == Some(true);
            self.links
                .release(Some(window.via), window.unreleased.take(), succeeded);
        }
        if window.closed.is_some() {
            if let Some(grant) = window.grant {
                self.windows.by_grant.remove(&(window.via, grant));
            }
            self.windows.table.remove(id);
        }
    }

    pub(super) fn recalled(&mut self, via: Id, grant: Id) {
        if let Some(&id) = self.windows.by_grant.get(&(via, grant)) {
            self.end_window(id, &ErrorKind::LeaseEnded);
            self.forget_pairs();
        }
    }

    pub(super) fn windows_lost(&mut self, via: Id, kind: &ErrorKind) {
        for id in self.windows.table.select(|window| window.via == via) {
            self.end_window(id, kind);
        }
    }
}
