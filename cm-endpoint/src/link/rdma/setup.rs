//! Making the RDMA link, once the handshake is done. One rail is connected and proved here; the
//! link brings the others up by itself.

use std::time::Instant;

use verbs_core::RemoteAddress;

use super::nic::{Nic, Terms, Trouble};
use super::pairing::{PortInfo, pair};
use super::rail::State;
use super::{RdmaLink, by_cm};
use crate::Endpoint;
use crate::link::DirectLink;
use crate::setup::{Attempt, Role, Session, Setback, Wire, prove};

/// Bounds the time spent on a fabric that drops everything.
const MOST_TRIES: usize = 4;

#[derive(Clone, Copy)]
enum Method {
    RdmaCm,
    ByHand,
}

/// Returns the link, and how it was made.
pub(crate) async fn establish(
    session: &mut Session,
    may_tunnel: bool,
) -> Attempt<(Box<dyn DirectLink>, String)> {
    let allows_cm = session.endpoint.config().rdma.allows_rdma_cm()
        && !matches!(session.stream.wire, Wire::QueuePair(_));
    let offer = |ports: &Vec<(Nic, PortInfo)>| {
        (ports.iter().map(|port| port.1.clone()).collect(), allows_cm)
    };
    let (own, (peers, peer_allows_cm)): (_, (Vec<PortInfo>, bool)) = session
        .trade("use RDMA", active_ports(&session.endpoint), offer)
        .await?;
    let (nics, own): (Vec<Nic>, Vec<PortInfo>) = own.into_iter().unzip();
    let pairs = match session.role {
        Role::Dialer => pair(&own, &peers),
        Role::Acceptor => pair(&peers, &own)
            .into_iter()
            .map(|(peers, own)| (own, peers))
            .collect(),
    };
    let Some(&(first, _)) = pairs.first() else {
        return Err("the two hosts have no ports on the same kind of network".into());
    };
    let peer_timeout = session
        .endpoint
        .config()
        .peer_timeout
        .min(session.peer.peer_timeout);
    let terms = Terms::agree(
        pairs.iter().flat_map(|&(i, j)| [&own[i], &peers[j]]),
        peer_timeout,
    );
    let nics: Vec<Nic> = pairs.iter().map(|&(i, _)| nics[i].clone()).collect();

    let by_cm = (allows_cm && peer_allows_cm).then_some((0, Method::RdmaCm));
    let tries = by_cm
        .into_iter()
        .chain((0..nics.len()).map(|rail| (rail, Method::ByHand)));
    let mut story = Vec::new();
    for (rail, method) in tries.take(MOST_TRIES) {
        session.stream.renew_deadline();
        let how = match method {
            Method::RdmaCm => format!("{} by rdma_cm", nics[rail]),
            Method::ByHand => format!("{} by hand", nics[rail]),
        };
        let attempt = async {
            let mut link = new_link(session, &nics, terms).await?;
            link.rails[rail].epoch = 1;
            match method {
                Method::RdmaCm => {
                    by_cm::connect(session, &mut link.rails[rail], &own[first], terms).await?
                }
                Method::ByHand => connect_by_hand(session, &mut link, rail).await?,
            }
            link.rails[rail].start_probing();
            prove(session, &mut link).await.map(|()| link)
        };
        match attempt.await {
            Ok(mut link) => {
                link.may_tunnel = may_tunnel;
                for rail in link.rails.iter_mut().filter(|rail| !rail.is_up()) {
                    rail.state = State::Down(Some(Instant::now()));
                }
                story.push(how);
                return Ok((Box::new(link), story.join(", then ")));
            }
            Err(Setback::Unusable(why)) => story.push(format!("{how} failed ({why})")),
            Err(fatal) => return Err(fatal),
        }
    }
    Err(Setback::Unusable(story.join(", then ")))
}

pub(super) fn active_ports(endpoint: &Endpoint) -> Result<Vec<(Nic, PortInfo)>, String> {
    let (mut ports, mut problems) = (Vec::new(), Vec::new());
    for nic in &endpoint.nics().map_err(|setback| setback.to_string())?.0 {
        match nic.describe() {
            Ok(info) => ports.push((nic.clone(), info)),
            Err(trouble) => problems.push(format!("{nic}: {trouble}")),
        }
    }
    if ports.is_empty() {
        Err(problems.join(", "))
    } else {
        Ok(ports)
    }
}

async fn new_link(session: &Session, nics: &[Nic], terms: Terms) -> Attempt<RdmaLink> {
    let made = || -> Result<_, Trouble> {
        let link = RdmaLink::new(nics, session.role, terms)?;
        let region = &link.noticeboard.region;
        let shared = (
            region.as_ptr() as u64,
            link.keys(region, |keys| keys.rkey())?,
        );
        Ok((link, shared))
    };
    let ((mut link, _), (address, rkeys)) = session
        .trade("register its buffers", made(), |made| made.1)
        .await?;
    for (rail, rkey) in link.rails.iter_mut().zip(rkeys) {
        rail.peers_noticeboard = RemoteAddress { address, rkey };
    }
    Ok(link)
}

async fn connect_by_hand(session: &Session, link: &mut RdmaLink, rail: usize) -> Attempt<()> {
    let (rail, terms) = (&mut link.rails[rail], link.terms);
    let (_, remote) = session
        .trade("make a queue pair", rail.open(terms), |own| *own)
        .await?;
    session
        .step("connect a queue pair", rail.connect(remote, terms))
        .await
}
