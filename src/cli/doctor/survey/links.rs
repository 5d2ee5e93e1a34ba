//! Which link a peer would get, found by connecting to one inside this process.

use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::Result;

use crate::Config;
use crate::cli::doctor::report::Trial;
use crate::cm_endpoint::{Channel, Endpoint};

/// The peer has the same settings and devices. `place` may move it to another host.
pub fn try_to_connect(config: &Config, place: fn(Endpoint) -> Endpoint) -> Trial {
    let connect = || -> Result<_> {
        let own = Endpoint::new(config.clone())?;
        let peer = place(Endpoint::new(config.clone())?);
        let (near, far) = UnixStream::pair()?;
        let accept = move || peer.accept_over(Channel::given(far)?)?.wait();
        // The peer's end lives until it is joined, so that this one cannot find it gone.
        let accepting = thread::Builder::new().spawn(accept)?;
        let connection = own.dial_over(Channel::given(near)?)?.wait()?;
        drop(accepting.join());
        Ok(Trial {
            link: Some(connection.link().to_string()),
            reason: connection.reason().into(),
        })
    };
    connect().unwrap_or_else(|error| Trial {
        link: None,
        reason: error.to_string(),
    })
}
