//! Runs one script of grants and policies here and on PostgreSQL. Each statement must give the same rows, or the same
//! SQLSTATE.

use std::collections::HashMap;

use crate::support::ports::Pg;
use crate::support::postgresql::PostgreSQL;
use crate::support::server::Server;

#[test]
fn grants_and_policies_give_what_postgresql_gives() {
    let (server, database) = (Server::guarded(&[]), PostgreSQL::start());
    // PostgreSQL grants this by default.
    server.sql("GRANT TEMPORARY ON DATABASE keelstore TO PUBLIC");
    server.sql("ALTER USER admin PASSWORD 'pw'");
    database.sql("CREATE USER admin SUPERUSER");
    let (mut connections, mut differences) = (HashMap::new(), Vec::new());
    let lines = include_str!("like_postgresql.txt").lines();
    for line in lines.filter(|it| !it.is_empty() && !it.starts_with('#')) {
        let (user, sql) = line.split_once(' ').unwrap();
        let (user, mark) = user.split_at(user.len() - 1);
        let both = connections.entry(user).or_insert_with(|| {
            [server.pg_port(), database.port].map(|port| Pg::as_user(port, user).unwrap())
        });
        let [ours, theirs] = both.each_ref().map(|pg| pg.run(sql));
        assert_eq!(theirs.is_err(), mark == "!", "{line}: PostgreSQL gives {theirs:?}");
        let state = |it: &Result<_, String>| it.clone().map_err(|error| error[..5].to_owned());
        if state(&ours) != state(&theirs) {
            differences.push(format!("{line}\n  here: {ours:?}\n  PostgreSQL: {theirs:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
