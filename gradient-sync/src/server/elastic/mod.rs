//! A server that goes on when ranks are lost, and takes new ones in.
//!
//! Every shard has two owners, which get the same sums and run the same update. A step is two
//! [retried](crate::Group::retrying) calls, with that update between them. The first sums, and changes
//! neither weights nor gradients, so it can be done again without a lost rank. Once it has ended on
//! any rank, all owners have their sums, and every rank updates. The second hands the weights out,
//! from whichever owners are left. So nothing is ever rolled back.

mod api;
mod briefing;
mod building;
mod moves;
mod rebalance;
mod step;

pub(super) use self::building::build;
pub(super) use self::rebalance::Cargo;
