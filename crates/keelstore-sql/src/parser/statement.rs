//! The parsed statements, and the action that each one requests.

use datafusion::sql::sqlparser::ast;
use keelstore_catalog::InputColumn;
use keelstore_core::TextPosition;
use keelstore_formats::postgres::CopyFormat;

use super::{
    AlterTable, ClientStatement, CreateTable, Options, ReplicationStatement, UserStatement,
};
use crate::common::action::Action;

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
        /// An empty list means all columns.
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
        /// Where the query starts in the statement.
        start: Option<TextPosition>,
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
    Replication(ReplicationStatement),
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
    UpgradeCluster,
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
    pub fn cannot_roll_back(&self) -> bool {
        match self {
            Self::AlterSource { alteration, .. } => {
                matches!(alteration, Alteration::Reset { .. } | Alteration::ResetOffsets { .. })
            }
            Self::Rebalance { is_dry_run } => !is_dry_run,
            _ => {
                matches!(self, Self::Replication(_) | Self::AlterNode { .. } | Self::UpgradeCluster)
            }
        }
    }

    pub fn action(&self) -> Action {
        use ReplicationStatement as C;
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
            Self::Replication(C::Create { .. }) => Action::CreateReplication,
            Self::Replication(C::Pause { .. } | C::Set { .. } | C::Promote(_)) => {
                Action::AlterReplication
            }
            Self::Replication(C::Drop { .. }) => Action::DropReplication,
            Self::Replication(C::BackUp { .. }) => Action::BackUp,
            Self::Replication(C::Restore { .. }) => Action::Restore,
            Self::Client(statement) => statement.action(),
            Self::User(UserStatement::Create { .. }) => Action::CreateUser,
            Self::User(UserStatement::Alter { .. }) => Action::AlterUser,
            Self::User(UserStatement::Drop { .. }) => Action::DropUser,
            Self::CancelQuery(_) => Action::CancelQuery,
            Self::Rebalance { .. } => Action::Rebalance,
            Self::AlterNode { .. } => Action::AlterNode,
            Self::UpgradeCluster => Action::AlterCluster,
            Self::CreateSource { .. } => Action::CreateSource,
            Self::PreviewSource { .. } => Action::PreviewSource,
            Self::AlterSource { .. } => Action::AlterSource,
            Self::DropSource { .. } => Action::DropSource,
        }
    }
}

/// The parts of a source's transform that a statement specifies.
#[derive(Default)]
pub(crate) struct Selection {
    pub columns: Option<Vec<InputColumn>>,
    pub select: Option<String>,
}

pub(crate) enum Alteration {
    Pause,
    Resume,
    Set(Options),
    Select(Selection),
    /// RESET TO a position. `start` accepts the same values as the option `start`.
    Reset {
        start: String,
        force: bool,
    },
    /// RESET TO OFFSETS. `offsets` is a JSON object from partition to offset.
    ResetOffsets {
        offsets: String,
        force: bool,
    },
}
