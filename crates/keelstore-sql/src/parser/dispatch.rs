//! Identifies a statement by its first words, and parses it.

use datafusion::sql::sqlparser::ast;
use keelstore_core::{Error, Result};

use super::statement::Statement;
use super::{Words, position_of, stored_query, syntax};

impl Words<'_> {
    pub(super) fn statement(&mut self) -> Result<Statement> {
        Ok(if self.take("CREATE TABLE") {
            let if_not_exists = self.take("IF NOT EXISTS");
            Statement::CreateTable { create: self.create_table()?, if_not_exists }
        } else if self.take("DROP TABLE") {
            let (if_exists, name) = (self.take("IF EXISTS"), self.table()?);
            let cascade = !self.take("RESTRICT") && self.take("CASCADE");
            Statement::DropTable { name, if_exists, cascade }
        } else if self.take("SHOW CREATE TABLE") {
            Statement::ShowCreateTable(self.table()?)
        } else if self.take("SHOW TABLES") {
            Statement::Query(stored_query("SELECT * FROM information_schema.tables")?)
        } else if self.take("SHOW COLUMNS FROM") || self.take("SHOW COLUMNS IN") {
            self.show_columns()?
        } else if self.take("TRUNCATE TABLE") || self.take("TRUNCATE") {
            Statement::Truncate(self.table()?)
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
        } else if self.take("ALTER TABLE") {
            let (if_exists, name) = (self.take("IF EXISTS"), self.table()?);
            Statement::AlterTable { name, if_exists, alter: self.alter_table()? }
        } else if self.take("CREATE VIEW") {
            self.create_view(false)?
        } else if self.take("CREATE OR REPLACE VIEW") {
            self.create_view(true)?
        } else if self.take("DROP VIEW") {
            let if_exists = self.take("IF EXISTS");
            Statement::DropView { name: self.table()?, if_exists }
        } else if self.take("COPY") {
            self.copy()?
        } else if self.take("CANCEL QUERY") {
            Statement::CancelQuery(self.string("the id of a query, in quotes")?)
        } else if let Some(statement) = self.client_statement()? {
            Statement::Client(statement)
        } else if let Some(statement) = self.user_statement()? {
            Statement::User(statement)
        } else if let Some(statement) = self.source_statement()? {
            statement
        } else if let Some(statement) = self.replication_statement()? {
            Statement::Replication(statement)
        } else {
            self.standard_statement()?
        })
    }

    fn create_view(&mut self, or_replace: bool) -> Result<Statement> {
        let name = self.table()?;
        self.require("AS")?;
        let start = position_of(self.0.peek_token_ref().span.start);
        Ok(Statement::CreateView { name, query: self.query_text()?, start, or_replace })
    }

    /// Turns SHOW COLUMNS into a query for the columns of a table or a view, which must exist.
    fn show_columns(&mut self) -> Result<Statement> {
        let name = self.0.parse_object_name(false).map_err(syntax)?;
        let name = format!("'{}'::regclass", name.to_string().replace('\'', "''"));
        let query = format!(
            "SELECT table_catalog, table_schema, table_name, column_name, data_type, is_nullable \
             FROM information_schema.columns WHERE (table_schema, table_name) = (SELECT nspname, relname \
             FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = {name})"
        );
        stored_query(&query).map(Statement::Query)
    }

    fn standard_statement(&mut self) -> Result<Statement> {
        use ast::Statement as S;
        let start = [0, 1].map(|nth| self.0.peek_nth_token_ref(nth).to_string().to_uppercase());
        let unsupported = || {
            let is_pair = ["CREATE", "DROP", "ALTER", "SHOW"].contains(&start[0].as_str());
            let words = if is_pair { start.join(" ") } else { start[0].clone() };
            Error::unsupported(format!("this {words} statement is not supported"))
        };
        if ["CREATE", "ALTER"].contains(&start[0].as_str()) {
            return Err(unsupported());
        } else if ["DESCRIBE", "DESC"].contains(&start[0].as_str()) {
            return Err(Error::unsupported(
                "DESCRIBE is not supported; use SHOW CREATE TABLE, or query system.columns",
            ));
        }
        Ok(match self.0.parse_statement().map_err(syntax)? {
            S::Insert(insert) => Statement::Insert(Box::new(insert)),
            S::Update(update) => Statement::Update(Box::new(update)),
            S::Delete(delete) => Statement::Delete { delete: Box::new(delete), is_purge: false },
            S::Explain { statement, .. } if !matches!(*statement, S::Query(_)) => {
                return Err(unsupported());
            }
            reads @ (S::Query(_) | S::Explain { .. }) => Statement::Query(Box::new(reads)),
            _ => return Err(unsupported()),
        })
    }
}
