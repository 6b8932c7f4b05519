//! Parses a statement. `sqlparser` handles tokens, expressions and queries. The grammar of
//! Keelstore's own statements is implemented here.

mod alter_table;
mod backups;
mod change;
mod client;
mod copy_to_from;
mod cursor;
mod dialect;
mod dispatch;
mod fetch;

mod index;
mod materialized;
mod mirrors;
mod name;
mod objects;
mod offsets;
mod operand;
mod params;
mod pieces;
mod policies;
mod privileges;
mod redact;
mod references;
mod replications;
mod respell;
mod script;
mod show_index;
mod show_policy;
mod sinks;
mod source;
mod spelling;
mod statement;
mod table;
mod template;
mod tokens;
mod types;
mod users;
mod weight;

use datafusion::sql::sqlparser::ast::{self, Ident};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};
use keelstore_core::limits::NESTING_MAX;
use keelstore_core::{Error, Result, SqlState, TextPosition};

pub(crate) use alter_table::{AlterTable, ColumnEdit, Edit};
pub(crate) use change::{Change, Clause, Step};
pub(crate) use client::{ClientStatement, INTERVAL_ZONE, Modes};
pub(crate) use index::{CreateIndex, DeclaredPart, IndexStatement};
pub(crate) use materialized::{bytes_of, obstacle_to_live};
pub(crate) use mirrors::MirrorStatement;
pub use name::split_name;
pub(crate) use name::{DATABASE, Name, identifiers};
pub(crate) use objects::{Kind, ObjectStatement};
pub(crate) use params::param_number;
pub use params::{Param, Params};
pub(crate) use policies::{PolicyClauses, PolicyEdit, PolicyStatement};
pub(crate) use privileges::{Granting, How, PrivilegeStatement, RoleName, Targets};
pub(crate) use redact::{without_literals, without_values};
pub(crate) use references::{Named, Reference, qualify, qualify_columns, references};
pub(crate) use replications::ReplicationStatement;
pub use script::{Script, split};
pub(crate) use show_index::{show_index, show_index_part};
pub(crate) use show_policy::{show_condition, show_policy};
pub(crate) use sinks::SinkStatement;
pub(crate) use spelling::{
    show_default, show_duration, show_name, show_stored_name, show_text, show_type,
};
pub(crate) use statement::{Alteration, CreateMaterialized, Insert, Selection, Statement};
pub(crate) use statement::{CursorStatement, Execution, Preparation};
pub(crate) use table::{Constraints, CreateTable, DeclaredColumn, not_enforced};
pub(crate) use template::{Filled, Template};
pub(crate) use types::{DeclaredType, LENGTH_MAX, column_type, no_such_type};
pub(crate) use users::{TokenStatement, UserEdit, UserOption, UserStatement};
pub(crate) use weight::{GROWTH_MAX, too_heavy};

use crate::common::action::Action;
pub(crate) use backups::BackupStatement;
use dialect::Metered;

const DIALECT: PostgreSqlDialect = PostgreSqlDialect {};
/// The name of the function call that GROUPING SETS is rewritten to.
pub(crate) const GROUPING_SETS: &str = "grouping sets";
/// The field name that stands for the `*` of `(row).*`. It cannot clash with a real name, because a
/// statement cannot contain a zero byte.
pub(crate) const EVERY_FIELD: &str = "\0";

/// The contents of `WITH (name = value, …)`.
pub(crate) type Options = Vec<(String, String)>;

/// Parses a statement, and also returns its number of parameters. `admit` is called with the number
/// of tokens read so far, and may reject the statement.
pub(crate) fn parse(
    sql: &str,
    params: Params,
    admit: impl FnMut(usize) -> Result<()>,
) -> Result<(Statement, usize)> {
    let (tokens, readings, count) = tokens::read(sql, params, admit)?;
    let statement = parse_tokens(tokens, readings, (count == 0).then_some(sql));
    statement.map(|statement| (statement, count)).map_err(|error| hide_password(error, sql))
}

/// Removes the offending token from the parser's error message if the statement may contain a
/// password.
fn hide_password(mut error: Error, sql: &str) -> Error {
    let is_word = |letters: &[u8]| letters.eq_ignore_ascii_case(b"password");
    if let Some((start, found)) = error.message.split_once(", found: ")
        && sql.as_bytes().windows(8).any(is_word)
    {
        let place = found.rfind(" at Line: ").map_or("", |at| &found[at..]);
        error.message = format!("{start}{place}");
    }
    error
}

