//! Regular expression operators and functions.
//!
//! As in POSIX, the match is the longest of those that start leftmost.

use std::sync::Arc;

use keelstore_core::Result;
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;
use regex_automata::{Anchored, Input, MatchKind};

use super::like::similar_to_regexp;
use super::regexp_syntax::{malformed, translate};
use super::{characters, split};
use crate::common::error::invalid_argument;
use crate::common::stop;
use crate::postgres_semantics::functions::{Call, Registry};
use crate::postgres_semantics::types::{Datum, check_size};

struct Pattern {
    /// The regex with leftmost-first semantics: it takes the first alternative that matches.
    first: Regex,
    /// Two more regexes, for POSIX semantics. The first finds every possible end of a match. The
    /// second finds the groups of a match that ends at the end of the text.
    exact: Option<(Regex, Regex)>,
    prefers_shortest: bool,
}

impl Pattern {
    fn of(call: &Call, pattern: &str, flags: &str) -> Result<Arc<Self>> {
        call.compiled(&format!("{flags} {pattern}"), || {
            let translated = translate(pattern, flags)?;
            let build = |pattern: &str, kind| {
                let built =
                    Regex::builder().configure(Regex::config().match_kind(kind)).build(pattern);
                built.map_err(|error| match error.syntax_error() {
                    Some(cause) => malformed(cause.to_string().lines().last().unwrap_or_default()),
                    None => malformed("it is too complex"),
                })
            };
            let (pattern, ordered) = (&translated.pattern, MatchKind::LeftmostFirst);
            let (first, mut exact) = (build(pattern, ordered)?, None);
            if translated.has_choices
                && call.result != crate::postgres_semantics::types::Type::Boolean
            {
                exact = Some((
                    build(pattern, MatchKind::All)?,
                    build(&format!("(?:{pattern})\\z"), ordered)?,
                ));
            }
            Ok(Self { first, exact, prefers_shortest: translated.prefers_shortest })
        })
    }

    fn find(&self, text: &str, from: usize) -> Option<Captures> {
        let mut groups = self.first.create_captures();
        self.first.search_captures(&Input::new(text).range(from..), &mut groups);
        let found = groups.get_match()?;
        let Some((ends, ending)) = &self.exact else { return Some(groups) };
        let from_start = |text| Input::new(text).range(found.start()..).anchored(Anchored::Yes);
        let end = ends.search_half(&from_start(text).earliest(self.prefers_shortest))?.offset();
        if end == found.end() {
            return Some(groups);
        }
        let mut exact = ending.create_captures();
        ending.search_captures(&from_start(&text[..end]), &mut exact);
        Some(if exact.is_match() { exact } else { groups })
    }

    /// Returns all matches from the character position `start` on, counted from 1.
    fn find_all<'a>(
        &'a self,
        text: &'a str,
        start: i64,
    ) -> impl Iterator<Item = Result<Captures>> + 'a {
        let mut from = (start - 1 <= characters(text)).then(|| split(text, start - 1).0.len());
        std::iter::from_fn(move || {
            let groups = self.find(text, from?)?;
            let found = groups.get_match()?;
            from = match found.is_empty() {
                true => {
                    text[found.end()..].chars().next().map(|next| found.end() + next.len_utf8())
                }
                false => Some(found.end()),
            };
            // Each search may read all the rest of the text.
            Some(if text.len() > 1024 { stop::check().map(|()| groups) } else { Ok(groups) })
        })
    }
}

/// Skips some matches, but no error.
fn without_first(
    matches: impl Iterator<Item = Result<Captures>>,
    count: usize,
) -> impl Iterator<Item = Result<Captures>> {
    matches.enumerate().filter(move |(nth, it)| *nth >= count || it.is_err()).map(|(_, it)| it)
}

fn group<'a>(text: &'a str, groups: &Captures, nth: usize) -> Option<&'a str> {
    groups.get_group(nth).map(|span| &text[span.range()])
}

