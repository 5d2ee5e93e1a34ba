//! An authenticated peer that keeps to the frames, and says what it likes in them.

use std::time::Instant;

use arbitrary::{Result, Unstructured};
use cm_endpoint::{Connection, Event, Lease, Piece, Rights, Span, Transfer};

use super::{buffer, key, layout};
use crate::engine::message::{Ask, Grant, Message, Offered, PairOffer, Refusal};
use crate::engine::{Id, Target};

const REASON: &str = "\x1b[2J\u{9b}\n";
static BYTES: [u8; 8] = [7; 8];

pub(super) struct Rogue {
    connection: Connection,
    /// The operations and exposures that the engine has named, and those that this end has made up.
    ids: Vec<Id>,
    /// The engine's leases, each with the slot of its exposure if that is known.
    held: Vec<(Lease, u32)>,
    pub has_garbled: bool,
}

impl Rogue {
    pub fn over(connection: Connection) -> Self {
        Self {
            connection,
            ids: vec![Id::from_token(0)],
            held: Vec::new(),
            has_garbled: false,
        }
    }

    pub fn drive(&mut self) {
        let hear = |event: Event<'_>| {
            let Event::Message(bytes) = event else { return };
            let (id, lease) = match postcard::from_bytes::<Message<'_>>(bytes).unwrap() {
                Message::Offer { op, tensor, .. } => (op, tensor.lease),
                Message::Help { op, lease } => (op, Some(lease)),
                Message::Grant(Grant {
                    exposure, lease, ..
                })
                | Message::Pair(
                    _,
                    PairOffer {
                        exposure, lease, ..
                    },
                ) => (exposure, Some(lease)),
                Message::Ask(Ask { op, .. }) | Message::Ping(op) | Message::Notice(op) => {
                    (op, None)
                }
                _ => return,
            };
            self.ids.push(id);
            self.held.extend(lease.map(|lease| (lease, id.slot())));
        };
        // The engine hangs up on what it cannot take.
        let _ = self.connection.service(Instant::now(), hear);
    }

    pub fn act(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        match (
            input.arbitrary::<u8>()? % 8,
            input.choose_index(self.held.len()),
        ) {
            (0, Ok(index)) => {
                let (lease, _) = self.held.swap_remove(index);
                self.connection.release(&lease, input.arbitrary()?);
            }
            (1, Ok(index)) => {
                let (lease, slot) = self.held[index];
                let source = Span::foreign(BYTES.as_ptr(), BYTES.len());
                let write = Transfer::write(0, &lease, source, &[Piece::new(0, 0, BYTES.len())]);
                // SAFETY: the source is static. A write that outlasts its lease lands in pool
                // memory that the engine has let go of, and copies finish on this one thread.
                let _ = unsafe { self.connection.start(write.notice(slot)) };
                self.drive();
            }
            _ => {
                let mut bytes = self.message(input)?;
                if input.ratio(1, 32)? {
                    let at = input.choose_index(bytes.len())?;
                    let (len, cut) = (input.int_in_range(0..=10)?, input.int_in_range(0..=2)?);
                    let replaced = at..bytes.len().min(at + cut);
                    bytes.splice(replaced, input.bytes(len)?.iter().copied());
                    self.has_garbled = true;
                }
                let _ = self.connection.send(&bytes, &[]);
            }
        }
        Ok(())
    }

    fn id(&self, input: &mut Unstructured<'_>) -> Result<Id> {
        Ok(match input.arbitrary::<u8>()? {
            0..128 => self.ids[self.ids.len() - 1],
            128..192 => *input.choose(&self.ids)?,
            guess => Id::from_token(u64::from(guess >> 2 & 7) << 32 | u64::from(guess & 3)),
        })
    }

    fn lend(&mut self, input: &mut Unstructured<'_>, len: usize) -> Result<Lease> {
        let rights = *input.choose(&[Rights::ReadWrite, Rights::Read])?;
        let lent = (self.connection).lend_buffer(0, buffer(input, len, 7)?, rights, &[]);
        let lease = lent.map_err(|_| arbitrary::Error::NotEnoughData)?;
        if input.ratio(1, 16)? {
            self.connection.revoke(&lease);
        }
        Ok(lease)
    }

    fn message(&mut self, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let (op, exposure, name) = (self.id(input)?, self.id(input)?, key(input)?);
        let (layout, mut payload) = (layout(input)?, 0);
        let (len, communicator) = (layout.byte_len(), input.int_in_range(0..=1)?);
        let checksum = input.ratio(1, 8)?.then_some(0);
        let message: Message<'_> = match input.arbitrary::<u8>()? % 20 {
            0..3 => {
                let is_lent = len > BYTES.len() || input.arbitrary()?;
                payload = if is_lent { 0 } else { len };
                Message::Offer {
                    op,
                    key: name,
                    tensor: Offered {
                        layout,
                        checksum,
                        lease: is_lent.then(|| self.lend(input, len)).transpose()?,
                        can_help: input.arbitrary()?,
                    },
                }
            }
            3 => Message::Withdraw { op, key: name },
            4 => Message::Help {
                op,
                lease: self.lend(input, len)?,
            },
            5 | 6 => Message::Answer {
                op,
                refusal: match input.arbitrary::<u8>()? % 8 {
                    0 => Some(Refusal::Aborted(REASON.into())),
                    1 => Some(Refusal::Other(REASON.into())),
                    2 => Some(Refusal::Closed),
                    _ => None,
                },
            },
            7 | 8 => Message::Ask(Ask {
                op,
                target: match input.arbitrary::<u8>()? % 4 {
                    0 => Target::Manifest {
                        name,
                        after: communicator,
                    },
                    1 => Target::Published {
                        name,
                        version: 1,
                        index: communicator as usize,
                    },
                    _ => Target::Export(exposure),
                },
                is_lasting: input.arbitrary()?,
            }),
            9 => Message::Unask { op, name },
            10 | 11 => Message::Grant(Grant {
                op,
                exposure,
                version: 1,
                layout,
                checksum,
                lease: self.lend(input, len)?,
            }),
            12 => Message::Recall(exposure),
            13 => Message::Pair(
                name,
                PairOffer {
                    exposure,
                    layout,
                    lease: self.lend(input, len)?,
                },
            ),
            14 => Message::Free { name, exposure },
            15 => Message::Ping(op),
            16 => Message::Notice(op),
            17 => Message::Abort {
                step: input.ratio(7, 8)?.then_some(0),
                reason: input.arbitrary::<bool>()?.then_some(REASON),
            },
            18 => Message::Eager {
                communicator,
                tag: 0,
                lease: (len > 0).then(|| self.lend(input, len)).transpose()?,
            },
            _ if input.arbitrary()? => match input.arbitrary::<u8>()? % 3 {
                0 => Message::AskProgress,
                1 => Message::Progress(vec![op], vec![exposure]),
                _ => Message::Statuses(
                    communicator,
                    Vec::from_iter(postcard::from_bytes(
                        &input.arbitrary::<[u8; 32]>()?.map(|it| it % 2),
                    )),
                ),
            },
            _ if input.arbitrary()? => Message::Leave(communicator),
            _ => Message::Poison {
                communicator,
                culprit: Some(len),
                reason: REASON,
            },
        };
        Ok([&postcard::to_stdvec(&message).unwrap(), &BYTES[..payload]].concat())
    }
}
