//! CREATE, ALTER, PREVIEW and DROP SOURCE.

use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_catalog::InputColumn;
use keelstore_core::{ColumnType, Error, Result};
use keelstore_formats::{Epoch, choose};

use super::{Alteration, Selection, Statement, Words, column_type, syntax};

const PREVIEW_ROWS: usize = 20;
const PREVIEW_ROWS_MAX: usize = 10_000;

impl Words<'_> {
    pub(super) fn source_statement(&mut self) -> Result<Option<Statement>> {
        Ok(Some(if self.take("CREATE SOURCE") {
            let (if_not_exists, name) = (self.take("IF NOT EXISTS"), self.name()?);
            self.require("INTO")?;
            let (table, reads_files) = (self.table()?, self.take("FROM FILES"));
            if !reads_files && !self.take("FROM KAFKA") {
                return self.expected("FROM KAFKA or FROM FILES");
            }
            let columns = self.input_columns()?;
            self.require("WITH")?;
            let (options, select) = (self.options()?, self.select()?);
            let selection = Selection { columns, select };
            Statement::CreateSource { name, table, options, selection, if_not_exists, reads_files }
        } else if self.take("ALTER SOURCE") {
            Statement::AlterSource { name: self.name()?, alteration: self.alteration()? }
        } else if self.take("PREVIEW SOURCE") {
            let (name, mut limit) = (self.name()?, PREVIEW_ROWS);
            if self.take("LIMIT") {
                limit = self.0.parse_literal_uint().map_err(syntax)? as usize;
            }
            if limit > PREVIEW_ROWS_MAX {
                return Err(Error::invalid(format!(
                    "a preview has at most {PREVIEW_ROWS_MAX} rows"
                )));
            }
            Statement::PreviewSource { name, limit }
        } else if self.take("DROP SOURCE") {
            let if_exists = self.take("IF EXISTS");
            Statement::DropSource { name: self.name()?, if_exists }
        } else {
            return Ok(None);
        }))
    }

    fn input_columns(&mut self) -> Result<Option<Vec<InputColumn>>> {
        if self.0.peek_token_ref().token != Token::LParen {
            return Ok(None);
        }
        let mut columns = Vec::new();
        self.list(|words| {
            let name = words.name()?;
            let place = format!("column {name:?}");
            let ty = column_type(&words.0.parse_data_type().map_err(syntax)?)
                .map_err(|e| e.at(&place))?;
            let mut epoch = None;
            if words.take("EPOCH") {
                let element = if let ColumnType::Array(element) = &ty { element } else { &ty };
                if !matches!(element, ColumnType::Timestamp | ColumnType::TimestampTz) {
                    return Err(Error::invalid("EPOCH is for a TIMESTAMP or TIMESTAMPTZ").at(place));
                }
                epoch =
                    Some(choose("EPOCH", &words.string("a unit, in quotes")?, &Epoch::BY_NAME)?);
            }
            columns.push(InputColumn { name, ty, epoch });
            Ok(())
        })?;
        Ok(Some(columns))
    }

    fn select(&mut self) -> Result<Option<String>> {
        self.take("AS").then(|| self.query_text()).transpose()
    }

    fn alteration(&mut self) -> Result<Alteration> {
        if self.take("PAUSE") {
            Ok(Alteration::Pause)
        } else if self.take("RESUME") {
            Ok(Alteration::Resume)
        } else if self.take("SET") {
            self.options().map(Alteration::Set)
        } else if self.take("RESET TO OFFSETS") {
            let offsets = self.string(r#"offsets like '{"0": 123}'"#)?;
            Ok(Alteration::ResetOffsets { offsets, force: self.take("FORCE") })
        } else if self.take("RESET TO") {
            let start = match ["earliest", "latest"].into_iter().find(|word| self.take(word)) {
                Some(word) => word.to_owned(),
                None if self.take("TIMESTAMP") => self.string("a timestamp, in quotes")?,
                None => return self.expected("EARLIEST, LATEST, TIMESTAMP or OFFSETS"),
            };
            Ok(Alteration::Reset { start, force: self.take("FORCE") })
        } else {
            match (self.input_columns()?, self.select()?) {
                (None, None) => self.expected("PAUSE, RESUME, SET, RESET TO or AS SELECT"),
                (columns, select) => Ok(Alteration::Select(Selection { columns, select })),
            }
        }
    }
}
