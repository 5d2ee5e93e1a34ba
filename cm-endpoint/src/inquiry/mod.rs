//! Inquiries: one question to an endpoint, and its answer, with no connection.
//!
//! An inquiry goes through the handshake, and needs the key but not the job id. It makes no link, so
//! it changes nothing at the endpoint that is asked, and works whatever state its connections are in.

mod asking;
mod local;

pub use self::asking::{Inquiry, Reply};
pub use self::local::{LocalListener, endpoints_on_this_host};
