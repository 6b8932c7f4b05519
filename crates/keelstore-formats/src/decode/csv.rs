//! CSV records, into the columns that their header names.

use std::borrow::Cow;
use std::cell::LazyCell;

use keelstore_core::{ColumnType, Error, Result};

use super::Decoder;
use super::fields::Target;
use super::rows::Rows;
use crate::convert::{Marks, describe, has_two_meanings, is_json, plain_number};
use crate::csv::{self, Layout, nameless_cell};
use crate::{DecimalMark, Raw, UnknownFields};

/// What reading any one record of an input needs.
struct Sheet<'t, F> {
    /// The target of each CSV column. It is `None` if the header cell is empty, as after a trailing
    /// delimiter or above an empty column.
    targets: &'t [Option<Target>],
    /// The decimal marks that the input uses. Finding them takes a second pass, so it is done only
    /// when an ambiguous number appears.
    marks: LazyCell<Marks, F>,
    delimiter: u8,
}

fn trimmed<'t>(text: &Cow<'t, str>) -> Cow<'t, str> {
    match text {
        Cow::Borrowed(text) => text.trim().into(),
        Cow::Owned(text) => text.trim().to_owned().into(),
    }
}

/// Reads text for a column whose type comes from its values. It is a number or a boolean only if
/// JSON would write it so, which keeps codes like 007 and +49 as they are.
pub(super) fn typed_cell(text: Cow<'_, str>, mark: Option<DecimalMark>) -> Raw<'_> {
    let is_number = |text: &str| {
        text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
            && is_json(text)
            && (!text.contains(['e', 'E']) || text.contains(['.', '-', '+']))
    };
    match (&*text, mark.and_then(|mark| plain_number(&text, mark))) {
        ("true" | "false", _) => Raw::Boolean(text == "true"),
        (_, Some(plain)) if is_number(&plain) && !text.starts_with('+') => {
            Raw::Number(plain.into())
        }
        _ if mark.is_none() && is_number(&text) => Raw::Number(text),
        _ => Raw::Text(text),
    }
}

impl Decoder<'_> {
    pub(super) fn read_csv(&mut self, input: &[u8]) -> Result<()> {
        self.columns.local.finds_commas = true;
        let columns = self.columns.all;
        let layout = Layout::find(input, self.options, columns.iter().map(|it| it.name.as_str()));
        let targets = self.header(&layout.header(input)?)?;
        let known = Marks::of(self.report.conventions.decimal);
        let marks = LazyCell::new(|| {
            let (mut records, mut marks) = (layout.records(input), known);
            let is_number =
                |it: &_| matches!(it, Some(Target::Column(c)) if columns[*c].ty.is_number());
            while records.next_filled().is_some() {
                let numbers = records.cells.iter().zip(&targets).filter(|(_, it)| is_number(it));
                let texts = numbers.filter_map(|(cell, _)| csv::unquote(cell).ok());
                texts.for_each(|(text, _)| marks.see(text.trim()));
            }
            marks
        });
        let sheet = Sheet { targets: &targets, marks, delimiter: layout.delimiter };
        let (mut records, mut rows) = (layout.records(input), Rows::new(self));
        let mut count = 0_u64;
        while let Some(record) = records.next_filled() {
            count += 1;
            if records.ends_inside_quotes() {
                return Err(Error::invalid(format!("record {count}: a quote is never closed")));
            }
            let fill = |this: &mut Self, rows: &mut Rows| this.cells(rows, &sheet, &records.cells);
            if !self.add_record(&mut rows, record, fill)? {
                break;
            }
        }
        self.end_batch(rows)
    }

    fn header(&mut self, names: &[String]) -> Result<Vec<Option<Target>>> {
        let is_named = |name: &&String| !name.trim().is_empty();
        let named = || names.iter().filter(is_named).map(String::as_str);
        let is_known =
            |name| matches!(self.fields.target(name), Ok(Target::Column(_) | Target::Op));
        if !names.is_empty() && !named().any(is_known) {
            let first = crate::excerpt(&names[0]);
            return Err(Error::invalid(format!(
                "no CSV header names the table's columns, and the first field is {first:?}; the \
                 options delimiter and skip_lines say what parts its cells and where it is"
            )));
        }
        let targets = self.fields.targets(named()).map_err(|error| error.at("the CSV header"))?;
        let mut targets = targets.into_iter();
        Ok(names.iter().map(|name| is_named(&name).then(|| targets.next()).flatten()).collect())
    }

    fn cells(
        &self,
        rows: &mut Rows,
        sheet: &Sheet<impl FnOnce() -> Marks>,
        cells: &[&[u8]],
    ) -> Result<(), String> {
        let (len, wanted) = (cells.len(), sheet.targets.len());
        if len > wanted || len < wanted && sheet.targets[len..].iter().any(Option::is_some) {
            return Err(format!("it has {len} cells, and the header has {wanted}"));
        }
        let null = self.options.null.as_deref();
        for (nth, (&target, cell)) in sheet.targets.iter().zip(cells).enumerate() {
            let is_inferred = match target {
                Some(Target::Column(index)) => {
                    self.columns.widens(index) && {
                        let ty = &self.columns.all[index].ty;
                        ty.is_number() || *ty == ColumnType::Boolean
                    }
                }
                target => matches!(target, Some(Target::New(_))),
            };
            if let Some(target) = target.filter(|_| is_inferred) {
                let typed = |text| match typed_cell(text, self.options.decimal) {
                    Raw::Number(text)
                        if self.options.decimal.is_none()
                            && sheet.delimiter == b';'
                            && has_two_meanings(&text) =>
                    {
                        Raw::Text(text)
                    }
                    raw => raw,
                };
                rows.set(target, &csv::value(cell, null)?.map_or(Raw::Null, typed))?;
                continue;
            }
            let index = match target {
                Some(Target::Column(index)) => index,
                Some(Target::Op) => {
                    rows.set(Target::Op, &csv::value(cell, null)?.map_or(Raw::Null, Raw::Text))?;
                    continue;
                }
                None if self.options.unknown_fields != UnknownFields::Ignore
                    && !matches!(cell.trim_ascii(), b"" | b"\"\"") =>
                {
                    return Err(nameless_cell(nth));
                }
                _ => continue,
            };
            let ty = &self.columns.all[index].ty;
            let raw = match csv::value(cell, null).map_err(|cause| rows.in_column(index, &cause))? {
                None => Raw::Null,
                Some(text)
                    if ty.is_number()
                        && self.options.decimal.is_none()
                        && has_two_meanings(text.trim()) =>
                {
                    // Do not assume a decimal point if the delimiter is a semicolon, which suggests
                    // decimal commas, or in an integer column, where 1.000 is an unusual way to
                    // write 1.
                    let expects_points = sheet.delimiter != b';' && !ty.is_integer();
                    let settled =
                        sheet.marks.settle(trimmed(&text), expects_points).and_then(|plain| {
                            let is_point = plain.contains('.') == text.contains('.');
                            rows.conventions
                                .see_mark(if is_point {
                                    DecimalMark::Point
                                } else {
                                    DecimalMark::Comma
                                })
                                .map(|()| plain)
                        });
                    match settled {
                        Ok(plain) => Raw::Number(plain),
                        Err(cause) => {
                            return Err(
                                rows.in_column(index, &describe(&Raw::Text(text), ty, cause))
                            );
                        }
                    }
                }
                Some(text) => Raw::Text(text),
            };
            rows.set(Target::Column(index), &raw)?;
        }
        Ok(())
    }
}
