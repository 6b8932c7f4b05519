//! The parsed statements, and the action that each one requests.

use datafusion::sql::sqlparser::ast;
use keelstore_catalog::InputColumn;
use keelstore_core::TextPosition;
use keelstore_formats::postgres::CopyFormat;

use super::BackupStatement;
use super::{
    AlterTable, Change, ClientStatement, CreateTable, IndexStatement, Kind, Name, ObjectStatement,
    Options, ReplicationStatement, UserStatement,
};
use super::{MirrorStatement, SinkStatement};
use crate::common::action::Action;

pub(crate) enum Statement {
    Query(Box<ast::Statement>),
    Insert(Box<Insert>),
    Change(Box<Change>),
    CopyIn {
        table: Name,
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
        create: Box<CreateTable>,
        if_not_exists: bool,
    },
    /// `kind` is the word after ALTER. As in PostgreSQL, ALTER TABLE can also rename a view.
    AlterTable {
        kind: Kind,
        name: Name,
        if_exists: bool,
        alter: AlterTable,
    },
    CreateView {
        name: Name,
        query: String,
        /// Where the query starts in the statement.
        start: Option<TextPosition>,
        or_replace: bool,
    },
    CreateMaterialized(Box<CreateMaterialized>),
    Refresh {
        name: Name,
        is_without_rows: bool,
    },
    Drop {
        kind: Kind,
        names: Vec<Name>,
        if_exists: bool,
        cascade: bool,
        /// The tables cannot be undropped, nor can earlier ones of their names.
        purge: bool,
    },
    Object(ObjectStatement),
    Index(IndexStatement),
    ShowCreate(Kind, Name),
    Truncate {
        names: Vec<Name>,
        restarts_identity: bool,
    },
    /// ANALYZE, or LOCK in a mode that keeps nobody from anything. Only the names are checked.
    Mention(Action, Vec<Name>),
    Cursor(CursorStatement),
    Prepare(Preparation),
    Execute(Execution),
    Flush(Name),
    Compact(Name),
    Check(Name),
    SetShards {
        name: Name,
        if_exists: bool,
        count: String,
    },
    Vacuum {
        table: Name,
        options: Options,
    },
    Replication(ReplicationStatement),
    Backup(Box<BackupStatement>),
    Mirror(MirrorStatement),
    Sink(SinkStatement),
    Client(ClientStatement),
    User(UserStatement),
    Privilege(super::PrivilegeStatement),
    Policy(super::PolicyStatement),
    Token(super::TokenStatement),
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
        table: Name,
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

pub(crate) struct CreateMaterialized {
    pub name: Name,
    pub if_not_exists: bool,
    pub options: Options,
    pub query: String,
    /// Where the query starts in the statement.
    pub start: Option<TextPosition>,
    pub is_without_rows: bool,
}

pub(crate) struct Insert {
    pub written: ast::Insert,
    /// OVERRIDING SYSTEM VALUE.
    pub overrides_identity: bool,
}

impl Statement {
    /// Whether a write has RETURNING.
    pub fn returns_written_rows(&self) -> bool {
        match self {
            Self::Insert(insert) => insert.written.returning.is_some(),
            Self::Change(change) => change.returning.is_some(),
            _ => false,
        }
    }
    pub fn cannot_roll_back(&self) -> bool {
        match self {
            Self::AlterSource { alteration, .. } => {
                matches!(alteration, Alteration::Reset { .. } | Alteration::ResetOffsets { .. })
            }
            Self::Rebalance { is_dry_run } => !is_dry_run,
            Self::Backup(statement) => statement.cannot_roll_back(),
            Self::Sink(statement) => statement.cannot_roll_back(),
            _ => {
                matches!(
                    self,
                    Self::Replication(_)
                        | Self::Mirror(_)
                        | Self::SetShards { .. }
                        | Self::AlterNode { .. }
                        | Self::UpgradeCluster
                )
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
            Self::Change(change) => change.action,
            Self::CopyIn { .. } => Action::CopyIn,
            Self::CopyOut { .. } => Action::CopyOut,
            Self::CopyToFile { .. } => Action::CopyToFile,
            Self::CreateTable { create, .. } if create.query.is_some() => Action::CreateTableAs,
            Self::CreateTable { .. } => Action::CreateTable,
            Self::AlterTable { kind: Kind::View, .. } => Action::AlterView,
            Self::AlterTable { kind: Kind::MaterializedView, .. } => Action::AlterMaterializedView,
            Self::AlterTable { .. } => Action::AlterTable,
            Self::CreateView { .. } => Action::CreateView,
            Self::CreateMaterialized(_) => Action::CreateMaterializedView,
            Self::Refresh { .. } => Action::Refresh,
            Self::Drop { kind: Kind::MaterializedView, .. } => Action::DropMaterializedView,
            Self::Drop { kind: Kind::View, .. } => Action::DropView,
            Self::Drop { kind: Kind::Schema, .. } => Action::DropSchema,
            Self::Drop { kind: Kind::Type, .. } => Action::DropType,
            Self::Drop { kind: Kind::Sequence, .. } => Action::DropSequence,
            Self::Drop { .. } => Action::DropTable,
            Self::Object(statement) => statement.action(),
            Self::Index(IndexStatement::Create(_)) => Action::CreateIndex,
            Self::Index(IndexStatement::Drop { .. }) => Action::DropIndex,
            Self::ShowCreate(
                Kind::Source | Kind::Mirror | Kind::Sink | Kind::Replication | Kind::User,
                _,
            ) => Action::ShowConnection,
            Self::ShowCreate(..) => Action::ShowCreate,
            Self::Truncate { .. } => Action::Truncate,
            Self::Mention(action, _) => *action,
            Self::Cursor(CursorStatement::Declare { .. }) => Action::Declare,
            Self::Cursor(CursorStatement::Fetch { is_move: true, .. }) => Action::Move,
            Self::Cursor(CursorStatement::Fetch { .. }) => Action::Fetch,
            Self::Prepare(_) => Action::Prepare,
            Self::Execute(_) => Action::Execute,
            Self::Flush(_) => Action::Flush,
            Self::Compact(_) => Action::Compact,
            Self::Check(_) => Action::Check,
            Self::SetShards { .. } => Action::AlterTable,
            Self::Vacuum { .. } => Action::Vacuum,
            Self::Replication(C::Create { .. }) => Action::CreateReplication,
            Self::Replication(C::Pause { .. } | C::Set { .. } | C::Promote(_)) => {
                Action::AlterReplication
            }
            Self::Replication(C::Drop { .. }) => Action::DropReplication,
            Self::Backup(statement) => statement.action(),
            Self::Mirror(statement) => statement.action(),
            Self::Sink(statement) => statement.action(),
            Self::Client(statement) => statement.action(),
            Self::User(statement) => statement.action(),
            Self::Privilege(statement) => statement.action(),
            Self::Policy(statement) => statement.action(),
            Self::Token(super::TokenStatement::Create { .. }) => Action::CreateToken,
            Self::Token(super::TokenStatement::Drop { .. }) => Action::DropToken,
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

pub(crate) enum CursorStatement {
    Declare {
        name: String,
        query: Box<ast::Statement>,
        is_held: bool,
    },
    /// MOVE only counts the rows.
    Fetch {
        name: String,
        count: u64,
        is_move: bool,
    },
}

pub(crate) struct Preparation {
    pub name: String,
    pub types: Vec<ast::DataType>,
    pub text: String,
}

pub(crate) struct Execution {
    pub name: String,
    pub arguments: Vec<ast::Expr>,
}
