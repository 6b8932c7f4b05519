//! Converts text with offsets to views of the same bytes. Arrow's cast is not used, because it
//! branches on each value's length.

use arrow::array::{Array, StringArray, StringViewArray, make_view};

pub(super) fn views_of(text: &StringArray) -> StringViewArray {
    let bytes = &text.values()[..];
    let view = |&[start, end]: &[i32; 2]| {
        let (start, len) = (start as usize, (end - start) as usize);
        let Some(first) = bytes[start..].first_chunk() else {
            return make_view(&bytes[start..start + len], 0, start as u32);
        };
        let first = u128::from_le_bytes(*first);
        let short = first & ((1 << (8 * len.min(12))) - 1);
        let long = u128::from(first as u32) | (start as u128) << 64;
        len as u128 | if len <= 12 { short } else { long } << 32
    };
    let views = text.value_offsets().array_windows().map(view).collect();
    // SAFETY: each view is that of a value of valid text, whose buffer comes with it. Checking them
    // would read every byte again.
    unsafe {
        StringViewArray::new_unchecked(views, vec![text.values().clone()], text.nulls().cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_views_are_valid_at_every_length() {
        let text = |len: usize| (len != 7).then(|| "é".repeat(len / 2) + &"x".repeat(len % 2));
        for last in 0..20 {
            let text: StringArray = (0..20).chain([last]).map(text).collect();
            let (text, views) = (text.slice(1, 20), views_of(&text.slice(1, 20)));
            views.to_data().validate_full().unwrap();
            assert!(views.iter().eq(text.iter()));
        }
    }
}
