//! Meters a model's response chunk by chunk, and removes any usage that its client did not ask for.

use std::io;

use tidegate_engine::{
    llm::{ModelCall, ResponseFormat, ResponseMeter, UsageFilter},
    log_throttle::LogThrottle,
};

use super::decompression::Decompressor;

pub struct MeteredBody {
    pub meter: ResponseMeter,
    omits_usage: bool,
    /// This is `None` while the body is not being read.
    decompressor: Option<Decompressor>,
    filter: Option<UsageFilter>,
    is_sent_decompressed: bool,
}

impl MeteredBody {
    pub fn new(call: ModelCall) -> Self {
        Self {
            meter: ResponseMeter::new(call),
            omits_usage: call.omits_usage,
            decompressor: None,
            filter: None,
            is_sent_decompressed: false,
        }
    }

    /// Starts to read the body of a successful response.
    pub fn begin(&mut self, content_type: &[u8], content_encoding: &[u8]) {
        let is_stream = self.meter.read_content_type(content_type) == ResponseFormat::EventStream;
        self.decompressor = Decompressor::for_encoding(content_encoding);
        let Some(decompressor) = &self.decompressor else { return self.stop_reading() };
        self.filter = (is_stream && self.omits_usage).then(UsageFilter::default);
        self.is_sent_decompressed = self.filter.is_some() && !matches!(decompressor, Decompressor::Identity);
    }

    /// Returns the response's headers that no longer hold, because the body is changed on the way.
    pub fn outdated_headers(&self) -> &'static [&'static str] {
        if self.filter.is_some() { &["content-length", "content-encoding"] } else { &[] }
    }

    /// Returns whether the client would get a sound body if the rest of it passed unchanged.
    pub fn can_pass_unchanged(&self) -> bool {
        !self.is_sent_decompressed && !self.filter.as_ref().is_some_and(UsageFilter::holds_bytes)
    }

    /// Reads a chunk, and returns what the client gets in its place if the body is being changed. Fails if
    /// such a body cannot be decompressed, since the client would miss its rest.
    pub fn read(&mut self, chunk: &[u8], is_last: bool) -> io::Result<Option<Vec<u8>>> {
        let (Self { meter, decompressor, filter, .. }, mut output) = (&mut *self, Vec::new());
        let read = |bytes: &[u8]| {
            meter.read(bytes);
            if let Some(filter) = filter {
                filter.filter(bytes, &mut output);
            }
        };
        if let Some(Err(error)) = decompressor.as_mut().map(|decompressor| decompressor.decompress(chunk, read)) {
            self.stop_reading();
            if self.is_sent_decompressed {
                return Err(error);
            }
        }
        if is_last {
            self.meter.end_body();
            if let Some(filter) = &mut self.filter {
                filter.release_event(&mut output);
            }
        }
        Ok(self.filter.is_some().then_some(output))
    }

    fn stop_reading(&mut self) {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        self.decompressor = None;
        self.meter.skip_rest();
        if let Some(suppressed) = LOG.should_log() {
            tracing::warn!(suppressed, "a model's response is not plain, gzip or deflate, so its reservation stands");
        }
    }
}
