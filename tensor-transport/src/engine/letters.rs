//! The mailboxes behind channels.

use std::collections::VecDeque;
use std::sync::Arc;

use cm_endpoint::{Incarnation, Lease, Rights, Span};

use super::loans::{Keep, Terms};
use super::message::{Message, printable};
use super::{Engine, Id, Kind, Map, Op, Payload};
use crate::{ErrorKind, Peer};

/// It is made by whichever comes first: the channel's opening, or a member's first letter.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Empty until the channel is opened here.
    members: Arc<[Peer]>,
    inboxes: Map<Incarnation, Inbox>,
    poison: Option<Poison>,
    /// Nobody here will take another letter.
    shut: bool,
    left: bool,
}

#[derive(Default)]
struct Inbox {
    letters: VecDeque<Delivered>,
    /// Why no more will come. It is for good, since letters may have been lost.
    gone: Option<ErrorKind>,
}

struct Delivered {
    via: Id,
    lane: u64,
    lease: Option<Lease>,
    payload: Payload,
}

struct Poison {
    culprit: Option<usize>,
    reason: Arc<str>,
    spreads: bool,
}

impl Mailbox {
    /// What a member that connects now has missed.
    fn news(&self, channel: u64) -> Option<Message<'_>> {
        match &self.poison {
            Some(Poison {
                culprit,
                reason,
                spreads: true,
            }) => Some(Message::Poison {
                channel,
                culprit: *culprit,
                reason,
            }),
            _ => self.left.then_some(Message::Leave { channel }),
        }
    }
}

impl Engine {
    pub fn open_channel(&mut self, channel: u64, members: Arc<[Peer]>) -> Result<(), ErrorKind> {
        let mailbox = self.mailboxes.entry(channel).or_default();
        if !mailbox.members.is_empty() {
            return Err(ErrorKind::Duplicate {
                what: "channel",
                name: channel.to_string(),
            });
        }
        mailbox.members = members;
        self.tell_members(channel);
        Ok(())
    }

    pub fn leave_channel(&mut self, channel: u64) {
        self.mailboxes.entry(channel).or_default().left = true;
        self.shut_channel(channel);
        self.tell_members(channel);
    }

    /// Drops the letters that are waiting and those that come later, and gives their leases back.
    pub fn shut_channel(&mut self, channel: u64) {
        let mailbox = self.mailboxes.entry(channel).or_default();
        mailbox.shut = true;
        for letter in std::mem::take(&mut mailbox.inboxes)
            .into_values()
            .flat_map(|inbox| inbox.letters)
        {
            self.links.release(Some(letter.via), letter.lease, false);
        }
    }

    /// Every member passes poison on, since not every pair of members is connected.
    pub fn poison(&mut self, channel: u64, culprit: Option<usize>, reason: &str, spreads: bool) {
        let mailbox = self.mailboxes.entry(channel).or_default();
        if mailbox.poison.is_none() {
            mailbox.poison = Some(Poison {
                culprit,
                reason: printable(reason).into(),
                spreads,
            });
            self.tell_members(channel);
            self.changed();
        }
    }

    /// The rank at fault, and what happened.
    pub fn poison_of(&self, channel: u64) -> Option<(Option<usize>, Arc<str>)> {
        let poison = self.mailboxes.get(&channel)?.poison.as_ref()?;
        Some((poison.culprit, poison.reason.clone()))
    }

    fn tell_members(&mut self, channel: u64) {
        let Some(mailbox) = self.mailboxes.get(&channel) else {
            return;
        };
        let Some(news) = mailbox.news(channel) else {
            return;
        };
        for &member in mailbox.members.iter() {
            if let Some(via) = self.links.established(member) {
                self.links.send(via, &news, &[]);
            }
        }
    }

    pub(super) fn repeat_channel_news(&mut self, via: Id, peer: Peer) {
        for (&channel, mailbox) in &self.mailboxes {
            if let Some(news) = mailbox
                .news(channel)
                .filter(|_| mailbox.members.contains(&peer))
            {
                self.links.send(via, &news, &[]);
            }
        }
    }

    pub(super) fn member_left(&mut self, member: Peer, channel: u64) {
        let mailbox = self.mailboxes.entry(channel).or_default();
        if !mailbox.shut {
            mailbox
                .inboxes
                .entry(member.incarnation)
                .or_default()
                .gone
                .get_or_insert(ErrorKind::Left);
            self.changed();
        }
    }

    pub(super) fn member_lost(&mut self, member: Peer, kind: &ErrorKind) {
        for mailbox in self.mailboxes.values_mut().filter(|mailbox| !mailbox.shut) {
            if mailbox.members.contains(&member)
                || mailbox.inboxes.contains_key(&member.incarnation)
            {
                mailbox
                    .inboxes
                    .entry(member.incarnation)
                    .or_default()
                    .gone
                    .get_or_insert_with(|| kind.clone());
            }
        }
    }

