//! The logprobs in OpenAI's chat events.

use std::fmt;

use roundhouse_api::{Alternative, Scores};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
pub(super) struct Entry {
    pub(super) token: String,
    pub(super) logprob: Option<f32>,
    bytes: Option<Vec<u8>>,
    top_logprobs: Option<Vec<Entry>>,
}

impl Entry {
    pub(super) fn scores(self) -> (Vec<u8>, Scores) {
        let top = self.top_logprobs.into_iter().flatten().map(|other| {
            let (bytes, Scores { logprob, .. }) = other.scores();
            Alternative { id: None, bytes, logprob }
        });
        let logprob = self.logprob.unwrap_or(f32::NEG_INFINITY);
        (self.bytes.unwrap_or_else(|| self.token.into()), Scores { logprob, top: top.collect() })
    }
}

/// Reads a choice's `logprobs`. Anything but an object has no entries: Together sends a number there, even unasked.
pub(super) fn entries<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Entry>, D::Error> {
    deserializer.deserialize_any(EntriesVisitor)
}

/// An untagged enum would first copy all entries into values of its own.
struct EntriesVisitor;

#[derive(Deserialize)]
struct Logprobs {
    content: Option<Vec<Entry>>,
}

macro_rules! no_entries_in {
    ($($method:ident($($kind:ty)?)),+) => {$(
        fn $method<E>(self $(, _: $kind)?) -> Result<Self::Value, E> {
            Ok(vec![])
        }
    )+};
}

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Vec<Entry>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("logprobs")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        Ok(Logprobs::deserialize(MapAccessDeserializer::new(map))?.content.unwrap_or_default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        IgnoredAny::deserialize(SeqAccessDeserializer::new(list)).map(|_| vec![])
    }

    no_entries_in!(
        visit_unit(),
        visit_bool(bool),
        visit_u64(u64),
        visit_i64(i64),
        visit_f64(f64),
        visit_str(&str)
    );
}
