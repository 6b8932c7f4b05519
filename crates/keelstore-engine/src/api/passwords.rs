//! Brings the stored passwords under the current key: after an upgrade from format 1, which did not
//! encrypt them, and when the key changes.

use keelstore_catalog::{CatalogChange, FormatVersion, MirrorRecord, Password, SinkRecord};
use keelstore_core::{Error, ErrorKind, Result};

use crate::runtime::NodeContext;

fn cannot_open(node: &NodeContext, owner: &str) -> Error {
    let key = match node.cluster {
        None => "KEELSTORE_ENCRYPTION_KEY or the file encryption.key",
        Some(_) => "KEELSTORE_CLUSTER_SECRET",
    };
    Error::invalid(format!(
        "the password of {owner} was encrypted under another key than {key}. To change the key, \
         start once with the new one there, and the old one in KEELSTORE_PREVIOUS_KEY. If the old \
         key is lost, --forget-lost-passwords removes the passwords"
    ))
}

/// Returns whether any stored password was replaced.
async fn re_encrypt(node: &NodeContext) -> Result<bool> {
    let (all, keyring) = (node.definitions().await?, &node.world.keyring);
    let sources = all.sources.into_iter();
    let sources =
        sources.map(|it| (format!("source {:?}", it.name), CatalogChange::AlterSource(it, None)));
    let replications = all.replications.into_iter();
    let replications = replications
        .map(|it| (format!("replication {:?}", it.name), CatalogChange::AlterReplication(it)));
    let mirrors = all.mirrors.into_iter().map(|it| {
        (
            format!("mirror {:?}", it.name),
            CatalogChange::SetMirror(MirrorRecord { generation: it.generation + 1, ..it }),
        )
    });
    let sinks = Vec::from_iter(all.objects.sinks().map(|(name, was)| {
        let next = SinkRecord { generation: was.generation + 1, ..was.clone() };
        (format!("sink {name:?}"), CatalogChange::set_sink(name, Some(was.clone()), Some(next)))
    }));
    let mut due = Vec::new();
    for (owner, mut change) in sources.chain(replications).chain(mirrors).chain(sinks) {
        let mut is_current = true;
        for password in change.passwords() {
            is_current &= keyring.decrypt(password);
            if let Password::Encrypted(_) = password {
                if !keyring.forgets_lost_passwords {
                    return Err(cannot_open(node, &owner));
                }
                tracing::warn!("the password of {owner} is lost; set it again");
                *password = Password::new(String::new());
            }
        }
        due.extend((!is_current).then_some(change));
    }
    let is_any_due = !due.is_empty();
    for change in due {
        node.change(change).await?;
    }
    Ok(is_any_due)
}

/// Re-encrypts the passwords, and then erases their earlier forms. Returns the result of the
/// erasure apart, because a node can serve without it.
pub(super) async fn protect(node: &NodeContext) -> Result<Result<()>> {
    if node.write_version() == FormatVersion::V1 {
        return Ok(Ok(()));
    }
    let mut is_replaced = node.world.keyring.has_previous();
    loop {
        match re_encrypt(node).await {
            // Another node has changed the same record.
            Err(error) if error.kind == ErrorKind::Conflict => is_replaced = true,
            replaced => break is_replaced |= replaced?,
        }
    }
    let erased = node.world.catalog.scrub_passwords(is_replaced).await;
    Ok(erased.map_err(|error| error.at("the passwords are encrypted, but their old pages remain")))
}
