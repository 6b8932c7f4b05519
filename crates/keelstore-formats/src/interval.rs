//! Writes times of day and intervals as PostgreSQL does.

pub fn time_of_day_text(micros: i64) -> String {
    let (sign, micros) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs());
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let text = format!("{sign}{hours:02}:{minutes:02}:{:02}.{fraction:06}", seconds % 60);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub fn interval_text(months: i32, days: i32, micros: i64) -> String {
    // After a negative part, a positive one shows its sign.
    let (mut parts, mut plus) = (Vec::new(), "");
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            let (sign, plural) =
                (if count > 0 { plus } else { "" }, if count == 1 { "" } else { "s" });
            parts.push(format!("{sign}{count} {unit}{plural}"));
            plus = if count < 0 { "+" } else { "" };
        }
    }
    if micros != 0 || parts.is_empty() {
        parts.push(format!("{}{}", if micros > 0 { plus } else { "" }, time_of_day_text(micros)));
    }
    parts.join(" ")
}
