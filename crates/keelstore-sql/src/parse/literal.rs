//! Numbers that DataFusion would misread.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{ColumnBuilder, ColumnType};
use keelstore_formats::{Epoch, Raw, Shown, convert};

/// A decimal type with as many places as this number has, if 38 digits can hold those.
pub(crate) fn number_type(digits: &str) -> Option<ColumnType> {
    let (significand, exponent) =
        digits.trim_ascii().split_once(['e', 'E']).unwrap_or((digits.trim_ascii(), "0"));
    let places = significand.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i64);
    let scale = (places - i64::from(exponent.parse::<i32>().ok()?)).max(0);
    (scale <= 38).then_some(ColumnType::Decimal { precision: 38, scale: scale as u8 })
}

/// DataFusion reads `1e3` as a decimal with a negative scale, which its functions get wrong. So an
/// exponent is written out, or where 38 digits are too few the number becomes a float.
pub(super) fn number(digits: &str) -> Vec<Token> {
    if !digits.contains(['e', 'E']) {
        return vec![Token::Number(digits.to_owned(), false)];
    }
    let written_out = number_type(digits).and_then(|ty| {
        let value = convert(&Raw::Number(digits.into()), &ty, Epoch::Millis).ok()?;
        Shown::new(&ColumnBuilder::collect(&ty, [value]), false).ok()?.text(0).ok()
    });
    match written_out {
        Some(plain) if plain.contains('.') => vec![Token::Number(plain, false)],
        Some(whole) => vec![Token::Number(whole + ".0", false)],
        None => vec![
            Token::SingleQuotedString(digits.to_owned()),
            Token::DoubleColon,
            Token::make_keyword("FLOAT8"),
        ],
    }
}
