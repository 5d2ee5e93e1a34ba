//! Making the RDMA link, once the handshake is done. One rail is connected and proved here; the
//! link brings the others up by itself.

use std::time::Instant;

use super::nic::{NicPort, Nics, RailParams};
use super::pairing::{PortInfo, pair};
use super::rail::{Rail, RailState};
use super::{RdmaLink, by_cm};
use crate::RdmaConfig;
use crate::handshake::{LinkError, LinkResult, OutOfBand, Session};
use crate::link::{Transport, prove};
use crate::peer::Role;

/// Bounds the time spent on a fabric that drops everything.
const MOST_TRIES: usize = 4;

/// Returns the link, and how it was made.
pub(crate) async fn establish(
    session: &mut Session,
    nics: Result<&Nics, String>,
    config: &RdmaConfig,
    may_tunnel: bool,
) -> LinkResult<(Box<dyn Transport>, String)> {
    let allows_cm =
        config.allows_rdma_cm() && !matches!(session.stream.oob, OutOfBand::QueuePair(_));
    let offer = |ports: &Vec<(NicPort, PortInfo)>| {
        (ports.iter().map(|port| port.1.clone()).collect(), allows_cm)
    };
    let ports = nics.and_then(Nics::active_ports);
    let (own, (peers, peer_allows_cm)): (_, (Vec<PortInfo>, bool)) =
        session.exchange("use RDMA", ports, offer).await?;
    let (nics, own): (Vec<NicPort>, Vec<PortInfo>) = own.into_iter().unzip();
    let pairs = match session.role {
        Role::Dialer => pair(&own, &peers),
        Role::Acceptor => Vec::from_iter(pair(&peers, &own).iter().map(|&(j, i)| (i, j))),
    };
    let Some(&(first, _)) = pairs.first() else {
        return Err("the two hosts have no ports on the same kind of network".into());
    };
    let paired = pairs.iter().flat_map(|&(i, j)| [&own[i], &peers[j]]);
    let params = RailParams::agree(paired, session.peer_timeout());
    let nics: Vec<NicPort> = pairs.iter().map(|&(i, _)| nics[i].clone()).collect();

    let first_try = (allows_cm && peer_allows_cm).then_some((0, true));
    let by_hand = (0..nics.len()).map(|index| (index, false));
    let mut attempts = Vec::new();
    for (index, uses_cm) in first_try.into_iter().chain(by_hand).take(MOST_TRIES) {
        session.stream.renew_deadline();
        let method = if uses_cm { "rdma_cm" } else { "hand" };
        let how = format!("{} by {method}", nics[index]);
        let attempt = async {
            let mut link = new_link(session, &nics, params).await?;
            let rail = &mut link.rails[index];
            rail.epoch = 1;
            match uses_cm {
                true => by_cm::connect(session, rail, &own[first], params).await?,
                false => connect_by_hand(session, rail, params).await?,
            }
            rail.start_probing();
            prove(session, &mut link).await.map(|()| link)
        };
        match attempt.await {
            Ok(mut link) => {
                link.may_tunnel = may_tunnel;
                for rail in link.rails.iter_mut().filter(|rail| !rail.is_up()) {
                    rail.state = RailState::Down(Some(Instant::now()));
                }
                attempts.push(how);
                return Ok((Box::new(link), attempts.join(", then ")));
            }
            Err(LinkError::Unusable(why)) => attempts.push(format!("{how} failed ({why})")),
            Err(fatal) => return Err(fatal),
        }
    }
    Err(LinkError::Unusable(attempts.join(", then ")))
}

async fn new_link(session: &Session, nics: &[NicPort], params: RailParams) -> LinkResult<RdmaLink> {
    let made = RdmaLink::new(nics, session.role, params)
        .and_then(|link| Ok((link.status_page_address()?, link)));
    let step = session.exchange("register its buffers", made, |made| made.0);
    let ((_, mut link), peers) = step.await?;
    for rail in &mut link.rails {
        rail.peers_status_page = peers;
    }
    Ok(link)
}

async fn connect_by_hand(session: &Session, rail: &mut Rail, params: RailParams) -> LinkResult<()> {
    let step = session.exchange("make a queue pair", rail.open(params), |own| *own);
    let (_, remote) = step.await?;
    let connected = rail.connect(remote, params);
    session.step("connect a queue pair", connected).await
}
