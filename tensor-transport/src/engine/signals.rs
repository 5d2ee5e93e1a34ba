//! What the engine asks of the threads that drive it.

use super::{Chore, Dial, Engine, Id, Job};

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Op(Id),
    Communicator(u64),
    /// Something that no event tells of, so that any work may have brought it about.
    Anything,
}

#[derive(Default)]
pub(crate) struct Signals {
    /// Changes whenever something happens that a thread might be waiting for.
    pub epoch: u64,
    /// Whether any thread sleeps until its own subject has news, and what has had some.
    pub wants_news: bool,
    pub news: Vec<Subject>,
    pub chores: Vec<Chore>,
    pub jobs: Vec<Job>,
    /// Operations and tasks that an executor awaits, so that no thread of the user's drives them.
    pub awaited: usize,
    pub dials: Vec<Dial>,
}

impl Signals {
    #[inline]
    pub fn announce(&mut self, subject: Subject) {
        self.epoch += 1;
        if self.wants_news {
            self.news.push(subject);
        }
    }
}

impl Engine {
    #[inline]
    pub(super) fn communicator_changed(&mut self, communicator: u64) {
        if let Some(mailbox) = self.mailboxes.get(&communicator) {
            mailbox.status.note_event();
        }
        self.signals.announce(Subject::Communicator(communicator));
    }

    /// For a change that may concern any communicator. Operations announce their own ends.
    pub(super) fn changed(&mut self) {
        for (&communicator, mailbox) in &self.mailboxes {
            mailbox.status.note_event();
            self.signals.announce(Subject::Communicator(communicator));
        }
        self.signals.announce(Subject::Anything);
    }
}
