//! Compresses a body piece by piece.

use std::{io::Write, mem, str::FromStr};

use flate2::write::{GzEncoder, ZlibEncoder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    /// HTTP defines `deflate` as the zlib format.
    Deflate,
}

impl Compression {
    /// Returns the value for `Content-Encoding`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }
}

impl FromStr for Compression {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        [Self::Gzip, Self::Deflate].into_iter().find(|compression| compression.name() == name).ok_or(())
    }
}

pub enum Encoder {
    Identity,
    Gzip(GzEncoder<Vec<u8>>),
    Deflate(ZlibEncoder<Vec<u8>>),
}

impl Encoder {
    pub fn new(compression: Option<Compression>) -> Self {
        let level = flate2::Compression::default();
        match compression {
            None => Self::Identity,
            Some(Compression::Gzip) => Self::Gzip(GzEncoder::new(Vec::new(), level)),
            Some(Compression::Deflate) => Self::Deflate(ZlibEncoder::new(Vec::new(), level)),
        }
    }

    /// Returns bytes from which a reader can decode all of `text` without waiting for more.
    pub fn encode(&mut self, text: &str) -> Vec<u8> {
        let write =
            |encoder: &mut dyn Write| encoder.write_all(text.as_bytes()).and_then(|()| encoder.flush()).unwrap();
        match self {
            Self::Identity => text.into(),
            Self::Gzip(encoder) => {
                write(encoder);
                mem::take(encoder.get_mut())
            }
            Self::Deflate(encoder) => {
                write(encoder);
                mem::take(encoder.get_mut())
            }
        }
    }

    /// Returns the bytes that end the compressed data.
    pub fn finish(self) -> Vec<u8> {
        match self {
            Self::Identity => Vec::new(),
            Self::Gzip(encoder) => encoder.finish().unwrap(),
            Self::Deflate(encoder) => encoder.finish().unwrap(),
        }
    }
}
