//! Formats numbers and keys for the page.

use std::fmt::{self, Display};

use html_escape::encode_double_quoted_attribute;

/// A part of a key up to this long fits in one line on a phone.
const MAX_UNBROKEN_KEY_BYTES: usize = 32;

pub fn escaped(text: &str) -> impl Display {
    encode_double_quoted_attribute(text)
}

/// Groups a number's thousands, as in `12,490.5`.
pub fn grouped(number: impl Display) -> String {
    let mut text = number.to_string();
    let whole_digits = text.bytes().take_while(u8::is_ascii_digit).count();
    (1..whole_digits).rev().skip(2).step_by(3).for_each(|position| text.insert(position, ','));
    text
}

/// Escapes a key, and marks the places between its words where a line may break.
pub fn breakable_key(key: &str) -> impl Display {
    fmt::from_fn(move |f| {
        for part in key.split_inclusive(',') {
            let is_long = part.len() > MAX_UNBROKEN_KEY_BYTES;
            let mut pieces = part.split_inclusive(|character| is_long && "=/&@_".contains(character));
            pieces.try_for_each(|piece| write!(f, "{}<wbr>", escaped(piece)))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        let grouped = ["0", "999", "3000", "123456", "1234567.0456"].map(super::grouped);
        assert_eq!(grouped, ["0", "999", "3,000", "123,456", "1,234,567.0456"]);
    }
}
