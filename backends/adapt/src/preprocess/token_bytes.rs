//! The bytes that each token spells. A vocabulary writes them as text, in one of three ways.

use std::sync::LazyLock;

/// How a vocabulary writes its tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// Each byte is one character.
    ByteLevel,
    WordPiece,
    SentencePiece,
}

/// Every token's bytes, end to end. One is looked up for each token of each reply.
pub(super) struct TokenBytes {
    bytes: Vec<u8>,
    /// Where each token starts, and where the last one ends.
    bounds: Vec<usize>,
}

impl TokenBytes {
    pub(super) fn new(tokenizer: &tokenizers_0::Tokenizer, spelling: Spelling, size: usize) -> Self {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let mut table = Self { bytes: Vec::new(), bounds: vec![0] };
        for id in 0..size as u32 {
            table.bytes.extend(match added.get(&id) {
                Some(token) if spelling == Spelling::ByteLevel || token.special => {
                    token.content.clone().into()
                }
                Some(token) => piece_bytes(&token.content),
                None => spelling.bytes(tokenizer.id_to_token(id).unwrap_or_default()),
            });
            table.bounds.push(table.bytes.len());
        }
        table
    }

    /// The rows that pad a model's vocabulary spell nothing.
    pub(super) fn get(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some([start, end, ..]) => &self.bytes[*start..*end],
            _ => &[],
        }
    }
}

impl Spelling {
    fn bytes(self, token: String) -> Vec<u8> {
        match self {
            _ if token.is_empty() => vec![],
            Self::ByteLevel => {
                token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into_bytes())
            }
            Self::WordPiece => {
                token.strip_prefix("##").map_or_else(|| format!(" {token}"), str::to_owned).into()
            }
            Self::SentencePiece => piece_bytes(&token),
        }
    }
}

fn piece_bytes(piece: &str) -> Vec<u8> {
    let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace('▁', " ").into_bytes(),
    }
}

/// In a byte-level vocabulary a printable byte stands for itself, and the others, in order, for the
/// characters from U+0100 on.
fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ ..=0xff => Some(code as u8),
        code => unprintable().nth(code as usize - 0x100),
    }
}

pub(super) fn char_of(byte: u8) -> char {
    static CHARS: LazyLock<[char; 256]> = LazyLock::new(|| {
        let mut chars = std::array::from_fn(|byte| char::from(byte as u8));
        for (byte, stand_in) in unprintable().zip('\u{100}'..) {
            chars[usize::from(byte)] = stand_in;
        }
        chars
    });
    CHARS[usize::from(byte)]
}

fn unprintable() -> impl Iterator<Item = u8> {
    (0..=0x20).chain(0x7f..=0xa0).chain([0xad])
}
