//! Secondary indexes and cached plans change no answer.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::file_source::FileSourceFixture;
use crate::support::nodes::{Cluster, settle};
use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::Server;

const COLUMNS: &str = "seller INT, at TIMESTAMP, name TEXT, price DECIMAL(9,2), weight FLOAT8, tags TEXT[], attrs JSONB";
const INDEXES: [&str; 7] = [
    "by_seller ON indexed (seller, at DESC)",
    "by_time ON indexed (at)",
    "by_name ON indexed (name)",
    "by_price ON indexed (price)",
    "by_weight ON indexed (weight)",
    "by_tag ON indexed USING gin (tags)",
    "by_sku ON indexed ((attrs ->> 'sku'))",
];
const ROWS: u32 = 12_000;

/// Writes the rows with these ids. Their other values depend on `salt`.
fn insert(table: &str, ids: &str, salt: u32) -> String {
    let of = |prime: u32, count: u32| format!("((value * {prime} + {salt}) % {count})");
    let (seller, minute, name, price) = (of(7, 400), of(131, 9973), of(17, 700), of(29, 1500));
    let (weight, tag, sku) = (of(37, 900), of(11, 500), of(13, 600));
    format!(
        "INSERT INTO {table} SELECT value, nullif({seller}, 5), TIMESTAMP '2026-01-01' + nullif({minute}, 9) * INTERVAL '1 minute',
            CASE {name} % 3 WHEN 0 THEN repeat('long ', 60) WHEN 1 THEN 'é' ELSE '' END || nullif({name}, 3), ({price} - 50) / 4.0,
            CASE {weight} WHEN 0 THEN 'NaN'::FLOAT8 WHEN 1 THEN '-0'::FLOAT8 ELSE ({weight} - 20) / 2.0 END,
            CASE WHEN {tag} > 0 THEN ARRAY['t' || {tag}, 't' || {tag} / 2] END, ('{{\"sku\": \"s' || {sku} || '\"}}')::JSONB
        FROM range({ids})"
    )
}

fn term(random: &mut Rng) -> String {
    let (n, small) = (random.u32(..400), random.u32(..12));
    let time = |minutes: u32| {
        format!("'2026-01-0{} {:02}:{:02}'", 1 + minutes / 1440, minutes / 60 % 24, minutes % 60)
    };
    match random.u8(..20) {
        0 | 1 => format!("seller = {n}"),
        2 => format!("seller IN ({n}, {small}, NULL)"),
        3 => format!("seller < {small}"),
        4 => format!("seller = {n} AND at >= {}", time(n * 20)),
        5 => format!("at BETWEEN {} AND {}", time(n * 20), time(n * 20 + small * 5)),
        6 => format!("name = repeat('long ', 60) || '{}'", n / 3 * 3),
        7 => format!("name LIKE 'é{}%'", n / 4),
        8 => format!("name > '{n}' AND name <= '{n}5'"),
        9 => format!("price = {}", f64::from(n) / 8.0),
        10 => format!("price <= -{small}.125"),
        11 => format!("weight = {}", small / 2),
        12 => format!("weight > {}", 430 + small),
        13 => format!("tags @> ARRAY['t{n}']"),
        14 => format!("tags && ARRAY['t{n}', 't{small}']"),
        15 => format!("'t{n}' = ANY (tags)"),
        16 => format!("attrs ->> 'sku' = 's{n}'"),
        17 => format!("id IN ({n}, {})", n * 20),
        18 => format!("seller = {n}.5"),
        _ => format!("{} IS NULL", random.choice(["seller", "at", "name"]).unwrap()),
    }
}

fn condition(random: &mut Rng) -> String {
    match random.u8(..6) {
        0 => format!("({}) OR ({})", term(random), term(random)),
        1 => format!("({}) AND id % 3 = {}", term(random), random.u8(..3)),
        2 => format!(
            "(({}) OR ({})) AND seller >= {}",
            term(random),
            term(random),
            random.u32(..400)
        ),
        _ => term(random),
    }
}

/// A query of the table `{}`, whose result has one right order.
fn query(random: &mut Rng) -> String {
    let orders = [
        "at DESC",
        "at",
        "at DESC NULLS LAST",
        "seller, at DESC",
        "seller DESC",
        "name",
        "price DESC",
        "weight DESC",
    ];
    let (order, limit, filter) =
        (random.choice(orders).unwrap(), random.u32(..30), condition(random));
    match random.u8(..8) {
        0 => format!(
            "SELECT id FROM {{}} ORDER BY {order}, id LIMIT {limit} OFFSET {}",
            random.u8(..3)
        ),
        1 => format!("SELECT id FROM {{}} WHERE id % 7 = 1 ORDER BY {order}, id LIMIT {limit}"),
        2 | 3 => {
            format!("SELECT id, at FROM {{}} WHERE {filter} ORDER BY {order}, id LIMIT {limit}")
        }
        4 => format!(
            "SELECT at::DATE, count(*), sum(price), max(name) FROM {{}} WHERE {filter} GROUP BY 1 ORDER BY 1"
        ),
        5 => format!(
            "SELECT id FROM (VALUES ({limit}), (7), (NULL)) AS v (n) JOIN {{}} ON seller = n ORDER BY id"
        ),
        _ => format!("SELECT id, name, tags, attrs, weight FROM {{}} WHERE {filter} ORDER BY id"),
    }
}

