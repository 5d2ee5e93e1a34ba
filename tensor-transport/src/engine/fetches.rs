//! The holder's side of one-sided access: from the owner's grant to the bytes.

use cm_endpoint::{Lease, Mapping, Piece, Transfer};

use super::message::Message;
use super::{Engine, Id, Kind, Memory, Op, Target, Value};
use crate::{DType, ErrorKind, Layout, Tensor};

pub(super) struct Granted {
    pub grant: Id,
    pub version: u64,
    pub layout: Layout,
    pub checksum: Option<u32>,
    pub lease: Lease,
}

impl Engine {
    pub(super) fn granted(&mut self, via: Id, id: Id, granted: Granted) {
        let lease = granted.lease;
        let op = self
            .ops
            .get_mut(id)
            .filter(|op| op.verdict.is_none() && op.via == Some(via) && op.lease.is_none());
        match op {
            Some(op) if matches!(op.kind, Kind::Open(_)) => {
                let window = self.windows.open(via, Some(granted.grant), lease);
                op.value = Value::Window {
                    id: window,
                    layout: granted.layout,
                    writable: lease.is_writable(),
                };
                self.end(id, Ok(()));
            }
            Some(op) if matches!(op.kind, Kind::Fetch { .. }) => {
                (op.lease, op.value) = (Some(lease), Value::Version(granted.version));
                self.read_granted(id, granted);
            }
            Some(op) if matches!(op.kind, Kind::Map(_)) => {
                op.lease = Some(lease);
                let mapping = self
                    .links
                    .connection(via)
                    .and_then(|connection| connection.map(&lease));
                let verdict = mapping.and_then(Mapping::into_sealed).map(|bytes| {
                    let buffer = self.pool.registry().adopt_read_only(bytes);
                    op.memory = Memory::Owned(Tensor::over(buffer, granted.layout));
                });
                self.end(id, verdict.ok_or(ErrorKind::NotMappable));
            }
            _ => self.links.release(Some(via), Some(lease), false),
        }
    }

    fn read_granted(&mut self, id: Id, granted: Granted) {
        let Granted {
            mut layout,
            checksum,
            lease,
            ..
        } = granted;
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let mut start = 0;
        match &op.kind {
            Kind::Fetch {
                range: Some(range), ..
            } => {
                start = range.start;
                layout = op
                    .memory
                    .layout()
                    .cloned()
                    .unwrap_or_else(|| Layout::flat(DType::U8, range.len()));
            }
            _ => op.checksum = checksum,
        }
        let piece = Piece::new(0, start, layout.byte_len());
        self.with_destination(id, layout, move |engine| {
            if let Some(span) = engine.ops.get(id).map(Op::span) {
                engine.start_transfer(id, Transfer::read(id.token(), &lease, span, &[piece]));
            }
        });
    }

    pub(super) fn fetch_failed(&mut self, id: Id) {
        if let Some(op) = self.ops.get(id)
            && let (
                Kind::Fetch {
                    target: Target::Manifest { name, .. },
                    ..
                },
                Some(via),
            ) = (&op.kind, op.via)
        {
            self.links.send(
                via,
                &Message::Unask {
                    op: id,
                    name: name.clone(),
                },
                &[],
            );
        }
    }
}
