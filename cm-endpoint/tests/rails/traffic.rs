//! A round of every kind of traffic, checked at both ends.

use cm_endpoint::{Outcome, Piece, Rights};
use mr_registry::Pool;

use crate::host::Host;
use crate::network::packets;
use crate::support::{End, pattern, until};

const MESSAGES: usize = 100;

pub fn await_rails(end: &mut End, count: u64) {
    until([end], |[it]| it.stats().rails == count);
}

impl Host {
    /// Host 2 reads `lens[0]` bytes and writes `lens[1]`, while host 1 echoes its messages.
    /// `midway` runs on each once those have begun.
    pub fn carry<T>(&self, end: &mut End, lens: [usize; 2], midway: impl FnOnce() -> T) -> T {
        let pool = Pool::new();
        let [first, second] = [0, 1].map(|index| {
            let mut buffer = pool.alloc(lens[index]).unwrap();
            let bytes = buffer.as_mut_slice().unwrap();
            match index + 1 == self.number.into() {
                true => bytes.copy_from_slice(&pattern(index, lens[index])),
                false => bytes.fill(0xff),
            }
            buffer
        });
        let (mut buffers, result) = if self.number == 1 {
            end.lend_buffer(0, first, Rights::Read, b"").unwrap();
            end.lend_buffer(1, second, Rights::ReadWrite, b"").unwrap();
            until([end], |[it]| !it.seen.messages.is_empty());
            let result = midway();
            for number in 0..MESSAGES {
                until([end], |[it]| !it.seen.messages.is_empty());
                let message = end.seen.messages.remove(0);
                assert!(message == pattern(number, 1000), "message {number}");
                end.send(&message, &[]).unwrap();
            }
            until([end], |[it]| it.seen.returned.len() == 2);
            let returned = end.seen.returned.drain(..);
            (Vec::from_iter(returned.map(|it| (it.0, it.2))), result)
        } else {
            until([end], |[it]| it.seen.lent.len() == 2);
            let [from, to] = [(); 2].map(|()| end.seen.lent.remove(0).0);
            let whole = lens.map(|len| [Piece::new(0, 0, len)]);
            let sent = Vec::from_iter((0..MESSAGES).map(|number| pattern(number, 1000)));
            end.send(&sent[0], &[]).unwrap();
            end.read_into(0, &from, first, &whole[0]).unwrap();
            end.write_from(1, &to, second, &whole[1]).unwrap();
            sent[1..].iter().for_each(|it| end.send(it, &[]).unwrap());
            let result = midway();
            until([end], |[it]| {
                it.seen.transferred.len() == 2 && it.seen.messages.len() >= MESSAGES
            });
            assert!(std::mem::take(&mut end.seen.messages) == sent);
            end.release(&from, true);
            end.release(&to, true);
            until([end], |[it]| it.is_flushed());
            assert!(end.seen.transferred.iter().all(|it| it.1 == Outcome::Done));
            let transferred = end.seen.transferred.drain(..);
            (Vec::from_iter(transferred.map(|it| (it.0, it.2))), result)
        };
        buffers.sort_by_key(|it| it.0);
        for (index, (_, buffer)) in buffers.iter().enumerate() {
            let is_intact = buffer.as_slice().unwrap() == pattern(index, lens[index]);
            assert!(is_intact, "buffer {index}");
        }
        result
    }

    /// Waits for both rails, and checks that each takes a fair part of a round.
    pub fn carry_on_both_rails(&self, end: &mut End) {
        const LEN: usize = 4 << 20;
        await_rails(end, 2);
        let before = packets();
        self.carry(end, [LEN; 2], || ());
        let (after, all) = (packets(), 2 * LEN as u64 / 4096);
        let shares = [0, 1].map(|rail| after[rail] - before[rail]);
        assert!(shares.iter().all(|&share| share > all / 4), "{shares:?}");
    }
}
