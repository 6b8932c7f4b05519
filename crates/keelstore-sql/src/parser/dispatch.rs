//! Identifies a statement by its first words, and parses it.

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result, TextPosition};

use super::statement::Statement;
use super::{
    Change, Insert, Kind, Words, position_of, refuse, show_name, show_text, stored_query, syntax,
};
use crate::common::action::Action;

const SHOW_COLUMNS: &str = "SELECT table_catalog, table_schema, table_name, column_name, data_type, is_nullable
    FROM information_schema.columns WHERE (table_schema, table_name) = (SELECT nspname, relname
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = $relation)";

const DESCRIBE: &str = "SELECT attname AS name, format_type(atttypid, atttypmod) AS type, NOT attnotnull AS nullable,
        coalesce(attnum = ANY (conkey), false) AS is_key, adbin AS \"default\", col_description(attrelid, attnum) AS comment
    FROM pg_catalog.pg_attribute LEFT JOIN pg_catalog.pg_constraint ON conrelid = attrelid
    LEFT JOIN pg_catalog.pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = $relation ORDER BY attnum";

impl Words<'_> {
    pub(super) fn statement(&mut self) -> Result<Statement> {
        let is_temporary =
            ["TEMP", "TEMPORARY", "LOCAL TEMP", "LOCAL TEMPORARY", "GLOBAL TEMPORARY"];
        let is_temporary = self.is_word(0, "CREATE")
            && is_temporary.iter().any(|words| self.take(&format!("CREATE {words} TABLE")));
        Ok(if is_temporary || self.take("CREATE TABLE") || self.take("CREATE UNLOGGED TABLE") {
            let if_not_exists = self.take("IF NOT EXISTS");
            Statement::CreateTable {
                create: Box::new(self.create_table(is_temporary)?),
                if_not_exists,
            }
        } else if let Some(statement) = self.backup_statement()? {
            Statement::Backup(Box::new(statement))
        } else if self.take("MERGE") {
            Statement::Change(Box::new(self.merge()?))
        } else if self.take("DESCRIBE TABLE") || self.take("DESCRIBE") || self.take("DESC") {
            self.about_relation(DESCRIBE)?
        } else if self.take("ANALYZE") {
            let has_names = matches!(self.0.peek_token_ref().token, Token::Word(_));
            Statement::Mention(
                Action::Analyze,
                if has_names { self.separated(Self::table)? } else { Vec::new() },
            )
        } else if self.take("LOCK TABLE") || self.take("LOCK") {
            let names = self.separated(Self::table)?;
            refuse(&[(!self.take("IN ACCESS SHARE MODE"), "LOCK, except IN ACCESS SHARE MODE,")])?;
            self.take("NOWAIT");
            Statement::Mention(Action::Lock, names)
        } else if self.take("SHOW TABLES") {
            Statement::Query(stored_query("SELECT * FROM information_schema.tables")?)
        } else if self.take("SHOW COLUMNS FROM") || self.take("SHOW COLUMNS IN") {
            self.about_relation(SHOW_COLUMNS)?
        } else if self.take("TRUNCATE TABLE") || self.take("TRUNCATE") {
            self.take_only();
            let names = self.separated(Self::table)?;
            let restarts_identity =
                !self.take("CONTINUE IDENTITY") && self.take("RESTART IDENTITY");
            // No table refers to another, so there is nothing to cascade to.
            let _ = self.take("RESTRICT") || self.take("CASCADE");
            Statement::Truncate { names, restarts_identity }
        } else if self.take("FLUSH TABLE") {
            Statement::Flush(self.table()?)
        } else if self.take("COMPACT TABLE") {
            Statement::Compact(self.table()?)
        } else if self.take("CHECK TABLE") {
            Statement::Check(self.table()?)
        } else if self.take("VACUUM TABLE") || self.take("VACUUM") {
            Statement::Vacuum { table: self.table()?, options: self.with()? }
        } else if self.take("REBALANCE") {
            Statement::Rebalance { is_dry_run: self.take("DRY RUN") }
        } else if self.take("ALTER CLUSTER") {
            self.require("UPGRADE")?;
            Statement::UpgradeCluster
        } else if self.take("ALTER NODE") {
            let (name, drains) = (self.string("").or_else(|_| self.name())?, self.take("DRAIN"));
            if !drains && !self.take("RESUME") {
                return self.expected("DRAIN or RESUME");
            }
            Statement::AlterNode { name, drains }
        } else if let Some((_, kind)) = [
            ("ALTER TABLE", Kind::Table),
            ("ALTER VIEW", Kind::View),
            ("ALTER MATERIALIZED VIEW", Kind::MaterializedView),
        ]
        .into_iter()
        .find(|it| self.take(it.0))
        {
            let if_exists = self.take("IF EXISTS");
            self.take_only();
            let (name, alter) = (self.table()?, self.alter_table()?);
            match alter.shards().filter(|_| kind == Kind::Table) {
                Some(count) => Statement::SetShards { name, if_exists, count: count.to_owned() },
                None => Statement::AlterTable { kind, name, if_exists, alter },
            }
        } else if self.take("CREATE VIEW") {
            self.create_view(false)?
        } else if self.take("CREATE OR REPLACE VIEW") {
            self.create_view(true)?
        } else if let Some(statement) = self.materialized_statement()? {
            statement
        } else if let Some(statement) = self.index_statement()? {
            Statement::Index(statement)
        } else if let Some(kind) = self.dropped_kind() {
            let (if_exists, names) =
                (self.take("IF EXISTS"), self.separated(|words| words.name_of(kind))?);
            let cascade = !self.take("RESTRICT") && self.take("CASCADE");
            let purge = matches!(kind, Kind::Table | Kind::Schema) && self.take("PURGE");
            Statement::Drop { kind, names, if_exists, cascade, purge }
        } else if let Some(kind) = self.shown_kind() {
            Statement::ShowCreate(kind, self.name_of(kind)?)
        } else if let Some(statement) = self.object_statement()? {
            Statement::Object(statement)
        } else if let Some(statement) = self.cursor_statement()? {
            statement
        } else if self.take("COPY") {
            self.copy()?
        } else if self.take("CANCEL QUERY") {
            Statement::CancelQuery(self.string("the id of a query, in quotes")?)
        } else if let Some(statement) = self.client_statement()? {
            Statement::Client(statement)
        } else if let Some(statement) = self.user_statement()? {
            Statement::User(statement)
        } else if let Some(statement) = self.privilege_statement()? {
            Statement::Privilege(statement)
        } else if let Some(statement) = self.policy_statement()? {
            Statement::Policy(statement)
        } else if let Some(statement) = self.token_statement()? {
            Statement::Token(statement)
        } else if let Some(statement) = self.source_statement()? {
            statement
        } else if let Some(statement) = self.replication_statement()? {
            Statement::Replication(statement)
        } else if let Some(statement) = self.mirror_statement()? {
            Statement::Mirror(statement)
        } else if let Some(statement) = self.sink_statement()? {
            Statement::Sink(statement)
        } else {
            self.standard_statement()?
        })
    }

    fn create_view(&mut self, or_replace: bool) -> Result<Statement> {
        let (name, columns) = (self.table()?, self.view_columns()?);
        // Every view is a barrier to those who need its owner's privileges.
        if self.take("WITH") {
            self.list(|words| {
                let is_other = words.name()? != "security_barrier";
                refuse(&[(is_other, "an option of a view, except security_barrier,")])?;
                if words.0.consume_token(&Token::Eq) {
                    words.value()?;
                }
                Ok(())
            })?;
        }
        let (query, start) = self.view_query(&columns)?;
        Ok(Statement::CreateView { name, query, start, or_replace })
    }

    /// Parses the names that a view gives its columns, if it lists any.
    pub(super) fn view_columns(&mut self) -> Result<Vec<String>> {
        let mut columns = Vec::new();
        if self.0.peek_token_ref().token == Token::LParen {
            self.list(|words| words.name().map(|name| columns.push(show_name(&name))))?;
        }
        Ok(columns)
    }

    /// Parses AS and a query. Returns the query's text, and where that starts in the statement.
    pub(super) fn view_query(
        &mut self,
        columns: &[String],
    ) -> Result<(String, Option<TextPosition>)> {
        self.require("AS")?;
        let (start, mut query) =
            (position_of(self.0.peek_token_ref().span.start), self.query_text()?);
        if self.is_word(0, "WITH") {
            query.truncate(query[..query.len() - self.rest_of_text()?.len()].trim_end().len());
        }
        Ok(match columns {
            [] => (query, start),
            _ => (format!("SELECT * FROM ({query}\n) AS named ({})", columns.join(", ")), None),
        })
    }

    /// Parses the name of a table or a view, which must exist, and puts it in a query as `$relation`.
    fn about_relation(&mut self, query: &str) -> Result<Statement> {
        let name = self.0.parse_object_name(false).map_err(syntax)?.to_string();
        stored_query(&query.replace("$relation", &format!("{}::regclass", show_text(&name))))
            .map(Statement::Query)
    }

    fn standard_statement(&mut self) -> Result<Statement> {
        use ast::Statement as S;
        let start = [0, 1].map(|nth| self.0.peek_nth_token_ref(nth).to_string().to_uppercase());
        let unsupported = || {
            let is_pair = ["CREATE", "DROP", "ALTER", "SHOW"].contains(&start[0].as_str());
            let words = if is_pair { start.join(" ") } else { start[0].clone() };
            Error::unsupported(format!("this {words} statement is not supported"))
        };
        if ["CREATE", "ALTER", "REINDEX"].contains(&start[0].as_str()) {
            return Err(unsupported());
        }
        Ok(match self.0.parse_statement().map_err(syntax)? {
            S::Insert(written) => {
                Statement::Insert(Box::new(Insert { written, overrides_identity: false }))
            }
            S::Update(update) => Statement::Change(Box::new(Change::of_update(update)?)),
            S::Delete(delete) => Statement::Change(Box::new(Change::of_delete(delete)?)),
            S::Explain { statement, .. } if !matches!(*statement, S::Query(_)) => {
                return Err(unsupported());
            }
            reads @ (S::Query(_) | S::Explain { .. }) => Statement::Query(Box::new(reads)),
            _ => return Err(unsupported()),
        })
    }
}
