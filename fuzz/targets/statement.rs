//! The statement parser and the splitter of scripts. Each zero byte starts a parameter.

#![no_main]

use keelstore_fuzz::expect_senders_error;
use keelstore_sql::{Params, check_syntax, split};
use serde_json::value::RawValue;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let mut parts = text.split('\0');
    let sql = parts.next().unwrap_or_default();
    let params: Vec<&RawValue> = parts.filter_map(|part| serde_json::from_str(part).ok()).collect();
    let script = split(sql);
    match check_syntax(sql, Params::Json(&params)) {
        Ok(_) => assert_eq!(script.statements.len() + script.rest.iter().len(), 1, "{script:?}"),
        Err(error) => expect_senders_error(&error),
    }
});
