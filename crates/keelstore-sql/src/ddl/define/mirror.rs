//! A mirror's options, and the statement that shows them.

use keelstore_catalog::{MirrorDefinition, MirrorRecord, MirrorState, NamePattern, Password};
use keelstore_core::{Error, Result};
use keelstore_formats::choose;
use percent_encoding::percent_decode_str;
use url::Url;

use super::{flag, number, show_source, unknown_option};
use crate::parser::{Options, identifiers, show_name};

const ALTERABLE: [&str; 5] = ["url", "password", "tables", "exclude_tables", "exclude_columns"];
const FIXED: [&str; 5] = ["publication", "infinity", "shards", "replicas", "paused"];
const PATTERNS_MAX: usize = 10_000;

pub(crate) fn mirror(options: &Options) -> Result<(MirrorDefinition, MirrorState)> {
    let (mut mirror, mut state) = (MirrorDefinition::default(), MirrorState::Running);
    for (name, value) in options {
        match name.as_str() {
            "publication" => mirror.publication = Some(value.clone()).filter(|it| !it.is_empty()),
            "infinity" => {
                mirror.clamps_infinity = choose(name, value, &[("text", false), ("clamp", true)])?
            }
            "shards" => mirror.shards = Some(number(name, value)?),
            "replicas" => mirror.replicas = Some(number(name, value)?),
            "paused" => {
                state = if flag(name, value)? { MirrorState::Paused } else { MirrorState::Running }
            }
            _ if ALTERABLE.contains(&name.as_str()) => alter_mirror(&mut mirror, name, value)?,
            _ => return Err(unknown_option(name, &[ALTERABLE, FIXED].concat())),
        }
    }
    if mirror.url.is_empty() {
        return Err(Error::invalid("a mirror needs the option url"));
    }
    Ok((mirror, state))
}

pub(crate) fn alter_mirror(mirror: &mut MirrorDefinition, name: &str, value: &str) -> Result<()> {
    match name {
        "url" => set_url(mirror, value)?,
        "password" => {
            mirror.password = (!value.is_empty()).then(|| Password::new(value.to_owned()))
        }
        "tables" => mirror.tables = patterns(name, value, 2)?,
        "exclude_tables" => mirror.exclude_tables = patterns(name, value, 2)?,
        "exclude_columns" => mirror.exclude_columns = patterns(name, value, 3)?,
        _ if FIXED.contains(&name) => {
            return Err(Error::invalid(format!(
                "{name} cannot be altered; the options that can are {}",
                ALTERABLE.join(", ")
            )));
        }
        _ => return Err(unknown_option(name, &ALTERABLE)),
    }
    Ok(())
}

/// The URL is shown to users, so its password is kept apart. No error quotes it.
fn set_url(mirror: &mut MirrorDefinition, text: &str) -> Result<()> {
    let malformed = || Error::invalid("write url like 'postgres://user@host:5432/database'");
    let mut url = Url::parse(text).map_err(|_| malformed())?;
    // A password with a slash in it would otherwise be read as a port and a path.
    if !["postgres", "postgresql"].contains(&url.scheme())
        || url.path().contains('@')
        || url.fragment().is_some()
    {
        return Err(malformed());
    } else if let Some(password) = url.password() {
        let password = percent_decode_str(password).decode_utf8().map_err(|_| malformed())?;
        mirror.password = Some(Password::new(password.into_owned()));
        url.set_password(None).map_err(|()| malformed())?;
    }
    mirror.url = url.into();
    Ok(())
}

/// Splits a text at a mark that is not within double quotes.
fn split(text: &str, mark: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_mark = move |char| {
        is_quoted ^= char == '"';
        char == mark && !is_quoted
    };
    text.split(is_mark).map(str::trim)
}

/// Parses a list of names that have `length` parts each. A name without a schema is in `public`.
fn patterns(option: &str, list: &str, length: usize) -> Result<Vec<NamePattern>> {
    let example = if length == 2 { "'orders, sales.*'" } else { "'users.password, sales.*.card'" };
    let pattern = |name: &str| {
        let part = |part: &str| {
            if part == "*" {
                Ok(part.to_owned())
            } else {
                identifiers(part, '.', true).map(|it| it.concat())
            }
        };
        match split(name, '.').map(part).collect::<Result<Vec<_>>>() {
            Ok(parts) if parts.len() == length => Ok(parts),
            Ok(parts) if parts.len() == length - 1 => {
                Ok([vec!["public".to_owned()], parts].concat())
            }
            _ => Err(Error::invalid(format!(
                "{option} cannot have {:?}; write it like {example}",
                keelstore_formats::excerpt(name)
            ))),
        }
    };
    let names = Vec::from_iter(split(list, ',').filter(|name| !name.is_empty()));
    if names.len() > PATTERNS_MAX {
        return Err(Error::past_limit(format!("{option} takes at most {PATTERNS_MAX} names")));
    }
    names.into_iter().map(pattern).collect()
}

fn show_patterns(patterns: &[NamePattern]) -> Option<String> {
    let part = |part: &String| if part == "*" { part.clone() } else { show_name(part) };
    patterns
        .iter()
        .map(|it| Vec::from_iter(it.iter().map(part)).join("."))
        .reduce(|all, next| all + ", " + &next)
}

/// The password is left out.
pub(super) fn show(MirrorRecord { name, definition: mirror, state, .. }: &MirrorRecord) -> String {
    let options = [
        ("url", Some(mirror.url.clone())),
        ("tables", show_patterns(&mirror.tables)),
        ("exclude_tables", show_patterns(&mirror.exclude_tables)),
        ("exclude_columns", show_patterns(&mirror.exclude_columns)),
        ("publication", mirror.publication.clone()),
        ("infinity", mirror.clamps_infinity.then(|| "clamp".to_owned())),
        ("shards", mirror.shards.map(|it| it.to_string())),
        ("replicas", mirror.replicas.map(|it| it.to_string())),
        ("paused", (*state == MirrorState::Paused).then(|| "true".to_owned())),
    ];
    let options = Vec::from_iter(
        options.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    format!("CREATE MIRROR {} FROM POSTGRES {}", show_name(name), show_source::with(&options))
}
