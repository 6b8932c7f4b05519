//! The memory that one statement's operators hold on this node, and the roles' limits that it counts against.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What the statements of one role may hold together.
#[derive(Clone, Debug)]
pub(crate) struct RoleMemory {
    pub role: String,
    pub limit: u64,
    pub used: Arc<AtomicU64>,
}

#[derive(Debug, Default)]
pub(crate) struct MemoryAccount {
    used: AtomicU64,
    peak: AtomicU64,
    roles: Vec<RoleMemory>,
}

impl MemoryAccount {
    pub fn new(roles: Vec<RoleMemory>) -> Self {
        Self { roles, ..Self::default() }
    }

    pub fn grow(&self, bytes: u64) {
        self.peak.fetch_max(self.used.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        self.roles.iter().for_each(|role| _ = role.used.fetch_add(bytes, Relaxed));
    }

    pub fn shrink(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
        self.roles.iter().for_each(|role| _ = role.used.fetch_sub(bytes, Relaxed));
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    pub fn limit(&self) -> u64 {
        self.roles.iter().map(|role| role.limit).min().unwrap_or(u64::MAX)
    }

    /// A role that does not have this much left.
    pub fn lacking(&self, bytes: u64) -> Option<&RoleMemory> {
        self.roles.iter().find(|role| role.used.load(Relaxed).saturating_add(bytes) > role.limit)
    }
}
