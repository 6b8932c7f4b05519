//! Computes the next placement from the current one and the states of the nodes.
//!
//! - A shard's replicas are on distinct nodes.
//! - For each table, the replica counts of any two nodes differ by at most one.
//! - Within that, replicas go where they even out the nodes' total sizes.
//! - A replica moves only to restore that balance, and one that is not loaded yet moves first.
//! - A replica is dropped only once all those that stay are serving.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use keelstore_catalog::{Placement, ReplicaAssignment, ShardSet};
use keelstore_core::{Error, Result, ShardId, SourceId, TableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Live,
    /// The node is not responding, but may be restarting. It keeps the shards that another node
    /// also serves.
    Silent,
    Gone,
}

/// A shard up to this size counts as one, so that small tables are spread by their number.
const UNIT_BYTES: u64 = 64 << 20;

/// A table's shards. While their number changes, a table has two such sets.
#[derive(Clone, Copy)]
pub(crate) struct PlacedShards {
    pub table: TableId,
    pub shards: ShardSet,
    pub replicas: usize,
    /// The size of one shard.
    pub bytes: u64,
}

/// The tables and sources to place, and the nodes to place them on.
pub(crate) struct PlacementInput<'a> {
    /// Sorted by table and by shard.
    pub tables: Vec<PlacedShards>,
    pub sources: Vec<SourceId>,
    pub nodes: BTreeMap<String, Liveness>,
    pub serves: &'a dyn Fn(&str, TableId, ShardId) -> bool,
}

impl PlacementInput<'_> {
    fn liveness(&self, node: &str) -> Liveness {
        self.nodes.get(node).copied().unwrap_or(Liveness::Gone)
    }
}

/// For each node that can take replicas, the number of its replicas that are not leaving, or their
/// total weight.
type Loads = BTreeMap<String, usize>;

/// One table's placement, while it is being planned.
struct Table<'a> {
    id: TableId,
    first_shard: u32,
    /// The size of a replica in units. It is a power of two, so that a growing table seldom moves others.
    weight: usize,
    replicas: usize,
    shards: Vec<Vec<ReplicaAssignment>>,
    loads: Loads,
    input: &'a PlacementInput<'a>,
}

fn staying(assignments: &[ReplicaAssignment]) -> impl Iterator<Item = &String> {
    assignments
        .iter()
        .filter(|assignment| !assignment.is_leaving)
        .map(|assignment| &assignment.node)
}

fn holds(assignments: &[ReplicaAssignment], node: &str) -> bool {
    assignments.iter().any(|assignment| assignment.node == node)
}

/// Returns the most and the least loaded node, if a move would bring their loads closer. `tie`
/// decides between equal loads.
fn uneven(loads: &Loads, tie: &Loads) -> Option<(String, String)> {
    let key = |(node, load): &(&String, &usize)| (**load, tie[*node]);
    let (from, to) = (loads.iter().max_by_key(key)?, loads.iter().min_by_key(key)?);
    (*from.1 > to.1 + 1).then(|| (from.0.clone(), to.0.clone()))
}

