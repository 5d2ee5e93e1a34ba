//! Proving that both ends hold the key. Nothing else is said to a peer until this has passed.
//!
//! Each end sends the magic, its version and a nonce. The dialer then shows a keyed hash of its
//! role, both nonces and the job's id, and the acceptor shows its own only if that was right.
//!
//! The dialer also shows a keyed hash of the incarnation that it wants. Whoever has taken over a dead
//! peer's port can so not pass the proof on to a living one, and get in there.

use super::SetupStream;
use crate::peer::Role;
use crate::secret::random;
use crate::{Config, Error, Incarnation, Result, Secret};

const MAGIC: &[u8; 6] = b"TVERBS";
/// Raise it with any change to frames, messages or the shared segment.
const VERSION: u16 = 4;

/// Returns a key that belongs to this connection alone.
pub(crate) async fn authenticate(
    stream: &SetupStream,
    role: Role,
    config: &Config,
    incarnation: Incarnation,
    wanted: Option<Incarnation>,
) -> Result<Secret> {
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
    let addressee = |it: Option<Incarnation>| {
        let name = it.as_ref().map(Incarnation::to_string).unwrap_or_default();
        session.mac(&[b"addressee", name.as_bytes()])
    };
    let restarted = session.mac(&[b"restarted"]);

    let mut shown = [0; 32];
    if role == Role::Dialer {
        let proofs = [proof(role), addressee(wanted)].map(<[u8; 32]>::from);
        stream.write(proofs.as_flattened()).await?;
        stream.read(&mut shown).await?;
        return match shown {
            _ if proof(role.other()) == shown => Ok(session),
            _ if restarted == shown => Err(Error::Restarted),
            _ => Err(Error::NotAMember),
        };
    }
    let mut sought = [0; 32];
    stream.read(&mut shown).await?;
    stream.read(&mut sought).await?;
    let (answer, result) = if proof(role.other()) != shown {
        // A caller without the key gets zeros, which tell it why it was refused and nothing about the key.
        ([0; 32], Err(Error::NotAMember))
    } else if addressee(None) != sought && addressee(Some(incarnation)) != sought {
        let cause = "it dialled another process";
        (restarted.into(), Err(Error::lost(cause)))
    } else {
        (proof(role).into(), Ok(()))
    };
    stream.write(&answer).await?;
    result.map(|()| session)
}
