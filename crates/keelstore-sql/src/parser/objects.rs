//! Schemas, enums, sequences and comments, and what all kinds of object share: DROP and SHOW CREATE.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result, Sequence};

use super::privileges::RoleName;
use super::{Name, Words, refuse, syntax};
use crate::common::action::Action;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Table,
    View,
    MaterializedView,
    Schema,
    Type,
    Sequence,
    Source,
    Mirror,
    Sink,
    Replication,
    User,
}

/// DROP with a list of names takes the first six, and COMMENT the first five.
const KINDS: [(&str, Kind); 12] = [
    ("TABLE", Kind::Table),
    ("VIEW", Kind::View),
    ("MATERIALIZED VIEW", Kind::MaterializedView),
    ("SCHEMA", Kind::Schema),
    ("TYPE", Kind::Type),
    ("SEQUENCE", Kind::Sequence),
    ("SOURCE", Kind::Source),
    ("MIRROR", Kind::Mirror),
    ("SINK", Kind::Sink),
    ("REPLICATION", Kind::Replication),
    ("USER", Kind::User),
    ("ROLE", Kind::User),
];

pub(crate) enum ObjectStatement {
    CreateSchema {
        name: String,
        if_not_exists: bool,
        owner: Option<RoleName>,
    },
    CreateEnum {
        name: Name,
        labels: Vec<String>,
    },
    /// `beside` is an existing label, and whether the new one comes after it.
    AddLabel {
        name: Name,
        label: String,
        beside: Option<(String, bool)>,
        if_not_exists: bool,
    },
    CreateSequence {
        name: Name,
        sequence: Sequence,
        if_not_exists: bool,
    },
    /// With `None`, the sequence restarts at its start.
    RestartSequence {
        name: Name,
        at: Option<i64>,
    },
    /// Without `to`, it is a form that changes nothing, such as a sequence's OWNED BY.
    SetOwner {
        kind: Kind,
        name: Name,
        to: Option<RoleName>,
    },
    Comment {
        kind: Kind,
        name: Name,
        column: Option<String>,
        text: Option<String>,
    },
}

impl ObjectStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::CreateSchema { .. } => Action::CreateSchema,
            Self::CreateEnum { .. } => Action::CreateType,
            Self::AddLabel { .. } | Self::SetOwner { kind: Kind::Type, .. } => Action::AlterType,
            Self::CreateSequence { .. } => Action::CreateSequence,
            Self::SetOwner { kind: Kind::Schema, .. } => Action::AlterSchema,
            Self::RestartSequence { .. } | Self::SetOwner { .. } => Action::AlterSequence,
            Self::Comment { .. } => Action::Comment,
        }
    }
}

