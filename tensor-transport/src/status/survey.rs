//! Finding the groups, and asking each of their ranks. The asking goes over sockets of its own, so
//! it needs nothing of the job but each node's background thread.

use std::io;
use std::time::{Duration, Instant};

use cm_endpoint::inquiry::{Inquiry, Reply, endpoints_on_this_host};
use cm_endpoint::{Config, Endpoint, Error as Cause, Incarnation};
use foldhash::{HashMap, HashSet};
use serde::de::DeserializeOwned;

use super::{Status, assess};
use crate::inspection::{Account, Finding, Question, Roster};
use crate::{Node, Peer, Result};

/// What [`of_host`] has found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// Every group that has a rank on this host. Those of one job are together, oldest first.
    pub groups: Vec<Status>,
    /// The processes here that do not answer and are in none of those groups, with their ids.
    pub silent: Vec<Option<u32>>,
    /// How many processes here hold another key.
    pub with_another_key: usize,
    /// How many run a release that speaks another protocol.
    pub of_another_release: usize,
}

/// Reports on the groups that have a rank on this host and the key of `config`, whatever their job
/// ids. Each rank has `timeout` to answer.
///
/// # Errors
/// If `/proc` is not there, or the process is out of descriptors.
pub fn of_host(config: Config, timeout: Duration) -> Result<Survey> {
    let (endpoint, local) = (Endpoint::new(config)?, endpoints_on_this_host()?);
    let inquiries = Vec::from_iter(local.iter().map(|&endpoint| Inquiry {
        endpoint,
        address: None,
        question: encode(&Question::Rosters),
    }));
    let (mut survey, mut silent) = (Survey::default(), HashMap::default());
    let (mut rosters, mut seen) = (Vec::new(), HashSet::default());
    for (&node, reply) in local.iter().zip(endpoint.inquire(&inquiries, timeout)?) {
        match &reply.answer {
            Ok(_) => {
                let own = decode::<Vec<Roster>>(&reply).unwrap_or_default();
                let job = own.first().and_then(first_member);
                let new = own.into_iter();
                let new = new.filter(|it| seen.insert((it.id, first_member(it))));
                rosters.extend(new.map(|it| (job, it)));
            }
            Err(Cause::NotAMember) => survey.with_another_key += 1,
            Err(Cause::Version { .. }) => survey.of_another_release += 1,
            Err(cause) if shows_absence(cause) => {}
            Err(_) => drop(silent.insert(node, reply.process)),
        }
    }
    rosters.sort_by_key(|&(job, _)| job);
    let rosters = Vec::from_iter(rosters.into_iter().map(|(_, roster)| roster));
    let members = rosters.iter().flat_map(|it| &it.members);
    let members = HashSet::from_iter(members.map(|it| it.peer.incarnation()));
    let strangers = silent.iter().filter(|(node, _)| !members.contains(node));
    survey.silent = strangers.map(|(_, &process)| process).collect();
    survey.silent.sort_unstable();
    let asker = Asker {
        endpoint: &endpoint,
        own: None,
        local,
        silent,
    };
    survey.groups = asker.report_on(rosters, timeout)?;
    Ok(survey)
}

impl Node {
    /// Reports on each group that this node is in, oldest first, and gives each rank `timeout` to
    /// answer. A group that has failed is left out once a newer one has been made.
    ///
    /// # Errors
    /// If the process is out of descriptors, and in a forked child.
    pub fn status(&self, timeout: Duration) -> Result<Vec<Status>> {
        drop(self.driver().lock()?);
        of_rosters(self, self.driver().rosters(), timeout)
    }
}

pub(crate) fn of_rosters(
    node: &Node,
    rosters: Vec<Roster>,
    timeout: Duration,
) -> Result<Vec<Status>> {
    let asker = Asker {
        endpoint: &node.driver().endpoint,
        own: Some(node),
        // Without `/proc`, this host's ranks are asked at their addresses too.
        local: endpoints_on_this_host().unwrap_or_default(),
        silent: HashMap::default(),
    };
    asker.report_on(rosters, timeout)
}

