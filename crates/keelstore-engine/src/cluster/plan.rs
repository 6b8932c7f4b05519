//! The next placement, as a function of the last one and of the nodes' states.
//!
//! - A shard's replicas are on distinct nodes.
//! - Each table's replicas, and all tables' together, are spread to within one.
//! - A replica moves only to make that so, and one that has not been loaded yet moves first.
//! - A replica is dropped only once all those that stay are serving.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use keelstore_core::{ShardId, SourceId, TableId};

use super::{Holder, Move, Placement};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Live,
    /// It may be restarting, so it keeps what another node also serves.
    Silent,
    Gone,
}

/// What is to be placed, and on what.
pub(crate) struct Demand<'a> {
    /// Each with its numbers of shards and of replicas.
    pub tables: Vec<(TableId, usize, usize)>,
    pub sources: Vec<SourceId>,
    pub nodes: BTreeMap<String, Liveness>,
    pub serves: &'a dyn Fn(&str, TableId, ShardId) -> bool,
}

impl Demand<'_> {
    fn liveness(&self, node: &str) -> Liveness {
        self.nodes.get(node).copied().unwrap_or(Liveness::Gone)
    }
}

/// How many replicas stay on each node that can take some.
type Loads = BTreeMap<String, usize>;

/// One table's placement, while it is worked on.
struct Table<'a> {
    id: TableId,
    replicas: usize,
    shards: Vec<Vec<Holder>>,
    loads: Loads,
    demand: &'a Demand<'a>,
}

fn staying(holders: &[Holder]) -> impl Iterator<Item = &String> {
    holders.iter().filter(|holder| !holder.is_leaving).map(|holder| &holder.node)
}

fn holds(holders: &[Holder], node: &str) -> bool {
    holders.iter().any(|holder| holder.node == node)
}

/// The fullest node and the emptiest, if a move would bring them closer. `tie` chooses among
/// equals.
fn uneven(loads: &Loads, tie: &Loads) -> Option<(String, String)> {
    let key = |(node, load): &(&String, &usize)| (**load, tie[*node]);
    let (from, to) = (loads.iter().max_by_key(key)?, loads.iter().min_by_key(key)?);
    (*from.1 > to.1 + 1).then(|| (from.0.clone(), to.0.clone()))
}

impl Table<'_> {
    fn serves(&self, node: &str, shard: usize) -> bool {
        (self.demand.serves)(node, self.id, ShardId(shard as u32))
    }

    fn count(&mut self, node: &str, change: isize, totals: &mut Loads) {
        for load in [self.loads.get_mut(node), totals.get_mut(node)].into_iter().flatten() {
            *load = load.strict_add_signed(change);
        }
    }

    fn stay(&mut self, shard: usize, node: &str, totals: &mut Loads) {
        match self.shards[shard].iter_mut().find(|holder| holder.node == node) {
            Some(holder) => holder.is_leaving = false,
            None => self.shards[shard].push(Holder { node: node.to_owned(), is_leaving: false }),
        }
        self.count(node, 1, totals);
    }

    fn leave(&mut self, shard: usize, node: &str, totals: &mut Loads) {
        let holder = self.shards[shard].iter_mut().find(|holder| holder.node == node);
        holder.expect("it was staying").is_leaving = true;
        self.count(node, -1, totals);
    }

    /// Gives each shard its number of replicas, as far as there are nodes.
    fn fill(&mut self, totals: &mut Loads) {
        for shard in 0..self.shards.len() {
            while staying(&self.shards[shard]).count() > self.replicas {
                let worst = staying(&self.shards[shard]).max_by_key(|node| {
                    (!self.serves(node, shard), self.loads.get(*node), totals.get(*node))
                });
                self.leave(shard, &worst.expect("there are some").clone(), totals);
            }
            while staying(&self.shards[shard]).count() < self.replicas {
                let holders = &self.shards[shard];
                let free =
                    self.loads.iter().filter(|(node, _)| !staying(holders).any(|n| n == *node));
                let best =
                    free.min_by_key(|(node, load)| (!holds(holders, node), **load, totals[*node]));
                let Some((node, _)) = best else { break };
                self.stay(shard, &node.clone(), totals);
            }
        }
    }

    /// The shard that is cheapest to move, with its cost. `from` must have more than `to`.
    fn cheapest(&self, from: &str, to: &str) -> Option<(u8, usize)> {
        let stays_on = |holders: &[Holder], node: &str| staying(holders).any(|n| n == node);
        let shards = self.shards.iter().enumerate();
        let movable =
            shards.filter(|(_, holders)| stays_on(holders, from) && !stays_on(holders, to));
        let cost = |(shard, holders): (usize, &Vec<Holder>)| {
            (u8::from(!holds(holders, to)) + u8::from(self.serves(from, shard)), shard)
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
            let before = before.holders(self.id, ShardId(shard as u32));
            self.shards[shard].retain(|h| !h.is_leaving || !is_replaced && holds(before, &h.node));
        }
    }
}

