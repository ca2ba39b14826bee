//! Decompresses a response piece by piece, and keeps servers from using an encoding that Tidegate cannot read.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::HeaderValue;
use tidegate_engine::{llm::ModelCall, request::Request};

/// Input is decompressed in pieces of this size, which bounds the output of one step to about a megabyte.
const MAX_COMPRESSED_PIECE_BYTES: usize = 1 << 10;

/// Returns the `Accept-Encoding` for the server. A stream is asked for uncompressed, as a decoder takes 80 KB.
pub fn accepted_encoding(request: &Request<'_>, call: ModelCall) -> HeaderValue {
    let mut encodings =
        request.headers_named("accept-encoding").flat_map(|header| header.value.split(|&byte| byte == b','));
    let accepts_gzip = encodings.any(|encoding| encoding.trim_ascii().eq_ignore_ascii_case(b"gzip"));
    HeaderValue::from_static(if accepts_gzip && !call.is_stream { "gzip" } else { "identity" })
}

pub enum Decompressor {
    Identity,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decompressor {
    /// Returns `None` for an encoding that Tidegate cannot read.
    pub fn for_encoding(content_encoding: &[u8]) -> Option<Self> {
        match &*content_encoding.trim_ascii().to_ascii_lowercase() {
            b"" | b"identity" => Some(Self::Identity),
            b"gzip" | b"x-gzip" => Some(Self::Gzip(MultiGzDecoder::new(Vec::new()).into())),
            b"deflate" => Some(Self::Deflate(ZlibDecoder::new(Vec::new()).into())),
            _ => None,
        }
    }

    /// Passes everything that `chunk` decompresses to on to `read`.
    pub fn decompress(&mut self, chunk: &[u8], mut read: impl FnMut(&[u8])) -> io::Result<()> {
        match self {
            Self::Identity => {
                read(chunk);
                Ok(())
            }
            Self::Gzip(decoder) => decompress_with(&mut **decoder, MultiGzDecoder::get_mut, chunk, read),
            Self::Deflate(decoder) => decompress_with(&mut **decoder, ZlibDecoder::get_mut, chunk, read),
        }
    }
}

fn decompress_with<D: Write>(
    decoder: &mut D,
    output_of: fn(&mut D) -> &mut Vec<u8>,
    chunk: &[u8],
    mut read: impl FnMut(&[u8]),
) -> io::Result<()> {
    chunk.chunks(MAX_COMPRESSED_PIECE_BYTES).try_for_each(|piece| {
        decoder.write_all(piece)?;
        decoder.flush()?;
        read(&std::mem::take(output_of(decoder)));
        Ok(())
    })
}
