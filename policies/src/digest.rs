//! Keys are stored and compared only as digests, so that neither memory nor the store holds one.

pub(crate) fn digest(key: &str) -> blake3::Hash {
    blake3::hash(key.as_bytes())
}
