//! PostgreSQL's dialect for the parser, with a bound on its work.
//!
//! `sqlparser`'s own dialect parses each function argument twice, first as a possible parameter
//! name, so nested calls take exponential time. The parser also backtracks to try alternatives
//! after a syntax error.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::DIALECT;
use super::operand::operand;
use super::respell::{IS_DISTINCT, IS_NOT_DISTINCT, keyword};

#[derive(Debug)]
pub(super) struct Metered {
    /// The remaining budget: how many more operands the parser may start to parse.
    operands: Cell<u64>,
    /// Set only for a statement with `FOR SYSTEM_TIME`, because it also makes the parser take some aliases for keywords.
    pub reads_the_past: bool,
}

impl Metered {
    pub fn for_tokens(tokens: u64) -> Self {
        Self { operands: Cell::new(10_000 + 8 * tokens), reads_the_past: false }
    }

    pub fn has_given_up(&self) -> bool {
        self.operands.get() == 0
    }
}

macro_rules! as_postgresql {
    ($($name:ident($($argument:ident: $ty:ty)?) -> $result:ty;)*) => {
        $(fn $name(&self $(, $argument: $ty)?) -> $result {
            DIALECT.$name($($argument)?)
        })*
    };
}

/// Omits the methods that only the tokenizer calls, or that matter only to statements which are
/// rejected anyway.
impl Dialect for Metered {
    fn dialect(&self) -> TypeId {
        TypeId::of::<PostgreSqlDialect>()
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.operands.update(|left| left.saturating_sub(1));
        // This is the only error after which the parser does not backtrack.
        if self.has_given_up() {
            Some(Err(ParserError::RecursionLimitExceeded))
        } else {
            operand(parser)
        }
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        use Token as T;
        let is_quantified = matches!(
            keyword(&parser.peek_nth_token_ref(1).token),
            Keyword::ANY | Keyword::SOME | Keyword::ALL
        );
        let precedence = match &parser.peek_token_ref().token {
            T::CustomBinaryOperator(name) if name == IS_DISTINCT || name == IS_NOT_DISTINCT => {
                Precedence::Is
            }
            // `sqlparser` gives these operators the precedence of `=`. It needs that only when ANY,
            // SOME or ALL follows.
            T::Tilde
            | T::TildeAsterisk
            | T::ExclamationMarkTilde
            | T::ExclamationMarkTildeAsterisk
            | T::DoubleTilde
            | T::DoubleTildeAsterisk
            | T::ExclamationMarkDoubleTilde
            | T::ExclamationMarkDoubleTildeAsterisk
                if !is_quantified =>
            {
                Precedence::PgOther
            }
            other
                if keyword(other) == Keyword::OPERATOR
                    && parser.peek_nth_token_ref(1).token == T::LParen =>
            {
                Precedence::PgOther
            }
            _ => return DIALECT.get_next_precedence(parser),
        };
        Some(Ok(self.prec_value(precedence)))
    }

    /// In `a JOIN b JOIN c ON x ON y`, the inner join is that of `b` and `c`.
    fn supports_left_associative_joins_without_parens(&self) -> bool {
        false
    }

    fn supports_table_versioning(&self) -> bool {
        self.reads_the_past
    }

    fn supports_named_fn_args_with_assignment_operator(&self) -> bool {
        true
    }

    as_postgresql! {
        is_delimited_identifier_start(character: char) -> bool;
        is_identifier_start(character: char) -> bool;
        is_identifier_part(character: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;

        prec_value(precedence: Precedence) -> u8;
        supports_filter_during_aggregation() -> bool;

        allow_extract_custom() -> bool;
        allow_extract_single_quotes() -> bool;
        supports_explain_with_utility_options() -> bool;
        supports_factorial_operator() -> bool;
        supports_bitwise_shift_operators() -> bool;
        supports_empty_projections() -> bool;
        supports_array_typedef_with_brackets() -> bool;
        supports_geometric_types() -> bool;
        supports_notnull_operator() -> bool;
        supports_interval_options() -> bool;
        supports_insert_table_alias() -> bool;
        supports_select_wildcard_with_alias() -> bool;
        supports_comma_separated_trim() -> bool;
    }
}
