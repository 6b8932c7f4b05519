//! PostgreSQL's error codes, under the names that its manual gives them.

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind};

macro_rules! states {
    ($($name:ident $code:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum SqlState {
            $($name,)+
        }

        impl SqlState {
            pub fn of_code(code: &str) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)+
                    _ => None,
                }
            }

            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$name => $code,)+
                }
            }
        }
    };
}

states! {
    FeatureNotSupported "0A000",
    InvalidGrantOperation "0LP01",
    CardinalityViolation "21000",
    DataException "22000",
    StringDataRightTruncation "22001",
    NumericValueOutOfRange "22003",
    NullValueNotAllowed "22004",
    InvalidDatetimeFormat "22007",
    DatetimeFieldOverflow "22008",
    SubstringError "22011",
    SequenceGeneratorLimitExceeded "2200H",
    DivisionByZero "22012",
    InvalidPrecedingOrFollowingSize "22013",
    InvalidArgumentForNtile "22014",
    InvalidArgumentForNthValue "22016",
    InvalidRegularExpression "2201B",
    InvalidArgumentForLogarithm "2201E",
    InvalidArgumentForPower "2201F",
    InvalidArgumentForWidthBucket "2201G",
    InvalidRowCountInLimit "2201W",
    InvalidRowCountInOffset "2201X",
    CharacterNotInRepertoire "22021",
    InvalidParameterValue "22023",
    InvalidEscapeSequence "22025",
    ArraySubscriptError "2202E",
    InvalidTextRepresentation "22P02",
    BadCopyFileFormat "22P04",
    NotNullViolation "23502",
    UniqueViolation "23505",
    InvalidTransactionState "25000",
    ActiveTransaction "25001",
    ReadOnlyTransaction "25006",
    NoActiveTransaction "25P01",
    InFailedTransaction "25P02",
    InvalidStatementName "26000",
    InvalidAuthorization "28000",
    InvalidPassword "28P01",
    DependentObjectsStillExist "2BP01",
    InvalidCursorName "34000",
    InvalidSavepoint "3B001",
    InvalidSchemaName "3F000",
    SerializationFailure "40001",
    StatementCompletionUnknown "40003",
    SyntaxErrorOrAccessRuleViolation "42000",
    InsufficientPrivilege "42501",
    SyntaxError "42601",
    DuplicateColumn "42701",
    AmbiguousColumn "42702",
    UndefinedColumn "42703",
    UndefinedObject "42704",
    DuplicateObject "42710",
    DuplicateAlias "42712",
    AmbiguousFunction "42725",
    GroupingError "42803",
    DatatypeMismatch "42804",
    WrongObjectType "42809",
    CannotCoerce "42846",
    UndefinedFunction "42883",
    GeneratedAlways "428C9",
    UndefinedTable "42P01",
    UndefinedParameter "42P02",
    DuplicateCursor "42P03",
    DuplicatePreparedStatement "42P05",
    DuplicateSchema "42P06",
    DuplicateTable "42P07",
    InvalidColumnReference "42P10",
    InvalidObjectDefinition "42P17",
    IndeterminateDatatype "42P18",
    InvalidRecursion "42P19",
    WindowingError "42P20",
    InsufficientResources "53000",
    OutOfMemory "53200",
    TooManyConnections "53300",
    ProgramLimitExceeded "54000",
    ObjectNotInPrerequisiteState "55000",
    QueryCanceled "57014",
    SystemError "58000",
    SnapshotTooOld "72000",
    InternalError "XX000",
    DataCorrupted "XX001",
}

impl SqlState {
    /// An error of the kind [`ErrorKind::Invalid`] that has this code.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error::invalid(message).with_state(self)
    }

    /// The default code for an error that has no more specific one.
    pub(crate) fn of_kind(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Invalid => Self::SyntaxErrorOrAccessRuleViolation,
            ErrorKind::TooLarge => Self::ProgramLimitExceeded,
            ErrorKind::NotFound => Self::UndefinedObject,
            ErrorKind::AlreadyExists => Self::DuplicateObject,
            ErrorKind::Unauthenticated => Self::InvalidAuthorization,
            ErrorKind::Forbidden => Self::InsufficientPrivilege,
            ErrorKind::Cancelled => Self::QueryCanceled,
            ErrorKind::Conflict | ErrorKind::Outdated => Self::SerializationFailure,
            ErrorKind::Busy => Self::InsufficientResources,
            ErrorKind::Unavailable => Self::SystemError,
            ErrorKind::OutcomeUnknown => Self::StatementCompletionUnknown,
            ErrorKind::Exhausted => Self::OutOfMemory,
            ErrorKind::Corrupt => Self::DataCorrupted,
            ErrorKind::Bug => Self::InternalError,
        }
    }
}
