//! Safe wrappers over rdma_cm, which connects queue pairs by IP address on InfiniBand and RoCE.
//!
//! The queue pair is yours: make it on the device that [`CmId::device`] names, in any protection
//! domain. Each [`CmId`] and [`CmListener`] has a descriptor of its own for an event loop. The `start_`
//! calls return at once, and an [`CmEvent`] or an error follows:
//!
//! | side | call | then |
//! |---|---|---|
//! | dialling | [`CmId::start_resolve_address`] | [`CmEvent::AddressResolved`] |
//! | | [`CmId::start_resolve_route`] | [`CmEvent::RouteResolved`] |
//! | | [`CmId::prepare`], post receives, [`CmId::start_connect`] | [`CmEvent::Accepted`] |
//! | | [`CmId::finish_connect`] | connected |
//! | listening | [`CmListener::try_next_request`] | a new [`CmId`] |
//! | | [`CmId::prepare`], post receives, [`CmId::start_accept`] | [`CmEvent::Established`] |
//! | both | [`CmId::start_disconnect`] | [`CmEvent::Disconnected`] |
//!
//! [`CmId::resolve`], [`CmId::connect`], [`CmId::accept`] and [`CmId::disconnect`] run those steps
//! and wait, up to a deadline.
//!
//! ```no_run
//! use std::time::{Duration, Instant};
//!
//! use cm_endpoint::cm::{CmId, ConnectOptions};
//! use verbs_core::{BufferedQueuePair, Capacity, Context};
//!
//! let deadline = Instant::now() + Duration::from_secs(5);
//! let mut id = CmId::new()?;
//! let device = id.resolve(None, "192.0.2.1:7471".parse()?, deadline)?;
//! let domain = Context::open(&device.name)?.create_protection_domain()?;
//! let mut queue = BufferedQueuePair::new(&domain, Capacity::new(16, 16))?;
//! id.prepare(queue.queue_pair())?;
//! queue.receive(domain.register(vec![0; 4096])?, 0..4096)?;
//! id.connect(queue.queue_pair(), &ConnectOptions::new(b"hello"), deadline)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocking;
mod channel;
mod connect;
mod error;
mod event;
mod handle;
mod id;
mod listener;
mod options;

pub use error::{CmError, PRIVATE_DATA_LIMIT};
pub use event::CmEvent;
pub use handle::BoundDevice;
pub use id::CmId;
pub use listener::{CmListener, ConnectRequest};
pub use options::{ConnectOptions, ReadDepths};
