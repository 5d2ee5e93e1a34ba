//! The Noise protocol, as `snow` implements it. Each transport message follows its length, in the
//! way that the protocol's specification recommends.

mod aes_gcm;

use snow::{Builder, HandshakeState, TransportState};

use self::aes_gcm::{Resolver, TAG};
use crate::peer::Role;
use crate::{Error, Result, Secret};

/// Both ends show the shared key in their first message, and their ephemeral keys keep a recording
/// secret from whoever learns the shared key later.
const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A handshake message is this much longer than its payload.
pub(crate) const HANDSHAKE_OVERHEAD: usize = 32 + TAG;
pub(crate) const PREFIX: usize = size_of::<u16>();
/// A record is a transport message after its length. It is this much longer than its plain text.
pub(crate) const OVERHEAD: usize = PREFIX + TAG;
/// That is at most 64 GiB, well within what TLS 1.3 lets one key of AES-GCM carry.
const RECORDS_PER_KEY: u64 = 1 << 20;

pub(crate) fn handshake(key: &Secret, role: Role) -> HandshakeState {
    let start = || {
        let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(Resolver));
        match (builder.psk(0, key.as_bytes())?, role) {
            (builder, Role::Dialer) => builder.build_initiator(),
            (builder, Role::Acceptor) => builder.build_responder(),
        }
    };
    start().expect("the resolver has all of the protocol's parts")
}

/// The keys of one connection, for both directions.
pub(crate) struct Cipher(TransportState);

impl Cipher {
    pub fn new(finished: HandshakeState) -> Self {
        Self((finished.into_transport_mode()).expect("both messages have passed"))
    }

    /// Fills `record`, which is [`OVERHEAD`] longer than `plain`. `None` if that is too long.
    pub fn seal(&mut self, plain: &[u8], record: &mut [u8]) -> Option<()> {
        let (prefix, message) = record.split_first_chunk_mut()?;
        *prefix = u16::try_from(message.len()).ok()?.to_le_bytes();
        self.0.write_message(plain, message).ok()?;
        if self.0.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_outgoing();
        }
        Some(())
    }

    /// Returns the plain text of what followed a length. It lies in `room`, which grows as needed.
    pub fn open<'a>(&mut self, message: &[u8], room: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if room.len() < message.len() {
            room.resize(message.len(), 0);
        }
        let len = (self.0.read_message(message, room)).map_err(|_| Error::Tampered)?;
        if self.0.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.0.rekey_incoming();
        }
        Ok(&room[..len])
    }

    /// The two ends of a connection.
    #[cfg(any(test, fuzzing))]
    pub fn pair() -> [Self; 2] {
        let key = Secret::new("a test's key");
        let [mut a, mut b] = [Role::Dialer, Role::Acceptor].map(|role| handshake(&key, role));
        let pass = |from: &mut HandshakeState, to: &mut HandshakeState| {
            let mut message = [0; HANDSHAKE_OVERHEAD];
            from.write_message(&[], &mut message).unwrap();
            to.read_message(&message, &mut []).unwrap();
        };
        pass(&mut a, &mut b);
        pass(&mut b, &mut a);
        [a, b].map(Self::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_change_the_key_at_the_same_record() {
        let ([mut a, mut b], room) = (Cipher::pair(), &mut Vec::new());
        let mut record = [0; OVERHEAD + 1];
        for number in 1..=RECORDS_PER_KEY + 1 {
            a.seal(&[number as u8], &mut record).unwrap();
            assert_eq!(b.open(&record[PREFIX..], room).unwrap(), [number as u8]);
        }
        // An end that skips to that record still has the first key.
        let [mut a, mut b] = Cipher::pair();
        (0..=RECORDS_PER_KEY).for_each(|_| a.seal(&[0], &mut record).unwrap());
        b.0.set_receiving_nonce(RECORDS_PER_KEY);
        assert!(b.open(&record[PREFIX..], room).is_err());
        b.0.rekey_incoming();
        assert!(b.open(&record[PREFIX..], room).is_ok());
    }
}
