//! A statement that has been read, and what it asks for.

use datafusion::sql::sqlparser::ast;
use keelstore_formats::postgres::CopyFormat;

use super::{
    AlterTable, Alteration, ClientStatement, CopiesStatement, CreateTable, Options, Selection,
    UserStatement,
};
use crate::Action;

pub(crate) enum Statement {
    Query(Box<ast::Statement>),
    Insert(Box<ast::Insert>),
    Update(Box<ast::Update>),
    Delete {
        delete: Box<ast::Delete>,
        is_purge: bool,
    },
    CopyIn {
        table: String,
        /// None are all.
        columns: Vec<String>,
        format: CopyFormat,
    },
    CopyOut {
        query: Box<ast::Statement>,
        format: CopyFormat,
    },
    CopyToFile {
        query: Box<ast::Statement>,
        url: String,
        format: Option<String>,
    },
    CreateTable {
        create: CreateTable,
        if_not_exists: bool,
    },
    AlterTable {
        name: String,
        if_exists: bool,
        alter: AlterTable,
    },
    CreateView {
        name: String,
        query: String,
        or_replace: bool,
    },
    DropView {
        name: String,
        if_exists: bool,
    },
    DropTable {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    ShowCreateTable(String),
    Truncate(String),
    Flush(String),
    Compact(String),
    Check(String),
    Vacuum {
        table: String,
        options: Options,
    },
    Copies(CopiesStatement),
    Client(ClientStatement),
    User(UserStatement),
    CancelQuery(String),
    Rebalance {
        is_dry_run: bool,
    },
    AlterNode {
        name: String,
        drains: bool,
    },
    CreateSource {
        name: String,
        table: String,
        options: Options,
        selection: Selection,
        if_not_exists: bool,
        reads_files: bool,
    },
    PreviewSource {
        name: String,
        limit: usize,
    },
    AlterSource {
        name: String,
        alteration: Alteration,
    },
    DropSource {
        name: String,
        if_exists: bool,
    },
}

impl Statement {
    pub fn action(&self) -> Action {
        use CopiesStatement as C;
        match self {
            Self::Query(query) if matches!(**query, ast::Statement::Explain { .. }) => {
                Action::Explain
            }
            Self::Query(_) => Action::Query,
            Self::Insert(_) => Action::Insert,
            Self::Update(_) => Action::Update,
            Self::Delete { is_purge: false, .. } => Action::Delete,
            Self::Delete { is_purge: true, .. } => Action::Purge,
            Self::CopyIn { .. } => Action::CopyIn,
            Self::CopyOut { .. } => Action::CopyOut,
            Self::CopyToFile { .. } => Action::CopyToFile,
            Self::CreateTable { .. } => Action::CreateTable,
            Self::AlterTable { .. } => Action::AlterTable,
            Self::CreateView { .. } => Action::CreateView,
            Self::DropView { .. } => Action::DropView,
            Self::DropTable { .. } => Action::DropTable,
            Self::ShowCreateTable(_) => Action::ShowCreateTable,
            Self::Truncate(_) => Action::Truncate,
            Self::Flush(_) => Action::Flush,
            Self::Compact(_) => Action::Compact,
            Self::Check(_) => Action::Check,
            Self::Vacuum { .. } => Action::Vacuum,
            Self::Copies(C::Create { .. }) => Action::CreateReplication,
            Self::Copies(C::Pause { .. } | C::Set { .. } | C::Promote(_)) => {
                Action::AlterReplication
            }
            Self::Copies(C::Drop { .. }) => Action::DropReplication,
            Self::Copies(C::BackUp { .. }) => Action::BackUp,
            Self::Copies(C::Restore { .. }) => Action::Restore,
            Self::Client(statement) => statement.action(),
            Self::User(UserStatement::Create { .. }) => Action::CreateUser,
            Self::User(UserStatement::Alter { .. }) => Action::AlterUser,
            Self::User(UserStatement::Drop { .. }) => Action::DropUser,
            Self::CancelQuery(_) => Action::CancelQuery,
            Self::Rebalance { .. } => Action::Rebalance,
            Self::AlterNode { .. } => Action::AlterNode,
            Self::CreateSource { .. } => Action::CreateSource,
            Self::PreviewSource { .. } => Action::PreviewSource,
            Self::AlterSource { .. } => Action::AlterSource,
            Self::DropSource { .. } => Action::DropSource,
        }
    }
}
