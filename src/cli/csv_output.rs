//! Writes CSV that is safe to open in a spreadsheet.

use std::io;

use super::table::replace_control_characters;

/// Keeps a value from being run as a formula. A leading tab or carriage return becomes `?`, as all control characters do.
pub fn spreadsheet_text(value: &str) -> String {
    let quote = if value.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{quote}{}", replace_control_characters(value))
}

/// Writes the rows in one piece. An error from `output` keeps its kind, which the `csv` crate would hide.
pub fn write_csv_rows(rows: &[Vec<String>], mut output: impl io::Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    rows.iter().try_for_each(|row| writer.write_record(row))?;
    output.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}
