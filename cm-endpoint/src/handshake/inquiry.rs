//! One question and its answer, in place of a connection.

use super::SetupStream;
use crate::{Error, Result};

/// With its count, a part fits in a set-up message.
const PART: usize = 60_000;

pub(crate) type Answerer = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

pub(crate) async fn ask(stream: &SetupStream, question: &[u8]) -> Result<Vec<u8>> {
    send(stream, question).await?;
    receive(stream).await
}

pub(crate) async fn answer(stream: &SetupStream, answerer: Option<&Answerer>) -> Result<()> {
    let answerer = answerer.ok_or(Error::Closed)?;
    let question = receive(stream).await?;
    send(stream, &answerer(&question)).await
}

/// In parts, so that no memory is set aside on the peer's word. An empty one is the last.
async fn send(stream: &SetupStream, bytes: &[u8]) -> Result<()> {
    for part in bytes.chunks(PART).chain([&[][..]]) {
        stream.send(&part).await?;
    }
    Ok(())
}

async fn receive(stream: &SetupStream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        match stream.receive::<Vec<u8>>().await? {
            part if part.is_empty() => return Ok(bytes),
            part => bytes.extend(part),
        }
    }
}
