//! Fuzzes Arrow streams. This covers Parquet input too, which reaches the server's own process as
//! an Arrow stream. The first byte chooses the options.

#![no_main]

use keelstore_formats::{Format, silence_reader_panics};
use keelstore_fuzz::{decode_and_apply, options};

libfuzzer_sys::fuzz_target!(init: silence_reader_panics(), |data: &[u8]| {
    let Some((&choice, input)) = data.split_first() else { return };
    let input = input.to_vec().into();
    decode_and_apply(&options(choice), |decoder| decoder.decode(Format::Arrow, &input));
});
