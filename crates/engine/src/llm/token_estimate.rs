//! Estimates how many tokens a text has under the `o200k_base` tokenizer, without its vocabulary.
//!
//! Each character has a cost that depends on its class, the character before it, and its position in a run of similar
//! characters. The costs are fitted to come out slightly high on prose and code; `benches/token_estimate.rs` measures
//! the error. The estimate is no upper bound: rare characters and invented words can take several times as many tokens.

use std::{array, hint::select_unpredictable, sync::LazyLock};

/// Costs are in hundredths of a token.
const TOKEN: u16 = 100;
/// A single mark often shares a token with the word after it, as in `.len` or `_id`.
const WORD_AFTER_MARK: u16 = 40;
/// Tokens tend to end between letters that seldom meet, which makes random letters cost more than words.
const RARE_LETTER_PAIR: u16 = 76;
const CAPITAL_IN_WORD: u16 = 12;
const LETTER_IN_LONG_WORD: u16 = 6;
const LETTER_IN_OVERLONG_WORD: u16 = 55;
const ACCENTED_LETTER: u16 = 60;
const CYRILLIC_WORD: u16 = 120;
const CYRILLIC_LETTER: u16 = 14;
const OTHER_LETTER: u16 = 43;
const HAN_RUN: u16 = 125;
const HAN_CHARACTER: u16 = 72;
const KANA_OR_HANGUL: u16 = 74;
const EMOJI: u16 = 215;
const SYMBOL: u16 = 160;
/// A character that the vocabulary lacks takes up to one token for each of its bytes.
const BYTE_OF_RARE_CHARACTER: u16 = 85;
const MARK_IN_SHORT_RUN: u16 = 4;
const MARK_IN_LONG_RUN: u16 = 70;
/// The vocabulary has long tokens for the marks that people draw lines with.
const REPEATED_LINE_MARK: u16 = 7;
const REPEATED_MARK: u16 = 26;
/// A single space joins the next word, so the second space is the one that starts a token.
const SECOND_SPACE: u16 = 80;
const REPEATED_SPACE: u16 = 1;
const REPEATED_TAB_OR_NEWLINE: u16 = 7;
const CHANGE_OF_WHITESPACE: u16 = 60;
const NEWLINE_AFTER_MARK: u16 = 45;

const LONG_WORD: usize = 6;
const OVERLONG_WORD: usize = 16;
const LONG_RUN_OF_MARKS: usize = 3;
const DIGITS_PER_TOKEN: usize = 3;
/// A run of this length costs the same as one that is `DIGITS_PER_TOKEN` shorter, so its length steps back.
const RUN_LIMIT: usize = OVERLONG_WORD + DIGITS_PER_TOKEN;

/// Each group is a letter and then the letters that often follow it: the 250 commonest pairs in English and code.
const COMMON_LETTER_PAIRS: &[u8] = b"a:bcdgiklmnprstuvy b:aeijloruy c:acehiklortu d:adeiosu e:abcdefgilmnopqrstvwxy \
    f:aefiortu g:aehinorsu h:aeiort i:abcdefgklmnoprstvz j:e k:aeis l:adefilostuy m:abeimopsu n:acdefgiklnopstuvy \
    o:bcdfgiklmnoprstuvw p:aeiloprstuy q:u r:acdefgiklmnorstuy s:acehiopstuy t:acehiloprstuwy u:abcdegilmnprst v:aei \
    w:aehior x:cpt y:opst z:e";

/// This holds `COMMON_LETTER_PAIRS` as one set of bits for each first letter.
const COMMON_FOLLOWERS: [u32; 32] = {
    let mut followers = [0; 32];
    let (mut first, mut index) = (0, 1);
    while index < COMMON_LETTER_PAIRS.len() {
        match COMMON_LETTER_PAIRS[index] {
            b':' => first = letter_index(COMMON_LETTER_PAIRS[index - 1] as char),
            b' ' => first = 0,
            letter => followers[first] |= 1 << letter_index(letter as char),
        }
        index += 1;
    }
    followers
};

/// This holds `ascii_cost` for each pair of ASCII characters and each run length, because a look-up is faster.
static ASCII_COSTS: LazyLock<Vec<([u16; RUN_LIMIT], bool)>> = LazyLock::new(|| {
    let ascii = || '\0'..='\x7F';
    let entry = |previous, current| {
        (array::from_fn(|run| ascii_cost(previous, current, run).0), ascii_cost(previous, current, 0).1)
    };
    ascii().flat_map(|previous| ascii().map(move |current| entry(previous, current))).collect()
});

/// Numbers the ASCII letters from 1, whatever their case.
const fn letter_index(letter: char) -> usize {
    letter as usize % 32
}

/// Estimates the tokens of a whole text. An empty text has 0, and any other has at least 1.
pub fn estimate_tokens(text: &[u8]) -> u64 {
    let mut estimator = TokenEstimator::default();
    estimator.push(text);
    estimator.tokens()
}