    pub(super) fn letter_arrived(
        &mut self,
        via: Id,
        from: Peer,
        channel: u64,
        lane: u64,
        lease: Option<Lease>,
        payload: Payload,
    ) {
        let mailbox = self.mailboxes.entry(channel).or_default();
        match (!mailbox.shut).then(|| mailbox.inboxes.entry(from.incarnation).or_default()) {
            Some(inbox) if inbox.gone.is_none() => inbox.letters.push_back(Delivered {
                via,
                lane,
                lease,
                payload,
            }),
            _ => self.links.release(Some(via), lease, false),
        }
        self.changed();
    }

    /// The link to a member, or `None` while it is being made.
    pub fn reach_member(&mut self, channel: u64, member: Peer) -> Result<Option<Id>, ErrorKind> {
        self.check_welcome(Some(member), None)?;
        let inbox = self
            .mailboxes
            .get(&channel)
            .and_then(|mailbox| mailbox.inboxes.get(&member.incarnation));
        if let Some(gone) = inbox.and_then(|inbox| inbox.gone.clone()) {
            return Err(gone);
        }
        let via = self.link_to(member)?;
        Ok(self.links.is_connected(via).then_some(via))
    }

    /// The longest message that the link to `member` takes, if it is connected.
    pub fn max_message(&mut self, member: Peer) -> Option<usize> {
        let via = self.links.established(member)?;
        Some(self.links.connection(via)?.max_message())
    }

    pub fn post_letter(&mut self, via: Id, channel: u64, lane: u64, parts: [&[u8]; 2]) {
        self.links.send_parts(
            via,
            &Message::Letter {
                channel,
                lane,
                lease: None,
            },
            parts,
        );
    }

    /// Starts an operation that lends `span`, and ends when the member releases it.
    ///
    /// # Safety
    /// As [`Channel::lend`](crate::channel::Channel::lend).
    pub unsafe fn post_lease(
        &mut self,
        via: Id,
        channel: u64,
        lane: u64,
        span: Span,
        rights: Rights,
        keep: Option<Keep>,
    ) -> (Id, Option<Lease>) {
        let mut op = Op::new("lend", Kind::Lend, None);
        (op.peer, op.via) = (self.links.peer(via), Some(via));
        let id = self.enrol(op);
        // SAFETY: passed on to the caller, whose loan ends with the operation.
        let lent = unsafe {
            self.lend(
                via,
                span,
                Terms {
                    op: Some(id),
                    rights,
                    keep,
                    lasting: false,
                },
            )
        };
        self.links.send(
            via,
            &Message::Letter {
                channel,
                lane,
                lease: lent.map(|(_, lease)| lease),
            },
            &[],
        );
        (id, lent.map(|(_, lease)| lease))
    }

    fn next_letter(
        &mut self,
        channel: u64,
        member: Peer,
        lane: u64,
        lent: bool,
    ) -> Result<Option<Delivered>, ErrorKind> {
        let inbox = self
            .mailboxes
            .get_mut(&channel)
            .and_then(|mailbox| mailbox.inboxes.get_mut(&member.incarnation));
        let letter = inbox.and_then(|Inbox { letters, .. }| {
            letters.remove(
                letters
                    .iter()
                    .position(|it| it.lane == lane && it.lease.is_some() == lent)?,
            )
        });
        if letter.is_none() {
            // Only a connection shows that the member is still there.
            self.reach_member(channel, member)?;
        }
        Ok(letter)
    }

    /// Puts the member's next letter in `into`, and says whether there was one.
    pub fn take_letter(
        &mut self,
        channel: u64,
        member: Peer,
        lane: u64,
        into: &mut Payload,
    ) -> Result<bool, ErrorKind> {
        let Some(letter) = self.next_letter(channel, member, lane, false)? else {
            return Ok(false);
        };
        self.spares
            .put(std::mem::replace(into, letter.payload).message);
        Ok(true)
    }

    /// Opens a window on the member's next lease.
    pub fn take_lease(
        &mut self,
        channel: u64,
        member: Peer,
        lane: u64,
    ) -> Result<Option<(Id, Lease)>, ErrorKind> {
        let Some(Delivered {
            via,
            lease: Some(lease),
            payload,
            ..
        }) = self.next_letter(channel, member, lane, true)?
        else {
            return Ok(None);
        };
        self.spares.put(payload.message);
        if !self.links.is_connected(via) {
            self.reach_member(channel, member)?;
            return Err(ErrorKind::LeaseEnded);
        }
        Ok(Some((self.windows.open(via, None, lease), lease)))
    }

    pub fn is_flushed_to(&self, members: &[Peer]) -> bool {
        self.links
            .is_flushed(|peer| members.iter().any(|member| member.incarnation == peer))
    }
}
