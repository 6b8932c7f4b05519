//! The tables that a statement reads with `FOR SYSTEM_TIME AS OF`.
//!
//! A table's past columns come from the catalog, and the binder cannot wait for that. So it notes what it lacks and
//! fails, and the statement is bound again once that has been looked up.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{Expr, UnaryOperator};
use keelstore_core::{ColumnType, Error, Position, Result, TableId};
use keelstore_engine::{Moment, Table};
use parking_lot::Mutex;

const TABLES_MAX: usize = 64;

#[derive(Default)]
pub(crate) struct PastTables(Mutex<State>);

#[derive(Default)]
struct State {
    /// Where all logs ended at one moment. A commit that lands later is in none of the statement's tables.
    heads: Option<Arc<BTreeMap<TableId, Position>>>,
    /// The value of `now()` in all attempts, from the one that first asks for the past.
    now: Option<i64>,
    /// Each expression is computed once, so `now()` gives all tables the same time.
    moments: Vec<(Expr, Moment)>,
    tables: Vec<(Expr, Arc<Table>)>,
    wanted: Option<(Expr, Arc<Table>)>,
}

/// Returns the expression of a moment, and its type. The parser writes `POSITION` as `NOT`.
pub(crate) fn typed_moment(moment: &Expr) -> (&Expr, &'static ColumnType) {
    match moment {
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => (expr, &ColumnType::BigInt),
        time => (time, &ColumnType::TimestampTz),
    }
}

impl PastTables {
    pub fn now(&self) -> Option<i64> {
        self.0.lock().now
    }

    pub fn get(&self, table: &Arc<Table>, moment: &Expr) -> Result<Arc<Table>> {
        let mut state = self.0.lock();
        if let Some((_, past)) =
            state.tables.iter().find(|(own, past)| past.id() == table.id() && own == moment)
        {
            return Ok(past.clone());
        } else if state.tables.len() == TABLES_MAX {
            return Err(Error::past_limit(format!(
                "a statement reads at most {TABLES_MAX} tables of the past"
            )));
        }
        state.wanted = Some((moment.clone(), table.clone()));
        Err(Error::unsupported("FOR SYSTEM_TIME is not supported here"))
    }

    /// Looks up the table that the binder has last asked for, and returns whether there was one. `compute` gives
    /// the value of an expression.
    pub async fn look_up<F>(
        &self,
        engine: &keelstore_engine::Engine,
        compute: impl FnOnce(Expr) -> F,
    ) -> Result<bool>
    where
        F: Future<Output = Result<Moment>>,
    {
        let (wanted, heads) = {
            let mut state = self.0.lock();
            (state.wanted.take(), state.heads.clone())
        };
        let Some((expr, table)) = wanted else { return Ok(false) };
        self.0.lock().now.get_or_insert_with(|| chrono::Utc::now().timestamp_micros());
        let known = self.0.lock().moments.iter().find(|it| it.0 == expr).map(|it| it.1);
        let moment = match known {
            Some(moment) => moment,
            None => compute(expr.clone()).await?,
        };
        let heads = match heads {
            Some(heads) => heads,
            None => Arc::new(engine.log_ends().await?),
        };
        let past =
            table.as_of(moment, *heads.get(&table.id()).ok_or_else(Error::outdated)?).await?;
        let mut state = self.0.lock();
        state.heads = Some(heads);
        state.moments.push((expr.clone(), moment));
        state.tables.push((expr, past));
        Ok(true)
    }
}
