//! Random live views, under random writes, flushes, compactions and crashes, always equal their queries.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::nodes::{Cluster, settle};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{Server, eventually};

const ROWS: u32 = 3000;
const KEYS: [&str; 11] = [
    "f.shop",
    "f.name",
    "date_trunc('day', f.at)",
    "f.at::DATE",
    "f.n % 3",
    "f.ok",
    "trim_scale(f.exact)",
    "f.tags",
    "upper(f.name)",
    "s.country",
    "s.rate",
];
/// The floats are small multiples of a quarter, so a scan's sum has no rounding error either.
const AGGREGATES: [&str; 28] = [
    "count(*)",
    "count(f.n)",
    "sum(f.n)",
    "avg(f.n)",
    "sum(f.price)",
    "avg(f.price)",
    "sum(f.weight)",
    "sum(f.exact)",
    "sum(f.at - TIMESTAMPTZ '2026-01-01')",
    "min(f.n)",
    "max(f.at)",
    "max(f.name)",
    "min(f.weight)",
    "trim_scale(max(f.exact))",
    "var_samp(f.n)",
    "stddev_pop(f.exact)",
    "round(stddev(f.weight)::NUMERIC, 6)",
    "bool_and(f.ok)",
    "bool_or(f.n > 90)",
    "count(DISTINCT f.n)",
    "count(DISTINCT f.exact)",
    "hll_count(hll_merge(hll(f.n)))",
    "approx_percentile(f.price, 0.9)",
    "count(*) FILTER (WHERE f.n > 50)",
    "max(f.price) FILTER (WHERE f.name = 'n1')",
    "sum(f.n * s.rate)",
    "max(s.country)",
    "sum(f.price) FILTER (WHERE s.rate > 1)",
];
const FILTERS: [&str; 5] =
    ["true", "f.name <> 'n0'", "f.n > 10 AND f.ok", "f.shop IS NOT NULL", "s.country <> 'c1'"];

/// Writes the rows with these ids. Their other values depend on `salt`.
fn insert(ids: &str, salt: u32) -> String {
    let of = |prime: u32, count: u32| format!("((value * {prime} + {salt}) % {count})");
    let (shop, hour, name, n, price, version) =
        (of(7, 23), of(131, 200), of(17, 5), of(29, 101), of(37, 900), of(3, 50));
    format!(
        "INSERT INTO facts SELECT value, {version}, nullif({shop}, 5), TIMESTAMPTZ '2026-03-25' + {hour} * INTERVAL '1 hour',
            'n' || nullif({name}, 3), nullif({n}, 7), ({price} - 50) / 4.0, CASE WHEN {price} > 0 THEN ({price} - 20) / 4.0 END,
            round({n} / 8.0, ({price} % 4)::INT), nullif({n} % 9, 0) > 1, ARRAY['t' || {name}] FROM range({ids})"
    )
}

fn some<'a>(random: &mut Rng, all: &[&'a str], most: usize) -> Vec<&'a str> {
    let count = random.usize(..=most.min(all.len()));
    let mut chosen = random.choose_multiple(all.iter().copied(), count);
    random.shuffle(&mut chosen);
    chosen
}

#[derive(Clone)]
struct Query {
    keys: Vec<&'static str>,
    aggregates: Vec<&'static str>,
    from: &'static str,
    filter: String,
    having: &'static str,
}

impl Query {
    fn random(random: &mut Rng) -> Self {
        let joins = [
            "facts f JOIN shops s ON s.id = f.shop",
            "facts f LEFT JOIN shops s ON s.id = f.shop",
            "shops s JOIN facts f ON s.id = f.shop",
        ];
        let from = random.choice(joins).filter(|_| random.u8(..3) == 0).unwrap_or("facts f");
        let usable = |all: &[&'static str]| {
            Vec::from_iter(all.iter().copied().filter(|it| from != "facts f" || !it.contains("s.")))
        };
        let mut aggregates = some(random, &usable(&AGGREGATES), 6);
        aggregates.extend(aggregates.is_empty().then_some("count(DISTINCT f.n)"));
        let (keys, filter) =
            (some(random, &usable(&KEYS), 3), random.choice(usable(&FILTERS)).unwrap().to_owned());
        Self {
            keys,
            aggregates,
            from,
            filter,
            having: random.choice(["", "", "HAVING count(*) > 2"]).unwrap(),
        }
    }

    /// A query of the table that a view of `self` can answer, with coarser groups or fewer of them.
    fn narrowed(&self, random: &mut Rng) -> Self {
        let mut own = Self { keys: some(random, &self.keys, 2), having: "", ..self.clone() };
        own.aggregates.truncate(random.usize(1..=self.aggregates.len()));
        let term = match random.choice(&self.keys).copied() {
            Some("f.shop") => format!("f.shop IN ({}, 3)", random.u32(..23)),
            Some("f.name") => "f.name >= 'n2'".to_owned(),
            Some("date_trunc('day', f.at)" | "f.at::DATE") => {
                "f.at >= '2026-03-27' AND f.at < '2026-03-31'".to_owned()
            }
            Some(other) => format!("({other}) IS NOT NULL"),
            None => "true".to_owned(),
        };
        Self { filter: format!("{} AND {term}", self.filter), ..own }
    }

    fn sql(&self) -> String {
        let outputs = self
            .keys
            .iter()
            .chain(&self.aggregates)
            .enumerate()
            .map(|(nth, it)| format!("{it} AS c{nth}"));
        let groups = if self.keys.is_empty() {
            String::new()
        } else {
            format!("GROUP BY {}", self.keys.join(", "))
        };
        let Self { from, filter, having, .. } = self;
        format!(
            "SELECT {} FROM {from} WHERE {filter} {groups} {having}",
            outputs.collect::<Vec<_>>().join(", ")
        )
    }
}

