//! Parses the operands that `sqlparser` does not support or parses incorrectly.

use datafusion::sql::sqlparser::ast::{DataType, Expr, TrimWhereField, TypedString, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::DIALECT;
use super::respell::keyword;

type Parsed = Result<Expr, ParserError>;

/// Parses the next operand if it needs special handling. Returns `None` to leave it to `sqlparser`.
pub(super) fn operand(parser: &mut Parser) -> Option<Parsed> {
    let (first, second) = (&parser.peek_token_ref().token, &parser.peek_nth_token_ref(1).token);
    Some(match (first, keyword(first), second) {
        (Token::Minus | Token::Plus, ..) => signed(parser),
        (_, Keyword::TRIM, Token::LParen) => trim(parser),
        (_, Keyword::VALUES, Token::LParen) => parser.parse_query().map(Expr::Subquery),
        (Token::LParen, _, Token::RParen) => {
            parser.advance_token();
            parser.advance_token();
            Ok(Expr::Tuple(Vec::new()))
        }
        (_, Keyword::INTERVAL, Token::LParen)
            if matches!(parser.peek_nth_token_ref(4).token, Token::SingleQuotedString(_)) =>
        {
            interval(parser)
        }
        (Token::LParen, ..) if is_first_branch(parser) => parser.parse_query().map(Expr::Subquery),
        (_, Keyword::SYMMETRIC, _)
            if keyword(&parser.get_current_token().token) == Keyword::BETWEEN =>
        {
            symmetric(parser)
        }
        (Token::Word(name), _, Token::SingleQuotedString(_))
            if is_unknown_to_the_parser(&name.value) =>
        {
            typed_literal(parser)
        }
        _ => return None,
    })
}

/// A sign binds more tightly than `^` and AT TIME ZONE.
fn signed(parser: &mut Parser) -> Parsed {
    let op = if parser.next_token().token == Token::Minus {
        UnaryOperator::Minus
    } else {
        UnaryOperator::Plus
    };
    Ok(Expr::UnaryOp {
        op,
        expr: parser.parse_subexpr(DIALECT.prec_value(Precedence::AtTz))?.into(),
    })
}

/// `trim([side] [characters] FROM text)`, or `trim([side] [FROM] text [, characters])`.
fn trim(parser: &mut Parser) -> Parsed {
    parser.advance_token();
    parser.advance_token();
    let trim_where = parser
        .parse_one_of_keywords(&[Keyword::BOTH, Keyword::LEADING, Keyword::TRAILING])
        .map(|side| match side {
            Keyword::LEADING => TrimWhereField::Leading,
            Keyword::TRAILING => TrimWhereField::Trailing,
            _ => TrimWhereField::Both,
        });
    let has_from = parser.parse_keyword(Keyword::FROM);
    let (mut expr, mut trim_what, mut trim_characters) =
        (Box::new(parser.parse_expr()?), None, None);
    if !has_from && parser.parse_keyword(Keyword::FROM) {
        trim_what = Some(std::mem::replace(&mut expr, parser.parse_expr()?.into()));
    } else if parser.consume_token(&Token::Comma) {
        trim_characters = Some(vec![parser.parse_expr()?]);
    }
    parser.expect_token(&Token::RParen)?;
    Ok(Expr::Trim { trim_where, trim_what, expr, trim_characters })
}

/// Whether the parenthesis that comes next is the inner one of `((SELECT …) UNION …)`.
fn is_first_branch(parser: &Parser) -> bool {
    let mut tokens = (parser.index()..)
        .map(|index| &parser.token_at(index).token)
        .take_while(|token| **token != Token::EOF);
    let first_word = tokens.clone().find(|token| **token != Token::LParen).map(keyword);
    if parser.get_current_token().token != Token::LParen
        || !matches!(first_word, Some(Keyword::SELECT | Keyword::WITH | Keyword::VALUES))
    {
        return false;
    }
    let mut depth = 0;
    tokens.find(|token| {
        depth += i32::from(**token == Token::LParen) - i32::from(**token == Token::RParen);
        depth == 0
    });
    matches!(
        tokens.next().map(keyword),
        Some(Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT)
    )
}

/// Parses the lower bound of BETWEEN SYMMETRIC, and keeps the word SYMMETRIC as the bound's prefix.
fn symmetric(parser: &mut Parser) -> Parsed {
    let prefix = parser.parse_identifier()?;
    Ok(Expr::Prefixed {
        prefix,
        value: parser.parse_subexpr(DIALECT.prec_value(Precedence::Between))?.into(),
    })
}

/// Parses `INTERVAL (precision) 'text'`.
fn interval(parser: &mut Parser) -> Parsed {
    Ok(Expr::TypedString(TypedString {
        data_type: parser.parse_data_type()?,
        value: parser.parse_value()?,
        uses_odbc_syntax: false,
    }))
}

fn is_unknown_to_the_parser(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    matches!(
        name.as_str(),
        "name" | "oid" | "bpchar" | "regclass" | "regnamespace" | "regproc" | "regtype"
    )
}

fn typed_literal(parser: &mut Parser) -> Parsed {
    let data_type = DataType::Custom(parser.parse_identifier()?.into(), Vec::new());
    Ok(Expr::TypedString(TypedString {
        data_type,
        value: parser.parse_value()?,
        uses_odbc_syntax: false,
    }))
}
