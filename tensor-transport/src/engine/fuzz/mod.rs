//! An engine whose user makes any calls, and whose peer sends any messages.

mod peer;
mod user;

use std::os::unix::net::UnixStream;
use std::task::Poll;

use arbitrary::{Result, Unstructured};
use cm_endpoint::{Channel, Config, Connection, Endpoint, Link};
use mr_registry::{Buffer, Pool};

use self::peer::Rogue;
use self::user::User;
use crate::{DType, Key, Layout, Secret};

/// The last is large enough to be lent, and for a receiver to ask for help.
const SIZES: [usize; 4] = [8, 8, 0, 70_000];

thread_local! {
    static POOL: Pool = Pool::builder().max_bytes(64 << 20).build();
}

/// Plays the input to an engine, as calls and messages.
pub fn messages(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    // Shared memory is slow to set up.
    let link = match input.arbitrary::<u8>().unwrap_or_default() % 8 {
        0 => Link::Shm,
        _ => Link::Tcp,
    };
    let [own, peers] = connect(link);
    let (mut user, mut rogue) = (User::over(own), Rogue::over(peers));
    let mut step = || -> Result<bool> {
        match input.arbitrary::<u8>()? % 8 {
            0..3 => user.call(input)?,
            3..6 => rogue.act(input)?,
            6 => user.drive(rogue.has_garbled),
            _ => {
                for _ in 0..3 {
                    rogue.drive();
                    user.drive(rogue.has_garbled);
                }
            }
        }
        Ok(!input.is_empty() && user.is_connected())
    };
    while step() == Ok(true) {}
    let has_garbled = rogue.has_garbled;
    drop(rogue);
    user.finish(has_garbled);
}

fn connect(link: Link) -> [Connection; 2] {
    let config = Config::new(Secret::new("the fuzzer's key")).link(link);
    let endpoint = || Endpoint::new(config.clone()).unwrap();
    let (one, other) = UnixStream::pair().unwrap();
    let mut setups = [
        endpoint().dial_over(Channel::given(one).unwrap()).unwrap(),
        (endpoint().accept_over(Channel::given(other).unwrap())).unwrap(),
    ];
    let mut made = [None, None];
    while made.iter().any(Option::is_none) {
        for (setup, made) in setups.iter_mut().zip(&mut made) {
            if made.is_none()
                && let Poll::Ready(result) = setup.progress()
            {
                *made = Some(result.unwrap());
            }
        }
    }
    made.map(Option::unwrap)
}

/// There are few, so that calls and messages often meet.
fn key(input: &mut Unstructured<'_>) -> Result<Key> {
    Ok(match input.arbitrary::<u8>()? % 4 {
        0 => (0, "\x1b[2J").into(),
        _ => "a".into(),
    })
}

fn layout(input: &mut Unstructured<'_>) -> Result<Layout> {
    let dtype = *input.choose(&[DType::U8, DType::U8, DType::U8, DType::I8])?;
    Ok(Layout::flat(dtype, *input.choose(&SIZES)?))
}

/// The sanitizer sees the ends of heap memory, and only pool memory can be mapped.
fn buffer(input: &mut Unstructured<'_>, len: usize, fill: u8) -> Result<Buffer> {
    let is_on_heap: bool = input.arbitrary()?;
    let mut buffer = POOL.with(|pool| match pool.alloc(len) {
        Ok(buffer) if !is_on_heap => buffer,
        _ => pool.registry().adopt(vec![0u8; len]),
    });
    buffer.as_mut_slice().unwrap().fill(fill);
    Ok(buffer)
}
