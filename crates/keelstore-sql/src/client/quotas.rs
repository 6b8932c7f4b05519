//! Keeps each role, together with its members, within its limits on this node.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use keelstore_catalog::User;
use keelstore_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::Client;
use crate::common::memory_account::{MemoryAccount, RoleMemory};

const WAIT_MAX: Duration = Duration::from_secs(30);
const WAITING_MAX: usize = 100;

/// What each limited role is using, by its id.
#[derive(Default)]
pub(crate) struct Quotas(Mutex<HashMap<u64, Usage>>);

#[derive(Default)]
struct Usage {
    queue: Option<Arc<Queue>>,
    memory: Arc<AtomicU64>,
}

struct Queue {
    role: String,
    limit: u32,
    turns: Arc<Semaphore>,
    /// Each waiting statement holds a reference.
    waiting: Arc<()>,
}

/// The limits of all the roles that a client is in.
#[derive(Default)]
pub(super) struct Quota {
    /// In the order of the roles' names, so that no two statements wait for each other.
    queues: Vec<Arc<Queue>>,
    memory: Vec<RoleMemory>,
    /// The shortest, with its role.
    pub timeout: Option<(Duration, String)>,
}

/// The right to run a statement. A connection needs one, however many cursors it has open.
pub(crate) struct Turn {
    _permits: Vec<OwnedSemaphorePermit>,
}

impl Quotas {
    pub(super) fn of(&self, mut roles: Vec<(&String, &User)>) -> Quota {
        roles.retain(|(_, user)| user.limits != Default::default());
        roles.sort_by_key(|it| it.0);
        roles.dedup_by_key(|it| it.0);
        let mut quota = Quota::default();
        for (name, User { id, limits, .. }) in roles {
            let mut all = self.0.lock();
            let usage = all.entry(*id).or_default();
            if let Some(limit) = limits.statements {
                usage.queue.take_if(|queue| queue.limit != limit);
                let turns = Arc::new(Semaphore::new(limit as usize));
                let new =
                    || Queue { role: name.clone(), limit, turns, waiting: Arc::default() }.into();
                quota.queues.push(usage.queue.get_or_insert_with(new).clone());
            }
            let memory =
                |limit| RoleMemory { role: name.clone(), limit, used: usage.memory.clone() };
            quota.memory.extend(limits.memory_bytes.map(memory));
            let own = limits.timeout.map(|limit| (limit, name.clone()));
            quota.timeout = quota.timeout.into_iter().chain(own).min();
        }
        quota
    }
}

impl Quota {
    pub fn memory_account(&self) -> MemoryAccount {
        MemoryAccount::new(self.memory.clone())
    }
}

impl Queue {
    async fn wait(&self) -> Result<OwnedSemaphorePermit> {
        let refusal = |cause: String| {
            let (role, limit) = (&self.role, self.limit);
            Error::new(
                ErrorKind::Busy,
                format!("role {role:?} has max_statements = {limit}, and {cause}"),
            )
        };
        let place = self.waiting.clone();
        if Arc::strong_count(&place) > WAITING_MAX + 1 {
            return Err(refusal(format!("{WAITING_MAX} more are waiting")));
        }
        let permit = timeout(WAIT_MAX, self.turns.clone().acquire_owned()).await;
        let too_long =
            || refusal(format!("this one has waited for {} seconds", WAIT_MAX.as_secs()));
        permit.ok().and_then(Result::ok).ok_or_else(too_long)
    }
}

impl Client {
    /// Returns `Some(None)` if the client needs no turn, and `None` if it would have to wait.
    pub(crate) fn try_turn(&self) -> Option<Option<Arc<Turn>>> {
        let standing = self.standing();
        if standing.quota.queues.is_empty() {
            return Some(None);
        } else if let Some(held) = self.turn.lock().upgrade() {
            return Some(Some(held));
        }
        let permits =
            standing.quota.queues.iter().map(|it| it.turns.clone().try_acquire_owned().ok());
        Some(Some(self.hold(permits.collect::<Option<_>>()?)))
    }

    pub(crate) async fn wait_for_turn(&self) -> Result<Option<Arc<Turn>>> {
        if let Some(turn) = self.try_turn() {
            return Ok(turn);
        }
        let mut permits = Vec::new();
        for queue in &self.standing().quota.queues {
            permits.push(queue.wait().await?);
        }
        Ok(Some(self.hold(permits)))
    }

    fn hold(&self, permits: Vec<OwnedSemaphorePermit>) -> Arc<Turn> {
        let turn = Arc::new(Turn { _permits: permits });
        *self.turn.lock() = Arc::downgrade(&turn);
        turn
    }
}