/// The rows in any order. The zone changes its offset within the rows' times.
fn answer(node: &Server, sql: &str, uses_views: bool) -> Vec<String> {
    let body =
        json!({"sql": sql, "use_materialized_views": uses_views, "timezone": "Europe/Berlin"})
            .to_string();
    let answer = eventually(sql, || {
        Some(node.post("/v1/sql", &[("Content-Type", "application/json")], body.as_bytes()))
            .filter(|it| it.status != 503)
    });
    assert_eq!(answer.status, 200, "{sql}: {}", answer.text());
    let mut rows: Vec<_> =
        answer.json()["rows"].as_array().unwrap().iter().map(Value::to_string).collect();
    rows.sort();
    rows
}

fn step(random: &mut Rng, nodes: &mut [Server], round: u32) -> String {
    let (start, few) = (random.u32(..ROWS), random.u32(..23));
    let sql = match random.u8(..20) {
        0..4 => {
            insert(&format!("{start}, {start} + {}", random.choice([1, 40, 1500]).unwrap()), round)
        }
        4 | 5 => format!(
            "UPDATE facts SET shop = shop + 1, name = 'n1', n = n / 2 WHERE id % 23 = {few}"
        ),
        6 => format!("DELETE FROM facts WHERE shop = {few} OR n > 95"),
        7 => format!("DELETE FROM facts WHERE id BETWEEN {start} AND {start} + 1000"),
        8 => format!("INSERT INTO shops VALUES ({few}, 'c{}', {})", round % 4, round % 3),
        9 => format!("DELETE FROM shops WHERE id = {few}"),
        10..13 => "FLUSH TABLE facts".to_owned(),
        13 => "COMPACT TABLE facts".to_owned(),
        14 => format!("ALTER TABLE facts ADD COLUMN more{round} INT DEFAULT 1"),
        15 => format!(
            "ALTER TABLE facts ALTER COLUMN n TYPE {}",
            random.choice(["INT", "BIGINT"]).unwrap()
        ),
        16 => format!("ALTER TABLE facts SET (shards = {})", random.u8(1..6)),
        17 if random.bool() => {
            nodes[0].sql("TRUNCATE facts");
            insert("500", round)
        }
        _ => {
            let nth = random.usize(..nodes.len());
            nodes[nth].crash_and_restart();
            return format!("a crash of node {nth}");
        }
    };
    answer(&nodes[random.usize(..nodes.len())], &sql, true);
    sql
}

fn compare_views(nodes: &mut [Server], key: &str, seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let version = if key.is_empty() { "" } else { "version = 'v'," };
    nodes[0].sql(&format!(
        "CREATE TABLE facts (id BIGINT {key}, v BIGINT, shop INT, at TIMESTAMPTZ, name TEXT, n INT, price DECIMAL(9,2),
            weight FLOAT8, exact NUMERIC, ok BOOLEAN, tags TEXT[]) WITH ({version} shards = 3, replicas = {})",
        nodes.len().min(2)
    ));
    nodes[0].sql("CREATE TABLE shops (id INT PRIMARY KEY, country TEXT, rate INT)");
    nodes[0].sql("INSERT INTO shops SELECT value, 'c' || value % 4, value % 3 FROM range(20)");
    nodes[0].sql(&insert(&ROWS.to_string(), 0));
    let (mut views, mut asked, mut served) = (Vec::new(), 0, 0);
    for round in 1..=16 {
        while views.len() < 4 + round as usize / 8 {
            let view = Query::random(random);
            let notice = answer(
                &nodes[0],
                &format!("CREATE MATERIALIZED VIEW v{} AS {}", views.len(), view.sql()),
                true,
            );
            assert!(notice[0].contains("is live"), "{}: {notice:?}", view.sql());
            views.push(view);
        }
        let done = step(random, nodes, round);
        for (nth, view) in views.iter().enumerate() {
            let (node, narrowed) =
                (&nodes[random.usize(..nodes.len())], view.narrowed(random).sql());
            for (sql, own) in
                [(format!("SELECT * FROM v{nth}"), view.sql()), (narrowed.clone(), narrowed)]
            {
                // The second run may take a cached plan.
                let expected = answer(node, &own, false);
                for _ in 0..2 {
                    assert_eq!(
                        answer(node, &sql, true),
                        expected,
                        "seed {seed}, after {done}: {sql}, of {}",
                        view.sql()
                    );
                }
                if round % 4 == 0 {
                    asked += 1;
                    served += usize::from(
                        answer(node, &format!("EXPLAIN {sql}"), true).concat().contains("view="),
                    );
                }
            }
        }
    }
    assert!(
        served * 4 >= asked * 3,
        "seed {seed}: only {served} of {asked} queries have read a rollup"
    );
    nodes[0].expect_sound("facts");
}

/// `KEELSTORE_VIEW_SEEDS` asks for a longer search.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..std::env::var("KEELSTORE_VIEW_SEEDS").map_or(count, |given| given.parse().unwrap())
}

#[test]
fn on_one_machine() {
    for seed in seeds(3) {
        compare_views(&mut [Server::start()], if seed % 3 == 2 { "" } else { "PRIMARY KEY" }, seed);
    }
}

#[test]
fn on_a_cluster() {
    let database = PostgreSQL::start();
    for seed in seeds(1) {
        let mut nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
        settle(&nodes[0]);
        compare_views(&mut nodes, "PRIMARY KEY", 1000 + seed);
    }
}
