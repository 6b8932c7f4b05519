//! The conversion between a type in memory and its stored type.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use keelstore_core::{
    ColumnId, Digest, Error, Micros, Position, Result, RowId, ShardId, SourceId, TableId,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::{Lsn, Secret};
use crate::version::FormatVersion;

/// A type that can be stored, or sent to a program of another release.
pub trait Record: Sized {
    type Stored: Serialize + DeserializeOwned;

    /// Fails, and names the feature, if `version` is too old to store this value.
    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored>;

    fn from_stored(stored: Self::Stored) -> Result<Self>;
}

/// Declares the stored types of structs, with a line `field: Type = "stored name"` for each field.
///
/// A field that a later version added ends with `since V2 as "the feature's name"`. It needs that
/// version only where it differs from its default. A field after `; not stored:` is read as its
/// default.
#[macro_export]
macro_rules! record_structs {
    ($($ty:ty {
        $($(#[$attribute:meta])* $field:ident: $field_ty:ty = $name:literal
            $(since $since:ident as $feature:literal)?),* $(,)?
        $(; not stored: $skipped:ident)?
    })*) => {$(
        const _: () = {
            use $crate::records::Record;

            #[derive(::serde::Serialize, ::serde::Deserialize)]
            pub struct Stored {
                $($(#[$attribute])* #[serde(rename = $name)] $field: <$field_ty as Record>::Stored,)*
            }

            impl Record for $ty {
                type Stored = Stored;

                fn to_stored(&self, version: $crate::FormatVersion) -> ::keelstore_core::Result<Stored> {
                    let Self { $($field,)* $($skipped: _)? } = self;
                    $($(if *$field != <$field_ty>::default() {
                        version.require($crate::FormatVersion::$since, $feature)?;
                    })?)*
                    Ok(Stored { $($field: $field.to_stored(version)?,)* })
                }

                fn from_stored(stored: Stored) -> ::keelstore_core::Result<Self> {
                    Ok(Self {
                        $($field: Record::from_stored(stored.$field)?,)*
                        $($skipped: Default::default())?
                    })
                }
            }
        };
    )*};
}

/// Declares the stored types of enums, with a line `Variant = "stored name"` for each variant.
///
/// A tuple variant names its items, as in `Array(element: Box<ColumnType>)`. A struct variant lists
/// its fields as [`record_structs!`] does. A variant that a later version added ends with `since`.
/// A variant after `; not stored:` contains bytes that its sender never encodes as a record.
#[macro_export]
macro_rules! record_enums {
    ($($ty:ty {
        $($variant:ident
            $(($($item:ident: $item_ty:ty),*))?
            $({$($(#[$attribute:meta])* $field:ident: $field_ty:ty = $field_name:literal),* $(,)?})?
            = $name:literal $(since $since:ident as $feature:literal)?),* $(,)?
        $(; not stored: $skipped:ident)?
    })*) => {$(
        const _: () = {
            use $crate::records::Record;

            #[derive(::serde::Serialize, ::serde::Deserialize)]
            #[allow(clippy::large_enum_variant, reason = "it lives only while it is encoded")]
            pub enum Stored {
                $(#[serde(rename = $name)] $variant
                    $(($(<$item_ty as Record>::Stored),*))?
                    $({$(
                        $(#[$attribute])* #[serde(rename = $field_name)]
                        $field: <$field_ty as Record>::Stored
                    ),*})?,
                )*
            }

            impl Record for $ty {
                type Stored = Stored;

                fn to_stored(&self, _version: $crate::FormatVersion) -> ::keelstore_core::Result<Stored> {
                    Ok(match self {
                        $(Self::$skipped(..) => {
                            return Err(::keelstore_core::Error::bug("these bytes are sent as they are"));
                        })?
                        $(Self::$variant $(($($item),*))? $({$($field),*})? => {
                            $(_version.require($crate::FormatVersion::$since, $feature)?;)?
                            Stored::$variant
                                $(($($item.to_stored(_version)?),*))?
                                $({$($field: $field.to_stored(_version)?),*})?
                        }
                    )*})
                }

                fn from_stored(stored: Stored) -> ::keelstore_core::Result<Self> {
                    Ok(match stored {$(
                        Stored::$variant $(($($item),*))? $({$($field),*})? => Self::$variant
                            $(($(Record::from_stored($item)?),*))?
                            $({$($field: Record::from_stored($field)?),*})?,
                    )*})
                }
            }
        };
    )*};
}

/// Declares types that are stored as another type, with the conversion each way.
macro_rules! stored_as {
    ($($ty:ty => $stored:ty, $to:expr, $from:expr;)*) => {$(
        impl Record for $ty {
            type Stored = $stored;

            fn to_stored(&self, _: FormatVersion) -> Result<$stored> {
                let convert: fn(&Self) -> $stored = $to;
                Ok(convert(self))
            }

            fn from_stored(stored: $stored) -> Result<Self> {
                let convert: fn($stored) -> Self = $from;
                Ok(convert(stored))
            }
        }
    )*};
}

macro_rules! stored_as_is {
    ($($ty:ty),*) => {
        stored_as! { $($ty => $ty, Clone::clone, std::convert::identity;)* }
    };
}

stored_as_is!(bool, u8, u16, u32, u64, u128, i32, i64, i128, String, Duration, Range<u64>);

stored_as! {
    TableId => u64, |id| id.0, TableId;
    SourceId => u64, |id| id.0, SourceId;
    ColumnId => u32, |id| id.0, ColumnId;
    ShardId => u32, |id| id.0, ShardId;
    Position => u64, |position| position.0, Position;
    Lsn => u64, |lsn| lsn.0, Lsn;
    RowId => u128, |id| id.bits(), RowId::from_bits;
    Micros => i64, |time| time.0, Micros;
    Digest => u64, |digest| digest.0, Digest;
    Secret => String, |secret| secret.0.clone(), Secret;
    Cow<'static, str> => String, |text| text.to_string(), Cow::Owned;
    Cow<'static, [u8]> => Vec<u8>, |bytes| bytes.to_vec(), Cow::Owned;
    // JSON has no NaN or infinity, so a float is stored as its bits.
    f64 => u64, |float| float.to_bits(), f64::from_bits;
    // This is the newest version that another process knows. If it is newer than ours, we can use
    // only our own newest.
    FormatVersion => u64, |version| version.number(), |number| match number {
        0 => FormatVersion::default(),
        _ => FormatVersion::of_number(number).unwrap_or(FormatVersion::NEWEST),
    };
}

/// Leaves out a field that a later version added, while it has its default.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Record for Bytes {
    type Stored = String;

    fn to_stored(&self, _: FormatVersion) -> Result<String> {
        Ok(BASE64_STANDARD.encode(self))
    }

    fn from_stored(stored: String) -> Result<Self> {
        BASE64_STANDARD.decode(stored).map(Self::from).map_err(|e| Error::corrupt(e.to_string()))
    }
}

impl<T: Record> Record for Option<T> {
    type Stored = Option<T::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        self.as_ref().map(|value| value.to_stored(version)).transpose()
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        stored.map(T::from_stored).transpose()
    }
}

impl<T: Record> Record for Box<T> {
    type Stored = Box<T::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        T::to_stored(self, version).map(Box::new)
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        T::from_stored(*stored).map(Box::new)
    }
}

impl<T: Record> Record for Arc<T> {
    type Stored = T::Stored;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        T::to_stored(self, version)
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        T::from_stored(stored).map(Arc::new)
    }
}

impl<T: Record> Record for Vec<T> {
    type Stored = Vec<T::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        self.iter().map(|item| item.to_stored(version)).collect()
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        stored.into_iter().map(T::from_stored).collect()
    }
}

impl<T: Record + Ord> Record for BTreeSet<T> {
    type Stored = Vec<T::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        self.iter().map(|item| item.to_stored(version)).collect()
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        stored.into_iter().map(T::from_stored).collect()
    }
}

impl<K: Record<Stored: Ord> + Ord, V: Record> Record for BTreeMap<K, V> {
    type Stored = BTreeMap<K::Stored, V::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        self.iter()
            .map(|(key, value)| Ok((key.to_stored(version)?, value.to_stored(version)?)))
            .collect()
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        stored.into_iter().map(Record::from_stored).collect()
    }
}

impl<A: Record, B: Record> Record for (A, B) {
    type Stored = (A::Stored, B::Stored);

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        Ok((self.0.to_stored(version)?, self.1.to_stored(version)?))
    }

    fn from_stored((a, b): Self::Stored) -> Result<Self> {
        Ok((A::from_stored(a)?, B::from_stored(b)?))
    }
}

impl<T: Record, E: Record> Record for Result<T, E> {
    type Stored = Result<T::Stored, E::Stored>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        Ok(match self {
            Ok(value) => Ok(value.to_stored(version)?),
            Err(error) => Err(error.to_stored(version)?),
        })
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        Ok(match stored {
            Ok(value) => Ok(T::from_stored(value)?),
            Err(error) => Err(E::from_stored(error)?),
        })
    }
}

/// The record as JSON, with no envelope.
pub fn to_json(record: &impl Record, version: FormatVersion) -> Result<Vec<u8>> {
    serde_json::to_vec(&record.to_stored(version)?).map_err(|error| Error::bug(error.to_string()))
}

pub fn from_json<T: Record>(json: &[u8]) -> Result<T> {
    let stored = serde_json::from_slice(json).map_err(|error| Error::corrupt(error.to_string()))?;
    // This conversion fails only if a stored value, such as a schema, does not pass validation.
    T::from_stored(stored).map_err(|error| Error::corrupt(error.message))
}
