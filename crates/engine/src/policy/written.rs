//! Holds a policy's rules as their author wrote them, so that operators can read what is loaded. No decision reads this.

use std::{fmt, sync::Arc};

#[derive(Debug)]
pub struct WrittenPolicy {
    pub block: Option<Arc<WrittenValue>>,
    pub allow: Option<Arc<WrittenValue>>,
    /// The rules are in the same order as in [`super::Policy::rules`].
    pub rules: Box<[WrittenRule]>,
}

#[derive(Debug)]
pub struct WrittenRule {
    /// Holds the rule's keys other than `name` and `limits`, in the file's order.
    pub settings: Box<[WrittenEntry]>,
    pub limits: Box<[Arc<WrittenValue>]>,
}

/// Pairs a map's key with its value.
pub type WrittenEntry = (Arc<WrittenValue>, Arc<WrittenValue>);

/// A value with its aliases expanded, its private parts masked and its long parts cut. It displays as one line of YAML.
/// Equal values within a policy share their memory, so an alias costs one pointer for each use.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum WrittenValue {
    Scalar { text: Box<str>, is_quoted: bool },
    List { items: Box<[Arc<Self>]>, omitted: usize },
    Map { entries: Box<[WrittenEntry]>, omitted: usize },
}

impl WrittenValue {
    /// Displays the value inside brackets, where more characters need quotes than outside them.
    fn nested(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::Scalar { text, .. } if text.contains([',', '[', ']', '{', '}']) || text.ends_with(':') => {
                write_quoted(f, text)
            }
            _ => write!(f, "{self}"),
        })
    }
}

impl fmt::Display for WrittenValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar { text, is_quoted: true } => write_quoted(f, text),
            Self::Scalar { text, is_quoted: false } => f.write_str(text),
            Self::List { items, omitted } => {
                write_sequence(f, ["[", "]"], items.iter().map(|item| item.nested()), *omitted)
            }
            Self::Map { entries, omitted } => {
                let entries = entries
                    .iter()
                    .map(|(key, value)| fmt::from_fn(move |f| write!(f, "{}: {}", key.nested(), value.nested())));
                write_sequence(f, ["{ ", " }"], entries, *omitted)
            }
        }
    }
}

fn write_sequence(
    f: &mut fmt::Formatter<'_>,
    [open, close]: [&str; 2],
    items: impl Iterator<Item = impl fmt::Display>,
    omitted: usize,
) -> fmt::Result {
    f.write_str(open)?;
    for (index, item) in items.enumerate() {
        write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
    }
    if omitted > 0 {
        write!(f, ", … {omitted} more")?;
    }
    f.write_str(close)
}

/// A JSON string is also a YAML string, and it stays on one line.
fn write_quoted(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    write!(f, "{}", serde_json::Value::from(text))
}
