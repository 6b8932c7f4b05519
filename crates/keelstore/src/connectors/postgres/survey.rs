//! Keeps a mirror's picture of its tables current, and its own publication in step with them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::{MirrorRecord, UpstreamName, UpstreamTable};
use keelstore_core::{Error, Result};
use keelstore_engine::Survey;
use postgres_protocol::escape::escape_identifier;
use tokio::time::Instant;

use super::connection::{Connection, Row};
use super::describe::{Description, describe};
use super::publication::drop_entry;
use super::{Pool, visibility};

/// The fingerprint covers only the known tables. New ones and new rights are looked for this often.
const DESCRIBE_INTERVAL: Duration = Duration::from_secs(1);
/// Autovacuum gives way to a lock after `deadlock_timeout`, which is usually a second. The wait blocks no writer.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '1500ms'";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub type Tables = BTreeMap<UpstreamName, UpstreamTable>;

#[derive(Default)]
pub struct Surveyor {
    /// It has the fingerprint's query prepared. The rest is the fingerprint of `tables`, and when it expires.
    watch: Option<(Connection, String, Instant)>,
    tables: Arc<Tables>,
    /// A fenced mirror must not bring back a publication that DROP MIRROR has removed.
    has_had_publication: bool,
    /// By the relation's oid, the last change of the publication that failed.
    failures: BTreeMap<u32, (Instant, String)>,
}

/// Returns the tables, and for each relation the statements that the mirror's own publication needs.
pub fn assess(
    description: &Description,
    mirror: &MirrorRecord,
    failure: impl Fn(u32) -> Option<String>,
) -> Result<(Tables, Vec<(u32, String)>)> {
    let (name, mut tables) = (&mirror.definition.slot, Tables::new());
    let own = description.publication.as_ref().filter(|_| mirror.definition.publication.is_none());
    let exclusions = description.exclusions(mirror);
    let (idle_exclusion, mut wanted, mut changes) =
        (exclusions.idle_pattern(), BTreeSet::new(), Vec::new());
    for plan in description.plans(mirror)? {
        let (mut problem, oid) = (plan.problem(), plan.table.root().oid());
        if let Some(own) = own.filter(|_| problem.is_none()) {
            let (relations, columns) = plan.entries();
            match (own.changes(name, &relations, columns.as_ref()), idle_exclusion) {
                (statements, _) if statements.is_empty() => {
                    wanted.extend(relations.iter().map(|it| it.oid()))
                }
                (_, Some(pattern)) => {
                    problem = Some(format!(
                        "exclude_columns has {}, which the source no longer has. Nothing new is published until that option is changed, because its values may have moved to another column",
                        pattern.join(".")
                    ));
                }
                (statements, None) => {
                    wanted.extend(relations.iter().map(|it| it.oid()));
                    changes.push((oid, statements.join("; ")));
                    problem = Some(format!(
                        "it is not published yet{}",
                        failure(oid).map(|it| format!(": {it}")).unwrap_or_default()
                    ));
                }
            }
        }
        tables.insert(plan.table.name.clone(), plan.upstream(problem));
    }
    // These go first, because an entry may be blocking its table's updates.
    let stale = own.iter().flat_map(|it| &it.entries).filter(|(oid, _)| !wanted.contains(oid));
    changes.splice(0..0, stale.map(|(oid, entry)| (*oid, drop_entry(name, entry))));
    changes.splice(0..0, own.and(exclusions.record()).map(|it| (0, it)));
    Ok((tables, changes))
}

impl Surveyor {
    pub async fn survey(&mut self, pool: &Pool, mirror: &MirrorRecord) -> Result<Survey> {
        let mut connection = match self.watch.take() {
            Some((mut connection, fingerprint, until)) if Instant::now() < until => {
                let row = Row::last_of(connection.query("EXECUTE own").await?)?;
                if row.text(0)? == fingerprint {
                    self.watch = Some((connection, fingerprint, until));
                    return self.answer(&row);
                }
                connection
            }
            Some((connection, ..)) => connection,
            None => pool.take().await?,
        };
        // DDL may keep coming, so a table can still be unpublished after the last round.
        for round in 0.. {
            let started = Instant::now();
            connection.query("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
            let description = describe(&mut connection, mirror).await?;
            let row = Row::last_of(
                connection
                    .query(&format!("{}; EXECUTE own; COMMIT", description.prepare_fingerprint()))
                    .await?,
            )?;
            self.failures.retain(|_, (at, _)| at.elapsed() < RETRY_INTERVAL);
            let (tables, mut changes) =
                assess(&description, mirror, |oid| Some(self.failures.get(&oid)?.1.clone()))?;
            changes.retain(|(oid, _)| !self.failures.contains_key(oid));
            if std::mem::replace(&mut self.has_had_publication, true)
                && description.publication.is_none()
            {
                return Err(Error::invalid(format!(
                    "the publication {:?} was dropped",
                    mirror.definition.slot
                )));
            } else if description.publication.is_none() {
                pool.query(&format!(
                    "CREATE PUBLICATION {}",
                    escape_identifier(&mirror.definition.slot)
                ))
                .await?;
            } else if changes.is_empty() || round == 3 {
                if *self.tables != tables {
                    self.tables = Arc::new(tables);
                }
                let until = Instant::now() + DESCRIBE_INTERVAL.max(20 * started.elapsed());
                self.watch = Some((connection, row.text(0)?.to_owned(), until));
                return self.answer(&row);
            }
            self.publish(pool, changes).await?;
        }
        unreachable!("the fourth round returns")
    }

    async fn publish(&mut self, pool: &Pool, changes: Vec<(u32, String)>) -> Result<()> {
        for (oid, statements) in changes {
            match pool.query(&format!("BEGIN; {LOCK_TIMEOUT}; {statements}; COMMIT")).await {
                Ok(_) => {}
                Err(failure) if failure.code.is_empty() => return Err(failure.into()),
                // Other DDL came first, and the next description shows it.
                Err(failure) if failure.code.starts_with("42") && failure.code != "42501" => {}
                Err(failure) => drop(self.failures.insert(oid, (Instant::now(), failure.message))),
            }
        }
        Ok(())
    }

    fn answer(&self, row: &Row) -> Result<Survey> {
        Ok(Survey {
            tables: self.tables.clone(),
            seen: visibility(row.text(1)?)?,
            flushed: row.parse(2)?,
        })
    }
}