impl Table<'_> {
    fn shard_id(&self, shard: usize) -> ShardId {
        ShardId(self.first_shard + shard as u32)
    }

    fn serves(&self, node: &str, shard: usize) -> bool {
        (self.input.serves)(node, self.id, self.shard_id(shard))
    }

    fn count(&mut self, node: &str, change: isize, totals: &mut Loads) {
        if let (Some(count), Some(total)) = (self.loads.get_mut(node), totals.get_mut(node)) {
            *count = count.strict_add_signed(change);
            *total = total.strict_add_signed(change * self.weight as isize);
        }
    }

    fn stay(&mut self, shard: usize, node: &str, totals: &mut Loads) {
        match self.shards[shard].iter_mut().find(|assignment| assignment.node == node) {
            Some(assignment) => assignment.is_leaving = false,
            None => self.shards[shard]
                .push(ReplicaAssignment { node: node.to_owned(), is_leaving: false }),
        }
        self.count(node, 1, totals);
    }

    fn leave(&mut self, shard: usize, node: &str, totals: &mut Loads) {
        let assignment = self.shards[shard].iter_mut().find(|assignment| assignment.node == node);
        assignment.expect("it was staying").is_leaving = true;
        self.count(node, -1, totals);
    }

    /// Adds or removes replicas until each shard has the wanted number, or no node is left.
    fn fill(&mut self, totals: &mut Loads) {
        for shard in 0..self.shards.len() {
            while staying(&self.shards[shard]).count() > self.replicas {
                let worst = staying(&self.shards[shard]).max_by_key(|node| {
                    (!self.serves(node, shard), self.loads.get(*node), totals.get(*node))
                });
                self.leave(shard, &worst.expect("there are some").clone(), totals);
            }
            while staying(&self.shards[shard]).count() < self.replicas {
                let assignments = &self.shards[shard];
                let free =
                    self.loads.iter().filter(|(node, _)| !staying(assignments).any(|n| n == *node));
                let best = free
                    .min_by_key(|(node, load)| (!holds(assignments, node), **load, totals[*node]));
                let Some((node, _)) = best else { break };
                self.stay(shard, &node.clone(), totals);
            }
        }
    }

    /// Returns the cost and the index of the shard that is cheapest to move. `from` must have more
    /// replicas than `to`.
    fn cheapest(&self, from: &str, to: &str) -> Option<(u8, usize)> {
        let stays_on =
            |assignments: &[ReplicaAssignment], node: &str| staying(assignments).any(|n| n == node);
        let shards = self.shards.iter().enumerate();
        let movable = shards
            .filter(|(_, assignments)| stays_on(assignments, from) && !stays_on(assignments, to));
        let cost = |(shard, assignments): (usize, &Vec<ReplicaAssignment>)| {
            (u8::from(!holds(assignments, to)) + u8::from(self.serves(from, shard)), shard)
        };
        movable.map(cost).min()
    }

    fn move_one(&mut self, from: &str, to: &str, totals: &mut Loads) {
        let (_, shard) = self.cheapest(from, to).expect("one has more than the other");
        self.leave(shard, from, totals);
        self.stay(shard, to, totals);
    }

    fn drop_replaced(&mut self, before: &Placement) {
        for shard in 0..self.shards.len() {
            let serving = staying(&self.shards[shard]).filter(|node| self.serves(node, shard));
            let is_replaced = serving.count() >= self.replicas;
            let before = before.assignments(self.id, self.shard_id(shard));
            self.shards[shard].retain(|h| !h.is_leaving || !is_replaced && holds(before, &h.node));
        }
    }
}

/// Computes the next placement. The result keeps the revision of `before`.
pub(crate) fn plan(before: &Placement, input: &PlacementInput) -> Placement {
    let mut draining = before.draining.clone();
    draining.retain(|node| input.nodes.contains_key(node));
    let live = || input.nodes.keys().filter(|node| input.liveness(node) == Liveness::Live);
    // If every live node is draining, use them anyway: serving matters more than draining.
    let is_all_draining = live().all(|node| draining.contains(node));
    let targets = live().filter(|node| is_all_draining || !draining.contains(*node));
    let none: Loads = targets.map(|node| (node.clone(), 0)).collect();

    let (mut totals, mut tables) = (none.clone(), Vec::new());
    for &PlacedShards { table: id, shards, replicas, bytes } in &input.tables {
        let (first_shard, weight) =
            (shards.first, bytes.div_ceil(UNIT_BYTES).next_power_of_two() as usize);
        let mut table = Table {
            id,
            first_shard,
            weight,
            replicas,
            shards: Vec::new(),
            loads: none.clone(),
            input,
        };
        for mut assignments in shards.ids().map(|shard| before.assignments(id, shard).to_vec()) {
            assignments.retain(|assignment| input.liveness(&assignment.node) != Liveness::Gone);
            let is_unserved = assignments.iter().all(|h| input.liveness(&h.node) != Liveness::Live);
            for assignment in &mut assignments {
                assignment.is_leaving |= is_unserved || draining.contains(&assignment.node);
            }
            staying(&assignments).for_each(|node| table.count(node, 1, &mut totals));
            table.shards.push(assignments);
        }
        tables.push(table);
    }
    for table in &mut tables {
        table.fill(&mut totals);
        while let Some((from, to)) = uneven(&table.loads, &totals) {
            table.move_one(&from, &to, &mut totals);
        }
    }
    while let Some((from, to)) = uneven(&totals, &none) {
        // A move must narrow the gap by enough to be worth its bytes.
        let gap = totals[&from] - totals[&to];
        let helps = |table: &&mut Table| {
            table.loads[&from] > table.loads[&to] && table.weight + table.weight / 4 < gap
        };
        let cost = |table: &&mut Table| {
            (gap.abs_diff(2 * table.weight), table.cheapest(&from, &to), Reverse(table.id))
        };
        let Some(table) = tables.iter_mut().filter(helps).min_by_key(cost) else { break };
        table.move_one(&from, &to, &mut totals);
    }
    let sources = place_sources(before, input, none);
    let mut next =
        Placement { revision: before.revision, sources, draining, ..Placement::default() };
    for mut table in tables {
        table.drop_replaced(before);
        for (shard, assignments) in (table.first_shard..).map(ShardId).zip(table.shards) {
            next.assign(table.id, shard, assignments);
        }
    }
    next
}

