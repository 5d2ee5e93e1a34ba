//! Answering whoever looks at the job. The background thread does that, whatever the program is doing.

use cm_endpoint::inquiry::LocalListener;

use super::Shared;
use crate::inspection::{Account, Question, Roster};

impl Shared {
    pub(super) fn answer_inquiries(&self) {
        let this = self.this.clone();
        self.endpoint.answer_inquiries(move |question| {
            let answer = this.upgrade().and_then(|shared| shared.answer(question));
            answer.unwrap_or_default()
        });
    }

    fn answer(&self, question: &[u8]) -> Option<Vec<u8>> {
        let answer = match postcard::from_bytes(question).ok()? {
            Question::Rosters => postcard::to_stdvec(&self.rosters()),
            Question::Accounts(ids) => postcard::to_stdvec(&self.accounts(&ids)),
        };
        answer.ok()
    }

    pub fn rosters(&self) -> Vec<Roster> {
        let mut engine = self.lock_quietly();
        let (all, res) = engine.communicators();
        let listed = all.listed().into_iter();
        Vec::from_iter(listed.map(|slot| all.get(slot, res).roster(self.endpoint.job())))
    }

    pub fn accounts(&self, ids: &[u64]) -> Vec<Option<Account>> {
        let account = |&id: &u64| {
            let mut engine = self.lock_quietly();
            let (all, res) = engine.communicators();
            let witness = all.witness(id, res);
            drop(engine);
            witness.map(|it| it.account())
        };
        ids.iter().map(account).collect()
    }

    /// Lets this host's processes find the node. The job works without that.
    pub fn listen_locally(&self) {
        if self.listener().is_none() || self.local_listener.get().is_some() {
            return;
        }
        match self.endpoint.listen_locally() {
            Ok(listener) => {
                self.local_listener.get_or_init(|| listener);
                self.background_wakeup.notify();
            }
            Err(error) => tracing::info!(%error, "`tensorverbs status` will not find this process"),
        }
    }

    pub(super) fn local_listener(&self) -> Option<&LocalListener> {
        self.listener().and(self.local_listener.get())
    }
}