/// Gives the same writes and queries to a table with indexes and to one without.
fn compare_twins(nodes: &[Server], key: &str, seed: u64) {
    let (random, first) = (&mut Rng::with_seed(seed), &nodes[0]);
    let on_both = |sql: &dyn Fn(&str) -> String| {
        let [indexed, plain] = ["indexed", "plain"].map(|table| first.sql(&sql(table)));
        assert_eq!(indexed, plain, "{}", sql("t"));
    };
    on_both(&|table| {
        format!("CREATE TABLE {table} (id BIGINT {key}, {COLUMNS}) WITH (shards = 3)")
    });
    on_both(&|table| insert(table, &ROWS.to_string(), 0));
    on_both(&|table| format!("FLUSH TABLE {table}"));
    for index in INDEXES {
        first.sql(&format!("CREATE INDEX {index}"));
    }
    for round in 1..=4 {
        let start = if key.is_empty() { round * ROWS } else { random.u32(..ROWS) };
        let (changed, deleted) = (term(random), term(random));
        on_both(&|table| insert(table, &format!("{start}, {start} + 1500"), round));
        on_both(&|table| {
            format!(
                "UPDATE {table} SET seller = seller + 1, name = name || '1' WHERE {changed} RETURNING 1"
            )
        });
        on_both(&|table| format!("DELETE FROM {table} WHERE {deleted} RETURNING 1"));
        match round {
            2 => drop(first.sql("FLUSH TABLE indexed")),
            4 => drop(first.sql("COMPACT TABLE indexed")),
            _ => {}
        }
        for _ in 0..40 {
            let (sql, node) = (query(random), &nodes[random.usize(..nodes.len())]);
            // No cached plan takes a UNION.
            let expected = node.sql(&sql.replace(
                "{}",
                "(SELECT * FROM plain UNION ALL SELECT * FROM plain WHERE false) AS t",
            ));
            // The first run is planned as usual, and the second may take a cached plan.
            for run in 0..2 {
                assert_eq!(
                    node.sql(&sql.replace("{}", "indexed")),
                    expected,
                    "seed {seed}, round {round}, run {run}: {sql}"
                );
            }
        }
    }
    first.expect_sound("indexed");
}

#[test]
fn generated_queries_answer_the_same_with_and_without_indexes() {
    compare_twins(&[Server::start()], "PRIMARY KEY", 1);
    compare_twins(&[Server::start()], "", 2);
}

#[test]
fn generated_queries_answer_the_same_on_a_cluster_with_a_small_cache() {
    let database = PostgreSQL::start();
    let mut cluster = Cluster::new(&database, Store::shared());
    cluster.variables.push("KEELSTORE_CACHE=1MiB".to_owned());
    let nodes = cluster.nodes(["a", "b", "c"]);
    settle(&nodes[0]);
    compare_twins(&nodes, "PRIMARY KEY", 3);
}

#[test]
fn a_cached_look_up_asks_only_the_node_that_has_its_key() {
    let database = PostgreSQL::start();
    let mut nodes = Cluster::new(&database, Store::shared()).nodes(["a", "b", "c"]);
    nodes[0].sql("CREATE TABLE t (k INT PRIMARY KEY, v TEXT) WITH (shards = 3)");
    settle(&nodes[0]);
    nodes[0].sql("INSERT INTO t SELECT value, 'v' || value FROM range(30)");
    let look_up = |key: usize| format!("SELECT v FROM t WHERE k = {key}");
    let is_on_b = |key: &usize| {
        nodes[0].sql(&format!("EXPLAIN {}", look_up(*key))).to_string().contains("nodes=[b]")
    };
    let keys: Vec<_> = (0..30).filter(is_on_b).collect();
    nodes[0].sql(&format!("DELETE FROM t WHERE k = {}", keys[0]));
    (0..2).for_each(|_| assert_eq!(nodes[0].sql(&look_up(keys[0])), json!([])));
    // A planned query would wait until another node has loaded the shard of this one.
    let [a, _, c] = &mut nodes;
    c.crash();
    assert_eq!(a.sql(&look_up(keys[0])), json!([]));
    assert_eq!(a.sql(&look_up(keys[1])), json!([[format!("v{}", keys[1])]]));
    let moved = "SELECT count(*) FROM system.replicas WHERE node = 'c'";
    assert_eq!(a.sql(moved), json!([[1]]));
}