fn place_sources(
    before: &Placement,
    input: &PlacementInput,
    mut loads: Loads,
) -> BTreeMap<SourceId, String> {
    let mut sources = before.sources.clone();
    sources.retain(|source, node| input.sources.contains(source) && loads.contains_key(node));
    let count = |loads: &mut Loads, node: &String, change| {
        loads.entry(node.clone()).and_modify(|load| *load = load.strict_add_signed(change));
    };
    sources.values().for_each(|node| count(&mut loads, node, 1));
    for source in &input.sources {
        let emptiest = loads.iter().min_by_key(|(_, load)| **load).map(|(node, _)| node.clone());
        if let Some(node) = emptiest.filter(|_| !sources.contains_key(source)) {
            count(&mut loads, &node, 1);
            sources.insert(*source, node);
        }
    }
    while let Some((from, to)) = uneven(&loads, &loads) {
        count(&mut loads, &from, -1);
        count(&mut loads, &to, 1);
        *sources.values_mut().rfind(|node| **node == from).expect("it has some") = to;
    }
    sources
}

/// The moves that `after` starts, or still waits for.
pub(crate) fn moves(
    before: &Placement,
    after: &Placement,
    input: &PlacementInput,
) -> Vec<ReplicaMove> {
    let mut moves = Vec::new();
    for &PlacedShards { table, shards, .. } in &input.tables {
        for (number, shard) in (0..).zip(shards.ids()) {
            let assignments = after.assignments(table, shard);
            let old = before.assignments(table, shard).iter().map(|assignment| &assignment.node);
            let mut from =
                old.filter(|node| !staying(assignments).any(|stays| stays == *node)).cloned();
            let is_loading = |node: &&String| {
                input.liveness(node) == Liveness::Live && !(input.serves)(node, table, shard)
            };
            let mut to = staying(assignments).filter(is_loading).cloned();
            while let (from @ Some(_), to) | (from, to @ Some(_)) = (from.next(), to.next()) {
                moves.push(ReplicaMove { table, shard: ShardId(number), from, to });
            }
        }
    }
    moves
}

/// A replica that is being moved. `from` is `None` if it is only added, and `to` is `None` if it is
/// only dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaMove {
    pub table: TableId,
    pub shard: ShardId,
    pub from: Option<String>,
    pub to: Option<String>,
}

/// Starts or stops draining a node. A node may drain only if enough others are left for every
/// replica.
pub(crate) fn set_draining(
    placement: &mut Placement,
    node: &str,
    drains: bool,
    input: &PlacementInput,
) -> Result<()> {
    if !input.nodes.contains_key(node) {
        return Err(Error::not_found("node", node));
    } else if !drains {
        placement.draining.remove(node);
        return Ok(());
    }
    placement.draining.insert(node.to_owned());
    let is_left = |(name, liveness): &(&String, &Liveness)| {
        **liveness == Liveness::Live && !placement.draining.contains(*name)
    };
    let left = input.nodes.iter().filter(is_left).count();
    let needed = input.tables.iter().map(|it| it.replicas).max().unwrap_or(1);
    if left < needed {
        return Err(Error::invalid(format!(
            "draining node {node:?} would leave {left} of the {needed} nodes that are needed; \
                 add a node, or lower replicas"
        )));
    }
    Ok(())
}
