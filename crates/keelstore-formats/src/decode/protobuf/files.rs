//! Compiles `.proto` files.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use keelstore_core::{Error, Result};
use protox::Compiler;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::{ProtoMessage, ProtoSchema};
use crate::guard::guarded;
use crate::text;

const FILES_MAX: usize = 128;

/// The files that a registry lets a schema import without a reference, besides `google/protobuf/*`.
const BUILT_IN: [(&str, &str); 6] = [
    (
        "confluent/meta.proto",
        r#"package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date.proto",
        "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    (
        "google/type/latlng.proto",
        "package google.type; message LatLng { double latitude = 1; double longitude = 2; }",
    ),
    (
        "google/type/money.proto",
        "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

/// A `.proto` file and those that it imports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProtoFiles {
    pub root: String,
    /// The texts, by the names under which they are imported.
    pub texts: BTreeMap<String, String>,
}

struct Resolver<F>(F);

impl<F: Fn(&str) -> Result<Option<String>>> FileResolver for Resolver<F> {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let built_in = || {
            BUILT_IN
                .iter()
                .find(|it| it.0 == name)
                .map(|it| format!("syntax = \"proto3\"; {}", it.1))
        };
        let text = self.0(name).map_err(protox::Error::new)?.or_else(built_in);
        File::from_source(name, &text.ok_or_else(|| protox::Error::file_not_found(name))?)
    }
}

fn compile(
    root: &str,
    read: impl Fn(&str) -> Result<Option<String>> + 'static,
) -> Result<ProtoSchema> {
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(Resolver(read));
    let mut compiler = Compiler::with_file_resolver(resolver);
    // Only the error's debug form has the file and the line.
    let pool = guarded("Protobuf schema", || {
        compiler
            .open_file(root)
            .map(|it| it.descriptor_pool())
            .map_err(|error| format!("{error:?}"))
    })?;
    pool.get_file_by_name(root)
        .map(ProtoSchema)
        .ok_or_else(|| Error::invalid(format!("{root:?} cannot be compiled")))
}

impl ProtoFiles {
    /// Reads a file and all that it imports. `read` returns `None` for a file that does not exist.
    pub fn gather(
        root: &str,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>> + 'static,
    ) -> Result<Self> {
        let texts = Rc::new(RefCell::new(BTreeMap::new()));
        let kept = texts.clone();
        compile(root, move |name| {
            let Some(bytes) = read(name)? else { return Ok(None) };
            let text = String::from_utf8_lossy(&text::of(&bytes, None)?).into_owned();
            kept.borrow_mut().insert(name.to_owned(), text.clone());
            match kept.borrow().len() {
                ..=FILES_MAX => Ok(Some(text)),
                _ => Err(Error::past_limit(format!("it imports over {FILES_MAX} files"))),
            }
        })?;
        Ok(Self { root: root.to_owned(), texts: texts.take() })
    }

    pub(in crate::decode) fn compile(&self) -> Result<ProtoSchema> {
        let texts = self.texts.clone();
        compile(&self.root, move |name| Ok(texts.get(name).cloned()))
    }

    /// Finds a message's type by its name, with or without the package. A file with one message needs no name.
    pub fn message(&self, name: Option<&str>) -> Result<ProtoMessage> {
        let ProtoSchema(file) = self.compile()?;
        let named = |name: &str| file.parent_pool().get_message_by_name(name);
        let found = match name {
            Some(name) => named(name).or_else(|| named(&format!("{}.{name}", file.package_name()))),
            None => file.messages().next().filter(|_| file.messages().len() == 1),
        };
        found.map(ProtoMessage).ok_or_else(|| {
            let names = Vec::from_iter(file.messages().map(|it| it.name().to_owned()));
            Error::invalid(format!(
                "proto_message must name a message of {:?}: {}",
                self.root,
                names.join(", ")
            ))
        })
    }
}