fn fill(server: &Server) {
    server.sql(&format!("CREATE TABLE indexed (id BIGINT PRIMARY KEY, {COLUMNS})"));
    server.sql(&insert("indexed", &ROWS.to_string(), 0));
    for index in INDEXES {
        server.sql(&format!("CREATE INDEX {index}"));
    }
}

fn expect_index(server: &Server, sql: &str, index: Option<&str>) {
    let plan = server.sql(&format!("EXPLAIN {sql}")).to_string();
    match index {
        Some(name) => assert!(plan.contains(&format!("index={name}")), "{sql}: {plan}"),
        None => assert!(!plan.contains("index="), "{sql}: {plan}"),
    }
}

#[test]
fn explain_names_the_index_unless_a_scan_is_cheaper() {
    let mut server = Server::start();
    fill(&server);
    for _ in 0..2 {
        for (rest, index) in [
            ("WHERE seller = 7", Some("by_seller")),
            ("WHERE seller IN (7, 8)", Some("by_seller")),
            ("WHERE seller = 7 ORDER BY at DESC LIMIT 3", Some("by_seller")),
            ("ORDER BY at DESC LIMIT 20", Some("by_time, first=20")),
            ("WHERE price BETWEEN 1 AND 2", Some("by_price")),
            ("WHERE name LIKE 'é10%'", Some("by_name")),
            ("WHERE tags @> ARRAY['t7']", Some("by_tag")),
            ("WHERE attrs ->> 'sku' = 's7'", Some("by_sku")),
            ("WHERE seller = 7 OR price = 2", Some("by_seller+by_price")),
            ("WHERE seller > 7", None),
            ("WHERE seller = 7 OR id % 2 = 0", None),
        ] {
            expect_index(&server, &format!("SELECT * FROM indexed {rest}"), index);
        }
        server.sql("FLUSH TABLE indexed");
        server.crash_and_restart();
    }
}

#[test]
fn an_index_follows_its_table_through_changes_and_a_restore() {
    let fixture = FileSourceFixture::local(&[]);
    let server = &fixture.server;
    fill(server);
    server.sql("FLUSH TABLE indexed");
    let count = |sql: &str| server.sql(&format!("SELECT count(*) FROM {sql}"));
    let expected = count("indexed WHERE seller + 0 = 7");
    server.sql("ALTER TABLE indexed RENAME COLUMN seller TO shop");
    server.sql("ALTER TABLE indexed RENAME COLUMN attrs TO facts");
    server.sql("ALTER TABLE indexed ALTER COLUMN shop TYPE BIGINT");
    server.sql("ALTER TABLE indexed DROP COLUMN weight");
    server.sql("DROP INDEX by_name");
    server.sql(&format!("BACKUP TABLE indexed TO '{}'", fixture.url("backup")));
    server.sql("DROP TABLE indexed");
    server.sql(&format!("RESTORE TABLE back FROM '{}' WITH (shards = 5)", fixture.url("backup")));

    assert_eq!(count("back WHERE shop = 7"), expected);
    expect_index(server, "SELECT * FROM back WHERE shop = 7", Some("by_seller"));
    expect_index(server, "SELECT * FROM back WHERE facts ->> 'sku' = 's7'", Some("by_sku"));
    expect_index(server, "SELECT * FROM back WHERE name = '5'", None);
    let listed =
        "SELECT indexdef FROM pg_indexes WHERE indexname IN ('by_seller', 'by_name', 'by_weight')";
    assert_eq!(
        server.sql(listed),
        json!([["CREATE INDEX by_seller ON public.back USING btree (shop, at DESC)"]])
    );
    server.expect_sound("back");
    server.sql("CREATE TABLE other (LIKE back)");
    let copied = "SELECT tablename FROM pg_indexes WHERE indexname IN ('by_seller', 'other_shop_at_idx') ORDER BY indexname";
    assert_eq!(server.sql(copied), json!([["back"], ["other"]]));
}

#[test]
fn an_index_that_cannot_be_kept_is_refused_by_name() {
    let server = Server::start();
    fill(&server);
    for (sql, cause) in [
        ("CREATE UNIQUE INDEX ON indexed (name)", "UNIQUE"),
        ("CREATE INDEX ON indexed (nothing)", "nothing"),
        ("CREATE INDEX ON indexed (name) WHERE seller = 1", "partial index"),
        ("CREATE INDEX ON indexed USING gist (name)", "gist"),
        ("CREATE INDEX ON indexed USING gin (name)", "an array"),
        ("CREATE INDEX ON indexed ((at > now()))", "only on its row"),
        ("CREATE INDEX by_name ON indexed (seller)", "already exists"),
        ("DROP INDEX nothing", "nothing"),
        ("DROP INDEX indexed_pkey", "primary key"),
        ("REINDEX TABLE indexed", "REINDEX"),
    ] {
        let answer = server.try_sql(sql, json!([]));
        assert!(
            (400..500).contains(&answer.status) && answer.text().contains(cause),
            "{sql}: {}",
            answer.text()
        );
    }
}

