//! NDJSON, JSON, CSV and Kafka records, whole and cut up as `load` cuts them. The first byte chooses
//! the format and the options.

#![no_main]

use keelstore_formats::{Cutting, Format, KeyFormat, Message, MessageOptions, Piece, cut};
use keelstore_fuzz::{column_names, decode_and_apply, expect_senders_error, options};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, input)) = data.split_first() else { return };
    let options = options(choice);
    let Some(&format) = [Format::Ndjson, Format::Json, Format::Csv].get(usize::from(choice >> 6))
    else {
        // Each line is a message's value, or a tombstone's key if the line starts with `!`.
        let messages = input.split(|&byte| byte == b'\n').map(|line| match line {
            [b'!', key @ ..] => Message { key: Some(key), ..Message::default() },
            value => Message { value: Some(value), ..Message::default() },
        });
        let key_format = if choice & 32 == 0 { KeyFormat::Json } else { KeyFormat::Text };
        let (messages, key_format): (Vec<_>, _) = (messages.collect(), Some(key_format));
        for is_debezium in [false, true] {
            let reading = MessageOptions { key_format, is_debezium, ..MessageOptions::default() };
            decode_and_apply(&options, |decoder| {
                decoder.decode_messages(&messages, false, reading, &Default::default())
            });
        }
        return;
    };
    let decode = |Piece { format, bytes }| {
        decode_and_apply(&options, |decoder| decoder.decode(format, &bytes.into()))
    };
    let (whole, mut in_pieces) = (decode(Piece { format, bytes: input.to_vec() }), Some((0, 0)));
    let mut sink = |piece: Piece| {
        in_pieces = in_pieces.zip(decode(piece)).map(|(a, b)| (a.0 + b.0, a.1 + b.1));
        Ok(())
    };
    let cutting =
        Cutting { format: Some(format), options: options.clone(), columns: column_names() };
    match cut("", input, &cutting, 200, tempfile::tempfile, &mut sink) {
        Err(error) => expect_senders_error(&error),
        Ok(()) if matches!(whole, Some((_, 0))) => assert_eq!(in_pieces, whole),
        Ok(()) => {}
    }
});