/// Returns the capture groups, or the whole match if the pattern has none.
fn groups<'a>(text: &'a str, groups: &Captures) -> Datum<'a> {
    (1.min(groups.group_len() - 1)..groups.group_len())
        .map(|nth| group(text, groups, nth))
        .collect()
}

fn pattern(call: &Call, args: &[Datum], flags: &str) -> Result<Arc<Pattern>> {
    let name = call.function.name;
    if flags.contains('g') && !["regexp_matches", "regexp_replace"].contains(&name) {
        return Err(invalid_argument(format!("{name} does not take the flag g")));
    }
    Pattern::of(call, args[1].text(), flags)
}

fn at_least(least: i64, value: &Datum, name: &str) -> Result<i64> {
    let refusal = || invalid_argument(format!("{name} must be at least {least}"));
    Some(value.int()).filter(|&value| value >= least).ok_or_else(refusal)
}

/// Implements `regexp_replace`. `nth` is the match to replace, or 0 for all matches.
fn replace(
    call: &Call,
    args: &[Datum],
    start: i64,
    nth: i64,
    flags: &str,
) -> Result<Datum<'static>> {
    let (text, pattern) = (args[0].text(), pattern(call, args, flags)?);
    let (mut out, mut copied) = (String::new(), 0);
    let (skipped, count) = if nth == 0 { (0, usize::MAX) } else { (nth as usize - 1, 1) };
    for groups in without_first(pattern.find_all(text, start), skipped).take(count) {
        let groups = groups?;
        let found = groups.get_match().expect("it has matched");
        out.push_str(&text[copied..found.start()]);
        copied = found.end();
        let mut rest = args[2].text();
        while let Some((plain, escaped)) = rest.split_once('\\') {
            let (inserted, taken) = match escaped.bytes().next() {
                Some(digit @ b'1'..=b'9') => (group(text, &groups, usize::from(digit - b'0')), 1),
                Some(b'&') => (group(text, &groups, 0), 1),
                next => (Some("\\"), usize::from(next == Some(b'\\'))),
            };
            out.extend([plain, inserted.unwrap_or_default()]);
            check_size(out.len())?;
            rest = &escaped[taken..];
        }
        out.push_str(rest);
        check_size(out.len())?;
    }
    Ok((out + &text[copied..]).into())
}

/// Splits the text at each match. An empty match at either end of the text, or right after another
/// match, does not split.
fn split_by<'a>(call: &Call, args: &'a [Datum]) -> Result<Datum<'a>> {
    let (text, pattern) = (args[0].text(), pattern(call, args, args[2].text())?);
    let (mut parts, mut start) = (Vec::new(), 0);
    for groups in pattern.find_all(text, 1) {
        let found = groups?.get_match().expect("it has matched");
        check_size(parts.len() * size_of::<Datum>())?;
        if found.start() < text.len() && found.end() > start {
            parts.push(&text[start..found.start()]);
            start = found.end();
        }
    }
    Ok(parts.into_iter().chain([&text[start..]]).collect())
}

/// The span of a group of the nth match. The last two arguments are the flags and the group.
fn nth_match(call: &Call, args: &[Datum]) -> Result<Option<std::ops::Range<usize>>> {
    let [.., flags, group] = args else { unreachable!("it has more arguments") };
    let (start, nth) = (at_least(1, &args[2], "start")?, at_least(1, &args[3], "n")?);
    let (group, pattern) =
        (at_least(0, group, "subexpr")? as usize, pattern(call, args, flags.text())?);
    let found = without_first(pattern.find_all(args[0].text(), start), nth as usize - 1)
        .next()
        .transpose()?;
    let span = found
        .and_then(|it| it.get_group(if it.group_len() == 1 && group == 1 { 0 } else { group }));
    Ok(span.map(|span| span.range()))
}

fn first_group<'a>(call: &Call, text: &'a str, pattern: &str) -> Result<Datum<'a>> {
    let found = Pattern::of(call, pattern, "")?.find(text, 0);
    Ok(found.and_then(|groups| group(text, &groups, 1.min(groups.group_len() - 1))).into())
}