fn parse_tokens(
    mut tokens: Vec<TokenWithSpan>,
    readings: u64,
    text: Option<&str>,
) -> Result<Statement> {
    // PURGE has the same syntax as DELETE, so it is parsed as one.
    let purge =
        tokens.first_mut().filter(|first| first.token.to_string().eq_ignore_ascii_case("PURGE"));
    let is_purge = purge.map(|first| first.token = Token::make_keyword("DELETE")).is_some();
    // The parser does not know this clause of INSERT.
    let is_insert = respell::starts_with(&tokens, "INSERT");
    let clause = (0..if is_insert { tokens.len() } else { 0 })
        .find(|&at| respell::starts_with(&tokens[at..], "OVERRIDING SYSTEM VALUE"));
    let overrides_identity = clause.map(|at| drop(tokens.drain(at..at + 3))).is_some();
    // The parser's own end-of-input token has no location, and an error at the end needs one.
    let end = tokens.last().map_or(Location::empty(), |last| last.span.end);
    tokens.push(TokenWithSpan::new(Token::EOF, Span::new(end, end)));
    let mut dialect = Metered::for_tokens(readings);
    dialect.reads_the_past = respell::prepare_for_the_past(&mut tokens);
    // The tokens have passed the nesting limit already. The recursion limit is higher because one
    // level of nesting can take the parser several calls.
    let parser = Parser::new(&dialect).with_recursion_limit(NESTING_MAX * 8);
    let mut words = Words(parser.with_tokens_with_locations(tokens), text);
    let statement = words.statement();
    if dialect.has_given_up() {
        return Err(
            SqlState::SyntaxError.error("syntax error somewhere inside a deeply nested expression")
        );
    }
    let statement = match statement? {
        Statement::Change(delete) if is_purge => {
            Statement::Change(Box::new(Change { action: Action::Purge, ..*delete }))
        }
        Statement::Insert(insert) => {
            Statement::Insert(Box::new(Insert { overrides_identity, ..*insert }))
        }
        statement => statement,
    };
    let ended = words.0.consume_token(&Token::SemiColon);
    while words.0.consume_token(&Token::SemiColon) {}
    match words.0.peek_token_ref().token {
        Token::EOF => Ok(statement),
        _ if ended => Err(SqlState::SyntaxError.error("a request takes one statement")),
        _ => words.expected("the end of the statement"),
    }
}

/// Parses a statement without running it, which is fast enough for fuzzing.
pub fn check_syntax(sql: &str, params: Params) -> Result<Action> {
    parse(sql, params, |_| Ok(())).map(|(statement, _)| statement.action())
}

/// Parses the stored text of a view or a transform, or the query that COPY generates for a table.
pub(crate) fn stored_query(sql: &str) -> Result<Box<ast::Statement>> {
    match parse(sql, Params::NONE, |_| Ok(()))?.0 {
        Statement::Query(query) => Ok(query),
        _ => Err(Error::bug("what is stored is not a query")),
    }
}

/// Returns an identifier as PostgreSQL reads it: in lower case, unless it is quoted.
pub(crate) fn identifier(ident: &Ident) -> String {
    match ident.quote_style {
        Some(_) => ident.value.clone(),
        None => ident.value.to_ascii_lowercase(),
    }
}

/// Quotes a name so that it parses back to itself, whatever characters it contains.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Parses the stored text of a DEFAULT or a policy.
pub(crate) fn stored_expr(sql: &str) -> Result<ast::Expr> {
    let (tokens, readings, _) = tokens::read(sql, Params::NONE, |_| Ok(()))?;
    let dialect = Metered::for_tokens(readings);
    let parser = Parser::new(&dialect).with_recursion_limit(NESTING_MAX * 8);
    parser.with_tokens_with_locations(tokens).parse_expr().map_err(syntax)
}

/// Returns an "unsupported" error for the first of these clauses that is present.
pub(crate) fn refuse(clauses: &[(bool, &str)]) -> Result<()> {
    match clauses.iter().find(|(is_given, _)| *is_given) {
        Some((_, clause)) => Err(Error::unsupported(format!("{clause} is not supported"))),
        None => Ok(()),
    }
}

/// Converts a parser location. Returns `None` for a node that is not in the statement's text.
pub(crate) fn position_of(place: Location) -> Option<TextPosition> {
    (place.line > 0)
        .then_some(TextPosition { line: place.line as u32, column: place.column as u32 })
}

/// Sets the error's position in the statement, unless an inner node has already set it.
pub(crate) fn located(mut error: Error, span: impl FnOnce() -> Span) -> Error {
    if error.position.is_none() {
        error.position = position_of(span().start);
    }
    error
}

fn syntax(error: ParserError) -> Error {
    match error {
        ParserError::TokenizerError(cause) | ParserError::ParserError(cause) => {
            // The parser reports the location only in its message.
            let place = cause
                .rsplit_once(" at Line: ")
                .and_then(|(_, place)| place.split_once(", Column: "));
            let mut error = SqlState::SyntaxError.error(format!("syntax error: {cause}"));
            error.position = place.and_then(|(line, column)| {
                position_of(Location::new(line.parse().ok()?, column.parse().ok()?))
            });
            error
        }
        ParserError::RecursionLimitExceeded => tokens::too_deep(),
    }
}