impl Words<'_> {
    /// Consumes `verb` and one of the first `count` kinds, if they come next.
    fn kind(&mut self, verb: &str, count: usize) -> Option<Kind> {
        KINDS[..count].iter().find(|(word, _)| self.take(&format!("{verb} {word}"))).map(|it| it.1)
    }

    pub(super) fn dropped_kind(&mut self) -> Option<Kind> {
        self.kind("DROP", 6)
    }

    pub(super) fn shown_kind(&mut self) -> Option<Kind> {
        self.kind("SHOW CREATE", KINDS.len())
    }

    pub(super) fn name_of(&mut self, kind: Kind) -> Result<Name> {
        match kind {
            Kind::Table | Kind::View | Kind::MaterializedView | Kind::Type | Kind::Sequence => {
                self.table()
            }
            _ => self.name().map(Name::bare),
        }
    }

    pub(super) fn object_statement(&mut self) -> Result<Option<ObjectStatement>> {
        use ObjectStatement as S;
        if !["CREATE", "ALTER", "COMMENT"].iter().any(|word| self.is_word(0, word)) {
            return Ok(None);
        }
        Ok(Some(if self.take("CREATE SCHEMA") {
            let if_not_exists = self.take("IF NOT EXISTS");
            let name = (!self.is_word(0, "AUTHORIZATION")).then(|| self.name()).transpose()?;
            let owner = self.take("AUTHORIZATION").then(|| self.role_name()).transpose()?;
            let name = match (name, &owner) {
                (Some(name), _) => name,
                (None, Some(RoleName::Named(name))) => name.clone(),
                _ => return Err(Error::invalid("give the schema a name")),
            };
            S::CreateSchema { name, if_not_exists, owner }
        } else if self.take("ALTER SCHEMA") {
            let name = Name::bare(self.name()?);
            refuse(&[(!self.take("OWNER TO"), "this form of ALTER SCHEMA")])?;
            S::SetOwner { kind: Kind::Schema, name, to: Some(self.role_name()?) }
        } else if self.take("CREATE TYPE") {
            let (name, mut labels) = (self.table()?, Vec::new());
            refuse(&[(!self.take("AS ENUM"), "CREATE TYPE, except AS ENUM,")])?;
            if !self.0.consume_tokens(&[Token::LParen, Token::RParen]) {
                self.list(|words| {
                    words.string("a label, in quotes").map(|label| labels.push(label))
                })?;
            }
            S::CreateEnum { name, labels }
        } else if self.take("ALTER TYPE") {
            self.alter_type()?
        } else if self.take("CREATE SEQUENCE") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.table()?);
            S::CreateSequence { name, sequence: self.sequence_options()?, if_not_exists }
        } else if self.take("ALTER SEQUENCE") {
            let name = self.table()?;
            if self.take("OWNER TO") {
                S::SetOwner { kind: Kind::Sequence, name, to: Some(self.role_name()?) }
            } else if self.take("OWNED BY") {
                self.0.parse_object_name(false).map_err(syntax)?;
                S::SetOwner { kind: Kind::Sequence, name, to: None }
            } else if self.take("AS") {
                // A sequence has its column's type.
                self.0.parse_data_type().map_err(syntax)?;
                S::SetOwner { kind: Kind::Sequence, name, to: None }
            } else {
                refuse(&[(!self.take("RESTART"), "this form of ALTER SEQUENCE")])?;
                S::RestartSequence { name, at: self.restart_value()? }
            }
        } else if self.is_word(0, "COMMENT") {
            self.comment()?
        } else {
            return Ok(None);
        }))
    }

    fn alter_type(&mut self) -> Result<ObjectStatement> {
        let name = self.table()?;
        if self.take("OWNER TO") {
            return Ok(ObjectStatement::SetOwner {
                kind: Kind::Type,
                name,
                to: Some(self.role_name()?),
            });
        }
        refuse(&[(!self.take("ADD VALUE"), "ALTER TYPE, except ADD VALUE,")])?;
        let (if_not_exists, label) =
            (self.take("IF NOT EXISTS"), self.string("a label, in quotes")?);
        let is_after = self.take("AFTER");
        let beside = (is_after || self.take("BEFORE"))
            .then(|| self.string("a label, in quotes"))
            .transpose()?;
        Ok(ObjectStatement::AddLabel {
            name,
            label,
            beside: beside.map(|other| (other, is_after)),
            if_not_exists,
        })
    }

    fn comment(&mut self) -> Result<ObjectStatement> {
        let (kind, name, column) = if self.take("COMMENT ON COLUMN") {
            let mut path = self.0.parse_object_name(false).map_err(syntax)?;
            let column = path.0.pop().and_then(|part| part.as_ident().map(super::identifier));
            if path.0.is_empty() {
                return Err(Error::invalid("name the column with its table, as in orders.status"));
            }
            (Kind::Table, Name::of(&path)?, column)
        } else if let Some(kind) = self.kind("COMMENT ON", 5) {
            (kind, self.name_of(kind)?, None)
        } else {
            return Err(Error::unsupported(
                "COMMENT is not supported on this; it takes TABLE, VIEW, MATERIALIZED VIEW, COLUMN, SCHEMA or TYPE",
            ));
        };
        self.require("IS")?;
        let text =
            (!self.take("NULL")).then(|| self.string("a text in quotes, or NULL")).transpose()?;
        Ok(ObjectStatement::Comment {
            kind,
            name,
            column,
            text: text.filter(|text| !text.is_empty()),
        })
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        let sign = if self.0.consume_token(&Token::Minus) { "-" } else { "" };
        let digits = format!("{sign}{}", self.value()?);
        digits.parse().map_err(|_| Error::invalid(format!("{digits:?} is not a BIGINT")))
    }

    /// Parses what follows RESTART.
    pub(super) fn restart_value(&mut self) -> Result<Option<i64>> {
        let is_given = self.take("WITH")
            || matches!(self.0.peek_token_ref().token, Token::Number(..) | Token::Minus);
        is_given.then(|| self.integer()).transpose()
    }

    pub(super) fn sequence_options(&mut self) -> Result<Sequence> {
        let (mut sequence, mut start) = (Sequence::default(), None);
        loop {
            if self.take("START WITH") || self.take("START") {
                start = Some(self.integer()?);
            } else if self.take("INCREMENT BY") || self.take("INCREMENT") {
                sequence.increment = self.integer()?;
            } else if self.take("MINVALUE") {
                sequence.start = self.integer()?;
            } else if self.take("MAXVALUE") {
                let limit = self.integer()?;
                refuse(&[(
                    ![i16::MAX.into(), i32::MAX.into(), i64::MAX].contains(&limit),
                    "a MAXVALUE below that of the column's type",
                )])?;
            } else if self.take("CACHE") {
                self.integer()?;
            } else if self.take("AS") {
                self.0.parse_data_type().map_err(syntax)?;
            } else if self.take("SEQUENCE NAME") {
                self.table()?;
            } else if !["NO MINVALUE", "NO MAXVALUE", "NO CYCLE"]
                .iter()
                .any(|words| self.take(words))
            {
                refuse(&[
                    (self.take("CYCLE"), "CYCLE"),
                    (sequence.increment < 1, "an INCREMENT below 1"),
                ])?;
                return Ok(Sequence { start: start.unwrap_or(sequence.start), ..sequence });
            }
        }
    }
}
