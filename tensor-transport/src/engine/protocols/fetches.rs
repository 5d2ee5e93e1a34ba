//! The holder's side of one-sided access: from asking the owner to the bytes.

use std::task::Poll;

use cm_endpoint::{Mapping, Piece, Transfer};

use crate::engine::message::{Ask, Grant, Message};
use crate::engine::operations::OpPoll;
use crate::engine::resources::Resources;
use crate::engine::{Direction, Kind, LocalMemory, Op, Output, Target, Usage};
use crate::{DType, ErrorKind, Layout, Tensor};

pub(crate) fn ask(op: &Op, target: &Target, usage: &Usage, res: &mut Resources) {
    let ask = Ask {
        op: op.id,
        target: target.clone(),
        is_lasting: matches!(usage, Usage::Open),
    };
    op.tell_peer(&Message::Ask(ask), &[], res);
}

pub(crate) fn ask_ended(op: &Op, target: &Target, res: &mut Resources) {
    if let (Target::Manifest { name, .. }, Some(Err(_))) = (target, op.result()) {
        let name = name.clone();
        op.tell_peer(&Message::Unask { op: op.id, name }, &[], res);
    }
}

/// `None` if the operation has no use for the grant.
pub(crate) fn granted(op: &mut Op, grant: Grant, res: &mut Resources) -> Option<OpPoll> {
    let (Kind::Ask(_, usage), Some(via)) = (&op.kind, op.via) else {
        return None;
    };
    let (mut layout, lease) = (grant.layout, grant.lease);
    Some(match usage {
        Usage::Open => {
            let window = res.windows.open(via, grant.exposure, lease);
            op.output = Output::Window(window, layout, lease.is_writable());
            Poll::Ready(Ok(()))
        }
        Usage::Map => {
            op.lease = Some(lease);
            let mapping = res.links.connection(via).and_then(|it| it.map(&lease));
            let mapped = mapping.and_then(Mapping::into_sealed).map(|bytes| {
                let buffer = res.pool.registry().adopt_read_only(bytes);
                op.memory = LocalMemory::Owned(Tensor::over(buffer, layout));
            });
            Poll::Ready(mapped.ok_or(ErrorKind::NotMappable))
        }
        Usage::Fetch(range) => {
            (op.lease, op.output) = (Some(lease), Output::Version(grant.version));
            match (range, op.memory.layout()) {
                (Some(_), Some(own)) => layout = own.clone(),
                (Some(range), None) => layout = Layout::flat(DType::U8, range.len()),
                (None, _) => op.checksum = grant.checksum,
            }
            let start = range.as_ref().map_or(0, |range| range.start);
            let piece = Piece::new(0, start, layout.byte_len());
            op.with_destination(layout, res, move |op, res| {
                op.start_read(&lease, piece, res)
            })
        }
    })
}

/// Starts the transfer of a batch, if its window still stands.
pub(crate) fn move_batch(op: &mut Op, res: &mut Resources) -> OpPoll {
    let Kind::Rma(batch) = &op.kind else {
        return Poll::Pending;
    };
    let ((via, lease), token) = (res.windows.get(batch.window)?, op.id.token());
    let transfer = match batch.direction {
        Direction::Read => Transfer::read(token, &lease, op.span(), &batch.pieces),
        Direction::Write => match Transfer::write(token, &lease, op.span(), &batch.pieces) {
            // A communicator's owner awaits the release, and fails by itself if it revokes.
            write if res.windows.is_of_communicator(batch.window) => write.unconfirmed(),
            write => write,
        },
    };
    op.via = Some(via);
    op.start_transfer(transfer, res)
}
