//! Protobuf messages. Each is written as JSON, whose fields then match columns like any others.

mod files;
mod json;

use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor};

pub use files::ProtoFiles;

use super::schemas::{SchemaId, WriterSchemas};
use keelstore_core::limits::ROW_BYTES_MAX;

#[derive(Clone)]
pub struct ProtoSchema(FileDescriptor);

#[derive(Clone)]
pub struct ProtoMessage(MessageDescriptor);

/// Reads what follows the schema's id in Confluent's framing: the path of the message's type within its file.
fn read_path(rest: &mut &[u8]) -> Option<Vec<usize>> {
    let mut number = || {
        decode_varint(rest)
            .ok()
            .filter(|zigzag| zigzag % 2 == 0)
            .map(|zigzag| (zigzag / 2) as usize)
    };
    match number()? {
        0 => Some(vec![0]),
        length => (0..length).map(|_| number()).collect(),
    }
}

impl ProtoSchema {
    fn message_at(&self, path: &[usize]) -> Option<MessageDescriptor> {
        let first = self.0.messages().nth(*path.first()?)?;
        // A registry's schema has no types for the entries of maps.
        path[1..].iter().try_fold(first, |outer, &place| {
            outer.child_messages().filter(|it| !it.is_map_entry()).nth(place)
        })
    }
}

/// Returns a message's fields as a JSON object.
pub(super) fn to_json(
    schemas: &WriterSchemas,
    payload: &[u8],
    is_key: bool,
) -> Result<String, String> {
    // No bare message starts with a zero byte, since no field has the number 0.
    let (id, mut body) = (SchemaId::of(payload, is_key), payload);
    let path = id.and_then(|_| {
        body = &payload[5..];
        read_path(&mut body)
    });
    let ty = match (&schemas.declared, id.zip(path)) {
        _ if payload.len() > ROW_BYTES_MAX => {
            return Err("it is past the record limit of 16 MiB".to_owned());
        }
        (Some(declared), _) => declared.0.clone(),
        (None, Some((id, path))) => schemas
            .protobuf(id)?
            .message_at(&path)
            .ok_or_else(|| format!("its schema, {}, has no message at {path:?}", id.number))?,
        (None, None) => {
            return Err("it is not Protobuf that starts with the id of its schema".to_owned());
        }
    };
    let message = DynamicMessage::decode(ty.clone(), body)
        .map_err(|error| format!("it is not a valid {}: {error}", ty.full_name()))?;
    if message.fields().next().is_none() && message.unknown_fields().next().is_some() {
        return Err(format!("it has none of the fields of {}, but others", ty.full_name()));
    }
    json::object(&message)
}