/// Estimates the tokens of a text that arrives in parts. The result is the same wherever the bytes are split.
#[derive(Default)]
pub struct TokenEstimator {
    cost: u64,
    previous: char,
    /// The length of the current word, number or other run stays below `RUN_LIMIT`. It is 0 only at the start.
    run: usize,
    /// A part may end inside a character, so its bits so far are kept until the missing bytes arrive.
    partial_character: u32,
    missing_bytes: u32,
}

impl TokenEstimator {
    /// Adds the next part of the text, which need not be valid UTF-8.
    pub fn push(&mut self, text: &[u8]) {
        let ascii_costs = ASCII_COSTS.as_slice();
        for &byte in text {
            if self.missing_bytes > 0 && !matches!(byte, 0x80..=0xBF) {
                self.missing_bytes = 0;
                self.cost = self.cost.saturating_add(TOKEN.into());
            }
            let character = match byte {
                ..0x80 => char::from(byte),
                0x80..=0xBF if self.missing_bytes > 0 => {
                    self.partial_character = self.partial_character << 6 | u32::from(byte & 0x3F);
                    self.missing_bytes -= 1;
                    if self.missing_bytes > 0 {
                        continue;
                    }
                    char::from_u32(self.partial_character).unwrap_or(char::REPLACEMENT_CHARACTER)
                }
                0xC2..=0xF4 => {
                    self.missing_bytes = byte.leading_ones() - 1;
                    self.partial_character = u32::from(byte & (0x3F >> self.missing_bytes));
                    continue;
                }
                _ => char::REPLACEMENT_CHARACTER,
            };
            let (cost, extends_run) = if !character.is_ascii() {
                non_ascii_cost(self.previous, character, self.run)
            } else if self.previous.is_ascii() {
                let (costs, extends_run) = &ascii_costs[self.previous as usize * 128 + character as usize];
                (costs[self.run], *extends_run)
            } else {
                ascii_cost(self.previous, character, self.run)
            };
            self.cost = self.cost.saturating_add(cost.into());
            self.previous = character;
            let longer_run = if self.run + 1 == RUN_LIMIT { OVERLONG_WORD } else { self.run + 1 };
            self.run = select_unpredictable(extends_run, longer_run, 1);
        }
    }

    /// Returns the estimate for all the parts so far. An unfinished character counts as one token.
    pub fn tokens(&self) -> u64 {
        (self.cost.div_ceil(TOKEN.into()) + u64::from(self.missing_bytes > 0)).max(u64::from(self.run > 0))
    }
}

/// Returns the cost of `current`, and whether it extends the run. Only the cost may vary with `run`.
fn ascii_cost(previous: char, current: char, run: usize) -> (u16, bool) {
    let starts = |cost| (cost, false);
    let extends = |cost| (cost, true);
    match current {
        'a'..='z' | 'A'..='Z' => match previous {
            // A capital after a small letter starts a word, as in `camelCase`.
            'a'..='z' if current.is_ascii_uppercase() => starts(TOKEN),
            'a'..='z' | 'A'..='Z' => extends(letter_cost(previous, current, run)),
            _ if is_accented_letter(previous) => extends(0),
            _ if run == 1 && previous.is_ascii_punctuation() => starts(WORD_AFTER_MARK),
            _ => starts(TOKEN),
        },
        ' ' | '\t' | '\n' | '\r' => match (previous, current) {
            (' ', ' ') => extends(if run == 1 { SECOND_SPACE } else { REPEATED_SPACE }),
            ('\t', '\t') | ('\n' | '\r', '\n') | ('\n', '\r') => extends(REPEATED_TAB_OR_NEWLINE),
            (' ' | '\t' | '\r', _) => starts(CHANGE_OF_WHITESPACE),
            ('\n', _) | (_, ' ') => starts(0),
            (_, '\n' | '\r') if previous.is_ascii_punctuation() => starts(NEWLINE_AFTER_MARK),
            _ => starts(TOKEN),
        },
        '0'..='9' => match previous {
            '0'..='9' => extends(if run.is_multiple_of(DIGITS_PER_TOKEN) { TOKEN } else { 0 }),
            // A space never joins a number, so it is a token of its own.
            ' ' => starts(2 * TOKEN),
            _ => starts(TOKEN),
        },
        '-' | '=' | '*' | '#' | '_' | '.' | '/' if current == previous => extends(REPEATED_LINE_MARK),
        _ if current.is_ascii_punctuation() && previous.is_ascii_punctuation() => extends(match run {
            _ if current == previous => REPEATED_MARK,
            ..LONG_RUN_OF_MARKS => MARK_IN_SHORT_RUN,
            _ => MARK_IN_LONG_RUN,
        }),
        _ => starts(TOKEN),
    }
}

