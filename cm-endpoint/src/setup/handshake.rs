//! Proving membership. Nothing else is said to a peer until this has passed.
//!
//! Each end sends the magic, its version and a nonce. The dialer then shows a keyed hash of its
//! role, both nonces and the job's id, and the acceptor shows its own only if that was right.

use super::{Role, Stream};
use crate::key::random;
use crate::{Config, Error, Key, Result};

const MAGIC: &[u8; 6] = b"TVERBS";
/// Raise it with any change to frames, messages or the shared segment.
const VERSION: u16 = 2;

/// Returns a key that belongs to this connection alone.
pub(super) async fn authenticate(stream: &Stream, role: Role, config: &Config) -> Result<Key> {
    let own: [u8; 32] = random().map_err(Error::system("get random bytes"))?;
    stream
        .write(&[MAGIC.as_slice(), &VERSION.to_le_bytes(), &own].concat())
        .await?;

    let (mut opening, mut peers) = ([0; 8], [0; 32]);
    stream.read(&mut opening).await?;
    let [magic @ .., low, high] = opening;
    if magic != *MAGIC {
        return Err(Error::Protocol("what answers there is not tensorverbs"));
    }
    let theirs = u16::from_le_bytes([low, high]);
    if theirs != VERSION {
        return Err(Error::Version {
            ours: VERSION,
            theirs,
        });
    }
    stream.read(&mut peers).await?;

    let (dialers, acceptors) = if role == Role::Dialer {
        (own, peers)
    } else {
        (peers, own)
    };
    let session = config
        .key
        .derive(&[&opening, &dialers, &acceptors, config.job.as_bytes()]);
    let proof = |role: Role| session.mac(&[b"member", &[role as u8]]);

    if role == Role::Dialer {
        stream.write(proof(role).as_bytes()).await?;
    }
    let mut shown = [0; 32];
    stream.read(&mut shown).await?;
    let is_member = proof(role.other()) == shown;
    if role == Role::Acceptor {
        // A stranger gets zeros, which tell it why it was refused and nothing about the key.
        stream
            .write(&if is_member {
                proof(role).into()
            } else {
                [0; 32]
            })
            .await?;
    }
    if is_member {
        Ok(session)
    } else {
        Err(Error::NotAMember)
    }
}
