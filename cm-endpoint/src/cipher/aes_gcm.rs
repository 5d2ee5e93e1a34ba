//! Gives `snow` the AES-GCM of AWS-LC, which uses AVX-512 and needs no copy of its input.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};

pub(super) const TAG: usize = 16;

pub(super) struct Resolver;

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        DefaultResolver.resolve_rng()
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        (*choice == CipherChoice::AESGCM).then(|| Box::new(AesGcm(None)) as _)
    }
}

/// `snow` counts the nonces, and checks the lengths.
struct AesGcm(Option<LessSafeKey>);

impl AesGcm {
    fn key(&self) -> &LessSafeKey {
        self.0.as_ref().expect("snow sets a key first")
    }
}

/// As in section 12.4 of the Noise specification.
fn nonce(count: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[4..].copy_from_slice(&count.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher for AesGcm {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        let key = UnboundKey::new(&AES_256_GCM, key).expect("it has that length");
        self.0 = Some(LessSafeKey::new(key));
    }

    fn encrypt(&self, count: u64, data: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        let (sealed, tag) = out[..plain.len() + TAG].split_at_mut(plain.len());
        self.key()
            .seal_out_of_place_scatter(nonce(count), Aad::from(data), plain, sealed, &[], tag)
            .expect("the lengths match");
        plain.len() + TAG
    }

    fn decrypt(
        &self,
        count: u64,
        data: &[u8],
        message: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let (sealed, tag) = (message.split_last_chunk::<TAG>()).ok_or(snow::Error::Decrypt)?;
        let plain = &mut out[..sealed.len()];
        self.key()
            .open_separate_gather(nonce(count), Aad::from(data), sealed, tag, plain)
            .map_err(|_| snow::Error::Decrypt)?;
        Ok(sealed.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_seals_as_snows_own_does_and_opens_nothing_else(
            key: [u8; 32],
            count: u64,
            data: Vec<u8>,
            plain in prop::collection::vec(any::<u8>(), 0..1500),
            bit: prop::sample::Index,
        ) {
            let resolvers: [&dyn CryptoResolver; 2] = [&Resolver, &DefaultResolver];
            let [(own, mut message), (_, expected)] = resolvers.map(|resolver| {
                let mut cipher = resolver.resolve_cipher(&CipherChoice::AESGCM).unwrap();
                let mut message = vec![0; plain.len() + TAG];
                cipher.set(&key);
                assert_eq!(cipher.encrypt(count, &data, &plain, &mut message), message.len());
                (cipher, message)
            });
            prop_assert_eq!(&message, &expected);
            let mut opened = vec![0; plain.len()];
            prop_assert_eq!(own.decrypt(count, &data, &message, &mut opened), Ok(plain.len()));
            prop_assert_eq!(&opened, &plain);

            let bit = bit.index(8 * message.len());
            message[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(own.decrypt(count, &data, &message, &mut opened).is_err());
        }
    }
}