#[test]
fn a_row_on_which_an_expression_fails_is_stored_and_fails_only_its_query() {
    let server = Server::start();
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, n INT)");
    server.sql("CREATE INDEX ON t ((100 / n))");
    server.sql("INSERT INTO t SELECT value, value FROM range(5000)");
    server.sql("FLUSH TABLE t");
    server
        .try_sql("SELECT k FROM t WHERE 100 / n = 50", json!([]))
        .fails(400, &["division by zero"]);
    server.sql("DELETE FROM t WHERE k = 0");
    assert_eq!(server.sql("SELECT k FROM t WHERE 100 / n = 50"), json!([[2]]));
    server.expect_sound("t");
}

#[test]
fn a_cached_plan_follows_definitions_settings_and_transactions() {
    let server = Server::start();
    let pg = Pg::connect(&server).unwrap();
    let thrice = |sql: &str, expected: &str| {
        (0..3).for_each(|_| assert_eq!(pg.run(sql).unwrap(), [expected], "{sql}"))
    };
    let run = |sql: &str| drop(pg.run(sql).unwrap());
    run(
        "CREATE TABLE t (k INT PRIMARY KEY, v TEXT, at TIMESTAMPTZ); INSERT INTO t VALUES (1, 'one', '2026-01-01 23:00+00'), (2, 'two', NULL)",
    );
    let (value, day) = ("SELECT v FROM t WHERE k = 1", "SELECT at::DATE::TEXT FROM t WHERE k = 1");
    thrice(value, "one");
    thrice("SELECT v FROM t WHERE k = 2", "two");
    thrice("SELECT v FROM t WHERE k = 2.0", "two");
    assert_eq!(pg.run("SELECT v FROM t WHERE k = 4294967297").unwrap(), [""; 0]);
    thrice(day, "2026-01-01");
    run("SET TIME ZONE 'Asia/Tokyo'");
    thrice(day, "2026-01-02");

    run("BEGIN; UPDATE t SET v = 'mine' WHERE k = 1");
    thrice(value, "mine");
    run("ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ");
    thrice(value, "one");
    server.sql("UPDATE t SET v = 'later' WHERE k = 1");
    thrice(value, "one");
    run("COMMIT");
    thrice(value, "later");

    run("CREATE SCHEMA s; CREATE TABLE s.t AS SELECT 1 AS k, 'other' AS v");
    thrice(value, "later");
    run("SET search_path = s");
    thrice(value, "other");
    run("CREATE TEMPORARY TABLE t AS SELECT 1 AS k, 'temporary' AS v");
    thrice(value, "temporary");
    assert_eq!(server.sql(value), json!([["later"]]));
    server.sql("ALTER TABLE t DROP COLUMN v");
    server.try_sql(value, json!([])).fails(400, &["\"v\""]);
}

#[test]
fn the_most_selective_join_comes_first_in_any_order_of_from() {
    let server = Server::start();
    server.sql("CREATE TABLE facts AS SELECT value % 10 AS a, value % 100 AS b, value % 1000 AS c FROM range(50000)");
    for (table, rows) in [("x", 10), ("y", 100), ("z", 1000)] {
        server.sql(&format!("CREATE TABLE {table} (k BIGINT PRIMARY KEY, n BIGINT)"));
        server.sql(&format!("INSERT INTO {table} SELECT value, value FROM range({rows})"));
    }
    let scans = |from: &str| {
        let sql = format!(
            "SELECT count(*) FROM {from} WHERE a = x.k AND b = y.k AND c = z.k AND x.n < 9 AND y.n < 50 AND z.n < 10"
        );
        assert_eq!(server.sql(&sql), json!([[450]]));
        let plan: Value = server.sql(&format!("EXPLAIN {sql}"));
        let plan = plan.to_string();
        assert!(!plan.contains("CrossJoin"), "{plan}");
        let mut tables = ["facts", "x", "y", "z"];
        tables.sort_by_key(|table| plan.find(&format!("table={table}")).expect(&plan));
        tables.join(" ")
    };
    // The table that leaves the fewest facts is built, and the facts probe it.
    for from in ["facts, x, y, z", "x, y, z, facts", "z, facts, y, x", "y, x, facts, z"] {
        let order = scans(from);
        assert!(order.contains("z facts"), "{from}: {order}");
    }
}
