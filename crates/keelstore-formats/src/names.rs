//! How the name of an input field is matched to a column.

/// Normalizes a name for matching. Names have the same loose name if they differ only in case, in
/// outer spaces, or in using spaces for underscores.
pub fn loose_name(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").to_lowercase()
}