/// It has the revision of `before`.
pub(crate) fn plan(before: &Placement, demand: &Demand) -> Placement {
    let mut draining = before.draining.clone();
    draining.retain(|node| demand.nodes.contains_key(node));
    let live = || demand.nodes.keys().filter(|node| demand.liveness(node) == Liveness::Live);
    // Serving comes before draining.
    let is_all_draining = live().all(|node| draining.contains(node));
    let targets = live().filter(|node| is_all_draining || !draining.contains(*node));
    let none: Loads = targets.map(|node| (node.clone(), 0)).collect();

    let (mut totals, mut tables) = (none.clone(), Vec::new());
    for &(id, shards, replicas) in &demand.tables {
        let shards = before.tables.get(&id).cloned().unwrap_or_else(|| vec![Vec::new(); shards]);
        let mut table = Table { id, replicas, shards: Vec::new(), loads: none.clone(), demand };
        for mut holders in shards {
            holders.retain(|holder| demand.liveness(&holder.node) != Liveness::Gone);
            let is_unserved = holders.iter().all(|h| demand.liveness(&h.node) != Liveness::Live);
            for holder in &mut holders {
                holder.is_leaving |= is_unserved || draining.contains(&holder.node);
            }
            staying(&holders).for_each(|node| table.count(node, 1, &mut totals));
            table.shards.push(holders);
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
        let fuller = tables.iter_mut().filter(|table| table.loads[&from] > table.loads[&to]);
        let table = fuller.min_by_key(|table| (table.cheapest(&from, &to), Reverse(table.id)));
        table.expect("one has more than the other").move_one(&from, &to, &mut totals);
    }
    tables.iter_mut().for_each(|table| table.drop_replaced(before));
    Placement {
        revision: before.revision,
        sources: place_sources(before, demand, none),
        tables: tables.into_iter().map(|table| (table.id, table.shards)).collect(),
        draining,
    }
}

fn place_sources(
    before: &Placement,
    demand: &Demand,
    mut loads: Loads,
) -> BTreeMap<SourceId, String> {
    let mut sources = before.sources.clone();
    sources.retain(|source, node| demand.sources.contains(source) && loads.contains_key(node));
    let count = |loads: &mut Loads, node: &String, change| {
        loads.entry(node.clone()).and_modify(|load| *load = load.strict_add_signed(change));
    };
    sources.values().for_each(|node| count(&mut loads, node, 1));
    for source in &demand.sources {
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
pub(crate) fn moves(before: &Placement, after: &Placement, demand: &Demand) -> Vec<Move> {
    let mut moves = Vec::new();
    for (&table, shards) in &after.tables {
        for (shard, holders) in (0..).map(ShardId).zip(shards) {
            let old = before.holders(table, shard).iter().map(|holder| &holder.node);
            let mut from =
                old.filter(|node| !staying(holders).any(|stays| stays == *node)).cloned();
            let is_loading = |node: &&String| {
                demand.liveness(node) == Liveness::Live && !(demand.serves)(node, table, shard)
            };
            let mut to = staying(holders).filter(is_loading).cloned();
            while let (from @ Some(_), to) | (from, to @ Some(_)) = (from.next(), to.next()) {
                moves.push(Move { table, shard, from, to });
            }
        }
    }
    moves
}
