use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use keelstore_catalog::{Placement, ShardSet};
use keelstore_core::{ShardId, SourceId, TableId};

use super::{Liveness, PlacedShards, PlacementInput, plan};

type Replicas = BTreeSet<(String, TableId, ShardId)>;

struct Scene {
    placement: Placement,
    tables: Vec<(TableId, usize, usize)>,
    /// The size of each shard of the tables that are not empty.
    bytes: BTreeMap<TableId, u64>,
    nodes: BTreeMap<String, Liveness>,
    serving: Replicas,
}

fn replicas_of(placement: &Placement) -> Replicas {
    let mut replicas = Replicas::new();
    for (&table, shards) in &placement.tables {
        for (shard, assignments) in (0..).map(ShardId).zip(shards) {
            for assignment in assignments {
                assert!(
                    replicas.insert((assignment.node.clone(), table, shard)),
                    "two on one node"
                );
            }
        }
    }
    replicas
}

impl Scene {
    fn new(nodes: usize, tables: &[(usize, usize)]) -> Self {
        let tables =
            (1..).zip(tables).map(|(id, &(shards, replicas))| (TableId(id), shards, replicas));
        let nodes = (0..nodes).map(|n| (format!("n{n}"), Liveness::Live)).collect();
        let (placement, serving, bytes) = Default::default();
        let mut scene = Self { placement, tables: tables.collect(), bytes, nodes, serving };
        scene.until_settled();
        scene
    }

    /// Plans once, and checks that no shard has lost a serving replica that it needs.
    fn step(&mut self) -> bool {
        self.serving.retain(|(node, ..)| self.nodes[node] == Liveness::Live);
        let serves =
            |node: &str, table, shard| self.serving.contains(&(node.to_owned(), table, shard));
        let placed = |&(table, count, replicas): &(TableId, usize, usize)| PlacedShards {
            table,
            shards: ShardSet { first: 0, count: count as u32 },
            replicas,
            bytes: self.bytes.get(&table).copied().unwrap_or(0),
        };
        let (tables, sources) =
            (self.tables.iter().map(placed).collect(), (0..5).map(SourceId).collect());
        let input = PlacementInput { tables, sources, nodes: self.nodes.clone(), serves: &serves };
        let next = plan(&self.placement, &input);
        let kept = &self.serving & &replicas_of(&next);
        for &(table, shards, wanted) in &self.tables {
            for shard in (0..shards as u32).map(ShardId) {
                let count =
                    |all: &Replicas| all.iter().filter(|r| (r.1, r.2) == (table, shard)).count();
                assert!(count(&kept) >= count(&self.serving).min(wanted), "{next:?}");
            }
        }
        self.serving = kept;
        std::mem::replace(&mut self.placement, next) != self.placement
    }

    /// Plans until the placement is stable. Returns how many replicas had to be loaded.
    fn until_settled(&mut self) -> usize {
        let mut loaded = 0;
        for _ in 0..10 {
            let has_changed = self.step();
            let mut all = replicas_of(&self.placement);
            all.retain(|(node, ..)| self.nodes[node] == Liveness::Live);
            let new = all.len() - std::mem::replace(&mut self.serving, all).len();
            if !has_changed && new == 0 {
                return loaded;
            }
            loaded += new;
        }
        panic!("it never rests");
    }

    fn count(&self, node: &str, table: Option<TableId>) -> usize {
        self.serving.iter().filter(|r| r.0 == node && table.is_none_or(|id| id == r.1)).count()
    }
}

#[test]
fn a_node_that_joins_or_leaves_moves_only_its_own_share() {
    for (nodes, tables) in [(3, &[(4, 2)][..]), (5, &[(64, 3), (7, 1)]), (2, &[(1, 1); 9])] {
        let mut scene = Scene::new(nodes, tables);
        scene.nodes.insert("new".to_owned(), Liveness::Live);
        let loaded = scene.until_settled();
        assert_eq!(loaded, scene.count("new", None));
        assert!(loaded > 0);

        let replicas = scene.count("n1", None);
        scene.placement.draining.insert("n1".to_owned());
        assert_eq!((scene.until_settled(), scene.count("n1", None)), (replicas, 0));
    }
}

#[test]
fn a_silent_node_keeps_only_what_another_serves() {
    let mut scene = Scene::new(3, &[(6, 2), (6, 1)]);
    scene.nodes.insert("n0".to_owned(), Liveness::Silent);
    assert_eq!(scene.until_settled(), 2);
    assert_eq!(scene.placement.shards_on("n0", TableId(1)).len(), 4);
    assert!(scene.placement.sources.values().all(|node| node != "n0"));
    scene.nodes.insert("n0".to_owned(), Liveness::Gone);
    assert_eq!(scene.until_settled(), 4);
}

#[test]
fn whatever_happens_it_ends_even() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let tables: Vec<_> =
            (0..random.usize(1..5)).map(|_| (random.usize(1..9), random.usize(1..4))).collect();
        let mut scene = Scene::new(random.usize(3..7), &tables);
        for _ in 0..30 {
            let node = format!("n{}", random.usize(1..8));
            match random.u8(..6) {
                0 => drop(scene.nodes.insert(node, Liveness::Silent)),
                1 => drop(scene.nodes.insert(node, Liveness::Gone)),
                2 => drop(scene.placement.draining.insert(node)),
                3 => scene.tables[0].2 = random.usize(1..4),
                _ => drop(scene.nodes.insert(node, Liveness::Live)),
            }
            scene.step();
            let loaded = replicas_of(&scene.placement).into_iter().filter(|_| random.bool());
            scene.serving.extend(loaded);
        }
        scene.placement.draining.clear();
        scene.nodes.values_mut().for_each(|liveness| *liveness = Liveness::Live);
        scene.until_settled();

        let is_even = |count: &dyn Fn(&String) -> usize| {
            let counts = || scene.nodes.keys().map(count);
            counts().max().unwrap() <= counts().min().unwrap() + 1
        };
        for &(id, shards, replicas) in &scene.tables {
            assert!(is_even(&|node| scene.count(node, Some(id))), "seed {seed}");
            assert_eq!(scene.serving.iter().filter(|r| r.1 == id).count(), shards * replicas);
        }
        assert!(is_even(&|node| scene.count(node, None)), "seed {seed}");
        assert!(is_even(&|node| scene.placement.sources.values().filter(|n| *n == node).count()));
        assert_eq!(scene.placement.sources.len(), 5);
    }
}

#[test]
fn large_shards_move_apart() {
    let mut scene = Scene::new(2, &[(1, 1); 8]);
    let on_first = |scene: &Scene| -> Vec<_> {
        scene.serving.iter().filter(|it| it.0 == "n0").map(|it| it.1).collect()
    };
    scene.bytes = on_first(&scene).into_iter().map(|table| (table, 10 << 30)).collect();
    assert_eq!(scene.bytes.len(), 4);
    scene.until_settled();
    assert_eq!(on_first(&scene).iter().filter(|table| scene.bytes.contains_key(table)).count(), 2);
}
