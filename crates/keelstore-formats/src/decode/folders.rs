//! Columns whose values are in a file's path, as in `region=north/`. Hive, Spark and DuckDB leave
//! such a column out of the file itself.

use arrow::array::{BooleanArray, Scalar};
use arrow::compute::kernels::zip::zip;
use keelstore_core::{ColumnBuilder, Draft, Error, Given, Result, Value};
use percent_encoding::percent_decode_str;

use super::Decoder;
use super::changes::{Need, Wanted, wider_for};
use super::csv::typed_cell;
use super::emit::Notes;
use super::fields::Target;
use crate::Raw;

/// How these programs write NULL.
const NULLS: [&str; 2] = ["__HIVE_DEFAULT_PARTITION__", "NULL"];

/// The fields that the folders of a path give, each with its text. The innermost comes first, and wins.
pub(crate) fn fields_in(path: &str) -> impl Iterator<Item = (String, Option<String>)> {
    let text = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let fields = path.rsplit('/').skip(1).filter_map(|folder| folder.split_once('='));
    fields.map(move |(name, value)| (text(name), (!NULLS.contains(&value)).then(|| text(value))))
}

impl Decoder<'_> {
    /// Takes the values of fields that records lack from the folders in `path`.
    pub fn in_folders(mut self, path: &str) -> Self {
        for (name, value) in fields_in(path) {
            if let Ok(target @ (Target::Column(_) | Target::Former(_) | Target::New(_))) =
                self.fields.target(&name)
            {
                self.folders.push((target, value));
            }
        }
        self
    }

    pub(super) fn fill_from_folders(&mut self, draft: &mut Draft, notes: &mut Notes) -> Result<()> {
        let len = draft.ops.len();
        for (target, text) in &self.folders {
            let mut all_need = |need: &dyn Fn() -> Need| {
                notes.needs.extend((0..len as u32).map(|it| (it, need())))
            };
            let typed = text.as_ref().map_or(Raw::Null, |text| typed_cell(text.into(), None));
            let index = match (*target, Wanted::of(&typed)) {
                (Target::Column(index) | Target::Former(index), _) => index,
                (Target::New(field), Some(wanted)) => {
                    all_need(&|| Need::Column(field, wanted.clone()));
                    continue;
                }
                _ => continue,
            };
            let (column, given) = (&self.columns.all[index], &mut draft.columns[index]);
            if given.as_ref().is_some_and(|given| given.present.is_none()) {
                continue;
            } else if let Some(ty) =
                wider_for(&typed, &column.ty).filter(|_| self.columns.widens(index))
            {
                all_need(&|| Need::Wider(index, ty.clone()));
                continue;
            }
            let raw = text.as_ref().map_or(Raw::Null, |text| Raw::Text(text.into()));
            let (local, epoch) = (self.columns.local, self.columns.epoch_of(index));
            let value: Value =
                local.convert(&raw, column, epoch, &mut Default::default()).map_err(|cause| {
                    Error::invalid(format!(
                        "column {:?}, which its path gives: {cause}",
                        column.name
                    ))
                })?;
            let values = match given.take() {
                Some(Given { values, present: Some(present) }) => {
                    let one = Scalar::new(ColumnBuilder::collect(&column.ty, [value]));
                    zip(&BooleanArray::new(present, None), &values, &one)?
                }
                _ => ColumnBuilder::collect(&column.ty, std::iter::repeat_n(value, len)),
            };
            *given = Some(Given::everywhere(values));
        }
        Ok(())
    }
}
