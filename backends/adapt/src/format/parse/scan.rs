//! Finds where a JSON value ends in text that is still arriving, without parsing it.

/// Follows JSON's brackets and strings.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct JsonScanner {
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl JsonScanner {
    /// The bytes of `text` up to the value's end, if that is in it. A tag ends one that was left open.
    pub(crate) fn read(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.is_quoted,
                b'"' => self.is_quoted ^= true,
                _ if self.is_quoted => {}
                b'<' => return Some(at),
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth <= 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}
