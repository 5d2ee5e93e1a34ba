//! Connecting a rail through rdma_cm, on a listener that lives for this one connection.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Instant;

use super::nic::{RailError, RailParams};
use super::pairing::PortInfo;
use super::queue::RailQueue;
use super::rail::Rail;
use crate::cm::{CmEvent, CmId, CmListener, ConnectOptions};
use crate::handshake::{LinkResult, Session};
use crate::peer::Role;

pub(super) async fn connect(
    session: &Session,
    rail: &mut Rail,
    port: &PortInfo,
    params: RailParams,
) -> LinkResult<()> {
    // A RoCE port's GID is its IP address. On InfiniBand, only the socket can suggest one.
    let ip = match port.ethernet {
        true => Ok(port.ip()),
        false => (session.local_address.map(|own| own.ip())).ok_or("there is none"),
    };
    let own = SocketAddr::new(session.step("find an IP address", ip).await?, 0);
    let connected = match session.role {
        Role::Acceptor => {
            let bound = CmListener::bind_with_type_of_service(own, rail.nic.config.traffic_class);
            let step = session.exchange("listen", bound, |it| Some(it.local_address()));
            let (listener, _) = step.await?;
            session.pause::<()>().await?;
            accept(session, rail, listener, params).await
        }
        Role::Dialer => {
            let resolved = resolve(session, rail, own, session.pause().await?).await;
            let id = session.step("resolve a route", resolved).await?;
            dial(session, rail, id, params).await
        }
    };
    let (queue, id) = session.step("connect", connected).await?;
    (rail.queue, rail.cm_id) = (Some(queue), Some(id));
    Ok(())
}

fn proof(session: &Session, role: Role) -> blake3::Hash {
    session.token("rdma_cm proof", role)
}

fn shows_proof(session: &Session, private_data: &[u8]) -> bool {
    let expected = proof(session, session.role.other());
    private_data.first_chunk().is_some_and(|it| expected == *it)
}

async fn next_event(
    session: &Session,
    id: &mut CmId,
    deadline: Instant,
) -> Result<CmEvent, RailError> {
    loop {
        if let Some(event) = id.try_next_event()? {
            return Ok(event);
        }
        session.stream.wait_beside(id.as_fd(), deadline).await?;
    }
}

async fn resolve(
    session: &Session,
    rail: &Rail,
    own: SocketAddr,
    peer: Option<SocketAddr>,
) -> Result<CmId, RailError> {
    let deadline = session.try_deadline();
    let timeout = deadline.saturating_duration_since(session.stream.now());
    let mut id = CmId::new()?;
    id.set_type_of_service(rail.nic.config.traffic_class)?;
    let peer = peer.ok_or("the peer gave no address")?;
    id.start_resolve_address(Some(own.ip()), peer, timeout)?;
    next_event(session, &mut id, deadline).await?;
    id.start_resolve_route(timeout)?;
    next_event(session, &mut id, deadline).await?;
    Ok(id)
}

fn new_queue(rail: &Rail, id: &mut CmId, params: RailParams) -> Result<RailQueue, RailError> {
    if id.device().map(|device| device.port) != Some(rail.nic.port) {
        return Err("the address belongs to another port".into());
    }
    if let Err(error) = id.set_ack_timeout(params.ack_timeout) {
        tracing::debug!(%error, "keeping rdma_cm's own retransmission timeout");
    }
    let mut queue = RailQueue::new(&rail.nic, &rail.channel, params)?;
    id.prepare(&queue.pair)?;
    queue.fill()?;
    Ok(queue)
}

fn options(proof: &blake3::Hash) -> ConnectOptions<'_> {
    let mut options = ConnectOptions::new(proof.as_bytes());
    (options.retry_count, options.rnr_retry_count) = (RailParams::RETRIES, RailParams::RNR_RETRIES);
    options
}

async fn dial(
    session: &Session,
    rail: &Rail,
    mut id: CmId,
    params: RailParams,
) -> Result<(RailQueue, CmId), RailError> {
    let queue = new_queue(rail, &mut id, params)?;
    id.start_connect(&queue.pair, &options(&proof(session, Role::Dialer)))?;
    match next_event(session, &mut id, session.try_deadline()).await? {
        CmEvent::Accepted { private_data } if shows_proof(session, &private_data) => {}
        _ => return Err("the answer did not come from the peer".into()),
    }
    id.finish_connect(&queue.pair)?;
    Ok((queue, id))
}

async fn accept(
    session: &Session,
    rail: &Rail,
    mut listener: CmListener,
    params: RailParams,
) -> Result<(RailQueue, CmId), RailError> {
    let (stream, deadline) = (&session.stream, session.try_deadline());
    let mut id = loop {
        // Dropping a request that lacks the proof rejects it.
        match listener.try_next_request()? {
            Some(request) if shows_proof(session, &request.private_data) => break request.id,
            _ => stream.wait_beside(listener.as_fd(), deadline).await?,
        }
    };
    let queue = new_queue(rail, &mut id, params)?;
    id.start_accept(&queue.pair, &options(&proof(session, Role::Acceptor)))?;
    match next_event(session, &mut id, deadline).await? {
        CmEvent::Established => Ok((queue, id)),
        _ => Err("the peer did not confirm".into()),
    }
}
