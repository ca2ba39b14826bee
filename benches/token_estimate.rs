//! Compares the token estimate with real tokenizers, and prints the errors as a Markdown table.
//!
//!     cargo bench --bench token_estimate -- LABEL=FILE_OR_FOLDER...
//!
//! Arguments with the same label share a row. Files that end in `.gz` are unpacked, and files that are not UTF-8 text
//! are skipped. A positive error is an overestimate.

#![allow(clippy::expect_used, reason = "a benchmark stops at any failure")]
#![allow(clippy::cast_precision_loss, reason = "the counts are far below 2^52")]

use std::{
    fs,
    hint::black_box,
    io::Read,
    path::Path,
    time::{Duration, Instant},
};

use flate2::read::MultiGzDecoder;
use tidegate_engine::llm::estimate_tokens;
use tiktoken_rs::CoreBPE;
use walkdir::WalkDir;

const CHARACTERS_PER_PIECE: usize = 2_000;

fn main() {
    let mut rows: Vec<(String, Vec<String>)> = Vec::new();
    for argument in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        let (label, path) = argument.split_once('=').expect("each argument must be LABEL=FILE_OR_FOLDER");
        let pieces = read_pieces(path);
        assert!(!pieces.is_empty(), "{path} holds no UTF-8 text");
        match rows.iter_mut().find(|(known, _)| known == label) {
            Some((_, earlier)) => earlier.extend(pieces),
            None => rows.push((label.to_owned(), pieces)),
        }
    }
    // A plain `cargo bench` runs this without arguments, and must not fail.
    if rows.is_empty() {
        eprintln!("usage: cargo bench --bench token_estimate -- LABEL=FILE_OR_FOLDER...");
        return;
    }

    let o200k = tiktoken_rs::o200k_base().expect("the vocabulary is built in");
    let cl100k = tiktoken_rs::cl100k_base().expect("the vocabulary is built in");
    println!("| Text | Pieces | o200k total | 5th | 95th | cl100k total | 5th | 95th |");
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let (mut bytes, mut elapsed) = (0, Duration::ZERO);
    for (label, pieces) in &rows {
        let start = Instant::now();
        let estimates: Vec<u64> = black_box(pieces.iter().map(|piece| estimate_tokens(piece.as_bytes())).collect());
        elapsed += start.elapsed();
        bytes += pieces.iter().map(String::len).sum::<usize>();
        let [o200k, cl100k] = [&o200k, &cl100k].map(|tokenizer| error_cells(tokenizer, pieces, &estimates));
        println!("| {label} | {} | {o200k} | {cl100k} |", pieces.len());
    }
    println!("\nThe estimate read {:.0} MB/s.", bytes as f64 / 1e6 / elapsed.as_secs_f64());
}

/// Joins the files before it cuts them, so that small files do not give small pieces.
fn read_pieces(path: &str) -> Vec<String> {
    let characters: Vec<char> = WalkDir::new(path)
        .sort_by_file_name()
        .into_iter()
        .map(|entry| entry.expect("the path must be readable"))
        .filter(|entry| entry.path().is_file())
        .filter_map(|entry| read_text(entry.path()))
        .collect::<String>()
        .chars()
        .collect();
    characters.chunks(CHARACTERS_PER_PIECE).map(String::from_iter).collect()
}

fn read_text(path: &Path) -> Option<String> {
    let mut bytes = fs::read(path).expect("the file must be readable");
    if path.extension().is_some_and(|extension| extension == "gz") {
        let packed = std::mem::take(&mut bytes);
        MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes).expect("a .gz file must be valid gzip");
    }
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// Formats the error of the total, and the 5th and 95th percentiles of the pieces' errors.
fn error_cells(tokenizer: &CoreBPE, pieces: &[String], estimates: &[u64]) -> String {
    let error = |estimate: u64, count: usize| 100.0 * (estimate as f64 / count as f64 - 1.0);
    let counts: Vec<usize> = pieces.iter().map(|piece| tokenizer.encode_ordinary(piece).len()).collect();
    let mut errors: Vec<f64> =
        estimates.iter().zip(&counts).map(|(&estimate, &count)| error(estimate, count)).collect();
    errors.sort_by(f64::total_cmp);
    let percentile = |percent: usize| errors[(errors.len() * percent).div_ceil(100) - 1];
    let total = error(estimates.iter().sum(), counts.iter().sum());
    format!("{total:+.0}% | {:+.0}% | {:+.0}%", percentile(5), percentile(95))
}
