//! The schemas that a stream's messages were written with.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::avro_schema::AvroSchema;
use super::protobuf::{ProtoFiles, ProtoMessage, ProtoSchema, read_path};

/// A schema's id in a registry. Ids are per context, and the subject says which context is meant:
/// that of the topic's keys, or that of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchemaId {
    pub number: u32,
    pub is_key: bool,
}

impl SchemaId {
    /// Confluent's framing is a zero byte, and then the id in four bytes.
    pub(super) fn of(payload: &[u8], is_key: bool) -> Option<Self> {
        Some(Self {
            number: u32::from_be_bytes(*payload.strip_prefix(&[0])?.first_chunk()?),
            is_key,
        })
    }
}

/// A schema as a registry has it, with all that it refers to.
pub enum RegisteredSchema {
    Avro(String),
    Protobuf(ProtoFiles),
}

#[derive(Clone)]
pub enum WriterSchema {
    Avro(Arc<AvroSchema>),
    Protobuf(ProtoSchema),
}

impl RegisteredSchema {
    pub fn parse(&self, id: u32) -> Result<WriterSchema, String> {
        match self {
            Self::Avro(text) => {
                AvroSchema::parse(id, text).map(|it| WriterSchema::Avro(Arc::new(it)))
            }
            Self::Protobuf(files) => files
                .compile()
                .map(WriterSchema::Protobuf)
                .map_err(|error| format!("its schema, {id}: {error}")),
        }
    }
}

#[derive(Clone, Default)]
pub struct WriterSchemas {
    /// If a schema is an error, its records are rejected with that error.
    pub by_id: BTreeMap<SchemaId, Result<WriterSchema, String>>,
    /// The type of all values, if a `.proto` file gives it.
    pub declared: Option<ProtoMessage>,
}

impl WriterSchemas {
    fn get(&self, id: SchemaId) -> Result<&WriterSchema, String> {
        self.by_id.get(&id).ok_or("its schema is not known")?.as_ref().map_err(String::clone)
    }

    pub(super) fn avro(&self, id: SchemaId) -> Result<&AvroSchema, String> {
        match self.get(id)? {
            WriterSchema::Avro(schema) => Ok(schema),
            WriterSchema::Protobuf(_) => {
                Err(format!("its schema, {}, is Protobuf and not Avro", id.number))
            }
        }
    }

    pub(super) fn protobuf_as_json(&self, payload: &[u8], is_key: bool) -> Result<String, String> {
        // No bare message starts with a zero byte, since no field has the number 0.
        let framed = SchemaId::of(payload, is_key).and_then(|id| {
            let mut body = &payload[5..];
            Some((id, read_path(&mut body)?, body))
        });
        match (&self.declared, framed) {
            (Some(declared), framed) => declared.to_json(framed.map_or(payload, |it| it.2)),
            (None, Some((id, path, body))) => self
                .protobuf(id)?
                .message_at(&path)
                .map_err(|cause| format!("its schema, {}, {cause}", id.number))?
                .to_json(body),
            (None, None) => {
                Err("it is not Protobuf that starts with the id of its schema".to_owned())
            }
        }
    }

    fn protobuf(&self, id: SchemaId) -> Result<&ProtoSchema, String> {
        match self.get(id)? {
            WriterSchema::Protobuf(schema) => Ok(schema),
            WriterSchema::Avro(_) => {
                Err(format!("its schema, {}, is Avro and not Protobuf", id.number))
            }
        }
    }
}