struct Asker<'a> {
    endpoint: &'a Endpoint,
    own: Option<&'a Node>,
    local: Vec<Incarnation>,
    /// Those that have had their time to answer already, with their processes.
    silent: HashMap<Incarnation, Option<u32>>,
}

impl Asker<'_> {
    fn report_on(&self, rosters: Vec<Roster>, timeout: Duration) -> Result<Vec<Status>> {
        // Each node is asked once, about all its communicators.
        let mut ids_of = HashMap::<Peer, Vec<u64>>::default();
        for roster in &rosters {
            for member in &roster.members {
                ids_of.entry(member.peer).or_default().push(roster.id);
            }
        }
        let since = Instant::now();
        let mut findings = self.ask(ids_of, timeout)?;
        let report = |roster: Roster| {
            let own = roster.members.iter().map(|member| {
                let found = findings.remove(&(member.peer, roster.id));
                let process = self.silent.get(&member.peer.incarnation());
                found.unwrap_or(Finding::Silence(process.copied().flatten()))
            });
            let own = own.collect();
            assess(roster, own, since)
        };
        Ok(rosters.into_iter().map(report).collect())
    }

    /// It has no finding for a node that cannot be asked, or whose answer makes no sense.
    fn ask(
        &self,
        mut ids_of: HashMap<Peer, Vec<u64>>,
        timeout: Duration,
    ) -> Result<HashMap<(Peer, u64), Finding>> {
        let mut findings = HashMap::default();
        let mut note = |peer, ids: &[u64], found: Vec<Finding>| {
            findings.extend(ids.iter().map(|&id| (peer, id)).zip(found));
        };
        if let Some(node) = self.own
            && let Some(ids) = ids_of.remove(&node.peer())
        {
            let accounts = node.driver().accounts(&ids);
            note(node.peer(), &ids, findings_in(accounts, Instant::now()));
        }
        let inquiries = (ids_of.iter()).filter_map(|it| Some((it, self.inquiry(*it.0, it.1)?)));
        let (asked, inquiries): (Vec<_>, Vec<_>) = inquiries.unzip();
        let replies = self.endpoint.inquire(&inquiries, timeout)?;
        for ((&peer, ids), reply) in asked.into_iter().zip(replies) {
            let found = match &reply.answer {
                Ok(_) => findings_in(decode(&reply).unwrap_or_default(), reply.at),
                Err(cause) => Vec::from_iter(ids.iter().map(|_| match shows_absence(cause) {
                    true => Finding::Gone,
                    false => Finding::Silence(reply.process),
                })),
            };
            note(peer, ids, found);
        }
        Ok(findings)
    }

    fn inquiry(&self, peer: Peer, ids: &[u64]) -> Option<Inquiry> {
        let endpoint = peer.incarnation();
        let address = match self.local.contains(&endpoint) {
            true => None,
            false => Some(peer.address()?),
        };
        (!self.silent.contains_key(&endpoint)).then(|| Inquiry {
            endpoint,
            address,
            question: encode(&Question::Accounts(ids.into())),
        })
    }
}

/// With its id, this tells a communicator from those of other jobs.
fn first_member(roster: &Roster) -> Option<Incarnation> {
    roster.members.first().map(|it| it.peer.incarnation())
}

fn findings_in(accounts: Vec<Option<Account>>, at: Instant) -> Vec<Finding> {
    let finding =
        |it: Option<Account>| it.map_or(Finding::Left, |it| Finding::Answer(it.into(), at));
    accounts.into_iter().map(finding).collect()
}

/// Whether nothing listens where the node did, or something else does.
fn shows_absence(cause: &Cause) -> bool {
    match cause {
        Cause::Unreachable { cause, .. } => cause.kind() == io::ErrorKind::ConnectionRefused,
        Cause::Closed | Cause::Restarted | Cause::NotAMember => true,
        Cause::Protocol(_) | Cause::Version { .. } => true,
        _ => false,
    }
}

fn encode(question: &Question) -> Vec<u8> {
    postcard::to_stdvec(question).expect("a question always serializes")
}

fn decode<T: DeserializeOwned>(reply: &Reply) -> Option<T> {
    postcard::from_bytes(reply.answer.as_ref().ok()?).ok()
}
