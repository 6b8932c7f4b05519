//! Protobuf messages. Each is written as JSON, whose fields then match columns like any others.

mod files;
mod json;

use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor};

pub use files::ProtoFiles;

use keelstore_core::limits::ROW_BYTES_MAX;

#[derive(Clone)]
pub struct ProtoSchema(FileDescriptor);

#[derive(Clone)]
pub struct ProtoMessage(MessageDescriptor);

/// Reads what follows the schema's id in Confluent's framing: the path of the message's type within its file.
pub(super) fn read_path(rest: &mut &[u8]) -> Option<Vec<usize>> {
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
    /// A map has a hidden type for its entries. Confluent's Python serializer counts those among the nested types, and a
    /// schema's text has none. So a path is read in both ways, which must not lead to different messages.
    pub(super) fn message_at(&self, path: &[usize]) -> Result<ProtoMessage, String> {
        let [with, without] = [true, false].map(|counts_entries| {
            let nested = |outer: MessageDescriptor, &place: &usize| {
                outer.child_messages().filter(|it| counts_entries || !it.is_map_entry()).nth(place)
            };
            let first = self.0.messages().nth(*path.first()?)?;
            path[1..].iter().try_fold(first, nested).filter(|it| !it.is_map_entry())
        });
        match (with, without) {
            (Some(a), Some(b)) if a != b => Err(format!(
                "leaves unclear whether the message is {} or {}; name it with proto_file and proto_message",
                a.name(),
                b.name()
            )),
            (a, b) => {
                a.or(b).map(ProtoMessage).ok_or_else(|| format!("has no message at {path:?}"))
            }
        }
    }
}

impl ProtoMessage {
    /// Returns a message's fields as a JSON object.
    pub(super) fn to_json(&self, body: &[u8]) -> Result<String, String> {
        let name = self.0.full_name();
        if body.len() > ROW_BYTES_MAX {
            return Err("it is past the record limit of 16 MiB".to_owned());
        }
        let message = DynamicMessage::decode(self.0.clone(), body)
            .map_err(|error| format!("it is not a valid {name}: {error}"))?;
        if message.fields().next().is_none() && message.unknown_fields().next().is_some() {
            return Err(format!("it has none of the fields of {name}, but others"));
        }
        json::object(&message)
    }
}
