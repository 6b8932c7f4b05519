//! Chooses the type of a mirrored column: our own where there is one, and otherwise text.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::stored_name;
use keelstore_core::{CHAR_LENGTH_MAX, ColumnType, EnumType, Modifier};
use serde::Deserialize;

const TEXT: u32 = 25;
const VARCHAR: u32 = 1043;
/// A type modifier counts the four bytes of a value's header.
const HEADER: i32 = 4;

/// The types that the tables use, by their oids.
#[derive(Deserialize)]
pub struct Types(BTreeMap<u32, Type>);

#[derive(Deserialize)]
struct Type {
    name: String,
    /// A domain's type, which has the modifier `typmod`.
    base: Option<u32>,
    typmod: i32,
    element: Option<u32>,
    /// Whether commas part an array's elements.
    has_commas: bool,
    /// The relation that has a composite type's fields.
    relation: u32,
    labels: Vec<String>,
    /// One changes when a label is renamed, or the fields are altered.
    versions: Vec<String>,
    /// The types of the fields, or of a range's bounds.
    inner: Vec<u32>,
}

fn built_in(oid: u32, typmod: i32) -> (ColumnType, Option<Modifier>) {
    let given = u32::try_from(typmod - HEADER).ok();
    let ty = match oid {
        16 => ColumnType::Boolean,
        17 => ColumnType::Bytea,
        // The second is `oid`, which has no sign.
        20 | 26 => ColumnType::BigInt,
        21 => ColumnType::SmallInt,
        23 => ColumnType::Int,
        114 => ColumnType::Json,
        700 => ColumnType::Real,
        701 => ColumnType::Double,
        1042 => {
            return (
                ColumnType::Text,
                given.filter(|it| *it <= CHAR_LENGTH_MAX).map(Modifier::Char),
            );
        }
        VARCHAR => return (ColumnType::Text, given.map(Modifier::Varchar)),
        1082 => ColumnType::Date,
        1083 => ColumnType::Time,
        1114 => ColumnType::Timestamp,
        1184 => ColumnType::TimestampTz,
        1186 => ColumnType::Interval,
        // A negative scale reads as a large one.
        1700 => match given.map(|it| (it >> 16, it & 0xffff)) {
            Some((precision @ ..=38, scale)) if scale <= precision => {
                ColumnType::Decimal { precision: precision as u8, scale: scale as u8 }
            }
            _ => ColumnType::Numeric,
        },
        2950 => ColumnType::Uuid,
        3802 => ColumnType::Jsonb,
        _ => ColumnType::Text,
    };
    (ty, None)
}

impl Types {
    pub fn oids(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    pub fn relations(&self) -> impl Iterator<Item = u32> {
        self.0.values().map(|it| it.relation).filter(|oid| *oid != 0)
    }

    /// Looks through domains.
    fn resolve(&self, mut oid: u32, mut typmod: i32) -> (u32, i32, Option<&Type>) {
        for _ in 0..self.0.len() {
            let Some(Type { base: Some(base), typmod: own, .. }) = self.0.get(&oid) else { break };
            (oid, typmod) = (*base, typmod.max(*own));
        }
        (oid, typmod, self.0.get(&oid))
    }

    fn scalar(
        mirror: &str,
        (oid, typmod, ty): (u32, i32, Option<&Type>),
    ) -> (ColumnType, Option<Modifier>) {
        let Some(Type { name, labels, .. }) = ty.filter(|it| !it.labels.is_empty()) else {
            return built_in(oid, typmod);
        };
        let own = EnumType { name: stored_name(mirror, name), labels: labels.clone() };
        (ColumnType::Text, Some(Modifier::Enum(Arc::new(own))))
    }

    pub fn column_type(
        &self,
        mirror: &str,
        oid: u32,
        typmod: i32,
    ) -> (ColumnType, Option<Modifier>) {
        match self.resolve(oid, typmod) {
            (_, typmod, Some(Type { element: Some(element), has_commas: true, .. })) => {
                let (element, modifier) = Self::scalar(mirror, self.resolve(*element, typmod));
                (ColumnType::Array(Box::new(element)), modifier)
            }
            scalar => Self::scalar(mirror, scalar),
        }
    }

    /// See [`UpstreamColumn::meaning`](keelstore_catalog::UpstreamColumn::meaning).
    pub fn meaning(&self, oid: u32) -> Vec<String> {
        let (mut meaning, mut seen, mut due) = (Vec::new(), BTreeSet::new(), vec![oid]);
        while let Some(oid) = due.pop() {
            if let (oid, _, Some(ty)) = self.resolve(oid, -1)
                && seen.insert(oid)
            {
                meaning.push(if oid == VARCHAR { TEXT } else { oid }.to_string());
                meaning.extend_from_slice(&ty.versions);
                due.extend(ty.element.iter().chain(&ty.inner));
            }
        }
        meaning
    }
}
