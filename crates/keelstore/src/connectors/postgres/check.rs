//! Finds all that keeps a mirror from starting, before anything is changed.

use keelstore_catalog::UpstreamTables;
use keelstore_core::{Error, Result};

use super::Source;
use super::describe::describe;

async fn missing_on_the_server(source: &Source) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT quote_ident(current_user), quote_ident(current_database()), current_setting('wal_level') = 'logical', \
             rolsuper OR rolreplication OR coalesce(pg_has_role(to_regrole('rds_replication'), 'USAGE'), false), \
             has_database_privilege(current_database(), 'CREATE'), EXISTS (SELECT {}), \
             (SELECT count(*) FROM pg_replication_slots), current_setting('max_replication_slots'), \
             (SELECT count(*) FROM pg_stat_replication), current_setting('max_wal_senders'), \
             current_setting('synchronous_standby_names') LIKE '%*%' \
         FROM pg_roles WHERE rolname = current_user",
        source.own_slot()
    );
    let (row, mut missing) = (source.pool.query_row(&sql).await?, Vec::new());
    let (user, database, has_started) = (row.text(0)?, row.text(1)?, row.is_true(5));
    if !row.is_true(2) {
        missing.push("wal_level is not logical. Run: ALTER SYSTEM SET wal_level = logical; and restart PostgreSQL".to_owned());
    }
    if !row.is_true(3) {
        missing.push(format!("{user} may not read the log. Run: ALTER ROLE {user} REPLICATION"));
    }
    if !row.is_true(4) && !has_started && source.mirror.definition.publication.is_none() {
        missing.push(format!("{user} may not create a publication. Run: GRANT CREATE ON DATABASE {database} TO {user}"));
    }
    for (column, what, setting) in
        [(6, "replication slot", "max_replication_slots"), (8, "WAL sender", "max_wal_senders")]
    {
        let (used, max) = (row.parse::<u32>(column)?, row.parse::<u32>(column + 1)?);
        if used >= max && !has_started {
            missing.push(format!(
                "no {what} is free. Run: ALTER SYSTEM SET {setting} = {}; and restart PostgreSQL",
                max + 10
            ));
        }
    }
    if row.is_true(10) {
        missing.push(
            "synchronous_standby_names has *, so the source's commits could wait for the mirror. \
             Name the standbys: ALTER SYSTEM SET synchronous_standby_names = '…'; SELECT pg_reload_conf()"
                .to_owned(),
        );
    }
    Ok(missing)
}

/// See [`Database::check`](keelstore_engine::Database::check).
pub async fn check(source: &Source) -> Result<UpstreamTables> {
    let (mirror, mut missing) = (&source.mirror, missing_on_the_server(source).await?);
    let (description, mut left_out) =
        (describe(&mut source.pool.take().await?, mirror).await?, Vec::new());
    let mut tables = UpstreamTables::new();
    for plan in
        description.plans(mirror).map_err(|error| missing.push(error.message)).unwrap_or_default()
    {
        tables.insert(plan.table.name.clone(), plan.upstream(plan.fault()));
        match plan.fault().map(|fault| format!("{}: {fault}", plan.table.root().name)) {
            Some(fault) if !plan.is_named() => left_out.push(fault),
            fault => missing.extend(fault.into_iter().chain(plan.missing_rights())),
        }
    }
    for pattern in mirror
        .definition
        .tables
        .iter()
        .filter(|it| !description.tables.iter().any(|table| table.matches(it, None)))
    {
        missing.push(format!("tables has {}, which matches no table. Views, single partitions and excluded tables do not count", pattern.join(".")));
    }
    if let Some(pattern) = description.exclusions(mirror).idle_pattern() {
        missing.push(format!(
            "exclude_columns has {}, which matches no column of the chosen tables",
            pattern.join(".")
        ));
    }
    let mut seen = std::collections::BTreeSet::new();
    missing.retain(|it| seen.insert(it.clone()));
    if missing.is_empty() {
        return Ok(tables);
    }
    missing.extend(left_out.into_iter().map(|it| format!("The mirror would also leave out {it}")));
    Err(Error::invalid(format!(
        "the source is not ready to be mirrored:\n- {}",
        missing.join("\n- ")
    )))
}