/// Wraps the parser, to match words that it does not know as keywords. The second field is the
/// statement's text, or `None` if the statement has parameters.
struct Words<'a>(Parser<'a>, Option<&'a str>);

impl Words<'_> {
    fn is_word(&self, nth: usize, word: &str) -> bool {
        matches!(&self.0.peek_nth_token_ref(nth).token, Token::Word(next)
            if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word))
    }

    /// Consumes the space-separated `words` if they all come next, and returns whether it did.
    fn take(&mut self, words: &str) -> bool {
        let found = words.split(' ').enumerate().all(|(nth, word)| self.is_word(nth, word));
        if found {
            words.split(' ').for_each(|_| self.0.advance_token());
        }
        found
    }

    fn expected<T>(&self, what: &str) -> Result<T> {
        self.0.expected_ref(what, self.0.peek_token_ref()).map_err(syntax)
    }

    fn require(&mut self, words: &str) -> Result<()> {
        if self.take(words) { Ok(()) } else { self.expected(words) }
    }

    fn name(&mut self) -> Result<String> {
        self.0.parse_identifier().map(|ident| identifier(&ident)).map_err(syntax)
    }

    fn table(&mut self) -> Result<Name> {
        Name::of(&self.0.parse_object_name(false).map_err(syntax)?)
    }

    /// Skips the ONLY before a table's name. No table inherits from another.
    fn take_only(&mut self) {
        let has_name = matches!(self.0.peek_nth_token_ref(1).token, Token::Word(_));
        let _ = has_name && self.take("ONLY");
    }

    fn expr(&mut self) -> Result<ast::Expr> {
        self.0.parse_expr().map_err(syntax)
    }

    /// Parses `item, …`.
    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.0.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn string(&mut self, what: &str) -> Result<String> {
        let text = match self.0.peek_token().token {
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text,
            Token::DollarQuotedString(quoted) => quoted.value,
            // A placeholder remains only in a statement that is being prepared.
            Token::Placeholder(name) => name,
            _ => return self.expected(what),
        };
        self.0.advance_token();
        Ok(text)
    }

    /// Parses the value of an option or a setting.
    fn value(&mut self) -> Result<String> {
        let value = match &self.0.peek_token_ref().token {
            Token::Number(digits, _) => digits.clone(),
            Token::Word(word) if word.quote_style.is_some() => word.value.clone(),
            Token::Word(word) => word.value.to_ascii_lowercase(),
            _ => return self.string("a value"),
        };
        self.0.advance_token();
        Ok(value)
    }

    /// Parses the query that ends the statement, and returns its original text.
    fn query_text(&mut self) -> Result<String> {
        let text = self.rest_of_text()?;
        self.query().map(|_| text)
    }

    fn rest_of_text(&self) -> Result<String> {
        let text =
            self.1.ok_or_else(|| Error::invalid("a query that is stored takes no parameters"))?;
        let start = offsets::Offsets::new(text).of(self.0.peek_token_ref().span.start);
        Ok(text[start..].trim_end_matches([';', ' ', '\n']).to_owned())
    }

    fn query(&mut self) -> Result<Box<ast::Statement>> {
        Ok(Box::new(ast::Statement::Query(self.0.parse_query().map_err(syntax)?)))
    }

    /// Parses `(item, …)`, calling `item` for each element.
    fn list(&mut self, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.0.expect_token(&Token::LParen).map_err(syntax)?;
        loop {
            item(self)?;
            if self.0.consume_token(&Token::RParen) {
                return Ok(());
            }
            if !self.0.consume_token(&Token::Comma) {
                return self.expected("a comma or )");
            }
        }
    }

    fn with(&mut self) -> Result<Options> {
        if self.take("WITH") { self.options() } else { Ok(Options::new()) }
    }

    fn options(&mut self) -> Result<Options> {
        let mut options = Options::new();
        let listed = self.list(|words| {
            if !matches!(words.0.peek_token_ref().token, Token::Word(_)) {
                return words.expected("an option's name");
            }
            let name = words.name()?;
            if words.0.consume_token(&Token::Period) {
                return Err(Error::invalid(
                    r#"a name with dots needs double quotes, as in "kafka.client.id""#,
                ));
            } else if !words.0.consume_token(&Token::Eq) {
                return Err(Error::invalid(format!("option {name:?} needs = and a value")));
            }
            let value = words.value()?;
            if options.iter().any(|(given, _)| *given == name) {
                return Err(Error::invalid(format!("option {name:?} is given twice")));
            }
            options.push((name, value));
            Ok(())
        });
        match listed {
            // The parser's own message quotes the offending token, which may be a password.
            Err(error) if error.state() == SqlState::SyntaxError => Err(SqlState::SyntaxError
                .error(format!(
                    "syntax error in the options{}; write (name = 'value', …), with '' for a quote",
                    self.0.peek_token_ref().span.start
                ))),
            listed => listed.map(|()| options),
        }
    }
}
