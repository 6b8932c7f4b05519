//! Writes `docs/functions.md` from the registry.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::{SPECIAL_FORMS, library_functions};
use crate::postgres_semantics::functions::REGISTRY;

const INTRODUCTION: &str = "# Functions and operators

<!-- Generated from the registry: KEELSTORE_UPDATE_DOCS=1 cargo test -p keelstore-sql reference -->

These answer as in PostgreSQL 15, whose manual has the details. Names before one pair of parentheses
take the same arguments. `T` stands for each type after `for`, `name type = value` is an argument
that can be left out, and `setof` and `table` give rows.
";

fn code(text: &str) -> String {
    format!("`{}`", text.replace('|', "\\|"))
}

fn reference(library: &BTreeSet<String>) -> Result<String, std::fmt::Error> {
    let mut page = INTRODUCTION.to_owned();
    let special = ("Conditions, common aggregates and windows", SPECIAL_FORMS.to_vec());
    for (title, lines) in [&special].into_iter().chain(&REGISTRY.sections) {
        writeln!(page, "\n## {title}\n\n| Function | Gives |\n|---|---|")?;
        for (line, summary) in lines {
            writeln!(
                page,
                "| {} | {summary} |",
                line.split("; ").map(code).collect::<Vec<_>>().join("<br>")
            )?;
        }
    }
    writeln!(page, "\n## From DataFusion\n")?;
    writeln!(
        page,
        "[DataFusion's manual](https://datafusion.apache.org/user-guide/sql/index.html) describes these, and"
    )?;
    writeln!(
        page,
        "[Distinct counts](sql.md#distinct-counts) has `hll_merge`. They take a NUMERIC that has no fixed places"
    )?;
    writeln!(page, "as a DOUBLE PRECISION, and work in UTC.\n")?;
    for names in Vec::from_iter(library).chunks(4) {
        writeln!(page, "{}", names.iter().map(|name| code(name)).collect::<Vec<_>>().join(" "))?;
    }
    Ok(page)
}

#[test]
fn the_reference_lists_what_the_registry_has() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/functions.md");
    let page = reference(&library_functions(&crate::exec::setup::bare().unwrap())).unwrap();
    if std::env::var_os("KEELSTORE_UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "the page's first lines say how to make it again"
    );
}
