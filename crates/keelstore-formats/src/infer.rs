//! Finds the columns of files that have no table yet. Every record is read, since a type that fits
//! only the first ones would refuse or round the rest.

mod values;

use std::collections::{HashMap, HashSet};

use arrow::array::AsArray;
use arrow::compute::max;
use arrow::datatypes::{DataType, UInt64Type};
use arrow::ipc::reader::StreamReader;
use jiter::{JiterError, Peek};
use keelstore_core::limits::COLUMNS_MAX;
use keelstore_core::{ColumnType, Error, Result};

use crate::convert::{JsonReader, Marks};
use crate::csv::nameless_cell;
use crate::csv::{self, Layout};
use crate::decode::{JsonRecords, declared_type, fields_in};
use crate::guard::guarded;
use crate::{Cutting, Format, Piece, Raw, UnknownFields, loose_name};
use values::Values;

pub struct Inferred {
    pub name: String,
    pub ty: ColumnType,
    /// Why the column is TEXT, if most of its values suggest another type.
    pub note: Option<String>,
}

pub struct Inference<'c> {
    cutting: &'c Cutting,
    columns: Vec<(String, Values)>,
    /// The index in `columns` for each spelling of a field name.
    places: HashMap<String, usize>,
    /// Whether any CSV input used semicolons as its delimiter. `has_commas` does that for commas.
    has_semicolons: bool,
    has_commas: bool,
}

impl<'c> Inference<'c> {
    pub fn new(cutting: &'c Cutting) -> Self {
        Self {
            cutting,
            columns: Vec::new(),
            places: HashMap::new(),
            has_semicolons: false,
            has_commas: false,
        }
    }

    fn place(&mut self, spelled: &str) -> Result<usize> {
        if let Some(&place) = self.places.get(spelled) {
            return Ok(place);
        }
        let name = loose_name(spelled);
        let known = self.columns.iter().position(|(known, _)| *known == name);
        let place = known.unwrap_or(self.columns.len());
        if place > COLUMNS_MAX {
            return Err(Error::too_large(format!("it has more than {COLUMNS_MAX} fields")));
        } else if known.is_none() {
            self.columns.push((name, Values::default()));
        }
        self.places.insert(spelled.to_owned(), place);
        Ok(place)
    }

    /// Examines a piece from [`cut`](crate::cut). A malformed record is left for the load to
    /// report.
    pub fn add(&mut self, Piece { format, bytes }: &Piece) -> Result<()> {
        match format {
            Format::Csv => self.add_csv(bytes),
            Format::Ndjson => {
                let lines = bytes.split(|byte| b"\r\n".contains(byte));
                let mut records = lines.filter_map(|line| str::from_utf8(line).ok());
                records.try_for_each(|record| self.add_object(record))
            }
            Format::Json => {
                let mut records = JsonRecords::new(bytes)?;
                while let Some(record) = records.next_record()? {
                    self.add_object(record)?;
                }
                Ok(())
            }

            Format::Arrow | Format::Parquet => {
                let mut stream = guarded("Arrow", || StreamReader::try_new(&bytes[..], None))?;
                let mut unsigned = Vec::new();
                for (nth, field) in stream.schema().fields().iter().enumerate() {
                    let place = self.place(field.name())?;
                    self.columns[place].1.declare(declared_type(field));
                    unsigned
                        .extend((*field.data_type() == DataType::UInt64).then_some((nth, place)));
                }
                while !unsigned.is_empty()
                    && let Some(batch) = guarded("Arrow", || stream.next().transpose())?
                {
                    for &(nth, place) in &unsigned {
                        let greatest = max(batch.column(nth).as_primitive::<UInt64Type>());
                        self.columns[place].1.see_unsigned(greatest.unwrap_or(0));
                    }
                }
                Ok(())
            }
        }
    }

    /// Examines the fields that a file's path gives, as in `region=north/`.
    pub fn add_folders(&mut self, path: &str) -> Result<()> {
        for (name, text) in fields_in(path).filter(|(name, _)| !name.is_empty()) {
            let place = self.place(&name)?;
            text.iter()
                .for_each(|text| self.columns[place].1.see_cell(text, &self.cutting.options));
        }
        Ok(())
    }

