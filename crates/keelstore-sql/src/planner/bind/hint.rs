//! Suggests the name that was probably meant.

use datafusion::common::utils::datafusion_strsim::levenshtein;
use keelstore_core::Error;

/// Adds the nearest of the `known` names to the message, if it is within one or two edits of
/// `written`.
pub(super) fn with_hint<'a>(
    mut error: Error,
    written: &str,
    known: impl Iterator<Item = &'a str>,
) -> Error {
    let (written, slips_max) = (written.to_lowercase(), (written.len() / 3).min(2));
    let near =
        known.filter(|name| name.len().abs_diff(written.len()) <= slips_max && name.len() < 64);
    let nearest = near.map(|name| (levenshtein(&written, &name.to_lowercase()), name)).min();
    if let Some((_, name)) = nearest.filter(|(slips, _)| *slips <= slips_max) {
        error.message.push_str(&format!("; perhaps you meant {name:?}"));
    }
    error
}
