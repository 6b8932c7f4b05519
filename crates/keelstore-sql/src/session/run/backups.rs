//! Runs BACKUP, RESTORE, UNDROP, and the statements that list and check backups.

use keelstore_core::{Error, ErrorKind, Result};
use keelstore_engine::{Attempts, Transaction};

use crate::common::error::unless;
use crate::ddl::{backups, history};
use crate::parser::BackupStatement;
use crate::planner::query::Planner;
use crate::session::outcome::Effect;

pub(super) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: &BackupStatement,
    attempts: &mut Attempts,
) -> Result<Effect> {
    let engine = &planner.names.client.engine;
    Ok(match statement {
        BackupStatement::BackUp { table, url, options } => {
            Effect::Rows(backups::back_up(planner, table.as_ref(), url, options).await?)
        }
        BackupStatement::Show(url) => Effect::Rows(backups::list(engine, url).await?),
        BackupStatement::Check { url, moment } => {
            Effect::Rows(backups::check(planner, url, moment.as_ref()).await?)
        }
        BackupStatement::Restore { table, url, moment, options } => {
            attempts.make_this_the_last();
            match table {
                Some(table) => {
                    backups::restore_table(planner, table, (url, moment.as_ref()), options)
                        .await
                        .map(|()| Effect::Done)?
                }
                None if planner.names.client.login().is_some_and(|it| it.token.is_some()) => {
                    let cause = "RESTORE DATABASE brings users in, so log in with a password, not with a token";
                    return Err(Error::forbidden(cause));
                }
                None => Effect::Notice(
                    backups::restore_database(planner, (url, moment.as_ref()), options).await?,
                ),
            }
        }
        BackupStatement::RestorePast { table, from, moment, options } => {
            history::restore(planner, work, (table, from), moment, options)
                .await?
                .map_or(Effect::Done, Effect::Notice)
        }
        BackupStatement::Undrop { table, to } => {
            history::undrop(planner, table, to.as_ref()).await.map(|()| Effect::Done)?
        }
        BackupStatement::DropSchedule { url, if_exists } => {
            unless(*if_exists, ErrorKind::NotFound, engine.drop_backup_schedule(url).await)
                .map(|()| Effect::Done)?
        }
    })
}