    fn add_csv(&mut self, text: &[u8]) -> Result<()> {
        let Cutting { options, columns, .. } = self.cutting;
        let layout = Layout::find(text, options, columns.iter().map(String::as_str));
        if let (None, Some(rival)) = (options.delimiter, layout.rival(text)) {
            let [one, other] = [layout.delimiter, rival].map(char::from);
            return Err(Error::invalid(format!(
                "either {one:?} or {other:?} may separate its cells; the option delimiter says which"
            )));
        }
        self.has_semicolons |= layout.delimiter == b';';
        self.has_commas |= layout.delimiter == b',';
        let header = layout.header(text)?;
        let place = |name: &String| (!name.trim().is_empty()).then(|| self.place(name)).transpose();
        let places = header.iter().map(place).collect::<Result<Vec<_>>>()?;
        let mut seen = HashSet::new();
        if let Some(&twice) = places.iter().flatten().find(|place| !seen.insert(**place)) {
            let name = &self.columns[twice].0;
            return Err(Error::invalid(format!("the header has {name:?} twice")));
        }
        let (mut records, mut first) = (layout.records(text), layout.records(text));
        if first.next_filled().is_some() && first.cells.len() > header.len() {
            let (cells, names) = (first.cells.len(), header.len());
            return Err(Error::invalid(format!(
                "record 1 has {cells} cells, and the header has {names}; the options delimiter and \
                 skip_lines say what parts its cells and where it is"
            )));
        }
        while records.next_filled().is_some() {
            let cells = records.cells.iter().filter(|_| records.cells.len() <= places.len());
            for (nth, (cell, place)) in cells.zip(&places).enumerate() {
                match (csv::value(cell, options.null.as_deref()), place) {
                    (Ok(Some(text)), Some(place)) => {
                        self.columns[*place].1.see_cell(&text, options)
                    }
                    (Ok(Some(text)), None)
                        if options.unknown_fields == UnknownFields::Error
                            && !text.trim().is_empty() =>
                    {
                        return Err(Error::invalid(nameless_cell(nth)));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn add_object(&mut self, record: &str) -> Result<()> {
        for (name, raw) in fields(record).unwrap_or_default() {
            let place = self.place(&name)?;
            self.columns[place].1.see_json(&raw, &self.cutting.options);
        }
        Ok(())
    }

    /// Returns the columns in order of first appearance, each with the narrowest type that loses no
    /// data.
    pub fn columns(self) -> Result<Vec<Inferred>> {
        let mut marks = Marks::default();
        self.columns.iter().filter_map(|(_, values)| values.marks()).for_each(|it| marks.add(it));
        let with_commas = self.columns.iter().find(|(_, it)| it.marks().is_some_and(|it| it.comma));
        if let Some((name, _)) = with_commas
            && self.cutting.options.decimal.is_none()
            && (marks.point || self.has_commas)
        {
            return Err(Error::invalid(format!(
                "column {name:?}: its commas may separate fractions or a list; the option decimal = \
                 'comma' makes it numbers, and 'point' text"
            )));
        }
        let typed = |(name, values): (String, Values)| match (
            values.note(),
            values.ty(marks, !self.has_semicolons),
        ) {
            (note, Ok(ty)) => {
                Ok(Inferred { name, note: note.filter(|_| ty == ColumnType::Text), ty })
            }
            (_, Err(cause)) => Err(Error::invalid(format!("column {name:?}: {cause}"))),
        };
        self.columns.into_iter().filter(|(name, _)| name != "_op").map(typed).collect()
    }
}

fn fields(record: &str) -> Result<Vec<(String, Raw<'_>)>, JiterError> {
    let (mut reader, mut fields) = (JsonReader::new(record), Vec::new());
    if reader.jiter.peek()? == Peek::Object {
        let mut next = reader.jiter.known_object()?.map(str::to_owned);
        while let Some(name) = next {
            let peek = reader.jiter.peek()?;
            fields.push((name, reader.value(peek, &ColumnType::Text)?));
            next = reader.jiter.next_key()?.map(str::to_owned);
        }
    }
    Ok(fields)
}