/// Returns the cost of `current`, and whether it extends the run.
fn non_ascii_cost(previous: char, current: char, run: usize) -> (u16, bool) {
    let starts = |cost| (cost, false);
    let extends = |cost| (cost, true);
    match current {
        // These ranges are Cyrillic, Han, and then kana and Hangul.
        '\u{400}'..='\u{45F}' if !matches!(previous, '\u{400}'..='\u{45F}') => starts(CYRILLIC_WORD),
        '\u{400}'..='\u{45F}' => extends(if run < OVERLONG_WORD { CYRILLIC_LETTER } else { LETTER_IN_OVERLONG_WORD }),
        '\u{4E00}'..='\u{9FFF}' if matches!(previous, '\u{3040}'..='\u{9FFF}') => extends(HAN_CHARACTER),
        '\u{4E00}'..='\u{9FFF}' => starts(HAN_RUN),
        '\u{3040}'..='\u{30FF}' | '\u{AC00}'..='\u{D7A3}' => starts(KANA_OR_HANGUL),
        '─' | '━' | '═' if current == previous => extends(REPEATED_LINE_MARK),
        '\u{A0}' if current == previous => extends(REPEATED_MARK),
        _ if is_accented_letter(current) && previous.is_alphabetic() => extends(ACCENTED_LETTER),
        _ if is_accented_letter(current) => starts(TOKEN),
        // These are Greek; Armenian, Hebrew and Arabic; the Indic scripts and Thai; and Myanmar and Georgian.
        '\u{370}'..='\u{3FF}' | '\u{530}'..='\u{6FF}' | '\u{900}'..='\u{E7F}' | '\u{1000}'..='\u{10FF}' => {
            starts(OTHER_LETTER)
        }
        // These are the Latin-1, general, CJK and full-width punctuation marks.
        '\u{A0}'..='\u{BF}' | '\u{2000}'..='\u{203F}' | '\u{3000}'..='\u{301F}' | '\u{FF01}'..='\u{FF1F}' => {
            starts(TOKEN)
        }
        // The replacement character and the emoji variation selector are frequent enough to have tokens.
        char::REPLACEMENT_CHARACTER | '\u{FE0F}' => starts(TOKEN),
        '\u{2040}'..='\u{27BF}' => starts(SYMBOL),
        '\u{1F1E6}'..='\u{1FAFF}' => starts(EMOJI),
        ..'\u{800}' => starts(2 * BYTE_OF_RARE_CHARACTER),
        '\u{800}'..='\u{FFFF}' => starts(3 * BYTE_OF_RARE_CHARACTER),
        _ => starts(4 * BYTE_OF_RARE_CHARACTER),
    }
}

/// Returns the cost of an ASCII letter that follows another in a word of `run` letters.
fn letter_cost(previous: char, letter: char, run: usize) -> u16 {
    let is_common_pair = COMMON_FOLLOWERS[letter_index(previous)] & (1 << letter_index(letter)) != 0;
    match run {
        OVERLONG_WORD.. => LETTER_IN_OVERLONG_WORD,
        _ if !is_common_pair => RARE_LETTER_PAIR,
        _ if letter.is_ascii_uppercase() => CAPITAL_IN_WORD,
        LONG_WORD.. => LETTER_IN_LONG_WORD,
        _ => 0,
    }
}

/// The second range holds the Vietnamese letters.
fn is_accented_letter(character: char) -> bool {
    matches!(character, '\u{C0}'..='\u{1B0}' | '\u{1EA0}'..='\u{1EF9}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_stable() {
        for (text, tokens) in [
            ("The limiter counts each request before it reaches the model.", 12),
            ("每个客户每分钟最多可以使用一万个词元。", 15),
            ("fn remaining(&self) -> u64 { self.limit - self.used }", 17),
            ("Лимит обновляется каждую минуту.", 10),
            ("qzkxwvjhgpfmbtydlrcn", 14),
            ("1234567890123456789012345678901", 11),
        ] {
            assert_eq!(estimate_tokens(text.as_bytes()), tokens, "{text}");
        }
    }

    #[test]
    fn only_an_empty_text_has_no_tokens() {
        assert_eq!(estimate_tokens(b""), 0);
        for byte in 0..=u8::MAX {
            assert_eq!(estimate_tokens(&[byte]), 1, "{byte:#x}");
        }
    }

    #[test]
    fn no_long_run_is_free() {
        for byte in 0..=u8::MAX {
            assert!(estimate_tokens(&[byte; 10_000]) >= 100, "{byte:#x}");
        }
    }

    #[test]
    fn splitting_does_not_change_the_estimate() {
        let valid = "maxTokens = 12345;\r\n\t  größer, лимит 限流です 🌊 ──".as_bytes();
        let text = [valid, b"\xE9\x99 \x80\xFF\xED\xA0\x80\xF4\xBF\xBF\xBF\xF0\x9F"].concat();
        for size in 1..text.len() {
            let mut estimator = TokenEstimator::default();
            text.chunks(size).for_each(|part| estimator.push(part));
            assert_eq!(estimator.tokens(), estimate_tokens(&text), "parts of {size} bytes");
        }
    }
}