#[rustfmt::skip]
pub(super) fn register(r: &mut Registry) {
    r.add("~ ~* !~ !~*(T, pattern text) -> bool for text, bpchar",
        "Whether a regular expression matches. `*` ignores case, and `!` negates.", |c, a| {
        let pattern = pattern(c, a, if c.function.name.ends_with('*') { "i" } else { "" })?;
        Ok((pattern.first.is_match(a[0].text()) != c.function.name.starts_with('!')).into())
    });
    r.add("$similar(text, text, text = \\) -> bool", "",
        |c, a| Ok(Pattern::of(c, &similar_to_regexp(a)?, "")?.first.is_match(a[0].text()).into()));
    r.add("regexp_like(text, pattern text, flags text = '') -> bool", "Whether it matches.",
        |c, a| Ok(pattern(c, a, a[2].text())?.first.is_match(a[0].text()).into()));
    r.add("substring(text, pattern text) -> text",
        "The first group, or else the match. Also written `substring(text FROM pattern)`.",
        |c, a| first_group(c, a[0].text(), a[1].text()));
    r.add("substring(text, pattern text, escape text) -> text", "Likewise with a pattern of `SIMILAR TO`.",
        |c, a| first_group(c, a[0].text(), &similar_to_regexp(a)?));
    r.add("regexp_match(text, pattern text, flags text = '') -> text[]", "The groups of the first match.",
        |c, a| Ok(pattern(c, a, a[2].text())?.find(a[0].text(), 0).map(|it| groups(a[0].text(), &it)).into()));
    r.add("regexp_matches(text, pattern text, flags text = '') -> setof text[]",
        "Likewise; with the flag `g`, a row for each match.", |c, a| {
        let (text, pattern) = (a[0].text(), pattern(c, a, a[2].text())?);
        let count = if a[2].text().contains('g') { usize::MAX } else { 1 };
        let mut all = Vec::new();
        for found in pattern.find_all(text, 1).take(count) {
            let found = found?;
            check_size(all.len() * (1 + found.group_len()) * size_of::<Datum>())?;
            all.push(groups(text, &found));
        }
        Ok(Datum::List(all))
    });
    r.add("regexp_replace(text, pattern text, new text, flags text = '') -> text",
        "Replaces the first match, or with the flag `g` all. `\\1` is a group, and `\\&` the match.",
        |c, a| replace(c, a, 1, (!a[3].text().contains('g')).into(), a[3].text()));
    r.add("regexp_replace(text, pattern text, new text, start int, n int = 1, flags text = '') -> text",
        "Replaces the nth match from a character on, or for 0 all.",
        |c, a| replace(c, a, at_least(1, &a[3], "start")?, at_least(0, &a[4], "n")?, a[5].text()));
    r.add("regexp_split_to_array(text, pattern text, flags text = '') -> text[]; \
        regexp_split_to_table(text, pattern text, flags text = '') -> setof text",
        "What lies between the matches.", split_by);
    r.add("regexp_count(text, pattern text, start int = 1, flags text = '') -> int", "The number of matches.",
        |c, a| {
        let (pattern, start) = (pattern(c, a, a[3].text())?, at_least(1, &a[2], "start")?);
        let count = pattern.find_all(a[0].text(), start).try_fold(0_usize, |count, it| it.map(|_| count + 1));
        Ok(count?.into())
    });
    r.add("regexp_substr(text, pattern text, start int = 1, n int = 1, flags text = '', subexpr int = 0) -> text",
        "The nth match, or a group of it.", |c, a| Ok(nth_match(c, a)?.map(|span| &a[0].text()[span]).into()));
    r.add("regexp_instr(text, pattern text, start int = 1, n int = 1, endoption int = 0, flags text = '', \
        subexpr int = 0) -> int", "Where that starts or ends, or 0.", |c, a| {
        if !(0..=1).contains(&a[4].int()) {
            return Err(invalid_argument("endoption must be 0 or 1"));
        }
        let at = nth_match(c, a)?.map(|span| if a[4].int() == 0 { span.start } else { span.end });
        Ok(at.map_or(0, |at| characters(&a[0].text()[..at]) + 1).into())
    });
}
