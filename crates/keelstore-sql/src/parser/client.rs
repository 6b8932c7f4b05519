//! Parses the statements that control transactions and settings.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::Result;

use super::Words;
use crate::common::action::Action;

/// The prefix of the value that `SET TIME ZONE INTERVAL '…'` produces. The interval's text follows
/// it.
pub(crate) const INTERVAL_ZONE: &str = "INTERVAL ";

/// The modes of a transaction that a statement names.
#[derive(Default)]
pub(crate) struct Modes {
    pub is_read_only: Option<bool>,
    pub isolation: Option<&'static str>,
}

/// A statement that affects only the client's own state. A name of `None` means ALL.
pub(crate) enum ClientStatement {
    Begin(Modes),
    SetTransaction(Modes),
    /// SET SESSION CHARACTERISTICS.
    SetDefaults(Modes),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// A `value` of `None` resets the setting to its default.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    Reset(Option<String>),
    Show(Option<String>),
    Deallocate(Option<String>),
    Close(Option<String>),
    DiscardAll,
    DiscardTemporary,
    /// It concerns something that Keelstore has none of, as in UNLISTEN or SET CONSTRAINTS.
    Nothing(Action),
}

impl ClientStatement {
    pub fn action(&self) -> Action {
        match self {
            Self::Begin(_) => Action::Begin,
            Self::Commit => Action::Commit,
            Self::Rollback => Action::Rollback,
            Self::Savepoint(_) => Action::Savepoint,
            Self::Release(_) => Action::Release,
            Self::RollbackTo(_) => Action::RollbackTo,
            Self::Set { .. } | Self::SetTransaction(_) | Self::SetDefaults(_) => Action::Set,
            Self::Reset(_) => Action::Reset,
            Self::Show(_) => Action::Show,
            Self::Deallocate(_) => Action::Deallocate,
            Self::Close(_) => Action::Close,
            Self::DiscardAll => Action::DiscardAll,
            Self::DiscardTemporary => Action::Discard,
            Self::Nothing(action) => *action,
        }
    }
}

impl Words<'_> {
    pub(super) fn client_statement(&mut self) -> Result<Option<ClientStatement>> {
        use ClientStatement as S;
        let shows_more = ["TABLES", "COLUMNS", "CREATE", "FULL", "EXTENDED"];
        Ok(Some(if self.take_with_noise("BEGIN") || self.take("START TRANSACTION") {
            S::Begin(self.transaction_modes()?)
        } else if self.take_with_noise("COMMIT") || self.take_with_noise("END") {
            S::Commit
        } else if self.take_with_noise("ROLLBACK") || self.take_with_noise("ABORT") {
            match self.take("TO SAVEPOINT") || self.take("TO") {
                true => S::RollbackTo(self.name()?),
                false => S::Rollback,
            }
        } else if self.take("SAVEPOINT") {
            S::Savepoint(self.name()?)
        } else if self.take("RELEASE SAVEPOINT") || self.take("RELEASE") {
            S::Release(self.name()?)
        } else if self.take("SET CONSTRAINTS") {
            self.separated(Self::table)?;
            let _ = self.take("DEFERRED") || self.require("IMMEDIATE").map(|()| true)?;
            S::Nothing(Action::Set)
        } else if self.take("UNLISTEN") {
            let _ = self.0.consume_token(&Token::Mul) || self.name().map(|_| true)?;
            S::Nothing(Action::Unlisten)
        } else if self.take("SET") {
            self.set()?
        } else if self.take("RESET") {
            S::Reset(self.setting_or_all()?)
        } else if !shows_more.iter().any(|word| self.is_word(1, word)) && self.take("SHOW") {
            S::Show(self.setting_or_all()?)
        } else if self.take("DEALLOCATE PREPARE") || self.take("DEALLOCATE") {
            S::Deallocate((!self.take("ALL")).then(|| self.name()).transpose()?)
        } else if self.take("DISCARD ALL") {
            S::DiscardAll
        } else if self.take("DISCARD TEMP") || self.take("DISCARD TEMPORARY") {
            S::DiscardTemporary
        } else if self.take("DISCARD PLANS") || self.take("DISCARD SEQUENCES") {
            S::Nothing(Action::Discard)
        } else {
            return Ok(None);
        }))
    }

    fn take_with_noise(&mut self, word: &str) -> bool {
        let found = self.take(word);
        let _ = found && (self.take("WORK") || self.take("TRANSACTION"));
        found
    }

    fn transaction_modes(&mut self) -> Result<Modes> {
        let mut modes = Modes::default();
        loop {
            if self.take("ISOLATION LEVEL") {
                let levels =
                    ["READ COMMITTED", "READ UNCOMMITTED", "REPEATABLE READ", "SERIALIZABLE"];
                modes.isolation = levels.into_iter().find(|level| self.take(level));
                if modes.isolation.is_none() {
                    return self.expected("READ COMMITTED or REPEATABLE READ");
                }
            } else if self.take("READ ONLY") {
                modes.is_read_only = Some(true);
            } else if self.take("READ WRITE") {
                modes.is_read_only = Some(false);
            } else if !(self.take("NOT DEFERRABLE")
                || self.take("DEFERRABLE")
                || self.0.consume_token(&Token::Comma))
            {
                return Ok(modes);
            }
        }
    }

    fn setting_or_all(&mut self) -> Result<Option<String>> {
        (!self.take("ALL")).then(|| self.setting()).transpose()
    }

    fn setting(&mut self) -> Result<String> {
        let others = [
            ("TIME ZONE", "timezone"),
            ("NAMES", "client_encoding"),
            ("SCHEMA", "search_path"),
            ("SESSION AUTHORIZATION", "session_authorization"),
            ("TRANSACTION ISOLATION LEVEL", "transaction_isolation"),
        ];
        if let Some((_, name)) = others.into_iter().find(|(words, _)| self.take(words)) {
            return Ok(name.to_owned());
        }
        let mut name = self.name()?;
        while self.0.consume_token(&Token::Period) {
            name.extend([".", &self.name()?]);
        }
        Ok(name)
    }

    fn set(&mut self) -> Result<ClientStatement> {
        if self.take("SESSION CHARACTERISTICS AS TRANSACTION") {
            return self.transaction_modes().map(ClientStatement::SetDefaults);
        }
        let is_local = !self.take("SESSION") && self.take("LOCAL");
        if self.take("TRANSACTION") {
            return Ok(ClientStatement::SetTransaction(self.transaction_modes()?));
        }
        let (name, mut values) = (self.setting()?, Vec::new());
        let _ = self.take("TO") || self.0.consume_token(&Token::Eq);
        if name == "timezone" && self.take("INTERVAL") {
            let text = self.string("an interval in quotes")?;
            let _ = self.take("HOUR TO MINUTE") || self.take("HOUR");
            return Ok(ClientStatement::Set {
                name,
                value: Some(format!("{INTERVAL_ZONE}{text}")),
                is_local,
            });
        } else if self.take("DEFAULT") || name == "timezone" && self.take("LOCAL") {
            return Ok(ClientStatement::Set { name, value: None, is_local });
        }
        while values.is_empty() || self.0.consume_token(&Token::Comma) {
            let sign = if self.0.consume_token(&Token::Minus) { "-" } else { "" };
            let value = format!("{sign}{}", self.value()?);
            // Each item of this list is one name, whatever it contains.
            values.push(if name == "search_path" { super::show_name(&value) } else { value });
        }
        Ok(ClientStatement::Set { name, value: Some(values.join(", ")), is_local })
    }
}
