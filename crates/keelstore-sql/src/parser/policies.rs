//! CREATE, ALTER and DROP POLICY.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Command, Error, Result};

use super::offsets::Offsets;
use super::privileges::RoleName;
use super::{Name, Words, syntax};
use crate::common::action::Action;

pub(crate) struct PolicyStatement {
    pub name: String,
    pub table: Name,
    pub edit: PolicyEdit,
}

pub(crate) enum PolicyEdit {
    Create { is_restrictive: bool, command: Option<Command>, clauses: PolicyClauses },
    Alter(PolicyClauses),
    Rename(String),
    Drop { if_exists: bool },
}

/// The expressions are as they were written.
pub(crate) struct PolicyClauses {
    pub roles: Option<Vec<RoleName>>,
    pub using: Option<String>,
    pub check: Option<String>,
}

impl PolicyStatement {
    pub fn action(&self) -> Action {
        match self.edit {
            PolicyEdit::Create { .. } => Action::CreatePolicy,
            PolicyEdit::Alter(_) | PolicyEdit::Rename(_) => Action::AlterPolicy,
            PolicyEdit::Drop { .. } => Action::DropPolicy,
        }
    }
}

impl Words<'_> {
    pub(super) fn policy_statement(&mut self) -> Result<Option<PolicyStatement>> {
        let Some(verb) =
            ["CREATE", "ALTER", "DROP"].into_iter().find(|it| self.take(&format!("{it} POLICY")))
        else {
            return Ok(None);
        };
        let (if_exists, name) = (verb == "DROP" && self.take("IF EXISTS"), self.name()?);
        self.require("ON")?;
        let table = self.table()?;
        let edit = match verb {
            "DROP" => {
                let _ = self.take("RESTRICT") || self.take("CASCADE");
                PolicyEdit::Drop { if_exists }
            }
            "ALTER" if self.take("RENAME TO") => PolicyEdit::Rename(self.name()?),
            "ALTER" => PolicyEdit::Alter(self.policy_clauses()?),
            _ => {
                let is_restrictive = !self.take("AS PERMISSIVE") && self.take("AS RESTRICTIVE");
                let command = Command::ALL.into_iter().find(|it| self.take(&format!("FOR {it}")));
                let _ = command.is_none() && self.take("FOR ALL");
                PolicyEdit::Create { is_restrictive, command, clauses: self.policy_clauses()? }
            }
        };
        Ok(Some(PolicyStatement { name, table, edit }))
    }

    fn policy_clauses(&mut self) -> Result<PolicyClauses> {
        Ok(PolicyClauses {
            roles: self.take("TO").then(|| self.role_names()).transpose()?,
            using: self.take("USING").then(|| self.text_in_parentheses()).transpose()?,
            check: self.take("WITH CHECK").then(|| self.text_in_parentheses()).transpose()?,
        })
    }

    /// Parses an expression, and returns its text.
    fn text_in_parentheses(&mut self) -> Result<String> {
        let text = self.1.ok_or_else(|| Error::invalid("a policy takes no parameters"))?;
        let (mut offsets, open) =
            (Offsets::new(text), self.0.expect_token(&Token::LParen).map_err(syntax)?);
        self.expr()?;
        let close = self.0.expect_token(&Token::RParen).map_err(syntax)?;
        // The line break after a last comment must stay.
        Ok(text[offsets.of(open.span.end)..offsets.of(close.span.start)]
            .trim_matches(' ')
            .to_owned())
    }
}
