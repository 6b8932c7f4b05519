//! NUMERIC in binary: digits to the base 10,000, the weight of the first, a sign and a scale.

use bytes::{BufMut, BytesMut};

const NEGATIVE: u16 = 0x4000;
const SPECIAL: [(u16, &str); 3] = [(0xc000, "NaN"), (0xd000, "Infinity"), (0xf000, "-Infinity")];

/// `text` is a plain decimal number, such as `-12.50`, or one of [`SPECIAL`].
pub(super) fn write(text: &str, out: &mut BytesMut) {
    if let Some(&(sign, _)) = SPECIAL.iter().find(|(_, name)| *name == text) {
        return [0, 0, sign, 0].into_iter().for_each(|word| out.put_u16(word));
    }
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (left, right) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>left$}{fraction:0<right$}");
    let group = |four: &[u8]| four.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit & 15));
    let groups: Vec<u16> = padded.as_bytes().chunks(4).map(group).collect();
    let first = groups.iter().position(|&group| group != 0);
    let last = groups.iter().rposition(|&group| group != 0);
    let kept = first.zip(last).map_or(&[][..], |(first, last)| &groups[first..=last]);
    out.put_u16(kept.len() as u16);
    out.put_i16(first.map_or(0, |first| (left / 4) as i16 - 1 - first as i16));
    out.put_u16(if first.is_some() && text.starts_with('-') { NEGATIVE } else { 0 });
    out.put_u16(fraction.len() as u16);
    kept.iter().for_each(|&group| out.put_u16(group));
}

pub(super) fn read(bytes: &[u8]) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    let words: Vec<u16> = pairs.iter().copied().map(u16::from_be_bytes).collect();
    let (&[count, weight, sign, scale], groups) = words.split_first_chunk()?;
    let (weight, scale) = (i32::from(weight as i16), usize::from(scale));
    // Limit the weight and scale, because ten bytes could otherwise expand to a hundred thousand
    // digits. A DOUBLE PRECISION needs only a few hundred.
    let is_sound = groups.len() == usize::from(count) && groups.iter().all(|&group| group < 10_000);
    (is_sound && weight <= 100 && scale <= 400).then_some(())?;
    let sign = match sign {
        0 => "",
        NEGATIVE => "-",
        _ => {
            return SPECIAL
                .iter()
                .find(|(own, _)| *own == sign)
                .map(|(_, name)| (*name).to_owned());
        }
    };
    let group = |index: i32| {
        let found = usize::try_from(index).ok().and_then(|index| groups.get(index));
        let group = *found.unwrap_or(&0);
        [1000, 100, 10, 1].map(|unit| char::from(b'0' + (group / unit % 10) as u8))
    };
    let whole: String = (0..=weight).flat_map(group).collect();
    let fraction: String = (weight + 1..).take(scale.div_ceil(4)).flat_map(group).collect();
    let (whole, point) = (whole.trim_start_matches('0'), if scale > 0 { "." } else { "" });
    Some(format!("{sign}{whole:0>1}{point}{}", &fraction[..scale]))
}
