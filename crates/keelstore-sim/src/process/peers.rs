//! The other nodes and the other deployment, as one process sees them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use keelstore_catalog::RemoteServer;
use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::{Engine, PeerReply, Peers, RemoteServers};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Process;
use crate::run::reach;
use crate::{Call, Rare, Sim};

const SERVER_WAIT_MAX: Duration = Duration::from_secs(10);

type Listener = (Arc<Process>, Arc<Engine>);

fn listener(process: &Weak<Process>) -> Option<Listener> {
    let process = process.upgrade().filter(|process| !process.is_dead())?;
    let engine = process.engine.get()?.upgrade()?;
    Some((process, engine))
}

fn refused() -> Error {
    Error::unavailable("the connection was refused")
}

impl Sim {
    /// Connects to the process that currently listens at `address`.
    pub(crate) fn dial(&self, address: &str) -> Result<Listener> {
        self.addresses.lock().get(address).and_then(listener).ok_or_else(refused)
    }

    /// Connects to a random live process, as a load balancer would. A process that has a successor
    /// is left out, because it has lost its port.
    fn dial_any(&self) -> Result<Listener> {
        let all = self.processes.lock().iter().filter_map(listener).collect::<Vec<_>>();
        let by_name: BTreeMap<_, _> = all.into_iter().map(|it| (it.0.name.clone(), it)).collect();
        let all = by_name.into_values();
        self.random.lock().choice(all).ok_or_else(refused)
    }
}

impl Process {
    pub(crate) fn has_its_address(&self) -> bool {
        self.name.is_none()
            || self.sim.addresses.lock().values().any(|listener| listener.ptr_eq(&self.this))
    }

    /// Waits until `other` is reachable. As with TCP, a message sent during a network partition
    /// arrives once the partition has healed.
    async fn get_through_to(&self, other: &Self) {
        let is_hidden = |from: &Self, to: &Self| from.cut().is_some_and(|cut| cut.hides(to.id));
        while is_hidden(self, other) || is_hidden(other, self) {
            reach(Rare::MessageHeldByAPartition);
            sleep(Duration::from_millis(500)).await;
        }
        other.running().await;
    }

    /// Sends one request to another process. `answer` runs in that process, and dies with it.
    async fn exchange<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        call: Call,
        about: impl Debug + Send + 'static,
        dial: impl FnOnce(&Sim) -> Result<Listener> + Send + 'static,
        answer: impl FnOnce(Arc<Engine>) -> F + Send + 'static,
    ) -> Result<T> {
        let this = self.this();
        let send = move |sim: &Sim| {
            let ((peer, engine), (reply, answered)) = (dial(sim)?, oneshot::channel());
            let listener = peer.clone();
            let mut answers = listener.answers.lock();
            while answers.try_join_next().is_some() {}
            answers.spawn(async move {
                this.get_through_to(&peer).await;
                let answer = answer(engine).await;
                peer.running().await;
                peer.get_through_to(&this).await;
                let _ = reply.send(answer);
            });
            Ok(answered)
        };
        let answer = self.call(call, ErrorKind::Unavailable, about, send).await?.await;
        self.running().await;
        answer.unwrap_or_else(|_| Err(Error::unavailable("the connection was reset")))
    }
}

#[async_trait]
impl Peers for Process {
    async fn ask(&self, address: &str, request: Vec<u8>) -> Result<PeerReply> {
        let about = format!("{address} {}", String::from_utf8_lossy(&request));
        let address = address.to_owned();
        let answer = async move |engine: Arc<Engine>| Ok(engine.serve_peer(&request).await);
        self.exchange(Call::AskPeer, about, move |sim| sim.dial(&address), answer).await
    }
}

#[async_trait]
impl RemoteServers for Process {
    async fn ask(&self, _: &RemoteServer, request: Vec<u8>) -> Result<Bytes> {
        let about = String::from_utf8_lossy(&request[16..request.len() - 8]).into_owned();
        let dial = |sim: &Sim| sim.upstream.as_ref().expect("it is a follower").dial_any();
        let answer =
            async move |engine: Arc<Engine>| engine.serve_replication(&request, |_| Ok(())).await;
        let answer =
            timeout(SERVER_WAIT_MAX, self.exchange(Call::AskServer, about, dial, answer)).await;
        answer.unwrap_or_else(|_| Err(Error::unavailable("it does not answer")))
    }
}
